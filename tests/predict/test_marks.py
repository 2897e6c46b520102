import html
import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clinmm.data.store import write_sites
from clinmm.knowledge.text import clauses, word_spans
from clinmm.predict import Predictor, predict
from clinmm.predict.marks import MOST_CHARACTERS_SHOWN, _pieces
from clinmm.simulate.pretraining import pretrain
from clinmm.study.file import load_study
from tests.support import event_table

STUDY = """
name = "planted"
task = { index = "ADMISSION", observe = "6h", outcome = "MEDS_DEATH", horizon = "24h", data_until = "2030-01-01" }
model = { name = "kstamm", steps = 2 }
notes = { encoder = "words" }
images = { encoder = "thumbnail", width = 36 }
training = { rounds = 30 }
features.note = { modality = "notes", codes = ["NOTE"] }
features.scan = { modality = "images", codes = ["IMAGE"] }
"""
FILLERS = ["seen", "today", "walking", "ward", "family", "lunch", "slept", "chart", "visit", "bed"]
MARKUP = "<script>alert(1)</script> & </p> {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Patients die if a note says crackles, as 0 and 2 do, or if a scan has a spot at its top right, as 0 and 1 do."""
    folder, random, rows = tmp_path_factory.mktemp("planted"), np.random.default_rng(0), []
    for patient in range(240):
        has_word, has_spot = patient % 6 in (0, 2), patient % 6 in (0, 1)
        words = [*random.choice(FILLERS, 5), "Crackles" if has_word else "clear", *random.choice(FILLERS, 3)]
        pixels = random.integers(60, 140, (6, 6), np.uint8)
        pixels[1, 4] = 255 if has_spot else 100
        Image.fromarray(np.kron(pixels, np.ones((4, 4), np.uint8))).save(folder / f"{patient}.png")
        texts = [(1, "NOTE", f"{' '.join(words)}. {MARKUP}"), (2, "NOTE", "slept"), (7, "NOTE", "Written afterwards")]
        texts += [(4, "IMAGE", str(folder / f"{patient}.png"))] + [(5, "IMAGE", "lost.png")] * (patient == 0)
        rows += [(patient, hours, code, None, None, text) for hours, code, text in texts]
        rows += [(patient, 0, "ADMISSION"), (patient, 12 if has_word or has_spot else 99, "MEDS_DEATH")]
    write_sites(folder / "sites", [("ward", event_table(*rows))], "synthetic", "a test")
    (folder / "study.toml").write_text(STUDY)
    pretrain(load_study(folder / "study.toml"), folder / "sites", folder / "model", seed=0)
    return folder


def test_the_planted_word_and_region_are_marked_and_the_marks_add_up(folder):
    predictor = Predictor(folder / "model")
    rows = [2, 1, 0, 6, 7, 8]
    for patient, found in zip(rows, predictor.explanations(predictor.read(folder / "sites"), rows), strict=True):
        (image,) = found.images
        words = [piece for note in found.notes for piece in note.pieces]
        if patient % 6 != 1:
            assert max(words, key=lambda piece: piece[1])[0] == "Crackles"
        assert (np.unravel_index(image.regions.argmax(), (6, 6)) == (1, 4) and image.log_odds > 0) == (patient % 6 != 2)
        whole = {each.name: each.log_odds for each in found.features}
        assert sum(share for _, share in words) == pytest.approx(whole["note"], abs=1e-4)
        assert [image.regions.sum(), image.log_odds] == pytest.approx([whole["scan"]] * 2, abs=1e-4)


def test_a_page_shows_the_marks_and_a_note_stays_text(folder, tmp_path):
    predict(folder / "model", folder / "sites", tmp_path / "risk.csv", explain=tmp_path / "why.html", patients=["0"])
    page = (tmp_path / "why.html").read_text()
    assert re.search(r'<mark class="raises"[^>]*>Crackles</mark>', page)
    assert "<script" not in page
    assert MARKUP in html.unescape(re.sub("</?mark[^>]*>", "", page))
    assert "afterwards" not in page
    plain, marked = (
        np.asarray(Image.open(BytesIO(b64decode(each))), int) for each in re.findall('base64,([^"]+)', page)
    )
    orange = (marked - plain) @ [1, 0, -1]
    assert [6 * at // len(orange) for at in np.unravel_index(orange.argmax(), orange.shape)] == [1, 4]


@given(st.lists(st.sampled_from(["no", "non-", "Non ", "(-)", "(+)", " ", ",", ".", "\n", "’s", "é", "3.5"])))  # noqa: RUF001
def test_each_word_has_its_place_in_the_text_as_written(parts):
    text = "".join(parts) + " Coughs"
    spans = word_spans(text)
    assert len(spans) == sum(len(words) for words, _ in clauses(text))
    assert text[slice(*spans[-1])] == "Coughs"
    assert "".join(piece for piece, _ in _pieces(text, dict.fromkeys(spans, 1.0))) == text


def test_a_long_note_is_shown_around_its_strongest_word():
    text = "well " * 4000 + "crackles" + " well" * 4000
    pieces = _pieces(text, {span: -1.0 if span[0] == 20_000 else 0.1 for span in word_spans(text)})
    shown = "".join(piece for piece, _ in pieces)
    assert ("crackles", -1) in pieces
    assert shown[0] == shown[-1] == "\N{HORIZONTAL ELLIPSIS}"
    assert shown[1:-1] in text
    assert len(shown) == MOST_CHARACTERS_SHOWN + 2

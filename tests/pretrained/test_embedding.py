import hashlib
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch

from clinmm.pretrained import embedding
from clinmm.pretrained.embedding import embed, forget
from clinmm.pretrained.store import install
from clinmm.runtime.errors import ClinmmError
from clinmm.study.pretrained import Images, Notes
from tests.pretrained.tiny import WINDOW, WORDS, dicom, picture, saved, write_bert


@pytest.fixture
def encoded(monkeypatch):
    """All that goes through an encoder."""
    seen, real = [], embedding.embedder_of
    monkeypatch.setattr(embedding, "embedder_of", lambda table: lambda item: seen.append(item) or real(table)(item))
    return seen


@pytest.mark.parametrize("windows", [1, 3])
def test_a_note_is_the_mean_of_all_its_tokens(bert, tmp_path, windows):
    from transformers import BertModel

    tokens = torch.randint(5, len(WORDS), (windows, WINDOW), generator=torch.Generator().manual_seed(0))
    framed = torch.cat([torch.full((windows, 1), 2), tokens, torch.full((windows, 1), 3)], 1)
    expected = BertModel.from_pretrained(bert).eval()(framed).last_hidden_state.mean((0, 1)).detach()
    (vector,) = embed(install(str(bert)), [" ".join(WORDS[token] for token in tokens.flatten())], tmp_path)
    assert vector == pytest.approx((expected / expected.norm()).numpy(), abs=1e-5)


@pytest.mark.parametrize(
    "text", ["no fever. " * 9, "...", "Non-productive cough (-), \N{FACE WITH MEDICAL MASK} cough"]
)
@pytest.mark.parametrize("pretrained", [False, True])
def test_the_words_shares_add_up_to_the_notes(bert, tmp_path, pretrained, text):
    table = install(str(bert)) if pretrained else Notes(encoder="words")
    slope = np.random.default_rng(0).normal(size=table.width).astype(np.float32)
    shares = embedding.embedder_of(table).shares(text.encode(), slope)
    assert sum(shares.values()) == pytest.approx(slope @ embed(table, [text], tmp_path)[0], abs=1e-5)
    assert [text[start:end] for start, end in shares].count("cough") == text.count("cough")


def test_densenets_regions_add_up_and_the_one_that_changed_stands_out(densenet, tmp_path):
    table = install(str(densenet)).model_copy(update={"pixels": 128})
    pixels = np.full((64, 64), 128, np.uint8)
    plain = saved(pixels)
    pixels[2:14, 34:46] = 255
    (tmp_path / "spot.png").write_bytes(spotted := saved(pixels))
    embedder = embedding.embedder_of(table)
    slope = embedder(spotted) - embedder(plain)
    regions = embedder.shares(spotted, slope)
    assert regions.sum() == pytest.approx(slope @ embed(table, ["spot.png"], tmp_path)[0], rel=1e-3)
    assert np.unravel_index((regions - embedder.shares(plain, slope)).argmax(), (4, 4)) == (0, 2)


def test_an_embedding_is_the_same_bits_whatever_else_is_there(bert, tmp_path, monkeypatch):
    notes = ["no fever", "cough . " * 30, "\N{ZERO WIDTH SPACE}", "well"]
    together = embed(install(str(bert)), notes, tmp_path)
    monkeypatch.setenv("CLINMM_CACHE", str(tmp_path / "another"))
    table = install(str(bert))
    assert np.array_equal(together, [embed(table, [note], tmp_path)[0] for note in notes])


def test_an_opt_out_erases_the_patients_embeddings_and_those_of_no_known_patient(bert, tmp_path, cache, encoded):
    table, notes = install(str(bert)), ["no fever", "cough", "well"]
    embed(table, notes, tmp_path)
    embed(table, notes[:2], tmp_path, {"no fever": [1], "cough": [2]})
    (path,) = cache.glob("embeddings/*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        stored = dict(database.execute("SELECT content, vector FROM embeddings"))
    forget([1, 2**63])
    on_disk = b"".join(each.read_bytes() for each in path.parent.iterdir())
    assert [stored[hashlib.sha256(note.encode()).digest()] in on_disk for note in notes] == [False, True, False]
    embed(table, notes, tmp_path)
    assert sorted(encoded[3:]) == [b"no fever", b"well"]


def test_a_note_is_embedded_once_for_each_encoder_and_its_text_is_not_kept(bert, tmp_path, cache, encoded, capsys):
    table = install(str(bert))
    first = embed(table, ["no fever", "cough"], tmp_path)
    assert "Embedding the notes" in capsys.readouterr().err
    assert np.array_equal(embed(table, ["cough", "well", "no fever"], tmp_path)[::2], first[::-1])
    assert sorted(encoded) == [b"cough", b"no fever", b"well"]
    other = install(str(write_bert(tmp_path / "other", seed=1)))
    assert not np.allclose(embed(other, ["cough"], tmp_path)[0], first[1])
    assert (cache / "embeddings").stat().st_mode & 0o077 == 0
    assert not any(b"fever" in file.read_bytes() for file in (cache / "embeddings").iterdir())


def test_an_image_is_embedded_again_only_when_its_content_or_size_changes(densenet, tmp_path, encoded):
    table = install(str(densenet)).model_copy(update={"pixels": 32})
    for name, content in {"a.png": saved(picture()), "moved.png": saved(picture()), "a.dcm": dicom(picture())}.items():
        (tmp_path / name).write_bytes(content)
    png, same = embed(table, ["a.png", str(tmp_path / "a.dcm")], tmp_path)
    assert (len(png), np.linalg.norm(png)) == (1024, pytest.approx(1))
    assert np.array_equal([same, *embed(table, ["moved.png"], tmp_path)], [png, png])
    assert len(encoded) == 2
    assert not np.array_equal(embed(table.model_copy(update={"pixels": 64}), ["a.png"], tmp_path)[0], png)
    (tmp_path / "a.png").write_bytes(saved(picture(1)))
    assert not np.array_equal(embed(table, ["a.png"], tmp_path)[0], png)


def test_a_dicom_file_that_an_earlier_version_read_differently_is_embedded_again(densenet, tmp_path, cache, encoded):
    table, files = install(str(densenet)), {"a.png": saved(picture()), "a.dcm": dicom(picture())}
    embed(table, [], tmp_path)
    with closing(sqlite3.connect(next((cache / "embeddings").glob("*.sqlite")))) as earlier, earlier:
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
            row = hashlib.sha256(content).digest(), np.ones(1024, "<f4").tobytes()
            earlier.execute("INSERT INTO embeddings VALUES (?, ?)", row)
    embed(table, list(files), tmp_path)
    assert encoded == [files["a.dcm"]]


def test_what_cannot_be_read_is_missing_and_stops_nothing(tmp_path, capsys):
    (tmp_path / "good.png").write_bytes(saved(picture()))
    (tmp_path / "bad.png").write_text("<html>")
    *bad, good = embed(
        Images(encoder="thumbnail"), ["gone.png", "bad.png", ".", "\0", "x" * 9999, "good.png"], tmp_path
    )
    assert (bad, good.shape) == ([None] * 5, (144,))
    assert "5 of 6 images cannot be read" in capsys.readouterr().err
    assert embed(Notes(encoder="words"), ["a" * 1_000_001], tmp_path) == [None]


def test_hashed_words_tell_a_denial_from_a_finding(tmp_path):
    fever, shouted, denied = embed(Notes(encoder="words"), ["fever", "FEVERS!", "no fever"], tmp_path)
    assert (fever @ shouted, fever @ denied) == (1, 0)


def test_a_study_with_the_wrong_width_is_refused_even_with_no_notes_or_a_full_cache(bert, tmp_path):
    table = install(str(bert))
    embed(table, ["cough"], tmp_path)
    for notes in ([], ["cough"]):
        with pytest.raises(ClinmmError, match="width 8"):
            embed(table.model_copy(update={"width": 9}), notes, tmp_path)

import shutil
import tomllib

import numpy as np
import pytest

from clinmm.knowledge import store
from clinmm.knowledge.transe import train
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import built_in_studies, load_study
from clinmm.study.pretrained import OPEN_ONTOLOGIES, Knowledge
from tests.knowledge.samples import OBO
from tests.support import clinmm


def test_transe_brings_siblings_together():
    parents = np.arange(40) % 4
    vectors = train(np.array([(4 + n, 0, parent) for n, parent in enumerate(parents)]), 44, lambda *_: None)[4:]
    vectors = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    cosines, siblings = vectors @ vectors.T, parents[:, None] == parents
    assert cosines[siblings].min() > cosines[~siblings].max()


def test_a_site_with_other_arithmetic_builds_the_same_embeddings(small_knowledge, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")  # No vector instructions, so sums round differently.
    (tmp_path / "renamed.obo").write_bytes(OBO.replace("\n", "\r\n").encode())
    printed = clinmm("knowledge", tmp_path / "renamed.obo").stdout
    assert tomllib.loads(printed) == {"knowledge": {"sha256": small_knowledge.sha256}}


def test_a_site_takes_a_copy_and_notices_damage(small_knowledge, tmp_path, monkeypatch):
    copy = shutil.copy(store._path(small_knowledge.sha256), tmp_path / "sent.safetensors")
    monkeypatch.setenv("CLINMM_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ClinmmError, match="Run `clinmm knowledge`"):
        store.load_knowledge(small_knowledge)
    path = store.install([str(copy)])
    whole = path.read_bytes()
    for content, message in ((whole.replace(b"Fever", b"Fewer"), "altered"), (whole[:-9], "cut short")):
        path.write_bytes(content)
        with pytest.raises(ClinmmError, match=message):
            store.load_knowledge(small_knowledge)
    path.write_bytes(whole)
    assert store.load_knowledge(small_knowledge).describe(1) == "Fever (EX/2)"


def test_an_ontology_with_no_relations_is_refused(tmp_path):
    (tmp_path / "flat.obo").write_text("[Term]\nid: A:1\nname: One\n")
    with pytest.raises(ClinmmError, match="no concept is related"):
        store.install([str(tmp_path / "flat.obo")])


def test_open_ontologies_that_differ_from_the_pinned_ones_are_refused(tmp_path, monkeypatch):
    (tmp_path / "other.obo").write_text(OBO)
    monkeypatch.setenv("CLINMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "OPEN_SOURCES", [str(tmp_path / "other.obo")])
    with pytest.raises(ClinmmError, match="other embeddings than the study's"):
        store.load_knowledge(Knowledge())


@pytest.mark.slow
def test_the_open_ontologies_build_to_their_pinned_hash_and_know_the_dictionaries_concepts():
    base = store.load_knowledge(Knowledge(sha256=OPEN_ONTOLOGIES))
    features = [feature for name in built_in_studies() for feature in load_study(name).features.values()]
    named = {concept for feature in features for concept in (feature.below, feature.above) if concept}
    assert {base.link_code(concept)[1] for concept in named} == {1}
    found = base.link_text("No fever. Mild shortness of breath, with crackles on the left.")
    assert {base.names[row]: sure for row, sure in found} == {"Fever": 0, "Dyspnea": 0.9, "Crackles": 1}
    rows = [base.link_code(f"ICD10CM/{code}")[0] for code in ("J44.1", "J44.9", "J18.9", "E11.9")]
    copd, sibling, same_chapter, other_chapter = base.vectors(np.array(rows))
    assert copd @ sibling > copd @ same_chapter > copd @ other_chapter

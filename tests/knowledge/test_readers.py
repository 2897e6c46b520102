import pytest

from clinmm.knowledge import ontology
from clinmm.knowledge.readers import read_ontology
from clinmm.runtime.errors import ClinmmError
from tests.knowledge.samples import MRCONSO, MRREL, OBO


def obo(folder, content):
    (folder / "example.obo").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_ontology(str(folder / "example.obo"))


@pytest.fixture
def umls(tmp_path):
    (tmp_path / "MRCONSO.RRF").write_text(MRCONSO, encoding="utf-8")
    (tmp_path / "MRREL.RRF").write_text(MRREL, encoding="utf-8")
    return tmp_path


def test_an_obo_file_gives_its_current_terms_with_their_synonyms_codes_and_relations(tmp_path):
    read = obo(tmp_path, OBO)
    assert list(read.names) == [f"EX/{number}" for number in range(1, 7)]
    said = [(text, sure) for concept, text, sure in read.terms if concept == "EX/2"]
    assert said == [("Fever", 1.0), ("Pyrexia", 0.9), ('Feeling "hot"', 0.6)]
    assert read.codes == [("EX/2", "EX/20", 1.0), ("EX/2", "SNOMED/386661006", 0.9), ("EX/6", "ICD10CM/I50", 0.9)]
    assert [edge for edge in read.edges if edge[0] == "EX/4"] == [
        ("EX/4", "is_a", "EX/3"),
        ("EX/4", "occurs_with", "EX/2"),
    ]


@pytest.mark.parametrize(
    "saved",
    [OBO.replace("\n", "\r\n"), "\ufeff" + OBO, OBO.replace("\n", " \t\n"), OBO.replace("\n\n", "\n"), OBO.strip()],
    ids=["crlf", "bom", "trailing spaces", "no blank lines", "no last newline"],
)
def test_an_obo_file_means_the_same_however_it_was_saved(tmp_path, saved):
    assert obo(tmp_path, saved) == obo(tmp_path, OBO)


@pytest.mark.parametrize(
    ("content", "message"), [("<rdf:RDF/>", "not OWL"), ("", r"no \[Term\]"), (OBO.encode("utf-16"), "UTF-8")]
)
def test_what_is_no_obo_file_is_refused(tmp_path, content, message):
    with pytest.raises(ClinmmError, match=message):
        obo(tmp_path, content)


def test_the_concepts_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(ontology, "MOST_CONCEPTS", 3)
    with pytest.raises(ClinmmError, match="limit of 3 concepts"):
        obo(tmp_path, OBO)


def test_umls_gives_the_english_current_atoms_of_the_chosen_vocabularies(umls):
    read = read_ontology(str(umls))
    assert read.names == {"UMLS/C01": "Pneumonia", "UMLS/C02": "Lung disease", "UMLS/C03": "Lung", "UMLS/C04": "Fever"}
    assert {text for concept, text, _ in read.terms if concept == "UMLS/C01"} == {"Pneumonia", "Lung inflammation"}
    assert {code for _, code, _ in read.codes} == {"SNOMED/11", "ICD10CM/J189", "SNOMED/22", "SNOMED/33", "HP/0001945"}
    assert read.edges == [("UMLS/C01", "is_a", "UMLS/C02"), ("UMLS/C01", "has_finding_site", "UMLS/C03")]
    assert read_ontology(str(umls / "MRCONSO.RRF")) == read
    assert read_ontology(str(umls), ["RXNORM"]).names == {"UMLS/C05": "Aspirin"}


def test_faults_in_umls_are_named(umls):
    with pytest.raises(ClinmmError, match="--vocabulary"):
        read_ontology(str(umls), ["MSH"])
    (umls / "MRREL.RRF").write_text(MRREL + "C01|A1")
    with pytest.raises(ClinmmError, match="line 5 has fewer than 16 columns"):
        read_ontology(str(umls))
    (umls / "MRREL.RRF").unlink()
    with pytest.raises(ClinmmError, match="META folder"):
        read_ontology(str(umls))

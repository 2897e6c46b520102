import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.knowledge.store import load_knowledge
from clinmm.knowledge.text import MOST_CHARACTERS


@pytest.fixture(scope="module")
def base(small_knowledge):
    return load_knowledge(small_knowledge)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Fever and coughs.", {"Fever": 1, "Cough": 1}),
        ("PYREXIA, dyspnoea", {"Fever": 0.9, "Dyspnea": 1}),
        ("A productive cough", {"Productive cough": 1}),
        ("A non-productive cough", {"Cough": 1}),
        ("All is well", {"Cough": 0.6}),
        ("Feverish, with hiccough", {}),
        ("No fever", {"Fever": 0}),
        ("No fever, cough or shortness of breath", {"Fever": 0, "Cough": 0, "Dyspnea": 0}),
        ("No distress, cough at night", {"Cough": 1}),
        ("No fever, chills, mild cough", {"Fever": 0, "Cough": 1}),
        ("No fever, chills, cough at night", {"Fever": 0, "Cough": 0}),
        ("No fever, severe cough or dyspnea", {"Fever": 0, "Cough": 0, "Dyspnea": 0}),
        ("No fever, cough", {"Fever": 0, "Cough": 0}),
        ("Denies fever, severe cough", {"Fever": 0, "Cough": 0}),
        ("Mother had no fever, severe heart failure", {"Fever": 0, "Heart failure": 0}),
        ("No fever. Cough.", {"Fever": 0, "Cough": 1}),
        ("Denies fever but reports cough", {"Fever": 0, "Cough": 1}),
        ("Doesn\u2019t have fever", {"Fever": 0}),
        ("Fever: absent\r\nCough: present", {"Fever": 0, "Cough": 1}),
        ("Fever: no\nCough: yes", {"Fever": 0, "Cough": 1}),
        ("Fever (-), cough (+)", {"Fever": 0, "Cough": 1}),
        ("(-) fever, (+) cough", {"Fever": 0, "Cough": 1}),
        ("- no fever\n- cough", {"Fever": 0, "Cough": 1}),
        ("There is no\r\nfever", {"Fever": 0}),
        ("NO HISTORY OF\nHEART FAILURE", {"Heart failure": 0}),
        ("No signs of infection, e.g. fever", {"Fever": 0}),
        ("Cough, and heart failure was ruled out", {"Cough": 1, "Heart failure": 0}),
        ("Fever and absent reflexes", {"Fever": 1}),
        ("No change in cough", {"Cough": 1}),
        ("Mother had heart failure", {"Heart failure": 0}),
        ("Possible heart failure", {"Heart failure": 0.5}),
        ("Heart failure cannot be excluded", {"Heart failure": 0.5}),
    ],
)
def test_mentions(base, text, expected):
    assert {base.names[row]: confidence for row, confidence in base.link_text(text)} == expected


@pytest.mark.parametrize(
    ("code", "name", "confidence"),
    [
        ("EX:2", "Fever", 1),
        ("SNOMED/386661006", "Fever", 0.9),
        ("ICD10CM/I50", "Heart failure", 0.9),
        ("icd10cm//I50//primary", "Heart failure", 0.9),
        ("ICD10CM/I50.23", "Heart failure", 0.9**3),
    ],
)
def test_codes(base, code, name, confidence):
    row, found = base.link_code(code)
    assert (base.names[row], found) == (name, pytest.approx(confidence))


@pytest.mark.parametrize("code", ["SNOMED/3866610061", "ICD10CM/I5", "ICD10CM/J18", "ICD9CM/I50", "EX:9", "ICD", ""])
def test_an_unknown_code_has_no_link(base, code):
    assert base.link_code(code) is None


@given(st.lists(st.sampled_from(["no", "fever", "but", "possible", "absent", ",", ".", "\n", "(-)"]) | st.text()))
def test_a_finished_sentence_does_not_reach_into_the_next(base, words):
    *earlier, (row, confidence) = base.link_text(" ".join(words) + " end. Cough")
    assert (base.names[row], confidence) == ("Cough", 1)
    assert all(0 <= sure <= 1 for _, sure in earlier)


@pytest.mark.parametrize("piece", ["fever not seen ", "productive ", "\n \t", "a"])
def test_a_long_note_takes_linear_time(base, piece):
    start = time.process_time()
    list(base.link_text(piece * (MOST_CHARACTERS // 5 // len(piece))))
    assert time.process_time() - start < 3

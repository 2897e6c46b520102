import math
from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.data.mapping.file import Rule, entry_line, parse_mapping
from clinmm.data.mapping.findings import mapping_findings
from clinmm.data.mapping.mapper import Mapper
from clinmm.data.store import CODES
from clinmm.runtime.errors import ClinmmError
from tests.support import START, event_table, study

STUDY = study()
CREATININE, CALCIUM = "LOINC/2160-0", "LOINC/17861-6"


def mapper(folder, text="", parents=None, of_study=STUDY):
    (folder / "mapping.toml").write_text(text, encoding="utf-8")
    (folder / "metadata").mkdir(exist_ok=True)
    rows = [(code, None, standard) for code, standard in (parents or {}).items()]
    pl.DataFrame(rows, CODES, orient="row").write_parquet(folder / "metadata/codes.parquet")
    return Mapper(folder, of_study)


def mapped(found, *event):
    events = found.apply(event_table((1, 0, *event)))
    return sorted((code, value and round(value, 2)) for code, value in events.select("code", "numeric_value").rows())


@pytest.mark.parametrize(
    ("text", "event", "expected"),
    [
        ("", (CREATININE, 88.4, "umol/L"), [(CREATININE, 1)]),
        ("", (CREATININE, 1.5, None), [(CREATININE, 1.5)]),
        ("", (CREATININE, 1.5, "kg"), [(CREATININE, None)]),
        ("", (f"{CREATININE}//umol/L", 88.4), [(f"{CREATININE}//umol/L", 1)]),
        ("", ("DIAGNOSIS//ICD//9//4280",), [("ICD9CM/4280", None)]),
        ("", ("Creatinine", 1.5, "mg/dL"), [("Creatinine", 1.5)]),
        ('CR = "creatinine"', ("cr//umol/L", 88.4), [(CREATININE, 1)]),
        ('CR = "creatinine"\nCr = "calcium"', ("Cr", 9.0, "mg/dL"), [(CALCIUM, 9)]),
        ("", ("icu_admission//Medical",), [("ICU_ADMISSION//Medical", None)]),
        ('CR = "Creatinine"', ("CR//umol/L", 88.4), [(CREATININE, 1)]),
        ('format = "1"', ("format", 1.5), [("format", 1.5)]),
        ('format = "creatinine"', ("format", 1.5, "mg/dL"), [(CREATININE, 1.5)]),
        ('CR = "creatinine"', ("CR", 88.4), [(CREATININE, None)]),
        ('CR = { to = "creatinine", default_unit = "umol/L" }', ("CR", 88.4, "N/A"), [(CREATININE, 1)]),
        ('CR = { to = "creatinine", default_unit = "umol/L" }', ("CR", 2.0, "mg/dL"), [(CREATININE, 2)]),
        ('CR = { to = "creatinine", unit = "umol/L" }', ("CR", 88.4, "mg/dL"), [(CREATININE, 1)]),
        ('CR = { to = "creatinine", unit = "mg/dL", factor = 0.1 }', ("CR", 15.0), [(CREATININE, 1.5)]),
        ('CR = "creatinine"\n"*" = { if_unit = "odd", unit = "mg/L" }', ("CR", 15.0, "ODD"), [(CREATININE, 1.5)]),
        ('"C*" = "calcium"\nCR = "creatinine"', ("CR", 1.5, "mg/dL"), [(CREATININE, 1.5)]),
        (f'"{CALCIUM}" = {{ to = "ignore", if_below = 3 }}', (CALCIUM, 1.2, "mg/dL"), []),
        (f'"{CALCIUM}" = {{ to = "ignore", if_below = 3.1 }}', (CALCIUM, 3.1, "mg/dL"), [(CALCIUM, 3.1)]),
        (f'"{CALCIUM}" = {{ unit = "mmol/L", if_below = 3 }}', (CALCIUM, 2.0, "mg/dL"), [(CALCIUM, 8.02)]),
        (f'"{CALCIUM}" = "ionised_calcium"', (CALCIUM, 4.8, "mg/dL"), [("LOINC/1994-3", 4.8)]),
        ('"ADT//IN" = "ICU_ADMISSION"', ("ADT//IN//7",), [("ICU_ADMISSION", None)]),
        ('dead = { to = "MEDS_DEATH", if_at_least = 1 }', ("dead", 0.0), [("dead", 0)]),
        ('dead = { to = "MEDS_DEATH", if_at_least = 1 }', ("dead",), [("dead", None)]),
        ('OUT = ["MEDS_DEATH", "HOSPITAL_DISCHARGE"]', ("OUT",), [("HOSPITAL_DISCHARGE", None), ("MEDS_DEATH", None)]),
        (
            '"HOSPITAL_DISCHARGE//DIED" = "MEDS_DEATH"',
            ("HOSPITAL_DISCHARGE//DIED",),
            [("HOSPITAL_DISCHARGE//DIED", None), ("MEDS_DEATH", None)],
        ),
        ('dx = "ICD"', ("dx//428.0, I50.9",), [("ICD10CM/I509", None), ("ICD9CM/4280", None)]),
        ('CHF = "heart_failure"', ("CHF",), [("ICD10CM/I50", None)]),
    ],
)
def test_an_event_reaches_the_study_as_the_mapping_says(tmp_path, text, event, expected):
    assert mapped(mapper(tmp_path, text), *event) == expected


def test_standard_codes_in_the_metadata_need_no_mapping_and_the_mapping_overrules_them(tmp_path):
    parents = {"A": [CREATININE], "B": [CREATININE], "PANEL": [CREATININE, CALCIUM]}
    found = mapper(tmp_path, 'B = "calcium"', parents)
    assert mapped(found, "A", 88.4, "umol/L") == [(CREATININE, 1)]
    assert mapped(found, "B", 9.0, "mg/dL") == [(CALCIUM, 9)]
    assert {value for _, value in mapped(found, "PANEL", 9.0, "mg/dL")} == {None}


def test_a_study_may_write_its_diagnoses_with_dots(tmp_path):
    dotted = STUDY.model_copy(
        update={"features": {"x": STUDY.features["copd"].model_copy(update={"codes": ["ICD10CM/J44.9"]})}}
    )
    found = mapper(tmp_path, of_study=dotted)
    found.apply(event_table((1, 0, "ICD10CM/J449"), (1, 0, "ICD10/J44.9"), (1, 0, "ICD10CM/J441")))
    assert {each.route.code for each in found.usage if each.route.features} == {"ICD10CM/J449", "ICD10/J44.9"}


def test_an_age_becomes_a_time_of_birth_and_a_date_of_birth_stays_one(tmp_path):
    found = mapper(tmp_path, 'AGE = { to = "age", default_unit = "years" }\nDOB = "age"')
    events = found.apply(event_table((1, 0, "AGE", 60.0), (2, -24, "DOB"), (3, 0, "AGE", math.inf)))
    assert events["code"].to_list() == ["MEDS_BIRTH"] * 3
    assert events["time"].to_list() == [START - timedelta(days=60 * 365.25), START - timedelta(days=1), None]


@pytest.fixture(scope="module")
def busy_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    text = """
        CR = [{ to = "ignore", if_below = 0.5 }, { to = "creatinine" }]
        AGE = { to = "age", default_unit = "a" }
        dx = "ICD"
    """
    mapper(folder, text, {"A": [CALCIUM]})
    return folder


EVENTS = st.lists(
    st.tuples(
        st.integers(1, 3),
        st.none() | st.integers(0, 3),
        st.sampled_from([CREATININE, "CR", "CR//mg/L", "A", "AGE", "dx//I50", "OTHER"]),
        st.sampled_from([None, math.nan, math.inf, -3e38, 0.0, 1.2, 90.0]),
        st.sampled_from([None, "mg/dL", "umol/L", "kg", "{", "d"]),
    ),
    max_size=30,
)


@given(EVENTS)
def test_no_events_make_it_fail_and_a_patient_is_mapped_as_if_alone(busy_site, rows):
    together = Mapper(busy_site, STUDY)
    events = pl.concat([together.apply(event_table(*rows[:10])), together.apply(event_table(*rows[10:]))])
    alone = Mapper(busy_site, STUDY).apply(event_table(*(row for row in rows if row[0] == 1)))
    assert events.filter(subject_id=1).equals(alone)
    assert all(finding.text and finding.remedy for finding in mapping_findings(together))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LAB//1 = 'creatinine'", "not valid TOML.*line 1.*key like this one in .quotes"),
        ("heart rate = 'heart_rate'", "key like this one in .quotes"),
        ("A = 'sodium'\nA = 'ignore'", "A = 'ignore'.*only once"),
        ("A = ''", "should be a feature or a code"),
        ('A = { too = "creatinine" }', '"A": unknown key too. Did you mean to?'),
        ("A = 3\nB = {}", '(?s)"A": to is 3.*"B": a rule needs'),
        ("A = { to = 'x', factor = 2 }", "factor needs unit"),
        ("A = { to = 'x', if_below = 1, if_at_least = 2 }", "Write two rules"),
        ("[A]\nto = 'x'\n'LAB//2' = 'y'", '"LAB//2" is inside this entry'),
        ("format = 2", "Upgrade clinmm"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    with pytest.raises(ClinmmError, match=f"(?s)mapping.toml.*{message.removeprefix('(?s)')}"):
        mapper(tmp_path, text)


def test_a_file_that_an_editor_misnamed_is_not_passed_over(tmp_path):
    (tmp_path / "mapping.toml.txt").write_text("")
    with pytest.raises(ClinmmError, match="Rename it"):
        Mapper(tmp_path, STUDY)


@given(st.text(min_size=1).filter(lambda code: code == code.strip()))
def test_any_code_can_be_written_on_one_line_and_read_back(code):
    rules = [Rule(to=["a", "b"], if_below=0.1), Rule(default_unit="10*9/L")]
    assert "\n" not in (line := entry_line(code, *rules))
    assert parse_mapping(line, "file").entries == {code: rules}

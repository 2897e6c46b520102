from datetime import timedelta

import polars as pl
import pytest

from clinmm.data.cohort import find_stays
from clinmm.runtime.errors import ClinmmError
from clinmm.tasks.binary.config import Config
from tests.data.importers.exports import Sites, write_table

HEADERS = {
    "patient": """patientunitstayid patienthealthsystemstayid gender age ethnicity hospitalid wardid apacheadmissiondx
        admissionheight hospitaladmittime24 hospitaladmitoffset hospitaladmitsource hospitaldischargeyear
        hospitaldischargetime24 hospitaldischargeoffset hospitaldischargelocation hospitaldischargestatus unittype
        unitadmittime24 unitadmitsource unitvisitnumber unitstaytype admissionweight dischargeweight
        unitdischargetime24 unitdischargeoffset unitdischargelocation unitdischargestatus uniquepid""",
    "hospital": "hospitalid numbedscategory teachingstatus region",
    "lab": """labid patientunitstayid labresultoffset labtypeid labname labresult labresulttext labmeasurenamesystem
        labmeasurenameinterface labresultrevisedoffset""",
    "vitalPeriodic": """vitalperiodicid patientunitstayid observationoffset temperature sao2 heartrate respiration cvp
        etco2 systemicsystolic systemicdiastolic systemicmean pasystolic padiastolic pamean st1 st2 st3 icp""",
    "nurseCharting": """nursingchartid patientunitstayid nursingchartoffset nursingchartentryoffset
        nursingchartcelltypecat nursingchartcelltypevallabel nursingchartcelltypevalname nursingchartvalue""",
    "diagnosis": """diagnosisid patientunitstayid activeupondischarge diagnosisoffset diagnosisstring icd9code
        diagnosispriority""",
    "physicalExam": """physicalexamid patientunitstayid physicalexamoffset physicalexampath physicalexamvalue
        physicalexamtext""",
    "treatment": "treatmentid patientunitstayid treatmentoffset treatmentstring activeupondischarge",
    "apacheApsVar": "apacheapsvarid patientunitstayid intubated vent heartrate creatinine sodium",
    "apachePredVar": "apachepredvarid patientunitstayid diedinhospital metastaticcancer aids",
    "apachePatientResult": "patientunitstayid acutephysiologyscore apachescore apacheversion actualhospitalmortality",
}


def stay(number=1, visit=1, person="002-1", admitted=-60, discharged=6000, status="Alive", **more):
    return {
        **{"patientunitstayid": number, "patienthealthsystemstayid": visit, "uniquepid": person, "hospitalid": 7},
        **{"hospitaladmitoffset": admitted, "hospitaldischargeoffset": discharged, "unitdischargeoffset": 2160},
        **{"hospitaldischargestatus": status, "unitdischargestatus": "Alive", "hospitaldischargeyear": 2014},
        **{"gender": "Male", "age": 70, **more},
    }


@pytest.fixture
def export(tmp_path):
    def write(patient=None, **tables):
        for name, rows in {"patient": patient or [stay()], **tables}.items():
            rows = rows if name == "hospital" else [{"patientunitstayid": 1, **row} for row in rows]
            write_table(tmp_path / "eicu" / f"{name}.csv.gz", HEADERS[name], rows)
        return tmp_path / "eicu"

    return write


def offsets(sites, code):
    return [(time - sites.of("ICU_ADMISSION")[0]) / timedelta(minutes=1) for time in sites.of(code)]


def test_unit_stays_are_placed_in_their_hospital_stay_as_the_documentation_shows(export):
    stays = [
        stay(2, admitted=-5040, discharged=10960, unitdischargeoffset=4320),
        stay(10, admitted=-720, discharged=15280),
    ]
    sites = Sites("eicu", export(stays))
    assert offsets(sites, "HOSPITAL_ADMISSION") == [-720]
    assert offsets(sites, "ICU_ADMISSION") == [0, 5040 - 720]
    assert offsets(sites, "ICU_DISCHARGE") == [2880 - 720, 9360 - 720]
    assert offsets(sites, "HOSPITAL_DISCHARGE") == [16000 - 720]


def test_a_persons_stays_are_one_patient_and_the_fatal_one_is_last(export):
    sites = Sites(
        "eicu", export([stay(1, 1, status="Expired", age="> 89"), stay(2, 2, age="> 89"), stay(3, 3, age=89)])
    )
    assert sites.result.patients.total() == 1
    assert sites.died_in_hospital("ICU_ADMISSION") == [False, False, True]
    assert offsets(sites, "MEDS_BIRTH") == [pytest.approx(-89 * 365.25 * 1440)]
    assert offsets(Sites("eicu", export([stay(age="> 89")])), "MEDS_BIRTH") == [pytest.approx(-90 * 365.25 * 1440)]


def test_nobody_is_followed_from_one_hospital_stay_to_the_next(export):
    events = Sites("eicu", export([stay(), stay(2, 2)])).events
    for horizon, label in (("1d", False), ("30d", None)):
        task = Config(
            index="ICU_ADMISSION", observe="1h", outcome="MEDS_DEATH", horizon=horizon, data_until="2030-01-01"
        )
        assert find_stays(events, task)["label"].to_list() == [label] * 2


def test_an_unknown_outcome_is_not_a_survival(export):
    assert Sites("eicu", export([stay(status="")])).died_in_hospital() == [None]


def test_a_death_in_the_unit_is_at_the_discharge_from_it(export):
    assert offsets(Sites("eicu", export([stay(status="Expired", unitdischargestatus="Expired")])), "MEDS_DEATH") == [
        2160
    ]


def test_labs_count_from_their_entry_and_have_units_and_standard_codes(export):
    lab = {"labresultoffset": 30, "labresultrevisedoffset": 95}
    rows = [
        {
            **lab,
            "labname": "creatinine",
            "labresult": "1.5000",
            "labresulttext": "1.5",
            "labmeasurenamesystem": "mg/dL",
        },
        {**lab, "labname": "troponin - I", "labresulttext": "<0.25"},
        {**lab, "labname": "sodium", "labresulttext": "hemolyzed", "labresultrevisedoffset": 10},
        {**lab, "labname": "sodium", "patientunitstayid": 99},
        {"labname": "sodium"},
    ]
    sites = Sites("eicu", export(lab=rows))
    assert offsets(sites, "EICU//lab//creatinine") == [95]
    assert offsets(sites, "EICU//lab//sodium") == [30]
    assert sites.of("EICU//lab//creatinine", "numeric_value", "unit") == [(1.5, "mg/dL")]
    assert sites.of("EICU//lab//troponin - I", "numeric_value", "unit") == [(0.25, "ng/mL")]
    assert sites.of("EICU//lab//sodium", "numeric_value", "text_value") == [(None, "hemolyzed")]
    assert sites.about("EICU//lab//creatinine") == ("creatinine", ["LOINC/2160-0"])
    assert sites.left_out == {"rows of lab of an unlisted patient": 1, "rows of lab with no time": 1}


def test_monitors_and_charts(export):
    nurse = {"nursingchartoffset": 5, "nursingchartentryoffset": 50, "nursingchartvalue": "37.5"}
    nurse |= {"nursingchartcelltypevallabel": "Temperature", "nursingchartcelltypevalname": "Temperature (C)"}
    monitor = [{"observationoffset": 10, "heartrate": 88, "sao2": 97, "st1": -1}, {"observationoffset": 15}]
    path = "notes/Progress Notes/Physical Exam/Physical Exam/Neurologic/GCS/{} Score/{}"
    scores = [(3, "Eyes", 4), (3, "Verbal", 4), (3, "Motor", 6), (9, "Eyes", 1)]
    exam = [
        {"physicalexamoffset": t, "physicalexampath": path.format(*s), "physicalexamtext": s[1]} for t, *s in scores
    ]
    sites = Sites("eicu", export(vitalPeriodic=monitor, nurseCharting=[nurse], physicalExam=exam))
    assert sites.of("EICU//vitalperiodic//heartrate", "numeric_value", "unit") == [(88, "/min")]
    assert sites.of("EICU//vitalperiodic//st1", "numeric_value") == [-1]
    assert sites.about("EICU//vitalperiodic//sao2")[1] == ["LOINC/59408-5"]
    assert offsets(sites, "EICU//nursecharting//Temperature//Temperature (C)") == [50]
    assert sites.of("LOINC/9269-2", "numeric_value") == [14]
    assert sites.left_out == {"rows of vitalperiodic with no value": 1}


def test_one_cell_mixes_both_revisions_of_icd(export):
    cells = ["428.0, I50.9", "E980.2, E87.1, V08", "31.1", ""]
    rows = [{"diagnosisoffset": 40, "diagnosisstring": "a|b", "icd9code": cell} for cell in cells]
    sites = Sites("eicu", export(diagnosis=rows))
    found = set(sites.events.filter(pl.col("code").str.starts_with("ICD"))["code"])
    assert found == {"ICD9CM/4280", "ICD10CM/I509", "ICD9CM/E9802", "ICD10CM/E871", "ICD9CM/V08", "ICD9PROC/311"}
    assert offsets(sites, "EICU//diagnosis//a//b") == [40] * 4


def test_only_invasive_ventilation_is_ventilation(export):
    path = "pulmonary|ventilation and oxygenation|mechanical ventilation"
    paths = [path, f"{path}|assist controlled", f"{path}|non-invasive ventilation"]
    sites = Sites("eicu", export(treatment=[{"treatmentoffset": 1, "treatmentstring": path} for path in paths]))
    parents = [sites.about("EICU//treatment//" + path.replace("|", "//"))[1] for path in paths]
    assert parents == [["SNOMED/40617009"], ["SNOMED/40617009"], None]


def test_apache_is_known_after_a_day_and_its_outcomes_never(export):
    result = {"acutephysiologyscore": 40, "apachescore": 57, "actualhospitalmortality": "EXPIRED"}
    tables = {
        "apacheApsVar": [{"vent": 1, "intubated": 0, "heartrate": 140, "creatinine": 2, "sodium": -1}],
        "apachePredVar": [{"diedinhospital": 1, "metastaticcancer": 1, "aids": 0}],
        "apachePatientResult": [{**result, "apacheversion": "IV"}, {**result, "apacheversion": "IVa"}],
    }
    sites = Sites("eicu", export(lab=[], **tables))
    codes = sites.events.filter(pl.col("code").str.starts_with("EICU//apache"))["code"]
    names = {"vent", "heartrate", "creatinine", "metastaticcancer", "acutephysiologyscore", "apachescore"}
    assert {code.split("//")[2]: offsets(sites, code) for code in codes} == {name: [1440] for name in names}
    assert sites.about("EICU//apacheapsvar//heartrate")[1] == ["LOINC/8867-4"]
    assert sites.about("EICU//apacheapsvar//creatinine")[1] is None


@pytest.mark.parametrize(
    ("column", "names"),
    [
        ("Region", {"West", "_no-site"}),
        ("hospital", {"hospital-7", "hospital-8"}),
        ("hospitalid", {"7", "8"}),
        ("teachingstatus", {"teaching", "non-teaching"}),
        ("numbedscategory", {"under-100-beds", "from-500-beds"}),
        ("unittype", {"MICU", "SICU"}),
    ],
)
def test_sites(export, column, names):
    hospitals = [(7, "<100", "f", "West"), (8, ">= 500", "t", "")]
    hospitals = [dict(zip(HEADERS["hospital"].split(), row, strict=True)) for row in hospitals]
    stays = [stay(unittype="MICU"), stay(2, 2, "002-2", hospitalid=8, unittype="SICU")]
    assert set(Sites("eicu", export(stays, hospital=hospitals), site_by=column).result.patients) == names


def test_regions_need_the_table_of_hospitals(export):
    with pytest.raises(ClinmmError, match=r"has no table hospital .* which --site-by region needs"):
        Sites("eicu", export(), site_by="region")


def test_a_stay_with_no_time_of_discharge_keeps_its_outcome_and_takes_no_other_stays_discharge(export):
    sites = Sites("eicu", export([stay(1, 1, discharged=""), stay(2, 2, discharged="", status="Expired")]))
    assert sites.died_in_hospital("ICU_ADMISSION") == [False, True]
    assert (sites.of("HOSPITAL_DISCHARGE"), len(sites.of("HOSPITAL_DISCHARGE//TIME_UNKNOWN"))) == ([], 2)

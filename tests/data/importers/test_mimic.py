import pytest

from tests.data.importers.exports import Sites, at, write_table

_NOTE = "note_id subject_id hadm_id note_type note_seq charttime storetime text"
HEADERS = {
    "hosp/patients": "subject_id gender anchor_age anchor_year anchor_year_group dod",
    "hosp/admissions": "subject_id hadm_id admittime dischtime deathtime admission_type hospital_expire_flag",
    "hosp/diagnoses_icd": "subject_id hadm_id seq_num icd_code icd_version",
    "hosp/procedures_icd": "subject_id hadm_id seq_num chartdate icd_code icd_version",
    "hosp/d_icd_diagnoses": "icd_code icd_version long_title",
    "hosp/labevents": """labevent_id subject_id hadm_id specimen_id itemid order_provider_id charttime storetime value
        valuenum valueuom ref_range_lower ref_range_upper flag priority comments""",
    "hosp/omr": "subject_id chartdate seq_num result_name result_value",
    "hosp/emar": "subject_id hadm_id emar_id charttime medication event_txt scheduletime storetime",
    "icu/icustays": "subject_id hadm_id stay_id first_careunit last_careunit intime outtime los",
    "icu/d_items": "itemid label abbreviation linksto category unitname param_type lownormalvalue highnormalvalue",
    "icu/chartevents": """subject_id hadm_id stay_id caregiver_id charttime storetime itemid value valuenum valueuom
        warning""",
    "icu/inputevents": "subject_id hadm_id stay_id starttime endtime storetime itemid amount amountuom rate rateuom",
    "icu/procedureevents": "subject_id hadm_id stay_id starttime endtime storetime itemid value valueuom",
    "note/discharge": _NOTE,
    "note/radiology": _NOTE,
    "cxr/mimic-cxr-2.0.0-metadata": "dicom_id subject_id study_id ViewPosition Rows Columns StudyDate StudyTime",
}
STAY = {"admittime": "2150-03-01 08:00:00", "dischtime": "2150-03-09 15:00:00", "hospital_expire_flag": 0}
CHARTED = {"charttime": "2150-03-02 10:00:00", "storetime": "2150-03-02 11:30:00"}
DISCHARGE, STORED = at(STAY["dischtime"]), at(CHARTED["storetime"])


@pytest.fixture
def export(tmp_path):
    def write(dod="", **tables):
        person = {"gender": "F", "anchor_age": 60, "anchor_year": 2150, "dod": dod}
        tables = {"patients": [person], "admissions": [STAY], **tables}
        for path, header in HEADERS.items():
            ids = {name: value for name, value in {"subject_id": 10000032, "hadm_id": 2}.items() if name in header}
            if rows := tables.get(path.split("/")[1].split("-")[-1]):
                write_table(tmp_path / "mimic" / f"{path}.csv.gz", header, [ids | row for row in rows])
        return tmp_path / "mimic"

    return write


def test_a_patient_and_their_stays(export):
    unit = {"first_careunit": "MICU", "intime": "2150-03-01 09:00:00", "outtime": "2150-03-04 09:00:00"}
    sites = Sites("mimic-iv", export(icustays=[unit]), site_by="first_careunit")
    assert sites.events.select("site", "subject_id", "code", "time").rows() == [
        ("MICU", 10000032, code, time)
        for code, time in [
            ("GENDER//F", None),
            ("MEDS_BIRTH", at("2090-01-01")),
            ("HOSPITAL_ADMISSION", at(STAY["admittime"])),
            ("ICU_ADMISSION", at(unit["intime"])),
            ("ICU_DISCHARGE", at(unit["outtime"])),
            ("HOSPITAL_DISCHARGE", DISCHARGE),
            ("DEATH_FOLLOW_UP_END", DISCHARGE.replace(year=2151)),
        ]
    ]


@pytest.mark.parametrize(
    ("dischtime", "deathtime", "flag"),
    [("00:00:00", "22:20:00", 1), ("00:01:00", "23:08:00", 1), ("15:00:00", None, 1), ("15:00:00", None, 0)],
)
def test_hospital_deaths_are_those_flagged(export, dischtime, deathtime, flag):
    times = {"dischtime": f"2150-03-09 {dischtime}", "deathtime": deathtime and f"2150-03-09 {deathtime}"}
    sites = Sites("mimic-iv", export("2150-03-09", admissions=[STAY | times | {"hospital_expire_flag": flag}]))
    assert sites.died_in_hospital() == [bool(flag)]
    assert len(sites.of("MEDS_DEATH")) == 1


def test_billing_codes_are_known_at_discharge(export):
    diagnoses = [{"icd_code": "0389", "icd_version": 9}, {"icd_code": "I509", "icd_version": 10}]
    tables = {
        "diagnoses_icd": [*diagnoses, {**diagnoses[0], "hadm_id": 3}],
        "d_icd_diagnoses": [{**diagnoses[0], "long_title": "Septicemia"}],
        "procedures_icd": [{"chartdate": "2150-03-01", "icd_code": "5A1955Z", "icd_version": 10}],
    }
    sites = Sites("mimic-iv", export(**tables))
    assert sites.of("ICD9CM/0389") == sites.of("ICD10CM/I509") == sites.of("ICD10PCS/5A1955Z") == [DISCHARGE]
    assert sites.about("ICD9CM/0389")[0] == "Septicemia"
    assert sites.left_out == {"rows of diagnoses_icd with no time": 1}


def test_chartevents(export):
    charted = [(223761, "98.5", 98.5, "°F"), (223835, "40", 40, ""), (220048, "SR (Sinus Rhythm)", "", "")]
    charted += [(220739, "To Speech", 3, ""), (223900, "Confused", 4, ""), (223901, "Obeys Commands", 6, "")]
    rows = [CHARTED | dict(zip(("itemid", "value", "valuenum", "valueuom"), row, strict=True)) for row in charted]
    rows.append({"itemid": 220045, "valuenum": 80, "charttime": "2150-03-02 12:00:00", "storetime": STORED})
    sites = Sites("mimic-iv", export(chartevents=rows, d_items=[{"itemid": 223761, "label": "Temperature Fahrenheit"}]))
    assert sites.of("MIMIC/223761", "time", "numeric_value", "unit") == [(STORED, 98.5, "°F")]
    assert sites.about("MIMIC/223761") == ("Temperature Fahrenheit", ["LOINC/8310-5"])
    assert sites.of("MIMIC/223835", "numeric_value", "unit") == [(40, "%")]
    assert sites.of("MIMIC/220048", "text_value") == ["SR (Sinus Rhythm)"]
    assert sites.of("MIMIC/220045") == [at("2150-03-02 12:00")]
    assert sites.of("LOINC/9269-2", "time", "numeric_value") == [(STORED, 13)]


def test_only_arterial_gases_get_arterial_codes(export):
    rows = [{"specimen_id": 1, "itemid": 50821, "valuenum": 95}, {"specimen_id": 2, "itemid": 50821, "valuenum": 40}]
    rows += [{"specimen_id": 1, "itemid": 52033, "value": "ART."}, {"specimen_id": 2, "itemid": 52033, "value": "VEN."}]
    rows += [
        {"specimen_id": 3, "itemid": 51003, "value": "<0.25"},
        {"itemid": 51487, "value": "___", "comments": "NEG."},
    ]
    sites = Sites("mimic-iv", export(labevents=[CHARTED | row for row in rows]))
    assert sites.of("MIMIC/50821//arterial", "time", "numeric_value") == [(STORED, 95)]
    assert sites.about("MIMIC/50821//arterial")[1] == ["LOINC/2703-7"]
    assert sites.about("MIMIC/50821")[1] is None
    assert sites.of("MIMIC/51003", "numeric_value") == [0.25]
    assert sites.of("MIMIC/51487", "text_value") == ["NEG."]


def test_how_long_a_treatment_lasts_is_not_known_at_its_start(export):
    span = {"starttime": "2150-03-02 10:00:00", "endtime": "2150-03-06 10:00:00"}
    inputs = [{"itemid": 221906, "amount": 9, "rate": 0.5, "rateuom": "mcg/kg/min"}, {"itemid": 225158, "amount": 500}]
    ventilation = [span | {"itemid": 225792, "value": 5760}]
    given = [CHARTED | {"medication": "Heparin", "event_txt": event} for event in ("Administered", "Not Given")]
    sites = Sites(
        "mimic-iv", export(inputevents=[span | row for row in inputs], procedureevents=ventilation, emar=given)
    )
    assert sites.of("MIMIC/221906", "time", "numeric_value", "unit") == [(at(span["starttime"]), 0.5, "mcg/kg/min")]
    assert sites.of("MIMIC/225158", "time", "numeric_value") == [(at(span["endtime"]), 500)]
    assert sites.of("MIMIC/225792", "time", "numeric_value") == [(at(span["starttime"]), None)]
    assert sites.of("MIMIC//administration//heparin") == [STORED]
    assert sites.left_out == {"rows of emar that record no dose given": 1}


def test_outpatient_readings_are_known_when_their_day_ends(export):
    rows = [{"chartdate": "2150-01-05", "result_name": "Blood Pressure", "result_value": "120/75"}]
    sites = Sites("mimic-iv", export(omr=rows))
    assert sites.of("MIMIC//omr//Blood Pressure//systolic", "time", "numeric_value") == [
        (at("2150-01-05 23:59:59"), 120)
    ]
    assert sites.of("MIMIC//omr//Blood Pressure//diastolic", "numeric_value", "unit") == [(75, "mm[Hg]")]


def test_notes_and_radiographs(export):
    words = 'Name: ___\n\n"Stable", going home.'
    film = {
        "dicom_id": "02aa-1f",
        "study_id": 50414267,
        "ViewPosition": "PA",
        "StudyDate": 21500302,
        "StudyTime": 80556.875,
    }
    summary = {"charttime": "2150-03-09 00:00:00", "storetime": "2150-03-09 11:00:00", "text": words}
    folder = export(discharge=[summary], radiology=[CHARTED | {"text": "Clear."}], metadata=[film])
    sites = Sites("mimic-iv", folder)
    assert sites.of("NOTE//discharge", "time", "text_value") == [(DISCHARGE, words)]
    assert sites.of("NOTE//radiology") == [STORED]
    path = "images/cxr/files/p10/p10000032/s50414267/02aa-1f.jpg"
    assert sites.of("IMAGE//chest_xray//PA", "time", "text_value") == [(at("2150-03-02 08:05:56"), path)]

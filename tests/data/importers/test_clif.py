import polars as pl
import pytest

from clinmm.data.importers.clif import items
from clinmm.data.mapping.concepts import concept_of
from clinmm.data.mapping.units import conversion
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study
from tests.data.importers.exports import Sites, at, write_table

STAY = {
    "patient_id": "1",
    "admission_dttm": "2024-03-01 08:10",
    "discharge_dttm": "2024-03-09 20:15",
    "age_at_admission": 60,
    "discharge_category": "Home",
}
ADMISSION, DISCHARGE = at(STAY["admission_dttm"]), at(STAY["discharge_dttm"])
NOON = "2024-03-02 12:30"


@pytest.fixture
def export(tmp_path):
    """Writes CSV tables. Times are given in UTC, and rows belong to hospitalization `a` unless they name another."""

    def write(death="", **tables):
        person = {"patient_id": "1", "sex_category": "Female", "birth_date": "", "death_dttm": death}
        for name, rows in {"patient": [person], "hospitalization": [STAY], **tables}.items():
            rows = [
                {key: f"{cell}:00+00:00" if "dttm" in key and len(cell) == 16 else cell for key, cell in row.items()}
                for row in rows
            ]
            rows = rows if name in ("patient", "code_status") else [{"hospitalization_id": "a"} | row for row in rows]
            header = " ".join(dict.fromkeys(key for row in rows for key in row))
            write_table(tmp_path / "clif" / f"clif_{name}.csv", header, rows)
        return tmp_path / "clif"

    return write


def moves(*rows, **more):
    """Rows of adt in March 2024, from each `place day-and-hour day-and-hour`."""

    def time(text):
        return "" if text == "-" else f"2024-03-{text.replace('h', ' ')}:10"

    return [
        {"location_category": place, "in_dttm": time(start), "out_dttm": time(end), **more}
        for place, start, end in (row.rsplit(" ", 2) for row in rows)
    ]


def test_a_patient_and_a_stay_need_only_two_tables(export):
    sites = Sites("clif", export())
    assert sites.events.select("code", "time").rows() == [
        ("GENDER//F", None),
        ("MEDS_BIRTH", at("1964-03-01 08:10")),
        ("HOSPITAL_ADMISSION", ADMISSION),
        ("HOSPITAL_DISCHARGE", DISCHARGE),
    ]
    assert "lacks these tables: clif_adt, clif_vitals, clif_labs" in sites.remarks


@pytest.mark.parametrize("born", ["1950-06-07", "1950-06-07 00:00:00"])
def test_a_birth_date_needs_no_zone_and_comes_before_the_age(export, born):
    person = {"patient_id": "1", "sex_category": "MALE", "birth_date": born, "race_category": "Asian"}
    sites = Sites("clif", export(patient=[person]))
    assert sites.of("MEDS_BIRTH") == [at("1950-06-07")]
    assert sites.of("GENDER//M") == sites.of("RACE//ASIAN") == [None]


def test_race_and_ethnicity_are_spelled_as_from_omop(export):
    answers = {"1": ("Black or African American", "Non-Hispanic"), "2": ("Unknown", "Unknown")}
    people = [
        {"patient_id": who, "sex_category": "Male", "race_category": race, "ethnicity_category": ethnicity}
        for who, (race, ethnicity) in answers.items()
    ]
    codes = Sites("clif", export(patient=people)).events["code"]
    found = sorted(code for code in codes if code.startswith(("RACE", "ETHNICITY")))
    assert found == ["ETHNICITY//NON-HISPANIC", "RACE//BLACK OR AFRICAN AMERICAN"]


@pytest.mark.parametrize(
    ("rows", "spans"),
    [
        (["ICU 01h09 02h09", "icu 02h09 04h09", "ward 04h09 09h20"], [("01 09", "04 09")]),
        (["icu 01h09 02h09", "Procedural 02h09 02h15", "icu 02h15 04h09"], [("01 09", "04 09")]),
        (["icu 01h09 02h09", "icu 02h10 04h09"], [("01 09", "04 09")]),
        (["icu 01h09 02h09", "procedural 02h09 02h15", "ward 02h15 04h09"], [("01 09", "02 09")]),
        (["icu 01h09 02h09", "stepdown 02h09 02h15", "icu 02h15 04h09"], [("01 09", "02 09"), ("02 15", "04 09")]),
        (["icu 01h09 02h09", "icu 05h09 06h09"], [("01 09", "02 09"), ("05 09", "06 09")]),
        (["ward 03h09 09h20", "Medical ICU 01h09 -", "Medical ICU 01h09 -"], [("01 09", "03 09")]),
        (["ICU step-down 01h09 02h09"], []),
    ],
)
def test_a_stay_in_intensive_care_lasts_until_a_move_to_another_bed(export, rows, spans):
    expected = [tuple(at(f"2024-03-{end}:10") for end in span) for span in spans]
    assert Sites("clif", export(adt=moves(*rows))).spans("ICU") == expected


def test_other_places(export):
    sites = Sites("clif", export(adt=moves("ed 01h05 01h09", "L&D 01h09 02h09", "Unit 7 02h09 03h09", "icu 03h09 -")))
    assert sites.spans("EMERGENCY") == [(at("2024-03-01 05:10"), at("2024-03-01 09:10"))]
    assert sites.of("CLIF//adt//l_d") == [at("2024-03-01 09:10")]
    assert sites.of("UNIT//unit_7") + sites.of("UNIT_END//unit_7") == [at("2024-03-02 09:10"), at("2024-03-03 09:10")]
    assert sites.of("ICU_DISCHARGE") == [DISCHARGE]


@pytest.mark.parametrize(
    ("stay", "death", "died", "time"),
    [
        ({"discharge_category": "EXPIRED"}, "", True, DISCHARGE),
        ({"discharge_category": "Expired"}, "2024-03-09 14:00", True, at("2024-03-09 14:00")),
        ({"discharge_category": "Expired"}, "2024-03-09 22:40", True, at("2024-03-09 22:40")),
        ({"discharge_category": "Expired"}, "2024-03-09", True, DISCHARGE),
        ({"discharge_category": "Expired"}, "2024-03-09 06:00", True, DISCHARGE),  # Midnight in Chicago.
        ({"discharge_category": "Expired", "discharge_dttm": ""}, "2024-03-05 10:20", True, at("2024-03-05 10:20")),
        ({"discharge_category": "Missing"}, "2024-03-09 06:00", True, DISCHARGE),
        ({"discharge_category": "Other", "discharge_name": "Deceased - autopsy"}, "", True, DISCHARGE),
        ({"discharge_category": "Hospice"}, "2024-03-09 06:00", False, at("2024-03-10 05:59:59")),
        ({"discharge_category": "Hospice"}, "2024-03-09", False, at("2024-03-09 23:59:59")),
        ({"discharge_category": "Home"}, "2024-05-01 06:00", False, at("2024-05-01 06:00")),
        ({"discharge_category": "Missing"}, "", False, None),
        ({"discharge_category": "Still Admitted"}, "", None, None),
    ],
)
def test_deaths(export, stay, death, died, time):
    sites = Sites("clif", export(death, hospitalization=[STAY | stay]))
    assert (sites.died_in_hospital(), sites.of("MEDS_DEATH")) == ([died], [time] if time else [])


def test_a_stay_that_goes_on_at_another_hospital_is_one_stay(export):
    first = STAY | {"hospitalization_joined_id": "j", "discharge_category": "Acute Care Hospital"}
    second = first | {"hospitalization_id": "b", "admission_dttm": "2024-03-09 22:10", "discharge_category": "Expired"}
    adt = moves("icu 01h09 09h20", hospital_id="north") + moves("icu 09h22 -", hospital_id="x", hospitalization_id="b")
    folder = export(
        hospitalization=[first, second | {"discharge_dttm": "2024-03-12 12:30"}],
        adt=adt,
        hospital_diagnosis=[{"diagnosis_code": "i50.9", "diagnosis_code_format": "ICD-10-CM", "poa_present": 1}],
    )
    sites, end = Sites("clif", folder, site_by="hospital_id"), at("2024-03-12 12:30")
    assert sites.spans("HOSPITAL") == [(ADMISSION, end)]
    assert sites.died_in_hospital("ICU_ADMISSION") == [True]
    assert sites.of("ICD10CM/I509", "site", "time") == [("north", end)]


def test_each_hospital_is_a_site(export):
    folder = export(
        patient=[{"patient_id": id, "sex_category": "Male"} for id in "123"],
        hospitalization=[STAY | {"patient_id": id, "hospitalization_id": id} for id in "123"],
        adt=moves("ward 01h09 02h09", hospitalization_id="1", hospital_id="A", location_type="")
        + moves("icu 01h09 02h09", hospitalization_id="2", hospital_id="B", location_type="burn_icu"),
    )
    assert "2 hospitals. --site-by hospital_id" in Sites("clif", folder).remarks
    assert Sites("clif", folder, site_by="hospital_id").of("GENDER//M", "site") == ["A", "B", "_no-site"]
    assert Sites("clif", folder, site_by="location_type").result.patients == {"burn_icu": 1, "_no-site": 2}


def test_results_count_from_their_report_in_their_own_unit_or_the_dictionarys(export):
    lab = {"lab_collect_dttm": "2024-03-02 11:10", "lab_result_dttm": NOON, "lab_category": "Creatinine"}
    rows = [
        lab | {"lab_value_numeric": 1, "lab_specimen_category": "blood/plasma/serum"},
        lab | {"lab_value": "<2", "reference_unit": "umol/L"},
        lab | {"lab_value_numeric": 90, "lab_specimen_category": "urine"},
        lab | {"lab_value_numeric": 7.25, "lab_category": "pH arterial", "reference_unit": "(no units)"},
        lab | {"lab_value_numeric": 3, "reference_unit": "mg_dL"},
        lab | {"lab_category": ""},
        lab | {"hospitalization_id": "z"},
    ]
    sites = Sites("clif", export(labs=rows))
    found = sites.of("CLIF//labs//creatinine", "time", "numeric_value", "unit")
    assert found == [(at(NOON), 1, "mg/dL"), (at(NOON), 2, "umol/L"), (at(NOON), 3, "mg/dL")]
    assert sites.of("CLIF//labs//ph_arterial", "unit") == ["[pH]"]
    assert sites.about("CLIF//labs//creatinine")[1] == ["LOINC/2160-0"]
    assert sites.about("CLIF//labs//creatinine_in_urine")[1] is None
    assert sites.left_out == {"rows of clif_labs with no code": 1, "rows of clif_labs of an unlisted patient": 1}


def test_every_unit_converts_to_that_of_the_built_in_study():
    known = dict(items._CODES.values())
    features = {name: each for name, each in load_study("icu-mortality").features.items() if each.codes[0] in known}
    factors = {
        name: conversion(known[each.codes[0]], each.unit, concept_of(name, each)).factor
        for name, each in features.items()
        if each.unit
    }
    assert len(factors) == 38
    assert {name: factor for name, factor in factors.items() if factor != 1} == {"troponin_i": 1e-3, "troponin_t": 1e-3}


def test_devices_drugs_scores_and_the_rest(export):
    dose = {"admin_dttm": NOON, "med_category": "norepinephrine", "med_dose": 4, "med_dose_unit": "mcg/min"}
    scores = [(NOON, "gcs_eye", 3), (NOON, "gcs_verbal", 4), (NOON, "GCS_motor", 5)]
    scores += [("2024-03-03 12:30", name, score) for _, name, score in [*scores, ("", "gcs_total", 12)]]
    folder = export(
        respiratory_support=[
            {"recorded_dttm": NOON, "device_category": "IMV", "fio2_set": 0.5, "tracheostomy": "True"},
            {"recorded_dttm": NOON, "device_category": "High Flow NC", "fio2_set": 60, "tracheostomy": "1.0"},
        ],
        medication_admin_continuous=[
            dose | {"mar_action_category": "start", "mar_action_group": "administered"},
            dose | {"mar_action_category": "stop", "mar_action_group": "not_administered"},
        ],
        medication_admin_intermittent=[dose | {"mar_action_category": "Not Given"}],
        patient_assessments=[
            *({"recorded_dttm": t, "assessment_category": name, "numerical_value": n} for t, name, n in scores),
            {"recorded_dttm": NOON, "assessment_category": "cam_total", "categorical_value": "Positive"},
        ],
        code_status=[{"patient_id": "1", "start_dttm": NOON, "code_status_category": "DNR/DNI"}],
        microbiology_culture=[{"result_dttm": NOON, "fluid_category": "blood_buffy", "organism_category": "no_growth"}],
        ecmo_mcs=[{"recorded_dttm": NOON, "fdO2": 1}],
        patient_procedures=[{"procedure_code": "00670", "procedure_code_format": "CPT", "procedure_billed_dttm": NOON}],
    )
    sites = Sites("clif", folder)
    assert sites.about("CLIF//respiratory_support//device_category//imv")[1] == ["SNOMED/40617009"]
    assert sites.of("CLIF//respiratory_support//fio2_set", "numeric_value", "unit") == [(0.5, "1"), (60, "%")]
    assert len(sites.of("CLIF//respiratory_support//tracheostomy//1")) == 2
    assert sites.of("CLIF//medication_admin_continuous//norepinephrine", "numeric_value") == [0, 4]
    assert sites.left_out == {"rows of clif_medication_admin_intermittent that record no dose given": 1}
    assert sites.of("LOINC/9269-2", "time", "numeric_value") == [(at(NOON), 12)]
    assert sites.of("CPT4/00670") == [DISCHARGE]
    for code in (
        "patient_assessments//cam_total//positive",
        "code_status//dnr_dni",
        "microbiology_culture//blood_buffy//no_growth",
        "ecmo_mcs//fdo2",
    ):
        assert sites.of(f"CLIF//{code}") == [at(NOON)]


def test_parquet_in_any_zone_gives_the_events_of_csv(export, tmp_path):
    vitals = [{"recorded_dttm": "2024-03-03 00:00", "vital_category": "temp_c", "vital_value": 37.5}, {}]
    vitals[1] = vitals[0] | {"recorded_dttm": NOON}
    folder = export("2024-03-09 06:00", adt=moves("icu 01h09 02h09"), vitals=vitals)
    expected = Sites("clif", folder)
    assert expected.of("CLIF//vitals//temp_c") == [at(NOON), at("2024-03-03")]
    for file in list(folder.iterdir()):
        times = pl.col("^.*_dttm$").str.to_datetime("%F %T%:z").dt.convert_time_zone("America/Chicago")
        pl.read_csv(file).with_columns(times).write_parquet(file.with_suffix(".parquet"))
        file.unlink()
    assert Sites("clif", folder).events.equals(expected.events)


def test_times_with_and_without_a_zone_need_the_zone(export):
    folder = export(vitals=[{"recorded_dttm": "2024-03-02 06:30:00", "vital_category": "map", "vital_value": 70}])
    with pytest.raises(ClinmmError, match="--time-zone"):
        Sites("clif", folder)
    sites = Sites("clif", folder, time_zone="America/Chicago")
    assert sites.of("CLIF//vitals//map") + sites.of("HOSPITAL_ADMISSION") == [
        at("2024-03-02 06:30"),
        at("2024-03-01 02:10"),
    ]


def test_parquet_with_and_without_a_zone_needs_it_too(export):
    folder = export()
    row = {"hospitalization_id": "a", "recorded_dttm": at(NOON), "vital_category": "map", "vital_value": 70}
    pl.DataFrame([row]).write_parquet(folder / "clif_vitals.parquet")
    with pytest.raises(ClinmmError, match="--time-zone"):
        Sites("clif", folder)

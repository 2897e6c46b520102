import errno
import gzip
import shutil
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from clinmm.check import check_sites
from clinmm.data.codes import matches
from clinmm.data.importers import image_files
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study
from tests.data.importers.exports import Sites, at, case, write_table
from tests.support import succeed

HEADERS = {
    "person": """person_id gender_concept_id year_of_birth month_of_birth day_of_birth birth_datetime race_concept_id
        ethnicity_concept_id location_id provider_id care_site_id person_source_value gender_source_value
        race_source_value""",
    "cohort": "cohort_definition_id subject_id cohort_start_date cohort_end_date",
    "cohort_definition": "cohort_definition_id cohort_definition_name",
    "visit_occurrence": """visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime
        visit_end_date visit_end_datetime visit_type_concept_id provider_id care_site_id discharged_to_concept_id
        visit_source_value discharged_to_source_value""",
    "visit_detail": """visit_detail_id person_id visit_detail_concept_id visit_detail_start_date
        visit_detail_start_datetime visit_detail_end_date visit_detail_end_datetime visit_detail_type_concept_id
        care_site_id discharged_to_concept_id visit_occurrence_id""",
    "condition_occurrence": """condition_occurrence_id person_id condition_concept_id condition_start_date
        condition_start_datetime condition_end_date condition_type_concept_id visit_occurrence_id
        condition_source_value condition_source_concept_id""",
    "measurement": """measurement_id person_id measurement_concept_id measurement_date measurement_datetime
        measurement_time measurement_type_concept_id operator_concept_id value_as_number value_as_concept_id
        unit_concept_id visit_occurrence_id measurement_source_value measurement_source_concept_id unit_source_value
        value_source_value""",
    "observation": """observation_id person_id observation_concept_id observation_date observation_datetime
        value_as_number value_as_string visit_occurrence_id observation_source_value observation_source_concept_id""",
    "drug_exposure": """drug_exposure_id person_id drug_concept_id drug_exposure_start_date drug_exposure_start_datetime
        drug_exposure_end_date quantity visit_occurrence_id drug_source_value drug_source_concept_id""",
    "observation_period": "person_id observation_period_start_date observation_period_end_date",
    "death": "person_id death_date death_datetime death_type_concept_id cause_concept_id",
    "note": "note_id person_id note_date note_datetime note_class_concept_id note_title note_text visit_occurrence_id",
    "image_occurrence": "image_occurrence_id person_id wadors_uri local_path image_occurrence_date modality_concept_id",
    "care_site": "care_site_id care_site_name place_of_service_concept_id location_id",
    "concept_ancestor": "ancestor_concept_id descendant_concept_id",
    "location": "location_id address_1 city state zip",
}
CONCEPTS = [
    (3016723, "Creatinine [Mass/volume] in Serum or Plasma", "LOINC", "2160-0"),
    (11, '"Rum fits', "SNOMED", "308742005"),
    (8840, "milligram per deciliter", "UCUM", "mg/dL"),
    (316139, "Heart failure", "SNOMED", "84114007"),
    (12, "Heart failure, unspecified", "ICD10CM", "I50.9"),
    (13, "Herzinsuffizienz", "ICD10GM", "I50.13"),
    (14, "Not for resuscitation", "SNOMED", "304253006"),
    (15, "Do not resuscitate", "ICD10CM", "Z66"),
    (16, "heparin", "RxNorm", "5224"),
    (17, "Discharge summary", "LOINC", "18842-5"),
    (18, "Negative", "SNOMED", "260385009"),
    (19, "Māori", "Local", "21"),
    (20, "mmol/L", "SNOMED", "258813002"),
]
DISCHARGE = at("2020-03-09 15:00")


def visit(start="2020-03-01 08:00", end="2020-03-09 15:00", concept=9201, stem="visit", **more):
    times = {f"{stem}_{edge}_date": time[:10] for edge, time in (("start", start), ("end", end))}
    clocks = {f"{stem}_{edge}_datetime": time for edge, time in (("start", start), ("end", end)) if len(time) > 10}
    return {"visit_occurrence_id": 5, f"{stem}_concept_id": concept, **times, **clocks, **more}


def creatinine(**more):
    return {"measurement_concept_id": 3016723, "measurement_date": "2020-03-02", "value_as_number": 1.5, **more}


@pytest.fixture
def export(tmp_path):
    def write(name="omop", version="5.4", **tables):
        tables = {
            "person": [{"gender_concept_id": 8532, "year_of_birth": 1950}],
            "visit_occurrence": [visit()],
            **tables,
        }
        for table, rows in tables.items():
            path, own = (
                tmp_path / name / f"{table.upper()}.csv",
                {"person_id": 1} if "person_id" in HEADERS[table] else {},
            )
            write_table(path, HEADERS[table], [own | row for row in rows])
            if version == "5.3":
                path.write_text(path.read_text().replace("discharged_to", "discharge_to"))
        lines = [("concept_id", "concept_name", "vocabulary_id", "concept_code"), *CONCEPTS]
        (tmp_path / name / "CONCEPT.csv").write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
        return tmp_path / name

    return write


def test_measurements(export):
    rows = [
        creatinine(measurement_datetime="2020-03-02 06:00:00", unit_concept_id=8840, unit_source_value="MG"),
        creatinine(measurement_time="7:30", unit_concept_id=0, unit_source_value="umol/l"),
        creatinine(measurement_datetime="2020-03-02 00:00:00", value_as_number="", value_as_concept_id=18),
        creatinine(measurement_concept_id=0, measurement_source_value="KREA"),
        creatinine(measurement_concept_id=0),
        creatinine(person_id=2),
    ]
    sites = Sites("omop", export(measurement=rows))
    assert sites.of("LOINC/2160-0", "time", "numeric_value", "unit", "text_value") == [
        (at("2020-03-02 06:00"), 1.5, "mg/dL", None),
        (at("2020-03-02 07:30"), 1.5, "umol/l", None),
        (at("2020-03-02 23:59:59"), None, None, "Negative"),
    ]
    assert sites.about("LOINC/2160-0")[0] == CONCEPTS[0][1]
    assert sites.of("OMOP//measurement//KREA", "numeric_value") == [1.5]
    assert sites.left_out == {"rows of measurement of an unlisted patient": 1, "rows of measurement with no code": 1}


def test_midnight_is_a_date_in_any_zone(export):
    rows = [creatinine(measurement_datetime=f"2020-03-02 {clock}+01") for clock in ("00:00:00", "01:00:00")]
    sites = Sites("omop", export(measurement=rows, visit_occurrence=[]))
    assert sites.of("LOINC/2160-0") == [at("2020-03-02 00:00"), at("2020-03-02 22:59:59")]


@pytest.mark.parametrize(
    ("row", "known"),
    [
        ({"condition_start_date": "2020-03-01", "visit_occurrence_id": 5}, DISCHARGE),
        ({"condition_start_date": "2020-02-10", "visit_occurrence_id": "5.0"}, DISCHARGE),
        ({"condition_start_date": "2020-03-01"}, DISCHARGE),
        ({"condition_start_date": "2020-02-10"}, at("2020-02-10 23:59:59")),
        ({"condition_start_date": "2020-03-01", "condition_type_concept_id": 32840}, at("2020-03-01 23:59:59")),
    ],
)
def test_diagnoses_of_a_stay_are_known_at_discharge(export, row, known):
    codes = {"condition_concept_id": 316139, "condition_source_concept_id": 12}
    sites = Sites("omop", export(condition_occurrence=[codes | row]))
    assert sites.of("SNOMED/84114007") == sites.of("ICD10CM/I509") == [known]


def test_icd_codes_in_other_tables_and_editions(export):
    order = {"observation_concept_id": 14, "observation_source_concept_id": 15, "observation_date": "2020-03-01"}
    german = {"condition_concept_id": 0, "condition_source_concept_id": 13, "condition_start_date": "2020-03-01"}
    drug = {"drug_concept_id": 16, "drug_exposure_start_date": "2020-03-01"}
    sites = Sites("omop", export(observation=[order], condition_occurrence=[german], drug_exposure=[drug]))
    assert sites.of("SNOMED/304253006") == sites.of("ICD10CM/Z66") == sites.of("ICD10GM/I5013") == [DISCHARGE]
    assert sites.about("ICD10GM/I5013")[1] == ["ICD10CM/I50"]
    assert sites.of("RXNORM/5224") == [at("2020-03-01 23:59:59")]


def test_visits_and_intensive_care(export):
    beds = [("2020-03-01 09:00", "2020-03-02 09:00", 32037), ("2020-03-02 09:00", "2020-03-04 09:00", 581379)]
    details = [visit(*bed, "visit_detail") for bed in [*beds, ("2020-03-04 09:00", "2020-03-09 15:00", 9201)]]
    others = [visit("2020-03-03", "2020-03-04"), visit("2020-01-07", "2020-01-07", 9202)]
    others.append(visit("2020-03-01 05:00", "2020-03-01 08:00", 9203))
    sites = Sites("omop", export(visit_occurrence=[visit(), *others], visit_detail=details))
    assert sites.of("ICU_ADMISSION") + sites.of("ICU_DISCHARGE") == [at(beds[0][0]), at(beds[1][1])]
    assert sites.of("HOSPITAL_DISCHARGE") == [DISCHARGE]
    assert sites.of("EMERGENCY_ADMISSION") == [at("2020-03-01 05:00")]
    assert sites.of("VISIT//9202") == [at("2020-01-07 23:59:59")]
    assert sites.of("MEDS_BIRTH") == [at("1950-07-01")]


@pytest.mark.parametrize("version", ["5.3", "5.4"])
@pytest.mark.parametrize(
    ("stay", "day", "label"),
    [
        (visit(), "2020-03-09", True),
        (visit(end="2020-03-09"), "2020-03-09", True),
        (visit(end="2020-03-09"), "2020-03-10", False),
        (visit(discharged_to_concept_id=4216643), None, True),
        (visit(discharged_to_concept_id=8536), "2020-03-09", False),
        (visit(visit_type_concept_id=32220), None, None),
    ],
)
def test_deaths(export, version, stay, day, label):
    folder = export(version=version, visit_occurrence=[stay], death=[{"death_date": day}] if day else [])
    assert Sites("omop", folder).died_in_hospital() == [label]


def test_intensive_care_has_several_concepts(tmp_path):
    sites = Sites("omop", case("omop-icu-concepts/in", tmp_path))
    assert sites.spans("ICU") == [(at("2021-03-01 11:00"), at("2021-03-06 10:00"))] * 3


def test_admissions_through_the_emergency_department_or_observation(tmp_path):
    sites = Sites("omop", case("omop-admitted-through-emergency/in", tmp_path))
    assert sites.spans("HOSPITAL") == [(at("2021-03-01 09:00"), at("2021-03-09 15:00"))] * 3


def test_cdm_6_has_the_death_in_person(tmp_path):
    sites = Sites("omop", case("omop-6-death-in-person/v6", tmp_path))
    assert sites.of("MEDS_DEATH") == [at("2021-03-09 15:00")]
    assert sites.died_in_hospital() == [True, False, False]


def test_a_concept_matches_its_descendants(tmp_path):
    folder = case("omop-hierarchy", tmp_path)
    sites = find_sites(Sites("omop", folder / "export").path)
    (summary,) = check_sites(load_study(str(folder / "study.toml"), []), sites)["sites"].values()
    assert [summary["features"][name]["stays"] for name in ("metformin", "heart_failure", "male")] == [3, 3, 4]


@pytest.mark.parametrize(
    ("concept", "ancestors", "unit", "is_intensive"),
    [
        (2000000001, [4148981], None, True),
        (2000000001, [9201, 32037], None, True),
        (581383, [9201, 32037], "Cardiology", False),
        (581381, [32037], None, False),
        (9201, [], "Intensivstation 2", True),
        (0, [], "Trauma SICU", True),
        (9201, [], "ICU step-down", False),
        (9202, [], "ICU", False),
    ],
)
def test_intensive_care_by_ancestor_or_by_the_name_of_the_unit(export, concept, ancestors, unit, is_intensive):
    folder = export(
        visit_detail=[visit("2020-03-02 09:00", "2020-03-04 09:00", concept, "visit_detail", care_site_id=1)],
        care_site=[{"care_site_id": 1, "care_site_name": unit}],
        concept_ancestor=[{"ancestor_concept_id": one, "descendant_concept_id": concept} for one in ancestors],
    )
    assert len(Sites("omop", folder).spans("ICU")) == is_intensive


@pytest.mark.parametrize(
    ("visits", "stays"),
    [
        ([("01 22:00", "02 06:00", 9203)], []),
        ([("01", "02", 9203)], []),
        ([("01 08:00", "09 15:00", 9203)], [("01 08:00", "09 15:00")]),
        ([("01 08:00", "03 10:00", 9203), ("03 10:30", "09 15:00", 9201)], [("03 10:30", "09 15:00")]),
        ([("01 08:00", "09 15:00", 9203), ("01 09:00", "01 15:00", 581385)], [("01 08:00", "09 15:00")]),
        ([("01 08:00", "01 15:00", 8883)], []),
        ([("01 08:00", "02 10:00", 8883)], [("01 08:00", "02 10:00")]),
        ([("01 08:00", "29 15:00", 9202)], []),
    ],
)
def test_a_visit_that_goes_on_is_a_stay_unless_it_leads_to_one(export, visits, stays):
    rows = [visit(f"2020-03-{start}", f"2020-03-{end}", concept) for start, end, concept in visits]
    expected = [tuple(at(f"2020-03-{time}") for time in stay) for stay in stays]
    assert Sites("omop", export(visit_occurrence=rows)).spans("HOSPITAL") == expected


def test_a_death_in_the_emergency_department_is_a_death(export):
    fatal = visit(end="2020-03-01 10:00", concept=9203, discharged_to_source_value="Expired")
    assert Sites("omop", export(visit_occurrence=[fatal])).of("MEDS_DEATH") == [at("2020-03-01 10:00")]


def test_another_patients_rows_change_nothing(export):
    """Not even with the same visit_occurrence_id, and with the file's only time zone."""
    diagnosis = {"condition_concept_id": 316139, "condition_start_date": "2020-01-07", "visit_occurrence_id": 5}
    tables = {"condition_occurrence": [diagnosis], "visit_occurrence": [visit("2020-01-07", "2020-01-08", 9202)]}
    tables["measurement"] = [creatinine(measurement_datetime="2020-03-02 12:00 AM")]
    alone = Sites("omop", export(**tables), time_zone="UTC").events
    tables["person"] = [{"gender_concept_id": 8532, "year_of_birth": 1950, "person_id": n} for n in (1, 2)]
    tables["visit_occurrence"].append(visit("2020-01-01 08:00+01", person_id=2))
    tables["visit_detail"] = [visit("2020-01-02 08:00", concept=32037, stem="visit_detail", person_id=2)]
    assert_frame_equal(Sites("omop", export(**tables), time_zone="UTC").events.filter(subject_id=1), alone)


def test_the_site_maps_the_kinds_of_visit_and_unit_that_are_not_known(export):
    folder = export(
        visit_occurrence=[
            visit(concept=0, visit_source_value="STAT"),
            visit("2021-01-01", "2021-01-01", 9202, visit_occurrence_id=6),
        ],
        visit_detail=[visit("2020-03-02 09:00", "2020-03-06 09:00", 9201, "visit_detail", care_site_id=1)],
        care_site=[{"care_site_id": 1, "care_site_name": "4B"}],
        death=[{"death_date": "2020-03-09"}],
    )
    sites, study = Sites("omop", folder), load_study("icu-mortality", [])
    assert sites.spans("HOSPITAL") == [(at("2020-03-01 08:00"), DISCHARGE)]  # A night on a ward shows what it was.
    (folder / "VISIT_DETAIL.csv").write_text((folder / "VISIT_DETAIL.csv").read_text().replace("9201", "0"))
    sites = Sites("omop", folder)
    assert "does not know: 1, most of all VISIT//0//STAT (1)" in sites.remarks

    def check(mapping):
        (sites.path / "omop/mapping.toml").write_text(mapping)
        report = check_sites(study, find_sites(sites.path))
        return report["sites"]["omop"]["flow"], [one for one in report["findings"] if one["topic"] == "unknown visits"]

    flow, (visits, units) = check("")
    assert flow["stays"] == 0
    assert visits["text"].endswith("no admission: 1. They are VISIT//0//STAT (1).")
    assert units["line"] == '"UNIT//0//4B" = "ICU_ADMISSION"\n"UNIT_END//0//4B" = "ICU_DISCHARGE"'
    flow, (half,) = check(f"{visits['line'].splitlines()[0]}\n{units['line']}")
    assert (half["level"], half["line"]) == ("error", '"VISIT_END//0//STAT" = "HOSPITAL_DISCHARGE"')
    flow, left = check(f"{visits['line']}\n{units['line']}")
    assert (flow["stays"], flow["outcomes"], left) == (1, 1, [])


def test_observation_periods_that_touch_or_overlap_are_one(export):
    spans = ["2019-01-01 2019-12-31", "2020-01-01 2020-06-30", "2020-05-01 2020-05-09", "2020-07-02 2020-07-02"]
    spans += ["2021-01-01 2099-12-31"]
    rows = [dict(zip(HEADERS["observation_period"].split()[1:], span.split(), strict=True)) for span in spans]
    sites = Sites("omop", export(observation_period=rows[::-1]))
    assert sites.of("OBSERVATION_PERIOD_START") == [at("2019-01-01"), at("2020-07-02"), at("2021-01-01")]
    assert sites.of("OBSERVATION_PERIOD_END") == [at("2020-06-30 23:59:59"), at("2020-07-02 23:59:59")]


def test_notes_and_images(export):
    notes = [
        {"note_class_concept_id": kind, "note_date": "2020-03-01", "note_text": "Well,\nthen."} for kind in (17, 0)
    ]
    images = [{"image_occurrence_date": "2020-03-02", "local_path": path} for path in ("films/1.png", "")]
    folder = export(note=notes, image_occurrence=images)
    sites = Sites("omop", folder)
    assert sites.of("NOTE//Discharge summary", "time", "text_value") == [(DISCHARGE, "Well,\nthen.")]
    assert sites.of("NOTE//note") == [at("2020-03-01 23:59:59")]
    assert sites.of("IMAGE//image", "text_value") == ["images/films/1.png"]
    assert sites.left_out == {"rows of image_occurrence with no local_path": 1}


@pytest.mark.parametrize("disks", ["one", "two", "two, and large images"])
def test_images_go_wherever_the_site_goes(tmp_path, monkeypatch, disks):
    folder = case("omop-image-path/export", tmp_path)
    with (folder / "image_occurrence.csv").open("a") as file:
        file.write("2,2021-03-01,pics/../b\n3,2021-03-01,/pacs/c.dcm\n4,2021-03-01,pics/lost.png\n")
    (folder / "pics").mkdir()
    (folder / "pics/a.png").write_text("a")
    (folder / "b").write_text(dicom := "b" * 128 + "DICM")
    if disks != "one":
        monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=OSError(errno.EXDEV, "Invalid cross-device link")))
        monkeypatch.setattr(image_files, "MOST_COPIED", len(dicom) + (disks == "two"))
    sites = Sites("omop", folder)
    paths = sites.of("IMAGE//image", "text_value")
    assert paths == ["images/pics/a.png", "images/b", "/pacs/c.dcm", "images/pics/lost.png"]
    assert "whose file is not there: 1." in sites.remarks
    assert ("symbolic links" in sites.remarks) == ("large" in disks)
    mounted = shutil.copytree(sites.path / "export", tmp_path / "mounted", symlinks="large" not in disks)
    shutil.rmtree(folder)
    assert [(mounted / path).read_text() for path in paths[:2]] == ["a", dicom]


def test_only_images_within_the_export_are_put_in_a_site(tmp_path):
    folder = case("omop-image-path/export", tmp_path)
    named = ["../private.txt", "../beside.png", "person.csv", "DICOMDIR", "linked.png"]
    with (folder / "image_occurrence.csv").open("a") as file:
        file.writelines(f"2,2021-03-01,{path}\n" for path in named)
    for path in ("../private.txt", "../beside.png"):
        (folder / path).write_text("private")
    (folder / "DICOMDIR").write_text(" " * 128 + "DICM")
    (folder / "linked.png").symlink_to(folder / "person.csv")
    sites = Sites("omop", folder)
    assert not (sites.path / "export/images").exists()
    assert "Images outside the source's folder: 2." in sites.remarks
    assert "were not put in the sites: 3." in sites.remarks


def test_the_vocabularys_own_units_are_converted(tmp_path):
    sites = find_sites(Sites("omop", case("omop-units/export", tmp_path)).path)
    report = check_sites(load_study("icu-mortality"), sites)
    features = report["sites"]["export"]["features"]
    assert [features[name]["stays"] for name in ("sodium", "potassium", "alt", "weight", "glasgow_coma_scale")] == [
        4
    ] * 5
    assert features["weight"]["quantiles"]["median"] == pytest.approx(77.1, abs=0.4)
    assert not [finding for finding in report["findings"] if "unit" in finding["topic"]]


def test_a_unit_of_snomed_goes_by_its_name(export):
    assert Sites("omop", export(measurement=[creatinine(unit_concept_id=20)])).of("LOINC/2160-0", "unit") == ["mmol/L"]


def test_race_and_ethnicity(export):
    rows = [(8527, 38003564, "w"), (38003579, 38003563, ""), (19, 0, ""), (0, 0, "Mixed"), (0, 0, "Declined")]
    columns = ("race_concept_id", "ethnicity_concept_id", "race_source_value")
    people = [dict(zip(columns, row, strict=True), person_id=n, year_of_birth=1950) for n, row in enumerate(rows, 1)]
    events = Sites("omop", export(person=people)).events.filter(matches(["RACE", "ETHNICITY"]))
    assert events["time"].count() == 0
    assert events.select("subject_id", "code").rows() == [
        (1, "ETHNICITY//NON-HISPANIC"),
        (1, "RACE//WHITE"),
        (2, "ETHNICITY//HISPANIC"),
        (2, "RACE//ASIAN"),
        (3, "RACE//MĀORI"),
        (4, "RACE//MIXED"),
    ]


def test_cohorts(export):
    rows = ["7 1 2020-03-01 2020-06-30", "7 1 2021-01-01 2099-12-31", "70 1 2020-04-01 2020-04-01"]
    rows += ["7 2 2020-03-01 2020-06-30"]
    cohorts = [dict(zip(HEADERS["cohort"].split(), row.split(), strict=True)) for row in rows]
    names = [{"cohort_definition_id": 7, "cohort_definition_name": "New users of metformin"}]
    sites = Sites("omop", export(cohort=cohorts, cohort_definition=names))
    assert sites.of("COHORT//7") == [at("2020-03-01 23:59:59"), at("2021-01-01 23:59:59")]
    assert sites.of("COHORT_END//7") == [at("2020-06-30 23:59:59")]
    assert sites.of("COHORT//70") == sites.of("COHORT_END//70") == [at("2020-04-01 23:59:59")]
    assert sites.about("COHORT//7")[0] == "New users of metformin"
    assert sites.left_out == {"rows of cohort of an unlisted patient": 1}


@pytest.mark.slow
def test_a_draft_takes_no_cohort_for_a_feature(export):
    day, some = "2020-02-01", range(1, 120, 2)
    folder = export(
        person=[{"person_id": n, "year_of_birth": 1950} for n in range(1, 121)],
        visit_occurrence=[visit(person_id=n, visit_occurrence_id=n) for n in range(1, 121)],
        death=[{"person_id": n, "death_date": "2020-03-09"} for n in range(1, 121, 3)],
        drug_exposure=[{"person_id": n, "drug_concept_id": 16, "drug_exposure_start_date": day} for n in some],
        cohort=[dict(zip(HEADERS["cohort"].split(), (7, n, day, day), strict=True)) for n in some],
    )
    succeed("new", "--from", Sites("omop", folder).path, "--out", folder / "study.toml")
    drafted = (folder / "study.toml").read_text()
    assert "RXNORM/5224" in drafted
    assert "COHORT" not in drafted


@pytest.mark.parametrize(
    ("column", "names"), [("care_site", {"North", "South"}), ("care_site_id", {"1", "2"}), ("state", {"KS", "MO"})]
)
def test_a_patients_site_is_that_of_their_first_visit_or_else_their_own(export, column, names):
    folder = export(
        person=[{"person_id": number, "year_of_birth": 1950, "care_site_id": 2} for number in (1, 2)],
        visit_occurrence=[visit(care_site_id=1), visit("2021-01-01", "2021-01-02", care_site_id=2)],
        care_site=[
            {"care_site_id": n, "care_site_name": name, "location_id": n} for n, name in ((1, "North"), (2, "South"))
        ],
        location=[{"location_id": 1, "state": "KS"}, {"location_id": 2, "state": "MO"}],
    )
    assert Sites("omop", folder, site_by=column).result.patients == dict.fromkeys(names, 1)


def test_a_missing_vocabulary_is_named(export):
    folder = export(measurement=[creatinine()])
    (folder / "CONCEPT.csv").unlink()
    sites = Sites("omop", folder)
    assert sites.of("OMOP/3016723", "numeric_value") == [1.5]
    assert "put the vocabulary's CONCEPT.csv with the export" in sites.remarks


def as_parquet(path):
    pl.read_csv(path, try_parse_dates=True).write_parquet(path.with_suffix(".parquet"))


def as_spark_parts(path):
    path.with_suffix("").mkdir()
    (path.with_suffix("") / "_SUCCESS").touch()
    for number, part in enumerate(pl.read_csv(path, try_parse_dates=True).iter_slices(1)):
        part = part.with_columns(pl.col(pl.Datetime).dt.replace_time_zone("UTC"))
        part.write_parquet(path.with_suffix("") / f"part-0000{number}-c000.snappy.parquet")


def as_numbered_parts(path):
    for number, part in enumerate(pl.read_csv(path).iter_slices(1)):
        part.write_csv(path.with_name(f"cdm.{path.stem}_{number:012}.csv"))


def as_european(path):
    table = pl.read_csv(path, try_parse_dates=True).rename(str.upper)
    formats = {"date_format": "%d.%m.%Y", "datetime_format": "%d.%m.%Y %H:%M", "null_value": "NULL"}
    table.write_csv(path.with_stem(path.stem.lower()), separator=";", decimal_comma=True, include_bom=True, **formats)


@pytest.mark.parametrize("save", [as_parquet, as_spark_parts, as_numbered_parts, as_european])
def test_every_way_of_saving_gives_the_same_events(export, save):
    rows = [creatinine(measurement_datetime=f"2020-03-02 {hour}:00:00", unit_concept_id=8840) for hour in ("00", "06")]
    folder = export(measurement=rows, death=[{"death_date": "2020-03-09"}])
    expected = Sites("omop", folder).events
    for path in [path for path in folder.iterdir() if path.stem != "CONCEPT"]:
        save(path)
        path.unlink()
    assert_frame_equal(Sites("omop", folder).events, expected)


def test_no_table_is_read_twice(export):
    folder = export(measurement=[creatinine()])
    (folder / "MEASUREMENT.csv.gz").write_bytes(gzip.compress((folder / "MEASUREMENT.csv").read_bytes()))
    assert len(Sites("omop", folder, folder / "MEASUREMENT.csv").of("LOINC/2160-0")) == 1
    as_parquet(folder / "MEASUREMENT.csv")
    with pytest.raises(ClinmmError, match="are both the table measurement"):
        Sites("omop", folder)


def test_two_hospitals_exports_are_never_mixed(export):
    folders = export("north"), export("south", person=[{"gender_concept_id": 8507, "year_of_birth": 1980}])
    with pytest.raises(ClinmmError, match="add --site-by file"):
        Sites("omop", *folders)
    assert Sites("omop", *folders, site_by="file", ids="per-site").result.patients == {"north": 1, "south": 1}


def test_faults_name_their_cause(export):
    with pytest.raises(ClinmmError, match="person_id 1 has two rows that differ"):
        Sites("omop", export(person=[{"year_of_birth": 1950}, {"year_of_birth": 1960}]))
    folder = export(measurement=[creatinine(measurement_date="soon")])
    with pytest.raises(ClinmmError, match=r"MEASUREMENT.csv, row 2, column measurement_date: 'soon' is not a date"):
        Sites("omop", folder)
    shutil.move(folder / "PERSON.csv", folder / "people.csv")
    with pytest.raises(ClinmmError, match="has no table person"):
        Sites("omop", folder)

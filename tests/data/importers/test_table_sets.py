"""A table of patients with others beside it, and tables whose start has to be found."""

import random
from datetime import datetime, timedelta

import polars as pl
import pytest

import clinmm
from clinmm.data.importers.recipe import earlier_recipe
from clinmm.runtime.errors import ClinmmError
from tests.data.importers.as_user import advice, drafted, events, imported, labels, refused, seen
from tests.data.importers.exports import case

OPTIONS = "--label died --site-by site"
PATIENTS = "patient_id,site,age,died\n1,a,70,0\n2,b,81,1\n3,b,50,0\n"
ADMITTED = "patient_id,site,admission_date,died\n1,a,2022-01-01 09:00,0\n2,b,2022-01-03 08:00,1\n"
LABS = """\
patient_id,time,code,value
1,2022-01-01 08:00,urea,1
1,2022-01-02 08:00,urea,2
1,2022-01-03 08:00,urea,3
2,2022-01-03 09:00,urea,4
9,2022-01-03 09:00,urea,5
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "sites"


@pytest.fixture
def files(tmp_path):
    def write(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.csv").write_text(text)
        return [tmp_path / f"{name}.csv" for name in texts]

    return write


def test_a_patient_table_with_a_lab_table(tmp_path, out):
    imported(folder := case("wide-plus-long", tmp_path), OPTIONS, out)
    assert seen(out, 1) == [("age", 70), ("creatinine", pytest.approx(1.1))]
    assert seen(out, 2) == [("age", 81), ("creatinine", pytest.approx(2.9))]
    assert labels(out)["boolean_value"].to_list() == [False, True]
    imported(folder, "--label died --exclude site", one := tmp_path / "one")
    assert set(drafted(one)[0].features) == {"age", "creatinine"}


def test_sites_that_number_their_own_patients_keep_their_labels_and_dates(files, out):
    patients = "patient_id,site,dob,admission_date,died\n1,a,1950-01-01,2022-01-02,0\n1,b,1950-01-01,2022-01-02,1\n"
    labs = "patient_id,site,time,code,value\n1,a,2022-01-01,urea,1\n1,b,2022-01-01,urea,2\n"
    for paths in (files(patients=patients), files(patients=patients, labs=labs)):
        assert "no site" not in imported(paths, f"{OPTIONS} --ids per-site --overwrite --new-recipe", out)
        assert labels(out / "a")["boolean_value"].to_list() == [False]
        assert seen(out / "b", labels(out / "b")["subject_id"][0]) == [("MEDS_BIRTH", None), ("urea", 2)][: len(paths)]


def test_it_asks_when_to_predict(files, out):
    paths = files(labs=LABS, patients=PATIENTS)
    after, at_last = advice(refused(paths, OPTIONS, out))
    printed = imported(paths, f"{OPTIONS} {after}", out)
    assert seen(out, 1) == [("age", 70), ("urea", 1), ("urea", 2)]
    assert labels(out)["subject_id"].to_list() == [1]
    assert "2 labels of records that end before the prediction" in printed
    assert "1 rows of labs.csv of an unlisted patient" in printed
    imported(paths, f"{at_last} --overwrite", out)
    assert [len(seen(out, patient)) for patient in (1, 2, 3)] == [4, 2, 1]


def test_a_row_with_a_time_sees_the_other_tables_up_to_then(files, out):
    paths = files(labs=LABS, patients=ADMITTED)
    imported(paths, OPTIONS, out)
    assert (seen(out, 1), seen(out, 2)) == ([("urea", 1)], [])
    imported(paths, "--predict-after 24h --overwrite", out)
    assert labels(out)["subject_id", "prediction_time"].rows() == [(1, datetime(2022, 1, 2, 9))]


@pytest.mark.parametrize("after", ["12h", "last-row"])
def test_it_reads_as_the_tables_joined_into_one_do(after, tmp_path):
    draw = random.Random(0)
    patients = pl.DataFrame({"mrn": range(40), "site": [*"ab"] * 20, "age": draw.choices(range(20, 90), k=40)})
    patients = patients.with_columns(
        sex=pl.Series(draw.choices("MF", k=40)), died=pl.Series(draw.choices([0, 1], k=40))
    )
    rows = [
        (
            mrn,
            datetime(2022, 1, 1 + mrn % 9) + timedelta(minutes=draw.randrange(1800)),
            draw.choice("xyz"),
            draw.random(),
        )
        for mrn in range(40)
        for _ in range(draw.randint(1, 8))
    ]
    labs = pl.DataFrame(rows, ["mrn", "time", "code", "value"], orient="row")
    patients.write_csv(tmp_path / "patients.csv")
    labs.write_parquet(tmp_path / "labs.parquet")
    labs.join(patients, "mrn").write_parquet(tmp_path / "one.parquet")
    options = f"{OPTIONS} --predict-after {after}"
    imported([tmp_path / "labs.parquet", tmp_path / "patients.csv"], options, apart := tmp_path / "apart")
    imported(tmp_path / "one.parquet", options, joined := tmp_path / "joined")
    assert labels(apart).equals(labels(joined))
    assert len(labels(apart)) > 10
    for patient in labels(apart)["subject_id"][:10]:
        assert seen(apart, patient) == seen(joined, patient)
    assert drafted(apart)[0].task.observe == drafted(joined)[0].task.observe


def test_tables_with_columns_of_their_own_names(files, out):
    paths = files(
        patients="id,site,dob,date_enrolled,died\n1,a,1950-01-01,2022-01-02,0\n",
        labs="id,taken,test,result\n1,2022-01-01,urea,1\n1,2022-01-03,urea,2\n",
        vitals="id,measured,pulse\n1,2022-01-02,60\n1,2022-01-03,70\n",
        history="id,smoker\n1,yes\n",
    )
    options = f"--subject id {OPTIONS}"
    for _ in range(3):
        options += " " + advice(refused(paths, options, out))[0]
    assert options.endswith("--code test --value result --time taken --time taken,measured")
    imported(paths, options, out)
    assert seen(out, 1) == [("MEDS_BIRTH", None), ("pulse", 60), ("smoker//YES", None), ("urea", 1)]


def test_several_frames_are_read_as_their_files_are(files, out):
    paths = files(labs=LABS, patients=ADMITTED)
    imported(paths, OPTIONS, out)
    frames = {path.stem: pl.read_csv(path) for path in paths}
    sites = clinmm.Sites.from_frame(frames, label="died", site="site")
    assert events(sites.path).equals(events(out))
    frames["labs"][2, "time"] = "soon"
    with pytest.raises(ClinmmError, match="The frame labs, row 2, column time: 'soon'"):
        clinmm.Sites.from_frame(frames, label="died", site="site")


def test_a_table_of_outcomes_reads_as_its_column_would(files, tmp_path):
    imported(files(one=PATIENTS), OPTIONS, one := tmp_path / "one")
    paths = files(baseline="patient_id,site,age\n1,a,70\n2,b,81\n3,b,50\n", outcomes="patient_id,died\n3,0\n2,1\n1,0\n")
    imported(paths, OPTIONS, two := tmp_path / "two")
    assert events(two).equals(events(one))
    assert labels(two).equals(labels(one))


def test_facts_of_a_patient_hold_at_every_visit(files, out):
    visits = "patient_id,visit_date,sbp,died\n1,2020-01-01,120,0\n1,2021-01-01,130,1\n"
    imported(files(visits=visits, patients="patient_id,site,height\n1,a,180\n"), OPTIONS, out)
    assert events(out).filter(code="height")["time"].to_list() == [None]
    assert len(labels(out)) == 2


def test_a_patient_with_no_measurement_gets_no_false_age(files, out):
    paths = files(labs=LABS, patients="patient_id,site,dob,died\n1,a,1950-01-01,0\n3,a,1960-01-01,1\n")
    imported(paths, f"{OPTIONS} --predict-after last-row", out)
    assert (seen(out, 1)[0], seen(out, 3)) == (("MEDS_BIRTH", None), [])


def test_the_recipe_reads_new_patients_with_no_labels_alike(files, out, tmp_path):
    visits = "patient_id,visit_date,sbp{}\n1,2020-01-01,120{}\n"
    facts = "patient_id,site,height\n1,a,180\n"
    imported(files(visits=visits.format(",died", ",1"), facts=facts), OPTIONS, out)
    assert earlier_recipe(out).beside == ["facts"]
    paths = files(visits=visits.format("", ""), facts=facts)
    imported(paths, f"--recipe {out}", new := tmp_path / "new")
    assert events(new).equals(events(out))
    assert "the table of the patients is missing" in refused(paths[1], f"--recipe {out}", tmp_path / "none")


@pytest.mark.parametrize(
    ("patients", "other", "options", "message"),
    [
        (PATIENTS, LABS.replace("\n1,", "\n01,").replace("\n2,", "\n02,"), "", "none of its patient_id is a patient"),
        (PATIENTS, "patient_id,site,age\n1,c,20\n", "", "has no column died"),
        (PATIENTS, LABS.replace("patient_id", "who"), "--subject patient_id", "give both: --subject patient_id,who"),
        (PATIENTS, LABS, "--ids per-site", "has no column site"),
        (PATIENTS, LABS, "--exclude nothing", "No table has a column nothing"),
        (PATIENTS + "1,a,71,1\n", LABS, "--predict-after 1h", "each needs a time of its own"),
        (ADMITTED, "patient_id,hours,code,value\n1,3,urea,1\n", "", "hours cannot be compared"),
        (ADMITTED.replace("admission_", "event_"), LABS, "", "is event_date when the prediction is made?"),
        (PATIENTS, "patient_id,smoker\n1,yes\n", "--predict-after 1h", "is for measurements with times"),
    ],
)
def test_tables_that_do_not_fit_together(patients, other, options, message, files, out):
    assert message in refused(files(patients=patients, other=other), f"{OPTIONS} {options}", out)


def test_a_date_of_birth_gives_an_age_at_enrolment(tmp_path, out):
    printed = imported(case("birth-date-dropped", tmp_path) / "in.csv", f"--subject id {OPTIONS}", out)
    assert "date_enrolled for --time" in printed
    assert labels(out)["prediction_time"][0] == datetime(2020, 2, 15, 23, 59, 59)
    age = drafted(out)[0].features["age"]
    assert (age.codes, age.elapsed) == (["MEDS_BIRTH"], True)


@pytest.mark.parametrize(
    "text",
    [
        "id,dob,operated,scanned,died\n1,1950-01-01,2020-01-01,2020-02-01,0\n",
        "id,dob,enrolled,died\n1,1950-01-01,2020-01-01,0\n2,1950-01-01,,1\n",
    ],
)
def test_where_the_date_of_an_age_is_unclear_it_asks(text, files, out):
    paths = files(t=text)
    offers = advice(refused(paths, "--subject id --label died", out))
    imported(paths, f"--subject id --label died {offers[0]}", out)
    assert seen(out, 1) == [("MEDS_BIRTH", None)]
    imported(paths, f"--subject id --label died {offers[-1]} --overwrite --new-recipe", out)
    assert seen(out, 1) == []


def test_advice_on_a_name_with_a_space_can_be_pasted(tmp_path, out):
    path = case("column-name-with-space", tmp_path) / "in.csv"
    offer = advice(refused(path, "--label cvd", out))[0]
    imported(path, f"--label cvd {offer}", out)
    assert labels(out, "cvd")["subject_id"].n_unique() == 40


def test_a_site_of_one_patient_does_not_make_every_column_reveal_the_site(tmp_path, out):
    folder = case("wide-plus-long", tmp_path)
    imported([folder / "patients.csv", folder / "labs.csv"], "--label died --site-by site", out)
    assert set(drafted(out)[0].features) == {"age", "creatinine"}


def test_a_first_column_of_few_values_is_not_offered_as_the_id(tmp_path, out):
    (path := tmp_path / "trial.csv").write_text("delay,died\n" + "".join(f"{n % 4},{n % 2}\n" for n in range(100)))
    assert advice(refused(path, "--label died", out)) == ["--subject COLUMN", "--one-row-per-patient"]


def test_a_code_is_the_same_however_its_accents_are_stored(tmp_path, out):
    (path := tmp_path / "labs.csv").write_text("patient_id,time,code,value\n1,2022-01-15,ure\u0301e,5\n", "utf-8")
    imported(path, "", out)
    assert events(out)["code"].to_list() == ["ur\u00e9e"]

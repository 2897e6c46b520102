"""Studies whose stays come from label files."""

from datetime import timedelta

import polars as pl
import pytest

from clinmm.data.importers import Columns, import_sites
from clinmm.data.labels import LABELS
from clinmm.data.site import load_cohort
from clinmm.data.store import conform, find_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study
from clinmm_client.policy import read_opt_outs
from tests.support import START, event_table

STUDY = """
name = "s"
task = { labels = "y", observe = "10d" }
model = { steps = 1 }
[features]
x = { modality = "labs", codes = ["x"], range = [0, 9], centre = 0, scale = 1 }
anything = { modality = "codes", codes = ["*"] }
old = { modality = "static", codes = ["kind//OLD"] }
"""


def cohort_of(folder, *settings, opted_out=()):
    return load_cohort(find_sites(folder)[0], parse_study(STUDY, "s", settings), opted_out)


@pytest.fixture
def site(tmp_path):
    """MEDS as other tools write it: files in folders by split, and no file of clinmm's."""
    (tmp_path / "data/train").mkdir(parents=True)
    events = event_table((1, -300, "x", 4), (1, 0, "x", 1), (1, 30, "x", 3), (2, 0, "x", 2), (3, 0, "x", 1))
    for (patient,), own in events.drop("unit", "text_value").group_by("subject_id"):
        own.write_parquet(tmp_path / f"data/train/{patient}.parquet")
    return tmp_path


def write_labels(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    timed = [(who, hours and START + timedelta(hours=hours), label) for who, hours, label in rows]
    conform(pl.DataFrame(timed, LABELS.names()[:3], orient="row"), LABELS).write_parquet(path)


@pytest.mark.parametrize("name", ["y.parquet", "y/train/0.parquet"])
def test_label_files_as_aces_writes_them(site, name):
    rows = [(1, 48, True), (1, 24, False), (1, 24, False), (2, 1, True), (2, 1, False), (3, 1, True), (9, 1, True)]
    write_labels(site / "labels" / name, *rows)
    cohort = cohort_of(site, opted_out=[3])
    assert cohort.stays.select("subject_id", "label").rows() == [(1, False), (1, True)]
    assert cohort.inputs.values.flatten().tolist() == [1, 2]  # Nothing from before the window, or after the prediction.
    assert cohort.excluded == {
        "repeat another's patient and time": 1,
        "have different labels for one time": 2,
        "opted out": 1,
        "have a label but no events": 1,
    }


@pytest.mark.parametrize(
    ("column", "kind", "refusal"),
    [
        ("subject_id", pl.Int32, None),
        ("subject_id", pl.Float64, None),
        ("subject_id", pl.String, None),
        ("prediction_time", pl.Datetime("ns", "UTC"), None),
        ("boolean_value", pl.Float64, None),
        ("categorical_value", pl.Float64, None),
        ("prediction_time", pl.Datetime("us", "Europe/Berlin"), "a timestamp with no time zone"),
        ("prediction_time", pl.String, "a timestamp"),
        ("prediction_time", pl.Date, "a timestamp"),
        ("boolean_value", pl.String, "true or false"),
    ],
)
def test_label_files_as_other_programs_write_them(site, column, kind, refusal):
    write_labels(path := site / "labels/y.parquet", (1, 24, False), (2, 1, True))
    pl.read_parquet(path.read_bytes()).cast({column: kind}).write_parquet(path)
    if refusal:
        with pytest.raises(ClinmmError, match=f"{column} must be {refusal}"):
            cohort_of(site)
    else:
        assert cohort_of(site).stays.select("subject_id", "label").rows() == [(1, False), (2, True)]


def test_the_label_of_an_absent_patient_goes_to_no_other(tmp_path):
    (tmp_path / "t.csv").write_text("mrn,x\n7,2\n8,3\n")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out")
    labels = pl.DataFrame({"subject_id": ["007", "8"], "boolean_value": [True, False]})
    labels.with_columns(prediction_time=START).write_parquet(tmp_path / "out/t/labels/y.parquet")
    assert cohort_of(tmp_path / "out/t").stays["subject_id"].to_list() == [8]


def test_labels_and_opt_outs_may_use_the_ids_of_the_source(tmp_path):
    (tmp_path / "t.csv").write_text("mrn,x\n007,1\n7,2\nMRN-9,3\nMRN-10,4\n")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out")
    labels = {"subject_id": ["007", "7", "MRN-9", "MRN-10", "other"], "boolean_value": [True, False, True, True, True]}
    pl.DataFrame(labels).with_columns(prediction_time=START).write_parquet(tmp_path / "out/t/labels/y.parquet")
    (tmp_path / "opt-out.txt").write_text("mrn-10\n")
    site = find_sites(tmp_path / "out")[0]
    cohort = cohort_of(site.path, opted_out=read_opt_outs(tmp_path / "opt-out.txt", site.source_ids().iter_rows()))
    stays = site.with_source_ids(cohort.stays)
    assert sorted(stays["subject_id", "label"].rows()) == [("007", True), ("7", False), ("MRN-9", True)]
    assert cohort.excluded == {"opted out": 1, "have a label but no events": 1}


def test_what_is_wrong_with_labels_is_named(site):
    write_labels(site / "labels/other.parquet", (1, None, True))
    with pytest.raises(ClinmmError, match=r"no labels called y.*\(other\)"):
        cohort_of(site)
    with pytest.raises(ClinmmError, match="no prediction_time"):
        cohort_of(site, "task.labels=other")
    with pytest.raises(ClinmmError, match="and no path"):
        cohort_of(site, "task.labels=../../elsewhere")
    with pytest.raises(ClinmmError, match="remove index"):
        cohort_of(site, "task.index=A")


@pytest.mark.parametrize(("time", "values", "old"), [(None, [1, 3], [1, 0]), ("n", [1, 2], [1, 0])])
def test_rows_see_each_other_only_when_they_have_an_order(tmp_path, time, values, old):
    (tmp_path / "t.csv").write_text("mrn,n,x,kind,y\n1,1,1,old,1\n1,2,3,new,0\n")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out", columns=Columns(label="y", time=time))
    inputs = cohort_of(tmp_path / "out").inputs
    assert (inputs.values.flatten().tolist(), inputs.static.flatten().tolist()) == (values, old)


def test_an_age_is_that_at_the_prediction_however_long_the_window(tmp_path):
    (tmp_path / "t.csv").write_text("mrn,dob,date,y\n1,2020-01-01,2022-01-01,1\n")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out", columns=Columns(label="y"))
    age = 'modality = "static", codes = ["MEDS_BIRTH"], unit = "a", elapsed = true, range=[0,9], centre=0, scale=1'
    cohort = cohort_of(tmp_path / "out", f"features={{ age = {{ {age} }} }}", "task.observe=3000d")
    assert cohort.inputs.static.item() == pytest.approx(2, abs=0.01)


def test_importing_again_keeps_the_label_files_that_were_added(tmp_path):
    def again(label):
        columns = Columns(label=label)
        import_sites("table", [tmp_path / "t.csv"], tmp_path / "out", None, columns, overwrite=True, new_recipe=True)

    (tmp_path / "t.csv").write_text("mrn,x,y,z\n1,1,1,0\n2,3,0,1\n")
    again("z")
    write_labels(tmp_path / "out/t/labels/y/train/0.parquet", (1, 1, True))
    again(None)
    with pytest.raises(ClinmmError, match="would be lost"):
        again("y")
    assert [path.name for path in sorted((tmp_path / "out/t/labels").iterdir())] == ["_unlabelled", "y"]
    assert cohort_of(tmp_path / "out").stays.select("subject_id", "label").rows() == [(1, True)]


def test_a_lost_label_file_is_noticed(tmp_path):
    (tmp_path / "t.csv").write_text("mrn,x,y\n1,1,1\n2,3,\n")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out", columns=Columns(label="y"))
    (tmp_path / "out/t/labels/y/0.parquet").unlink()
    with pytest.raises(ClinmmError, match="it is gone"):
        cohort_of(tmp_path / "out")


def test_a_row_with_a_blank_label_is_left_out_for_that_reason(tmp_path):
    (tmp_path / "t.csv").write_text("mrn,x,y\n1,1,1\n2,3,0\n3,2,\n")
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out", None, Columns(label="y"))
    assert +cohort_of(tmp_path / "out").labelled().excluded == {"have no label": 1}

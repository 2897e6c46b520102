import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import clinmm
from clinmm.predict.table_layout import TableLayout
from tests.api.cohorts import QUICK, ROLES, patients, visits, with_awkward_columns

FRAME = with_awkward_columns(patients())
VISITS = visits()


@pytest.fixture(scope="module")
def sites():
    return clinmm.Sites.from_frame(FRAME, **ROLES, category="ward", decimal="comma")


@pytest.fixture(scope="module")
def model(sites):
    return clinmm.Study.draft(sites).replace(**QUICK).simulate(sites, seed=0).model


@pytest.fixture(scope="module")
def risks(model, sites):
    """Those of the imported sites, in the frame's order."""
    found = FRAME.join(model.predict(sites), left_on="mrn", right_on="subject_id", maintain_order="left")
    assert found["risk"].n_unique() > 0.95 * len(FRAME)
    return found["risk"].to_numpy()


def risk(model, frame, **options):
    return pytest.approx(model.predict(frame, **options)["risk"].to_numpy(), abs=1e-6)


def test_each_row_gets_the_risk_that_it_has_at_its_site(model, risks):
    found = model.predict(FRAME)
    assert found.columns == ["risk", "entropy", "warning"]
    assert not found["warning"].count()
    assert risks == risk(model, FRAME)


def test_one_row_is_read_as_it_was_in_the_whole_table(model, risks):
    for row in FRAME.with_row_index().unique("grade")["index"]:
        assert risks[[row]] == risk(model, FRAME[row])


CHANGES = {
    "no label, id or site": lambda frame: frame.drop(*ROLES.values()),
    "one id for all": lambda frame: frame.with_columns(mrn=pl.lit("7"), hospital=None),
    "a label that means nothing": lambda frame: frame.with_columns(died=pl.lit("unknown")),
    "shuffled columns": lambda frame: frame.select(reversed(frame.columns)),
    "other letter case": lambda frame: frame.rename(str.upper).rename({"CREATININE (MG/DL)": "Creatinine (mg/dL)"}),
    "extra columns": lambda frame: frame.with_columns(code=1, value=2, patient_id=3, date=4, tags=pl.lit(["a"])),
    "NaN for null": lambda frame: frame.with_columns(pl.col("lactate").fill_null(float("nan"))),
    "other types": lambda frame: frame.cast({"age": pl.Float32, "ward": float, "sex": pl.Categorical, "smoker": int}),
    "all text": lambda frame: frame.cast(pl.String),
    "lazy": lambda frame: frame.lazy(),
    "pandas": lambda frame: frame.to_pandas(),
    "pandas with an index": lambda frame: frame.to_pandas().set_axis([5, 3] * (len(frame) // 2)),
    "pandas indexed by a feature": lambda frame: frame.to_pandas().set_index(["mrn", "age"]),
    "pandas nullable": lambda frame: frame.to_pandas().convert_dtypes(),
    "pandas on Arrow": lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
    "pandas categories": lambda frame: frame.to_pandas().astype("category"),
    "pandas objects": lambda frame: frame.to_pandas().astype(object).fillna("NA"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_how_a_frame_holds_its_cells_changes_nothing(model, risks, change):
    assert risks[:60] == risk(model, CHANGES[change](FRAME[:60]))


def test_the_order_and_the_copies_of_rows_are_kept(model, risks):
    rows = np.random.default_rng(0).integers(len(FRAME), size=900)
    assert risks[rows] == risk(model, FRAME[rows])


def test_a_row_that_the_model_cannot_use_gets_a_risk_and_a_warning(model, risks):
    odd = [FRAME.clear(1), FRAME[0].with_columns(grade=pl.lit("9")), FRAME[0].with_columns(age=pl.lit(5000, int))]
    found = model.predict(pl.concat([*odd, FRAME[0], FRAME.clear(1)]))
    expected = ["no inputs", "unseen category: grade = 9", "impossible value: age", None, "no inputs"]
    assert found["warning"].to_list() == expected
    assert found["risk"][3] == pytest.approx(risks[0], abs=1e-6)
    assert found["risk"][[0]].to_numpy() == risk(model, FRAME.clear(1))
    assert found["risk"][[0]].to_numpy() == risk(model, pd.DataFrame([dict.fromkeys(FRAME.columns)]))


def test_a_frame_with_no_rows_gets_none(model):
    assert model.predict(FRAME.clear()).equals(model.predict(FRAME[0]).clear())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.drop("age", "sex"), "lacks columns that the model reads: age, sex"),
        (FRAME.with_columns(AGE=1), "two columns called age"),
        (FRAME.with_columns(pl.col("age") * 12), "^The frame: .*age"),
        (FRAME.with_columns(age=pl.duration(days=1)), "age holds Duration"),
        (FRAME.to_numpy(), "should be a pandas or Polars DataFrame or Sites, but is a ndarray"),
        ("nowhere", "there is no such folder"),
    ],
)
def test_what_cannot_be_read_is_refused(model, data, message):
    with pytest.raises(clinmm.ClinmmError, match=message):
        model.predict(data)


def test_a_saved_model_reads_one_row_alike_in_a_new_process(model, risks, tmp_path):
    model.save(tmp_path / "model")
    row = FRAME["grade"].index_of("3")
    code = f"import clinmm, polars; print(clinmm.Model.load('model').predict(polars.DataFrame({FRAME[row].to_dicts()})).item(0, 0))"  # noqa: E501
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert float(result.stdout or "nan") == pytest.approx(risks[row], abs=1e-6), result.stderr


def test_a_model_records_only_the_columns_that_it_reads(tmp_path):
    sites = clinmm.Sites.from_frame(FRAME.with_columns(surname=pl.lit("Doe")), **ROLES, decimal="comma")
    run = clinmm.Study.draft(sites).replace(features={"lactate": None}, **QUICK).simulate(sites)
    text = (run.folder / "model/table.json").read_text()
    assert "age" in text
    assert not any(word in text for word in ("lactate", "surname", "North", "died"))
    assert run.model.predict(FRAME.drop("lactate")).equals(run.model.predict(FRAME))


def test_a_model_with_no_record_of_its_table_follows_its_features_or_the_sites(model, sites, risks, tmp_path):
    model.save(tmp_path / "model")
    (tmp_path / "model/table.json").unlink()
    bare, row = clinmm.Model.load(tmp_path / "model"), FRAME["grade"].index_of("3")
    numbers = FRAME.with_columns(pl.col("Creatinine (mg/dL)").str.replace(",", ".").cast(float))
    assert risks == risk(bare, numbers)
    assert risks[[row]] == risk(bare, numbers[row])
    assert risks[[row]] == risk(bare, FRAME[row], like=sites)


def test_features_that_read_all_earlier_events_still_imply_a_layout(sites):
    """The first release's models have only such features."""
    study = clinmm.Study.draft(sites)
    study = study.replace(features={name: {"history": True} for name in study.features})
    assert TableLayout.of_study(study, FRAME.columns).columns["grade"] == "category"


def test_a_sites_mapping_is_never_passed_over(sites, tmp_path):
    mapped = shutil.copytree(sites.path, tmp_path / "sites")
    (mapped / "East/mapping.toml").write_text('"lactate" = "ignore"\n')
    model = clinmm.Study.draft(sites).replace(**QUICK).simulate(mapped).model
    east = FRAME.filter(hospital="East")
    with pytest.raises(clinmm.ClinmmError, match=r"mapping\.toml of East .* like="):
        model.predict(east)
    found = east.join(model.predict(mapped), left_on="mrn", right_on="subject_id", maintain_order="left")
    assert found["risk"].to_numpy() == risk(model, east, like=mapped / "East")
    assert found["risk"].to_numpy() != risk(model, east, like=mapped / "North")


@pytest.fixture(scope="module")
def timed():
    """A model of visits, and the risk of each."""
    sites = clinmm.Sites.from_frame(VISITS, **ROLES, time="seen")
    model = clinmm.Study.draft(sites).replace(**QUICK).simulate(sites, seed=0).model
    at_sites = model.predict(sites).select("risk", mrn="subject_id", seen=pl.col("prediction_time").dt.date())
    return model, VISITS.join(at_sites, ["mrn", "seen"], maintain_order="left")["risk"].to_numpy()


def test_a_visit_sees_its_patients_earlier_rows_and_no_later_one(timed):
    model, risks = timed
    assert risks[::-1] == risk(model, VISITS.reverse().to_pandas())
    assert risks[:300] == risk(model, VISITS[:300].drop("mrn"))
    assert risks[300:] != risk(model, VISITS[300:])  # Sex is lost with the first visit.


def test_a_visit_with_no_time_or_no_id_or_a_twin_still_gets_its_row(timed):
    model, risks = timed
    frame = pl.concat(
        [VISITS[0].with_columns(seen=None), VISITS[1].with_columns(mrn=None), VISITS[[2, 2]], VISITS[3]],
        how="vertical_relaxed",
    )
    found = model.predict(pl.concat([frame, frame.clear(1)]))
    assert found["risk"][1:5].to_numpy() == pytest.approx(risks[[1, 2, 2, 3]], abs=1e-6)
    assert found["risk"].count() == 6
    starts = ["no time", None, "read to", "read to", None, "no inpu"]
    assert found["warning"].str.head(7).to_list() == starts
    with pytest.raises(clinmm.ClinmmError, match="lacks columns that the model reads: seen"):
        model.predict(VISITS.drop("seen"))
    with pytest.raises(clinmm.ClinmmError, match=r"^The frame, row 1, column seen: 'soon' is not a date.*08:30\.$"):
        model.predict(VISITS[:2].with_columns(seen=pl.Series(["2020-01-01", "soon"])))


def test_a_model_of_events_asks_for_sites():
    run = (
        clinmm.Study.load("demo")
        .replace(model={"name": "logistic"}, synthetic={"sites": 2, "patients": 100}, **QUICK)
        .simulate()
    )
    with pytest.raises(clinmm.ClinmmError, match=r"Sites\.from_frame"):
        run.model.predict(FRAME)
    assert run.model.predict(run.folder / "synthetic-data")["note"].unique().to_list() == ["synthetic"]

import copy
import gc
import json
import stat
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pytest

import clinmm
from clinmm.api.arguments import in_python_terms
from clinmm.data.importers import Columns, Job, import_sites
from clinmm.predict import predict
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from tests.api.cohorts import QUICK, ROLES, patients, visits, with_awkward_columns
from tests.support import clinmm as command

pytestmark = pytest.mark.slow

FRAME = with_awkward_columns(patients())


@pytest.fixture(scope="module")
def sites():
    return clinmm.Sites.from_frame(FRAME, **ROLES, category="ward", decimal="comma")


@pytest.fixture(scope="module")
def study(sites):
    return clinmm.Study.draft(sites).replace(**QUICK)


@pytest.fixture(scope="module")
def run(study, sites):
    return study.simulate(sites, seed=0)


@pytest.fixture(scope="module")
def by_commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    FRAME.write_csv(folder / "table.csv")
    for line in (
        "import table table.csv --out sites"
        " --site-by hospital --subject mrn --label died --category ward --decimal comma",
        "new --from sites --out study.toml",
        "simulate study.toml --data sites --set training.rounds=8 --seed 0 --out run",
    ):
        result = command(*line.split(), cwd=folder)
        assert result.returncode == 0, result.stderr
    return folder


def stored(folder):
    """Every table of every site. The text of a word is left out, since its code is what a study reads."""
    paths = sorted(folder.rglob("*.parquet"))
    return {
        path.relative_to(folder): pl.read_parquet(path).drop("text_value", strict=False).to_dicts() for path in paths
    }


def test_a_frame_gives_the_sites_study_and_model_of_the_commands(by_commands, sites, run):
    from_pandas = clinmm.Sites.from_frame(
        FRAME.to_pandas().set_index("mrn"), **ROLES, category=["ward"], decimal="comma"
    )
    assert stored(sites.path) == stored(from_pandas.path) == stored(by_commands / "sites")
    assert clinmm.Study.draft(from_pandas) == clinmm.Study.load(str(by_commands / "study.toml"))
    weights = "model/model.safetensors"
    assert (run.folder / weights).read_bytes() == (by_commands / "run" / weights).read_bytes()
    assert clinmm.Run.open(str(by_commands / "run")).metrics.equals(run.metrics)


DIED, SEEN = pl.col("died"), pl.col("seen")
TYPED = {
    "a true or false label": DIED == 1,
    "a label with gaps": pl.when(pl.col("lactate") > 1).then(DIED).cast(float),
    "a categorical label": DIED.replace_strict({0: "no", 1: "yes"}).cast(pl.Categorical),
    "a date as the label": pl.when(DIED == 1).then(pl.date(2022, 1, 1)).alias("died"),
    "a measured label": (pl.col("lactate") * 1.1).alias("died"),
    "ids as floats": pl.col("mrn").cast(float),
    "times of day": SEEN.cast(pl.Datetime("ns")) + pl.duration(hours=9),
    "times in a zone": (SEEN.cast(pl.Datetime) + pl.duration(hours=9)).dt.replace_time_zone("Asia/Tokyo"),
    "a flag with gaps": pl.when(pl.col("lactate") > 1).then(pl.col("lactate") > 2).alias("flag"),
    "decimals": pl.col("lactate").cast(pl.Decimal(8, 2)),
    "an empty column": pl.lit(None).alias("nothing"),
}


@pytest.mark.parametrize("change", TYPED)
def test_a_typed_column_is_read_as_its_text_in_a_file_is(change, tmp_path):
    frame = visits(60).with_columns(TYPED[change])
    frame.write_csv(tmp_path / "table.csv")
    columns = Columns(subject="mrn", label="died", time="seen")
    import_sites("table", [tmp_path / "table.csv"], tmp_path / "sites", Job("hospital"), columns)
    for each in (frame, frame.to_pandas()):
        sites = clinmm.Sites.from_frame(each, **ROLES, time="seen")
        assert stored(sites.path) == stored(tmp_path / "sites")


def test_a_model_from_the_commands_reads_one_row_as_the_command_read_the_table(by_commands):
    table, _ = predict(*(str(by_commands / name) for name in ("run/model", "sites", "risk.csv")))
    row = FRAME.filter(grade="3")[0]
    found = clinmm.Model.load(by_commands / "run").predict(row)
    assert found["risk"].item() == pytest.approx(table.filter(subject_id=row["mrn"].item())["risk"].item(), abs=1e-6)


def test_metrics_are_the_released_results(study, sites):
    run = study.replace(training={"rounds": 30}).simulate(sites, seed=0)
    results = json.loads((run.folder / "results.json").read_text())
    aurocs = run.metrics.filter(measure="auroc")
    assert aurocs["site"].to_list() == ["East", "North", "South", "pooled"]
    for site, _, *numbers in aurocs.rows():
        found = (results["held_out"] | {"pooled": results["pooled"]})[site]["auroc"]
        assert numbers == [found["estimate"], found["low"], found["high"]]


def test_a_run_shows_its_results_and_its_name_as_text(study, sites):
    run = study.replace(name="<script>alert(1)</script>").simulate(sites, seed=0)
    page = run._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert f"{run.metrics['estimate'][0]:.3f}" in page
    assert "A seeded run protects nobody" in page
    assert "A seeded run protects nobody" in repr(run)


def test_temporary_folders_are_private_and_go_with_their_owners(study, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def left():
        gc.collect()
        return sorted(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir() if "torch" not in path.name)

    with pytest.raises(clinmm.ClinmmError):
        clinmm.Sites.from_frame(FRAME, label="age", positive="old")
    sites = copy.deepcopy(clinmm.Sites.from_frame(FRAME, **ROLES, category="ward", decimal="comma"))
    run = study.simulate(sites)
    assert left() == [0o700, 0o700]
    del sites
    assert left() == [0o700]
    assert run.report.is_file()
    model, before = run.model, run.model.predict(FRAME)
    del run
    assert model.predict(FRAME).equals(before)
    assert left() == []


def test_a_run_with_a_folder_keeps_it_and_outlives_its_replacement(study, sites, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = study.simulate(sites, out="run", seed=1)
    before = first.model.predict(FRAME)
    with pytest.raises(clinmm.ClinmmError, match="Choose another out=, or add overwrite=True to replace it"):
        study.simulate(sites, out="run")
    study.simulate(str(sites.path), out="run", seed=np.int64(2), overwrite=True)
    gc.collect()
    assert first.model.predict(FRAME).equals(before)
    assert not clinmm.Run.open("run").model.predict(FRAME).equals(before)
    with pytest.raises(clinmm.ClinmmError, match=r"holds other things than this output\. Choose another path"):
        first.model.save("run", overwrite=True)


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"privacy": {"epsilon": np.int64(1)}}, ["privacy.epsilon=1"]),
        ({"model": {"name": "mstgca"}, "privacy": {"enabled": False}}, ["model.name=mstgca", "privacy.enabled=false"]),
        ({"model": {"without": ("labs",)}}, ['model.without=["labs"]']),
    ],
)
def test_replace_does_what_set_does(changes, settings, tmp_path):
    demo = clinmm.Study.load("demo")
    demo.replace(**changes).save(tmp_path / "study.toml")
    assert load_study(tmp_path / "study.toml") == load_study("demo", settings) != load_study("demo")
    assert demo == clinmm.Study.load("demo") != demo.replace(**changes)


def test_defaults_follow_a_chain_of_changes():
    graph = clinmm.Study.load("demo").replace(model={"name": "mstgca"})
    assert graph.model.graph == "prototypes"
    assert graph.replace(privacy={"enabled": False}).model.graph == "patients"
    few = graph.replace(features=dict.fromkeys(list(graph.features)[5:]))
    assert len(few.features) == 5
    assert few.privacy.clip < graph.privacy.clip
    assert len(clinmm.Study.load("demo").features) == len(graph.features)


def test_check_and_plan(study, sites):
    assert study.check(sites).passed
    wrong = study.replace(features={"age": {"range": [0, 20], "centre": 10}}).check(sites)
    assert not wrong.passed
    assert set(wrong.findings.filter(level="error")["site"]) == set(sites.names)
    plan = study.replace(privacy={"epsilon": 2}).plan(sites)
    assert plan.epsilon == pytest.approx(2, abs=0.02)
    assert plan.releases["share"].sum() == pytest.approx(1)
    assert plan.releases.equals(study.replace(privacy={"epsilon": 2}).plan(3).releases)
    assert study.replace(privacy={"enabled": False}).plan(3).epsilon is None


def test_the_id_is_never_guessed():
    frame = FRAME.rename({"mrn": "record"})
    with pytest.raises(clinmm.ClinmmError, match=r"(?s)^The frame: .*subject='record'.*add: one_row_per_patient=True"):
        clinmm.Sites.from_frame(frame, site="hospital", label="died")
    sites = clinmm.Sites.from_frame(frame, deal=2, label="died", one_row_per_patient=True, decimal="comma")
    assert "These sites are artificial" in repr(sites)


def test_columns_of_any_type_can_be_excluded_and_intervals_are_categories():
    frame = patients().to_pandas().assign(tags=[[1]] * 600, age=lambda frame: pd.cut(frame["age"], [0, 60, 200]))
    sites = clinmm.Sites.from_frame(frame, **ROLES, exclude="tags", positive=1)
    assert "age//(60, 200]" in pl.read_parquet(sites.path / "East/data/0.parquet")["code"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *_: clinmm.Sites.from_frame("a.csv"), "should be a pandas or Polars DataFrame, but is 'a.csv'"),
        (lambda *_: clinmm.Sites.from_frame(FRAME.clear(), **ROLES), "has no rows"),
        (lambda *_: clinmm.Sites.from_frame(FRAME, label="dead"), "^The frame: has no column dead. Its columns are"),
        (lambda *_: clinmm.Sites.from_frame(FRAME, label=FRAME["died"]), "label should be .*, but is a Series"),
        (lambda *_: clinmm.Sites.from_frame(FRAME, site="hospital", deal=3), "site= and deal= both make the sites"),
        (lambda *_: clinmm.Sites.from_frame(FRAME, dates="dmy"), "dates should be 'day-first' or 'month-first'"),
        (lambda *_: clinmm.Sites.from_frame(FRAME.with_columns(x=[1]), **ROLES), "x holds List"),
        (lambda *_: clinmm.Sites.open("nowhere"), r"make it with `Sites\.from_frame`"),
        (lambda *_: clinmm.Sites.open(None), "path should be a path, but is None"),
        (lambda *_: clinmm.Study.load("dmeo"), "neither a study file nor a built-in study"),
        (lambda *_: clinmm.Study.draft(FRAME), r"Sites\.from_frame"),
        (lambda _, sites: clinmm.Model.load(sites.path), "not a saved model"),
        (lambda _, sites: clinmm.Run.open(sites.path), "not a run"),
        (lambda study, _: study.replace(privacy={"epsilon": -1}), r"privacy\.epsilon is -1, but should be greater"),
        (lambda study, _: study.replace(epsilon=1), r"Did you mean privacy\.epsilon"),
        (lambda study, _: study.replace(privacy={"epsilon": object()}), "epsilon is a"),
        (lambda study, _: study.replace(features={"aeg": None}), "no feature 'aeg'"),
        (lambda study, _: setattr(study, "name", "x"), "never changes"),
        (lambda study, _: study.plan(), "depends on the sites"),
        (lambda study, _: study.simulate(), "needs site data. Add sites="),
        (lambda study, sites: study.simulate(sites, seed="1"), "seed should be a whole number"),
        (lambda study, sites: study.save(sites.path / "East/data/0.parquet/x"), "Check the path"),
    ],
)
def test_bad_input_is_refused_in_pythons_terms(call, message, study, sites):
    with pytest.raises(clinmm.ClinmmError, match=message) as refusal:
        call(study, sites)
    assert "--" not in str(refusal.value)


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("no label, add: --unknown 'NOT KNOWN' --unknown -9", "no label, add: unknown=['NOT KNOWN', '-9']"),
        ("as in: --subject id or --subject 'case no'", "as in: subject='id' or subject='case no'"),
        ("Add --dates day-first or --dates month-first.", "Add dates='day-first' or dates='month-first'."),
        ("add --ids per-site; if not, --ids shared.", "add ids='per-site'; if not, ids='shared'."),
        ("Give --positive one of: A, B.", "Give positive= one of: A, B."),
        ("--deal 1: give a number", "deal=1: give a number"),
        ("Options: --site-by ward --one-row-per-patient", "Options: site='ward', one_row_per_patient=True"),
        ("With --set training.sampling_rate=0.02, it", 'With `replace(training={"sampling_rate": 0.02})`, it'),
        ("a--label/x: '--label' is odd", "a--label/x: '--label' is odd"),
    ],
)
def test_options_become_arguments(said, meant):
    assert in_python_terms(said) == meant


def test_simulate_takes_a_studys_name_or_file_and_strings(study, sites, tmp_path):
    study.save(tmp_path / "study.toml")
    done = simulate(str(tmp_path / "study.toml"), str(sites.path), str(tmp_path / "run"))
    assert list(done.results["held_out"]) == sites.names
    with pytest.raises(clinmm.ClinmmError, match="'icu-mortality' needs site data"):
        simulate("icu-mortality", out=str(tmp_path / "other"))

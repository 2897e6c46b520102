"""A task with `every`: its labels, that nothing depends on later hours or on a record's length, and the commands."""

import json
from datetime import timedelta
from itertools import count

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

from clinmm.check import check_sites
from clinmm.data.schedule import PAST_MAX_STAYS
from clinmm.data.site import load_cohort
from clinmm.data.stays import Stays
from clinmm.data.store import find_sites, write_sites
from clinmm.evaluation.clusters import cluster_contributions, released_by_patient
from clinmm.evaluation.comparators import comparator_rows
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.models.network import Network
from clinmm.models.random_inputs import random_network
from clinmm.models.saved import write_model
from clinmm.planning.plan import make_plan
from clinmm.planning.sizes import size_at
from clinmm.predict import Predictor, evaluate, predict
from clinmm.privacy.deadline import Clock
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.file import load_study
from clinmm_client.rehearsal import SLACK_SECONDS, deadline_of
from tests.support import MODELS, START, event_table, succeed

PULSE, LACTATE, ONSET, END = "LOINC/8867-4", "LOINC/2524-7", "SEPSIS_ONSET", "ICU_DISCHARGE"
HOUR = (pl.col("prediction_time") - START).dt.total_hours()
HOUR_OF_EVENT = (pl.col("time") - START).dt.total_hours()
SHORT = [
    "training.sampling_rate=0.25",
    "task.until=24h",
    "task.observe=6h",
    "task.horizon=3h",
    "task.max_times=8",
    "model.steps=3",
]


def hourly(*settings):
    return load_study("sepsis-hourly", [*SHORT, *settings])


def records(patients, seed=0, first=0):
    """The hazard follows the pulse alone. As in the 2019 data, a record ends just after the outcome."""
    random, rows = np.random.default_rng(seed), []
    for who in range(first, first + patients):
        level = random.normal()
        onset = int(random.geometric(min(1, 0.01 * np.exp(1.2 * level))))
        end = min(onset + 1, int(random.integers(2, 40)))
        rows += [(who, -random.uniform(3e5, 7e5), "MEDS_BIRTH"), (who, 0, "ICU_ADMISSION"), (who, end, END)]
        rows += [(who, onset, ONSET)] * (onset <= end)
        rows += [(who, hour, PULSE, 85 + 12 * level + random.normal(), "/min") for hour in range(1, end + 1)]
        rows += [(who, hour, LACTATE, random.uniform(1, 4), "mmol/L") for hour in range(2, end + 1, 5)]
    return event_table(*rows)


def site_of(folder, events):
    write_sites(folder, [("a", events)], "hospital", "test")
    return find_sites(folder)[0]


def found(events, chosen, times="counted"):
    return Stays(None, chosen, times).of(events).with_columns(hour=HOUR)


@pytest.fixture(scope="module")
def many():
    return records(3000)


@pytest.mark.parametrize("horizon", ["3h", "discharge"])
def test_times_and_labels_are_those_of_a_plain_loop(horizon):
    events, expected = records(150), []
    for (who,), own in events.with_columns(hour=HOUR_OF_EVENT).group_by("subject_id", maintain_order=True):
        onset = next(iter(own.filter(code=ONSET)["hour"]), np.inf)
        for hour in range(1, min(24, own.filter(code=END)["hour"][0]) + 1):
            if hour < onset:
                expected.append((who, hour, bool(onset <= hour + (3 if horizon == "3h" else 1e9))))
    rows = found(events, hourly(f"task.horizon={horizon}"), "all").filter(pl.col("excluded").is_null())
    assert rows.select("subject_id", "hour", "label").rows() == expected


def test_a_stay_is_followed_to_its_death_or_its_last_event_and_one_with_no_time_is_counted_as_left_out():
    events = event_table(
        *((who, 0, "ICU_ADMISSION") for who in range(4)),
        (0, 2.5, PULSE, 90),
        (1, 3, "MEDS_DEATH"),
        (2, 0.5, END),
        (3, 2, END),
        (3, 3, ONSET),
    )
    assert found(events, hourly(), "all").select("subject_id", "hour", "label", "excluded").rows() == [
        *((0, hour, None, None) for hour in (1, 2, 3)),
        *((1, hour, False, None) for hour in (1, 2)),
        (2, 1, False, "had left by the prediction time"),
        *((3, hour, False, None) for hour in (1, 2)),
    ]


@pytest.mark.parametrize("horizon", ["3h", "discharge"])
def test_a_stay_that_has_not_ended_has_no_labels_whatever_its_outcome(horizon):
    events = event_table((0, 0, "ICU_ADMISSION"), (0, 6, ONSET), (1, 0, "ICU_ADMISSION"), (1, 5, PULSE, 90))
    rows = found(events, hourly(f"task.horizon={horizon}"), "all")
    assert (len(rows), rows["label"].count(), rows["lost"].count()) == (10, 0, 10)


def test_all_hours_count_where_patients_share_a_nominal_admission_and_have_no_early_number():
    pulses = np.random.default_rng(0).uniform(50, 130, 600).tolist()
    own = ((0, "ICU_ADMISSION"), (30, END))
    events = event_table(
        *((who, *event) for who, pulse in enumerate(pulses) for event in (*own, (2, PULSE, pulse), (9, PULSE, 80)))
    )
    assert np.bincount(found(events, hourly())["hour"])[1:] == pytest.approx([200] * 24, rel=0.25)


def test_it_trains_for_longer_only_without_noise_and_unless_told_otherwise():
    settings = ([], ["privacy.enabled=false"], ["privacy.enabled=false", "training.rounds=60"])
    assert [hourly(*each).training.rounds for each in settings] == [60, 120, 60]
    assert load_study("sepsis", ["privacy.enabled=false"]).training.rounds == 60


def test_a_site_that_has_not_counted_allows_time_for_all_of_its_stays_times():
    def deadline(chosen):
        plan = make_plan(chosen, "ab")
        clock = Clock(now=count().__next__)
        return deadline_of(plan.queries["count"], plan, Network(chosen), (), None, clock) - SLACK_SECONDS

    once = load_study("sepsis", ["model.name=logistic"])
    assert deadline(hourly("model.name=logistic")) == pytest.approx(8 * deadline(once))


def test_whether_a_time_counts_depends_on_neither_later_hours_nor_the_patients_id(many):
    chosen = hourly()
    whole = found(many, chosen).filter(pl.col("excluded").is_null(), pl.col("hour") <= 9)
    early = many.filter(pl.col("time") <= START + timedelta(hours=9)).with_columns(pl.col("subject_id") + 1)
    cut = found(early, chosen).filter(pl.col("excluded").is_null(), pl.col("hour") <= 9)
    assert cut.select(pl.col("subject_id") - 1, "hour").equals(whole.select("subject_id", "hour"))


def test_the_counted_times_have_the_rate_and_the_auroc_of_all_times(many):
    """Giving each patient one weight in all would raise this rate by half or more."""
    chosen = hourly()
    pulse = many.filter(code=PULSE).group_by("subject_id").agg(score=pl.col("numeric_value").first() / 100)
    counted, every = (
        found(many, chosen, times).filter(pl.col("excluded").is_null()).join(pulse, "subject_id")
        for times in ("counted", "all")
    )

    def auroc(rows):
        scored = Scored(rows["score"].to_numpy(), rows["label"].to_numpy().astype(int))
        return metrics_of(chosen).statistics(scored)["auroc"].value

    assert counted["subject_id"].value_counts()["count"].max() == chosen.task.most_rows == 8
    assert counted.group_by("subject_id").agg(pl.col("label").sum())["label"].max() == chosen.task.most_outcomes == 1
    assert np.bincount(counted["hour"] % 3) == pytest.approx(np.bincount(every["hour"] % 3) / 3, rel=0.1)
    assert counted["label"].mean() == pytest.approx(every["label"].mean(), rel=0.05)
    assert auroc(counted) == pytest.approx(auroc(every), abs=0.01)
    assert every.group_by("subject_id").agg(pl.col("label").mean())["label"].mean() > 1.5 * every["label"].mean()


def test_only_a_patients_first_stays_count_but_all_are_predicted():
    events = event_table(
        *((1, 100 * stay + hour, code) for stay in range(3) for hour, code in ((0, "ICU_ADMISSION"), (30, END)))
    )
    rows = found(events, hourly("task.max_stays=2"))
    assert rows["excluded"].to_list() == [None] * 16 + [PAST_MAX_STAYS] * 8
    assert found(events, hourly(), "all")["excluded"].to_list() == [None] * 72
    assert found(events, hourly(), "first")["hour"].to_list() == [1, 101, 201]


def saved(folder, chosen):
    folder.mkdir()
    write_model(folder, chosen, random_network(chosen).weights().numpy(), {"synthetic": False, "trained_at": []}, [])
    return Predictor(folder)


@pytest.mark.parametrize("model", [*MODELS.values(), ["model.name=glm", "training={}"]], ids=[*MODELS, "glm"])
def test_cutting_or_changing_a_record_leaves_its_earlier_risks_as_they_were(tmp_path, model):
    predictor, events = saved(tmp_path / "model", hourly(*model)), records(12)
    who = events.filter(code=END).sort("time")["subject_id"][-1]
    is_later = (pl.col("subject_id") == who) & (HOUR_OF_EVENT > 7)
    changed = events.with_columns(numeric_value=pl.col("numeric_value") * pl.when(is_later).then(1.5).otherwise(1))
    septic = pl.concat([events.filter(~is_later), event_table((who, 7.5, ONSET), (who, 8, END))])

    def risks(name, record):
        table = predictor.predictions(predictor.read(site_of(tmp_path / name, record).path), passes=0)
        return logit(table.filter(subject_id=who)["risk"].to_numpy())

    whole, other = risks("whole", events), risks("changed", changed)
    assert len(whole) == 24
    assert other[:7] == pytest.approx(whole[:7], abs=1e-4)
    assert abs(other[7] - whole[7]) > 1e-3
    assert risks("cut", events.filter(~is_later)) == pytest.approx(whole[:7], abs=1e-4)
    assert risks("septic", septic) == pytest.approx(whole[:7], abs=1e-4)


def test_predictions_and_explanations_are_the_same_in_parts_of_any_size(tmp_path, monkeypatch):
    predictor = saved(tmp_path / "model", hourly(*MODELS["mstgca-patients"]))
    events = pl.concat([records(12), event_table((11, 2, PULSE, 900, "/min"))])
    cohort = predictor.read(site_of(tmp_path / "sites", events).path)
    whole, problems = predictor.predictions(cohort, 0), predictor.problems(cohort)
    assert set(whole[problems["stay"]]["subject_id"]) == {11}
    monkeypatch.setattr("clinmm.predict.predictor._PART_ROWS", 64)
    monkeypatch.setattr("clinmm.data.tensors._MOST_WINDOWS", 40)
    assert predictor.predictions(cohort, 0)["risk"].to_numpy() == pytest.approx(whole["risk"].to_numpy(), abs=1e-5)
    assert predictor.problems(cohort).equals(problems)
    rows = [len(whole) - 1, 3]
    for row, each in zip(rows, predictor.explanations(cohort, rows, predictions=whole), strict=True):
        total = each.reference + each.rest + sum(one.log_odds for one in each.features)
        assert total == pytest.approx(logit(whole["risk"][row]), abs=1e-3)
        assert each.trajectory["risk"][-1] == whole["risk"][row]
        assert len(each.trajectory) == whole.select(HOUR).item(row, 0)


@pytest.mark.parametrize("most_outcomes", [1, 8])
def test_intervals_hold_the_error_of_repeated_rows_that_share_their_score(most_outcomes):
    chosen = hourly("task.horizon=discharge") if most_outcomes == 8 else hourly()
    metrics, random, exact, released = metrics_of(chosen), np.random.default_rng(0), [], []
    for repeat in range(200):
        level = random.normal(size=500)
        onset = random.geometric((0.03 * np.exp(level)).clip(max=1))
        length = np.minimum(onset, random.integers(1, 9, len(level)))
        patients = np.repeat(np.arange(len(level)), length)
        place = np.arange(len(patients)) - np.repeat(length.cumsum() - length, length)
        labels = ((onset == length)[patients] & (onset[patients] - place <= most_outcomes)).astype(int)
        scored = Scored(level[patients] - 3.5, labels)
        exact.append(metrics.exact(scored, patients)["auroc"] if repeat < 5 else metrics.statistics(scored)["auroc"])
        if repeat < 5:
            clusters = cluster_contributions(metrics, labels, patients, 8).sum(0)
            released.append(released_by_patient(metrics, metrics.contributions(scored).sum(0), 0, clusters, 8)["auroc"])
    error = np.std([one.value for one in exact[5:]])
    assert np.mean([one.se for one in exact[:5]]) == pytest.approx(error, rel=0.15)
    assert 0.9 * error < np.mean([one.se for one in released]) < 1.5 * error


def test_noise_falls_less_on_the_outcome_and_the_intervals_hold_it():
    chosen = hourly('comparators.pulse={feature = "heart_rate", scale = "score"}')
    metrics, random = metrics_of(chosen), np.random.default_rng(0)
    risks = random.normal(-4, 1, 20_000)
    scored = Scored(risks, (random.random(len(risks)) < expit(risks)).astype(int))
    summary, noise = metrics.contributions(scored).sum(0), 50
    assert metrics.released(summary, 0)["classes"] == np.bincount(scored.labels).tolist()
    joint = comparator_rows(metrics, scored, {"pulse": scored}).sum(0)
    assert metrics.factors().margins(joint[:-1], 0)[0] == pytest.approx(summary)
    noised = [metrics.released(summary + random.normal(0, noise, len(summary)), noise) for _ in range(60)]
    for key in ("auroc", "oe_ratio"):
        exact = metrics.released(summary, 0)[key]
        error = np.mean([(each[key].estimate - exact.estimate) ** 2 for each in noised]) + exact.se**2
        assert np.mean([each[key].se for each in noised]) == pytest.approx(error**0.5, rel=0.15)
        assert error**0.5 < 2 * exact.se


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["task.every=0h"], "above zero"),
        (["task.every=2d"], "until from every"),
        (["task.every=1m", "task.until=30d"], "43,200 prediction times"),
        (["task.max_stays=9"], "72 prediction times of one patient"),
        (["task.data_until=2024-01-01"], "remove labels, data_until"),
        (["task.kind=multiclass", 'task.classes=["a", "b"]'], "binary tasks only"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(settings, message):
    with pytest.raises(ClinmmError, match=message):
        hourly(*settings)


@pytest.mark.parametrize(("setting", "message"), [("task.every=1h", "needs until"), ("task.until=1d", "need every")])
def test_every_and_until_come_together(setting, message):
    with pytest.raises(ClinmmError, match=message):
        load_study("sepsis", [setting])


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hourly") / "sites"
    write_sites(folder, [(name, records(700, n, 1000 * n)) for n, name in enumerate("ab")], "hospital", "test")
    return folder


@pytest.mark.parametrize("privacy", ["privacy.enabled=false", "privacy.epsilon=30"])
@pytest.mark.slow
def test_a_study_is_checked_run_and_reported_by_prediction(sites, tmp_path, privacy):
    chosen, folder = hourly("model.name=logistic", privacy), find_sites(sites)[0]
    run = simulate(chosen, sites, out=tmp_path / "run", seed=0).folder
    exact = json.loads((run / "sites/a/metrics.json").read_text())
    released = json.loads((run / "results.json").read_text())["held_out"]["a"]
    assert exact["auroc"]["estimate"] > 0.72
    assert exact["oe_ratio"]["estimate"] == pytest.approx(1, abs=0.3)
    assert released["auroc"]["low"] < exact["auroc"]["estimate"] < released["auroc"]["high"]
    assert released["stays"] == pytest.approx(exact["stays"], rel=0.02)
    assert released["patients"] == pytest.approx(exact["patients"], rel=0.02)
    assert "One in 3 of those times counted" in (run / "report.html").read_text()
    assert "up to 8 predictions of each" in (run / "report.html").read_text()
    if chosen.privacy.enabled:
        return
    report = check_sites(chosen, [folder])
    assert (report["passed"], report["sites"]["a"]["flow"]["stays"]) == (True, exact["stays"])
    assert size_at(chosen, folder).counts.tolist() == exact["classes"]
    assert evaluate(run, folder.path, tmp_path / "metrics")["sites"]["a"]["stays"] == exact["stays"]

    table, _ = predict(run, folder.path, tmp_path / "risk.csv", explain=tmp_path / "pages.html", pages=3)
    every = load_cohort(folder, chosen, times="all").stays
    assert table.select("subject_id", "prediction_time").equals(every.drop("label"))
    assert table["risk"].mean() == pytest.approx(every["label"].mean(), rel=0.2)
    assert "earlier predictions" in (tmp_path / "pages.html").read_text()
    with pytest.raises(ClinmmError, match="already hold a risk every 1h"):
        predict(run, folder.path, tmp_path / "again.csv", trajectories=tmp_path / "steps.csv")


def test_a_description_counts_each_patient_once_with_their_outcome(sites, tmp_path):
    chosen = hourly("model.name=none", "training={}", "privacy.enabled=false")
    run = simulate(chosen, sites, out=tmp_path / "run", seed=0).folder
    labels = load_cohort(find_sites(sites)[0], chosen).stays.group_by("subject_id").agg(pl.col("label").any())["label"]
    released = json.loads((run / "results.json").read_text())["outcome"]["sites"]["a"]
    for outcome in (released, json.loads((run / "sites/a/metrics.json").read_text())["outcome"]):
        assert (outcome["patients"], outcome["rate"]["estimate"]) == (len(labels), pytest.approx(labels.mean()))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "private"), [("kstamm", "true"), ("mstgca", "false")])
def test_real_sites_give_the_model_of_a_simulation(sites, tmp_path, model, private):
    settings = [*SHORT, f"model.name={model}", f"privacy.enabled={private}", "privacy.epsilon=30", "training.rounds=3"]
    options = [part for setting in settings for part in ("--set", setting)]
    for name, more in (("here", []), ("there", ["--network"])):
        succeed("simulate", "sepsis-hourly", "--data", sites, "--out", tmp_path / name, "--seed", 3, *options, *more)
    here, there = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("here", "there"))
    assert here == there

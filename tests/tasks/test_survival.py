"""The survival task's measures, released tables, head and labels."""

import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit
from survival import one_cause, survival_metrics, two_causes

from clinmm.data.task_labels import labels_of
from clinmm.evaluation.metrics import Scored
from clinmm.evaluation.performance import Performance
from clinmm.models.network import Network
from clinmm.runtime.errors import ClinmmError
from clinmm.tasks.survival import measures
from clinmm.tasks.survival.head import COMPETING_WEIGHT, PACE
from clinmm.tasks.survival.risk_sets import RiskSets
from clinmm.tasks.survival.sections import sections
from tests.support import START, TASKS, event_table, study

KINDS = {False: (survival_metrics(False), one_cause), True: (survival_metrics(True), two_causes)}


@pytest.mark.parametrize("tied", [True, False])
def test_each_slope_is_the_change_that_one_more_patient_makes(tied):
    random = np.random.default_rng(0)
    steps, endings = random.integers(1, 6, 60), random.integers(0, 3, 60)
    endings[steps == 5] = 0
    counts, scores = random.uniform(500, 1500, 60), random.normal(-1, 1, 60).round(1) - 0.2 * steps

    def found(counts):
        sets = RiskSets(steps, endings, counts, 5, tied=tied)
        return measures.of_model(sets, scores) | measures.of_curves(sets, 2)

    changed = [found(counts + 0.01 * one) for one in np.eye(60)]
    for key, one in found(counts).items():
        slopes = np.array([each[key].value - one.value for each in changed]) / 0.01
        # The slope's leave out that its weights for censoring are estimates.
        assert np.linalg.norm(slopes - one.slopes) < (0.1 if key == "calibration_slope" else 1e-3) * np.linalg.norm(
            slopes
        )


def test_the_c_index_with_competing_events_is_that_of_counting_pairs():
    found = two_causes(np.random.default_rng(0), 300)
    (time, ending), risk = found.labels.round(2).T, found.outputs.round(1)
    later = (time > time[:, None]) | ((time == time[:, None]) & (ending != 1)) | (ending == 2)
    pairs = later & (ending == 1)[:, None]
    ours = KINDS[True][0].statistics(Scored(risk, found.labels.round(2)))["c_index"]
    assert ours.value == pytest.approx((np.sign(risk[:, None] - risk)[pairs].mean() + 1) / 2)


@pytest.mark.parametrize("competing", KINDS)
def test_a_table_with_no_noise_gives_nearly_the_exact_measures(competing):
    kind, draw = KINDS[competing]
    found = draw(np.random.default_rng(2), 6000)
    exact, released = kind.exact(found, np.arange(6000)), kind.released(kind.contributions(found).sum(0), 0)
    for measure in kind.measures:
        ours, wanted = released[measure.key], exact[measure.key]
        assert abs(ours.estimate - wanted.estimate) < 0.3 * wanted.se, measure.key
        assert ours.se == pytest.approx(wanted.se, rel=0.06), measure.key
    assert [point["observed_risk"][0] for point in released["curves"]] == pytest.approx(
        [point["observed_risk"][0] for point in exact["curves"][7::8]], abs=0.002
    )


def test_the_curves_do_not_depend_on_the_model():
    kind, draw = KINDS[True]
    found = draw(np.random.default_rng(0), 400)
    alone = kind.released_curves(kind.curve.contributions(found.labels).sum(0) @ kind.curve.recovery, 0)
    for outputs in (found.outputs, -40 * found.outputs, np.full(400, np.nan)):
        released = kind.released(kind.contributions(Scored(outputs, found.labels)).sum(0), 0)
        for measure in kind.observed:
            assert vars(released[measure.key]) == pytest.approx(vars(alone[measure.key]))


def test_no_score_or_time_adds_more_than_a_norm_of_one():
    kind = KINDS[True][0]
    random = np.random.default_rng(0)
    labels = np.column_stack([random.uniform(-0.2, 1.2, 5000), random.integers(0, 3, 5000)])
    norms = np.linalg.norm(kind.contributions(Scored(random.uniform(-12, 12, 5000), labels)), axis=1)
    assert 0.999 < norms.max() <= 1


@pytest.mark.parametrize("competing", KINDS)
@pytest.mark.parametrize("noise", [0, 3.3])
def test_odd_sites_give_finite_results_or_say_why_not(competing, noise):
    kind, draw = KINDS[competing]
    random = np.random.default_rng(0)
    usual = draw(random, 400)
    time, ending = usual.labels.T
    odd = {
        "empty": usual[:0],
        "tiny": usual[:5],
        "no events": Scored(usual.outputs, np.column_stack([time, 0 * ending])),
        "all events": Scored(usual.outputs, np.column_stack([time, 1 + 0 * ending])),
        "all at once": Scored(usual.outputs, np.column_stack([0 * time, ending])),
        "short": Scored(usual.outputs, np.column_stack([time / 3, ending])),
        "one risk": Scored(0 * usual.outputs, usual.labels),
        "perfect": Scored(np.where(ending == 1, 30 - 25 * time, -30), usual.labels),
    }
    by_site = {}
    for name, found in odd.items():
        released = kind.released(kind.contributions(found).sum(0) + random.normal(0, noise, kind.cells), noise)
        exact = [kind.exact(found, np.arange(len(found.labels)))] if len(found.labels) and not noise else []
        for each in (released, *exact):
            json.dumps(Performance(**each).model_dump(), allow_nan=False)
        assert released["c_index"] or released["not_estimated"], name
        by_site[name] = Performance(**released)
    assert by_site["short"].details["observed_risk"] is None
    assert "followed to the horizon" in by_site["short"].caution
    assert by_site["one risk"].details["c_index"].low < 0.5 < by_site["one risk"].details["c_index"].high
    if competing and noise:
        assert [each.title for each in sections(kind, by_site, None)][:2] == ["Performance", "Outcomes over time"]


def test_the_risk_and_the_loss_are_those_of_integrating_the_hazards():
    chosen = study(*TASKS["competing"], "model.name=logistic")
    head, random = Network(chosen).head, torch.Generator().manual_seed(0)
    with torch.no_grad():
        head.baseline.weight.normal_(0, 0.2, generator=random)
    outputs = torch.randn(3, 2, generator=random)
    times = (np.arange(100_000) + 0.5) / 100_000
    baseline = PACE * head.baseline.weight.detach().numpy()[:, np.searchsorted(chosen.task.edges, times) - 1]
    hazards = np.exp(outputs.numpy()[..., None].astype(float) + baseline)
    summed = hazards.sum(1).cumsum(-1) / len(times)
    risks = (hazards[:, 0] * np.exp(-summed)).mean(-1)
    assert expit(head.explained(outputs, outputs).numpy()) == pytest.approx(risks, abs=1e-3)
    losses = head.loss(outputs, torch.tensor([[1.0, 0], [0.3, 1], [0.6, 2]])).detach().numpy()
    events = np.log([[1, 1], [hazards[1, 0, 30_000], 1], [1, hazards[2, 1, 60_000]]])
    at_risk = hazards.cumsum(-1)[[0, 1, 2], :, [-1, 30_000, 60_000]] / len(times)
    assert losses == pytest.approx((at_risk - events) @ [1, COMPETING_WEIGHT], abs=2e-3)


def followed(events, *settings):
    task = 'task={kind = "survival", index = "START", observe = "1d", outcome = "STROKE", horizon = "10d"}'
    target = labels_of(study(task, *settings))
    events = event_table(*((who, 24 * day, code) for who, day, code in events))
    stays = target.completed(target.found(events), events)
    ends = pl.coalesce("excluded", "lost", pl.format("{} at {}", "ending", "days"))
    return dict(stays.select("subject_id", ends).iter_rows())


EVENTS = [
    *((who, 0, "START") for who in range(1, 9)),
    (1, 4, "STROKE"),
    (2, 3, "MEDS_DEATH"),
    (3, 6, "TRANSPLANT"),
    (3, 8, "STROKE"),
    (4, 12, "STROKE"),
    (5, 5, "SEEN"),
    (6, 0.5, "TRANSPLANT"),
    (7, 11, "STROKE"),
    (7, 11, "MEDS_DEATH"),
]


def test_follow_up_ends_at_the_first_event_or_at_the_horizon():
    assert followed(EVENTS, "task.followed_until=SEEN", 'task.competing=["TRANSPLANT"]') == {
        1: "1 at 3.0",
        2: "2 at 2.0",
        3: "2 at 5.0",
        4: "0 at 10.0",
        5: "0 at 4.0",
        6: "had a competing event by the prediction time",
        7: "1 at 10.0",
        8: "no end",
    }


def test_the_end_of_the_data_censors_and_so_does_a_death_if_nothing_is_to_compete():
    until = f'task.data_until="{(START + timedelta(days=7)).date()}"'
    found = followed(EVENTS, until, "task.competing=[]")
    assert found == {1: "1 at 3.0", 2: "0 at 2.0"} | dict.fromkeys(range(3, 9), "0 at 6.0")
    assert set(followed(EVENTS, 'task.data_until="2019-01-01"').values()) == {None}


def test_an_observation_period_ends_follow_up_and_without_one_even_an_outcome_gives_no_label():
    periods = [
        (who, day, f"OBSERVATION_PERIOD_{end}") for who in (1, 2, 3) for day, end in ((0, "START"), (2.5, "END"))
    ]
    found = followed([*EVENTS, *periods])
    assert [found[who] for who in (1, 2, 3, 4)] == ["0 at 1.5", "2 at 2.0", "0 at 1.5", "no end"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task.horizon=0d", "above zero"),
        ("task.horizon=discharge", "length of time"),
        ('task.competing=["MEDS_DEATH"]', "itself"),
    ],
)
def test_a_task_that_cannot_be_is_refused(setting, message):
    with pytest.raises(ClinmmError, match=message):
        study(*TASKS["survival"], setting)

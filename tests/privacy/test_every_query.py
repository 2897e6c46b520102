"""No patient moves any query of any registered task or method by more than its sensitivity. Each is removed in turn.

The gate clips whatever it is given. What it cannot see, and this checks, is that a contribution is one patient's own.
"""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from clinmm.check import check_for_approval
from clinmm.check.count import approval_rows
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.evaluation.flow import flow_rows
from clinmm.models.encoder import Mode
from clinmm.models.probes import DAMAGE
from clinmm.planning.plan import make_plan
from clinmm.privacy.clipping import Clipper, clipped
from clinmm.privacy.sampling import Patients, by_width, stays_in
from clinmm.study import registry
from clinmm.study.file import load_study
from tests.privacy.test_sensitivity import BY_SEX_AND_AGE, AllLinked, setting
from tests.support import MODELS, REPEATED, TASKS, OpenSite, study

STAYS = torch.tensor([0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11])
OWNERS = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7])
"""The first patient's stays are all alike, which moves a sum the most. Patients 3 and 4 have the damaged ones."""
OWN_MODELS = {"next-visit": "dhg4dp", "trajectory": "mskt", "plan": "mstgca-patients"}
NO_OUTCOME = ['task={index = "ICU_ADMISSION", observe = "24h"}', "model.name=none"]
CASES = [
    *(("logistic", task, 1, damage) for task in TASKS for damage in DAMAGE),
    *(("logistic", task, 3, damage) for task in TASKS for damage in ("ordinary", "overflowing")),
    *((model, "binary", 3, "nan") for model in MODELS),
    *((model, "binary", 1, "extreme") for model in MODELS),
    *((model, task, 1, "nan") for task, model in OWN_MODELS.items()),
]


class Fixed(AllLinked):
    """Each patient's run of stays starts at their first."""

    def below(self, bounds):
        return np.zeros(len(bounds), np.int64)


def returning(model, task, cap, damage, *settings):
    plan, inputs, labels, weights = setting(model, DAMAGE[damage], *TASKS[task], f"task.max_stays={cap}", *settings)
    if task in ("regression", "multilabel", "trajectory", "survival", "competing") and DAMAGE[damage]:
        labels[8] = DAMAGE[damage]
    return plan, replace(inputs[STAYS], patient=OWNERS), labels[STAYS], weights


def test_every_registered_task_is_covered():
    assert {study(*settings).task.kind for settings in (*TASKS.values(), NO_OUTCOME)} == set(registry.TASKS)


@pytest.mark.parametrize(("model", "task", "cap", "damage"), CASES)
def test_no_patient_moves_a_query_past_its_sensitivity(model, task, cap, damage):
    plan, inputs, labels, weights = returning(model, task, cap, damage, *BY_SEX_AND_AGE)
    assert_every_query_is_bounded(plan, inputs, labels, weights, is_tight=damage == "ordinary")


@pytest.mark.parametrize(
    ("model", "damage"),
    [
        ("logistic", "ordinary"),
        ("logistic", "overflowing"),
        ("kstamm", "extreme"),
        ("mstgca-prototypes", "nan"),
        ("mstgca-patients", "nan"),
    ],
)
def test_no_patient_moves_a_query_past_its_sensitivity_with_all_of_their_prediction_times(model, damage):
    more = COMPARED[:3] * (model == "logistic")
    plan, inputs, labels, weights = returning(model, "binary", 1, damage, *REPEATED, *BY_SEX_AND_AGE, *more)
    labels = torch.zeros_like(labels).index_fill(0, torch.tensor([2, 8, 11]), 1)  # Only a last time can have it.
    assert {plan.queries[name].stays for name in ("count", "training", "calibration", "evaluation", "clusters")} == {3}
    assert_every_query_is_bounded(plan, inputs, labels, weights, is_tight=damage == "ordinary")


GLM = [
    "model.name=glm",
    'model.without=["notes", "images", "knowledge"]',
    'model.terms=[{feature = "labs1", knots = [0.5, 1, 2]}, {interaction = ["vitals1", "static1"]}]',
]


def test_every_registered_method_is_covered():
    assert {study().training.method, study(GLM[0]).training.method, study(*NO_OUTCOME).training.method} == set(
        registry.METHODS
    )


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("binary", "logistic"),
        ("regression", "linear"),
        ("regression", "poisson"),
        ("survival", "hazards"),
        ("competing", "hazards"),
    ],
)
@pytest.mark.parametrize(("cap", "damage"), [*((1, damage) for damage in DAMAGE), (3, "ordinary"), (3, "overflowing")])
def test_no_patient_moves_a_regressions_query_past_its_sensitivity(task, family, cap, damage):
    plan, inputs, labels, weights = returning("logistic", task, cap, damage, *GLM, f"model.family={family}")
    assert {"newton", "fit", "sandwich"} <= plan.queries.keys()
    assert_every_query_is_bounded(plan, inputs, labels, weights, is_tight=False)


@pytest.mark.parametrize("task", ["binary", "competing"])
def test_a_regressions_rows_fill_their_bound_and_do_not_follow_the_patients_id(task):
    """Of two identical records a site keeps the one with the lower id, so a new patient can change another's id."""
    plan, inputs, labels, weights = setting("logistic", None, *TASKS[task], *GLM, "task.max_stays=2")
    everyone = np.arange(len(inputs))
    counted = everyone[everyone % 4 < 2]
    for name in ("newton", "fit", "sandwich"):
        sites = (OpenSite(plan, replace(inputs, patient=torch.tensor(everyone // 4 + n)), labels) for n in range(4))
        first, *others = (site.contributions(name, weights.numpy())(counted) for site in sites)
        assert all(np.array_equal(first, other) for other in others)
        assert np.linalg.norm(first, axis=1).max() > (0.5 if name != "sandwich" else 0)


COMPARED = [
    'model.without=["knowledge"]',
    'comparators.risk={feature = "labs2", scale = "percent"}',
    'comparators.rank={coefficients = {labs1 = 1, "vitals1:static1" = -2}, scale = "score", '
    'terms = [{interaction = ["vitals1", "static1"]}]}',
    'comparators.small={model = {name = "logistic"}, features = ["vitals1", "labs2", "notes", "static2"]}',
    'evaluation.subgroups=["static1", "static2"]',
]


@pytest.mark.parametrize(
    ("task", "cap", "damage"),
    [*(("binary", 1, damage) for damage in DAMAGE), ("binary", 3, "ordinary"), ("competing", 3, "overflowing")],
)
def test_no_patient_moves_a_comparators_query_past_its_sensitivity(task, cap, damage):
    simple = ['comparators.simple={model = {name = "glm"}, features = ["vitals1", "static1"]}'] * (task == "binary")
    plan, inputs, labels, weights = returning("logistic", task, cap, damage, *COMPARED, *simple)
    assert {"comparators", "subgroups", "training of small", "calibration of small"} <= plan.queries.keys()
    assert ("newton of simple" in plan.queries) == bool(simple)
    assert_every_query_is_bounded(plan, inputs, labels, weights, is_tight=False)


@pytest.mark.parametrize("task", ["binary", "multiclass", "survival", "none"])
@pytest.mark.parametrize("damage", ["ordinary", "overflowing", "nan"])
def test_no_patient_moves_a_descriptions_query_past_its_sensitivity(task, damage):
    settings = NO_OUTCOME if task == "none" else ["model.name=none"]
    plan, inputs, labels, weights = returning("logistic", task.replace("none", "binary"), 1, damage, *settings)
    assert ("outcome" in plan.queries) == (task != "none")
    assert_every_query_is_bounded(plan, inputs, labels, weights, is_tight=damage == "ordinary")


def test_a_patient_adds_one_to_one_step_of_the_flow():
    """tests/data/test_rules.py shows that the step is the patient's own."""
    query = make_plan(study('cohort.exclude=[{codes = ["A"]}]'), "ab").queries["flow"]
    rows = flow_rows(query, np.arange(query.size))(np.arange(query.size))
    assert np.array_equal(rows, np.eye(query.size) * query.mechanism.sensitivity)


def assert_every_query_is_bounded(plan, inputs, labels, weights, *, is_tight):
    site = OpenSite(plan, inputs, labels)
    site.network.chunk_size, weights = 32, 5 * weights.numpy()
    everyone = torch.arange(len(inputs))

    def sum_of(name, stays):
        site.load(inputs[stays], labels[stays])
        return site.exact(name, weights, Fixed())

    for name, query in plan.queries.items():
        if name in ("approval", "flow"):  # They read records, and not inputs, so they have tests of their own.
            continue
        whole = sum_of(name, everyone)
        shifts = [np.linalg.norm(whole - sum_of(name, everyone[inputs.patient != gone])) for gone in range(5)]
        assert np.max(shifts) <= query.mechanism.sensitivity * (1 + 1e-12), name
        assert np.max(shifts) > 0.1 * query.mechanism.sensitivity or not is_tight, name
        assert not sum_of(name, everyone[:0]).any(), name
        if query.descent:
            continue
        # Rows are each stay's own, bit for bit, and short enough that the gate's clipping biases nothing.
        site.load(inputs, labels)
        counted = stays_in(site.patients.sample(1.0, query.stays, Fixed()))
        rows, owners = site.contributions(name, weights), inputs.patient.numpy()[counted]
        together = np.asarray(rows(counted))
        for patient in range(5):
            alone = np.asarray(rows(counted[owners == patient]))
            assert np.array_equal(alone, together[owners == patient], equal_nan=True), name
            assert not np.linalg.norm(alone.sum(0)) > query.bound * (1 + 1e-12), name


APPROVED = ("demo", "rehabilitation", "length-of-stay", "phenotypes", "next-visit", "hematoma", "time-to-death", "none")


def built_in(name):
    if name == "repeated":
        return study(*REPEATED, "task.horizon=discharge")
    return study(*NO_OUTCOME) if name == "none" else load_study(name)


@pytest.mark.parametrize("name", [*APPROVED, "repeated", pytest.param("pneumonia", marks=pytest.mark.slow)])
def test_a_patient_adds_to_the_approval_query_what_they_would_add_alone(tmp_path, name):
    chosen = built_in(name)
    made_up = chosen.synthetic.model_copy(update={"sites": 2, "patients": 50})
    write_synthetic_sites(tmp_path, made_up)
    folder = find_sites(tmp_path)[0]
    (path,) = folder.path.glob("data/*.parquet")
    kind, value = pl.col("subject_id") % 5, pl.col("numeric_value")
    events = pl.read_parquet(path).with_columns(
        numeric_value=pl.when(kind == 0).then(value * 9).when(kind == 1).then(0).otherwise(value),
        unit=pl.when(kind == 2).then(pl.lit("blobs")).otherwise("unit"),
    )

    def rows(patients):
        events.filter(pl.col("subject_id").is_in(patients)).write_parquet(path)
        cohort, faults, report = check_for_approval(chosen, folder, ())
        assert report["sites"]
        assert cohort.labelled().summary()
        return dict(zip(*approval_rows(chosen, cohort, faults), strict=True))

    everyone = events["subject_id"].unique().sort().to_list()
    together = rows(everyone)
    assert 0.99 < max(np.linalg.norm(row.astype(float)) for row in together.values()) <= 1
    apart = rows([]) | rows(everyone[:1]) | rows(everyone[1:4]) | rows(everyone[4:])
    assert {who: row.tolist() for who, row in apart.items()} == {who: row.tolist() for who, row in together.items()}


def test_every_registered_task_has_its_approval_query_covered():
    assert {built_in(name).task.kind for name in APPROVED} == set(registry.TASKS)


@pytest.mark.parametrize(("model", "task"), [("kstamm", "plan"), ("timegraph", "binary"), ("dhg4dp", "next-visit")])
def test_the_summed_gradient_is_that_of_plain_autograd_on_one_patient_at_a_time(model, task):
    plan, inputs, labels, weights = returning(model, task, 3, "ordinary")
    site, sample = OpenSite(plan, inputs, labels, weights), Patients(OWNERS.numpy()).sample(1.0, 3, Fixed())
    clip, place = 3**0.5 * plan.study.privacy.clip, next(site.network.parameters())

    def alone(rows):
        own = inputs[rows].to(place.device), labels[rows].to(place.device)
        return clipped(Clipper(site.network, clip).gradient(lambda: site.network.losses(*own, Mode())), clip)

    slow = sum(alone(torch.from_numpy(stays_in(row))) for row in sample)
    batches = [batch for batch in by_width(sample) if len(batch)]
    assert (site.summed_gradient(batches, 32, Fixed()) - slow).norm() <= 2e-3 * slow.norm()

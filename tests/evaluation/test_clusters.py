import numpy as np
import pytest
from known_truth import metrics_for
from scipy.special import expit

from clinmm.evaluation.clusters import cluster_contributions, released_by_patient
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.scoring import scored
from clinmm.models.random_inputs import random_network
from tests.support import TASKS, random_inputs, study


def released(kind, found, patients, cap):
    return released_by_patient(
        kind, kind.contributions(found).sum(0), 0, cluster_contributions(kind, found.labels, patients, cap).sum(0), cap
    )


@pytest.mark.parametrize("task", TASKS)
def test_copies_of_a_stay_narrow_no_interval(task):
    chosen = study(*TASKS[task], "model.name=logistic")
    kind, found = metrics_of(chosen), scored(random_network(chosen), *random_inputs(chosen, 300))
    rows = np.arange(300).repeat(4)
    once, copied = kind.released(kind.contributions(found).sum(0), 0), released(kind, found[rows], rows, 4)
    assert once[kind.headline.key]
    for measure in kind.measures:
        ours, wanted = (each[measure.key] and vars(each[measure.key]) for each in (copied, once))
        assert ours == pytest.approx(wanted, abs=1e-6)


def test_patients_with_one_stay_keep_their_intervals_under_any_cap():
    kind, random = metrics_for([0.2]), np.random.default_rng(0)
    outputs = random.normal(-2, 1, 900)
    found = Scored(outputs, (random.random(900) < expit(outputs)).astype(int))
    assert released(kind, found, np.arange(900), 8) == kind.released(kind.contributions(found).sum(0), 0)


def test_a_subgroup_may_hold_all_of_those_who_return():
    kind, random = metrics_for([0.2]), np.random.default_rng(0)
    outputs = random.normal(-1, 1, 3300)
    found = Scored(outputs, (random.random(3300) < expit(outputs)).astype(int))
    returning = np.arange(300).repeat(8)
    rows = np.append(returning, np.arange(300, 3300))
    sums = cluster_contributions(kind, found.labels[rows], rows, 8).sum(0)
    ours = released_by_patient(kind, kind.contributions(found[returning]).sum(0), 0, sums, 8, is_subgroup=True)
    once = kind.released(kind.contributions(found[np.arange(300)]).sum(0), 0)
    assert vars(ours["auroc"]) == pytest.approx(vars(once["auroc"]), rel=0.05)


def test_intervals_cover_the_truth_where_a_patients_stays_are_alike_and_plain_ones_do_not():
    kind, random = metrics_for([0.2]), np.random.default_rng(0)

    def site(size):
        patients = np.arange(size).repeat(random.integers(1, 7, size))
        own, luck = random.normal(-1.5, 1, size)[patients], random.random(size)[patients]
        luck = np.where(random.random(len(patients)) < 0.8, luck, random.random(len(patients)))
        outputs = own + 0.3 * random.normal(size=len(patients))
        return Scored(outputs, (luck < expit(outputs)).astype(int)), patients

    truth, sites = kind.statistics(site(100_000)[0]), [site(400) for _ in range(200)]
    clustered = [released(kind, *each, 6) for each in sites]
    plain = [kind.released(kind.contributions(found).sum(0), 0) for found, _ in sites]
    for key in ("auroc", "oe_ratio", "specificity_at_0.2"):
        covered = [np.mean([m[key].low < truth[key].value < m[key].high for m in ms]) for ms in (clustered, plain)]
        assert 0.93 <= covered[0] < 1
        assert covered[1] < 0.85

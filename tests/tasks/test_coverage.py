import numpy as np
import pytest
from known_truth import (
    binary,
    coverage,
    multiclass,
    multiclass_metrics,
    multilabel,
    multilabel_metrics,
    regression,
)
from sklearn.metrics import roc_auc_score

from clinmm.evaluation.metrics import metrics_of
from clinmm.planning.plan import make_plan
from clinmm.study.file import load_study
from tests.support import study

pytestmark = pytest.mark.slow
DAYS = metrics_of(load_study("length-of-stay"))
KINDS = {"binary": (metrics_of(study()), binary), "multiclass": (multiclass_metrics(), multiclass)}


@pytest.mark.parametrize("noised", [False, True])
@pytest.mark.parametrize("size", [500, 5000])
@pytest.mark.parametrize("name", KINDS)
def test_the_95_percent_intervals_hold_the_truth_93_to_97_times_in_100(name, size, noised):
    noise = make_plan(study(), "abcd").queries["evaluation"].noise * noised
    shares = {key: np.mean(held) for key, held in coverage(*KINDS[name], size, noise, 2000).items()}
    assert not {key: share for key, share in shares.items() if not 0.93 <= share <= 0.97}


@pytest.mark.parametrize("noise", [0, 1.5])
@pytest.mark.parametrize("size", [500, 5000])
def test_so_do_those_of_a_regression_and_that_of_the_mae_saved_is_wider(size, noise):
    shares = {key: np.mean(held) for key, held in coverage(DAYS, regression, size, noise, 2000).items()}
    assert 0.95 <= shares.pop("mae_saved") <= 0.99
    assert not {key: share for key, share in shares.items() if not 0.93 <= share <= 0.97}


def test_so_does_that_of_a_noised_macro_auroc():
    kind, random, held = multilabel_metrics(), np.random.default_rng(0), []
    everyone = multilabel(random, 200_000)
    truths = dict(zip(kind.names, roc_auc_score(everyone.labels, everyone.outputs, average=None), strict=True))
    for _ in range(500):
        found = kind.released(
            kind.contributions(multilabel(random, 500)).sum(0) + random.normal(0, 1.5, kind.cells), 1.5
        )
        truth = np.mean([truths[name] for name in found["counted"]])
        held.append(found["macro_auroc"].low <= truth <= found["macro_auroc"].high)
    assert 0.93 <= np.mean(held) <= 0.98

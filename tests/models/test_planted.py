"""An encoder learns a label that was planted in real inputs, which summaries of the window cannot give."""

import pytest
from held_out import one_set
from planted import planted_sites, scores, study_for

from clinmm.evaluation.metrics import metrics_of

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("real_data")
def test_kstamm_learns_a_fall_in_heart_rate_that_logistic_cannot(tmp_path):
    def least_auroc(model):
        chosen = study_for("time", model)
        found = scores(chosen, trained, scored, seed=0)
        exact = metrics_of(chosen).exact
        return min(exact(found[site], scored[site].inputs.patient.numpy())["auroc"].estimate for site in found)

    trained, scored = (planted_sites("time", study_for("time", "kstamm"), one_set(name, tmp_path), 0) for name in "ab")
    assert least_auroc("kstamm") > 0.9
    assert least_auroc("logistic") < 0.75

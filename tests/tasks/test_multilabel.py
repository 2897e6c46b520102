import numpy as np
import pytest
from known_truth import multilabel, multilabel_metrics
from sklearn.metrics import average_precision_score, roc_auc_score

from clinmm.evaluation.metrics import Scored
from clinmm.evaluation.performance import Performance
from clinmm.tasks.multilabel.sections import sections

KIND, SCORED = multilabel_metrics(), multilabel(np.random.default_rng(0), 2000)


def both(scored):
    return KIND.released(KIND.contributions(scored).sum(0), 0), KIND.exact(scored, np.arange(len(scored.labels)))


def test_the_exact_measures_are_scikit_learns():
    found = {key: one.value for key, one in KIND.statistics(SCORED).items()}
    assert found["macro_auroc"] == pytest.approx(roc_auc_score(SCORED.labels, SCORED.outputs))
    assert found["macro_auprc"] == pytest.approx(average_precision_score(SCORED.labels, SCORED.outputs))
    assert [found[f"auroc_of_{name}"] for name in KIND.names] == pytest.approx(
        roc_auc_score(SCORED.labels, SCORED.outputs, average=None)
    )


@pytest.mark.parametrize("columns", [range(6), [3] * 6], ids=["different", "all the same"])
def test_without_noise_a_release_gives_the_macro_auroc_and_its_error(columns):
    released, exact = both(Scored(SCORED.outputs[:, columns], SCORED.labels[:, columns]))
    assert (released["patients"], released["having"]) == (2000, exact["having"])
    assert released["macro_auroc"].estimate == pytest.approx(exact["macro_auroc"].estimate, abs=0.004)
    assert 0.95 < released["macro_auroc"].se / exact["macro_auroc"].se < 1.3


def test_a_rare_phenotype_is_left_out_of_the_mean_and_the_report_says_so():
    labels = SCORED.labels.copy()
    labels[20:, 0] = 0
    for found in both(Scored(SCORED.outputs, labels)):
        assert (found["auroc_of_a"], found["counted"]) == (None, list("bcdef"))
        others = [found[f"auroc_of_{name}"].estimate for name in "bcdef"]
        assert found["macro_auroc"].estimate == pytest.approx(np.mean(others))
        assert "cover only 5 of the 6 phenotypes" in found["caution"]


def test_noise_alone_gives_no_estimate():
    found = KIND.released(np.random.default_rng(0).normal(0, 1.5, KIND.cells), 1.5)
    assert "too few patients" in found["not_estimated"]
    assert len(sections(KIND, {"site": Performance(**found)}, None)) == 1


def test_an_untrained_head_starts_near_each_phenotypes_rate():
    rates = KIND.rates(np.append(KIND.count(SCORED.labels), KIND.tally(SCORED.labels).sum(0)))
    assert rates == pytest.approx(SCORED.labels.mean(0), rel=0.05)


@pytest.mark.parametrize("flat", [slice(None), slice(1)], ids=["all", "one"])
def test_a_phenotype_whose_risks_are_all_alike_leaves_no_macro_auprc(flat):
    outputs = SCORED.outputs.copy()
    outputs[:, flat] = -2.0
    released, _ = both(Scored(outputs, SCORED.labels))
    assert (bool(released["macro_auroc"]), released["macro_auprc"]) == (True, None)

"""What the kinds of task that put each stay in one class have in common."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, softmax

from clinmm.evaluation.metrics import Columns, Outcomes, Scored, TaskMetrics
from clinmm.statistics.estimates import FEWEST_PER_CLASS, Floats


class Classifier(TaskMetrics):
    """The metrics of a task whose label is the number of one of `classes`."""

    calibration_intercepts = 1
    own_model_text = "a ridge logistic regression on summaries of the same features"
    enough_text = f"{FEWEST_PER_CLASS} stays in each of two classes"

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        return (labels[:, 0] if labels.ndim > 1 else labels).astype(np.int64)

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        return labels

    def is_enough(self, scored: Scored) -> bool:
        return bool((self.count(scored.labels) >= FEWEST_PER_CLASS).sum() >= 2)

    def class_logits(self, outputs: Floats) -> Floats:
        """Return a network's outputs as logits [B, classes]."""
        return outputs

    def outputs_of(self, class_logits: Floats) -> Floats:
        return class_logits

    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored:
        from clinmm.statistics.ridge import cross_validated, one_class

        logits = cross_validated(one_class, features, np.eye(len(self.classes))[scored.labels], patients)
        return Scored(self.outputs_of(logits), scored.labels)

    def columns(self, outputs: Floats) -> Columns:
        return {"risk": softmax(self.class_logits(outputs), 1)[:, -1]}

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        varied = passes if passes.shape[1] else outputs[:, None]
        each = softmax(self.class_logits(varied.reshape(-1, *varied.shape[2:])), 1).reshape(*varied.shape[:2], -1)
        entropy = entr(each.mean(1)).sum(-1) / np.log(each.shape[-1])
        return {"entropy": entropy} | ({"risk_sd": each[..., -1].std(1)} if passes.shape[1] else {})

"""A site's own correction of a model's risks: slope * logits + intercept. It is exact, so it stays at the site."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, ValidationError
from scipy.special import log_softmax

from clinmm.evaluation.classifier import Classifier
from clinmm.evaluation.metrics import Scored, TaskMetrics
from clinmm.report.site import RECALIBRATION
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_json
from clinmm.statistics.estimates import FEWEST_PER_CLASS, Floats
from clinmm.statistics.minimise import minimised
from clinmm.study.table import Table

FEWEST_FOR_A_SLOPE = 50


class Recalibration(Table):
    site: str
    model_hash: str
    slope: float = Field(gt=0)
    intercepts: list[float]
    """One for each class. The first is zero."""

    @classmethod
    def fit(cls, site: str, model_hash: str, metrics: TaskMetrics, scored: Scored) -> Self | None:
        """Fit it by maximum likelihood. A small site gets only intercepts, and one that lacks a class gets nothing."""
        if not isinstance(metrics, Classifier):
            return None
        counts, logits = metrics.count(scored.labels), metrics.class_logits(scored.outputs)
        if counts.min() < FEWEST_PER_CLASS or not np.isfinite(logits).all():
            return None
        wanted = np.eye(len(counts))[scored.labels]

        def loss(values: Floats) -> tuple[float, Floats]:
            logs = log_softmax(values[0] * logits + np.append(0, values[1:]), 1)
            errors = np.exp(logs) - wanted
            return -(logs * wanted).sum(), np.append((errors * logits).sum(), errors.sum(0)[1:])

        slopes = (0.1, 10) if counts.min() >= FEWEST_FOR_A_SLOPE else (1, 1)
        bounds = [slopes, *[(None, None)] * (len(counts) - 1)]
        slope, *intercepts = minimised(loss, np.eye(len(counts))[0], 1e-12, bounds).tolist()
        return cls(site=site, model_hash=model_hash, slope=slope, intercepts=[0.0, *intercepts])

    @classmethod
    def read(cls, path: Path, model_hash: str, metrics: TaskMetrics) -> Self:
        try:
            found = cls.model_validate({key: value for key, value in read_json(path).items() if key != "format"})
        except ValidationError:
            raise ClinmmError(
                f"{path}: not a recalibration. Give the {RECALIBRATION} beside a site's report."
            ) from None
        fits = isinstance(metrics, Classifier) and len(found.intercepts) == len(metrics.classes)
        if found.model_hash != model_hash or not fits:
            raise ClinmmError(f"{path}: made for another model. Give the one from the same run or export as the model.")
        return found

    def apply(self, metrics: TaskMetrics, outputs: Floats) -> Floats:
        assert isinstance(metrics, Classifier)
        return metrics.outputs_of(self.slope * metrics.class_logits(outputs) + self.intercepts)

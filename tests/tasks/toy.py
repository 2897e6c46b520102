"""A whole task in one module: an exponential survival model, whose hazard is constant for each stay."""

from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field

from clinmm.data.cohort import STAY, follow_stays
from clinmm.data.task_labels import TaskLabels
from clinmm.evaluation.metrics import TaskMetrics
from clinmm.models.head import TaskHead
from clinmm.report.blocks import measures_table
from clinmm.report.page import Section
from clinmm.statistics.estimates import Measure
from clinmm.statistics.means import Bounded, Means
from clinmm.study.table import Duration, duration
from clinmm.study.task import KINDS, TaskConfig

BRIER = Measure("brier", "Brier score", "logit", better="lower", meaning="the mean squared error of the risk")
MEANS = Means(Bounded(BRIER.key, 0, 1))


class Config(TaskConfig):
    kind: Literal["toy"] = Field(description=KINDS)
    per: Duration = Field("30d", description="The hazard counts events in this time.")


class Labels(TaskLabels):
    """The `label` is the time at risk, and `event` says whether the outcome ended it."""

    columns = ("label", "event")

    def found(self, events):
        at_risk = (pl.min_horizontal("outcome", "end") - pl.col("prediction_time")) / duration(self.task.per)
        label = pl.when(pl.col("label").is_not_null()).then(at_risk)
        return follow_stays(events, self.task).select(*STAY, label=label, event="label")

    def array(self, stays):
        return stays.select(pl.col("label", "event").cast(pl.Float32)).to_numpy(writable=True)

    def contrast(self):
        return pl.col("event")


class Head(TaskHead):
    """The log of the hazard, [B]."""

    def __init__(self, width, study):
        super().__init__(width, 1)

    def loss(self, outputs, labels):
        time, event = labels.unbind(1)
        return outputs.exp() * time - event * outputs


class Metrics(TaskMetrics):
    measures = (BRIER,)
    cells = MEANS.cells
    summary_text = "sums of the squared errors of the risk"

    def target(self):
        return f"the hazard of {self.task.outcome}"

    def columns(self, outputs):
        return {"risk": -np.expm1(-np.exp(outputs)), "hazard": np.exp(outputs)}

    def contributions(self, scored):
        return MEANS.contributions(self._errors(scored))

    def released(self, summary, noise):
        if not (mean := MEANS.released(summary, noise)[BRIER.key]):
            return self.unestimated("too few patients")
        return {"patients": round(mean.patients), BRIER.key: mean.estimate(BRIER.scale)}

    def statistics(self, scored):
        return MEANS.statistics(self._errors(scored))

    def _errors(self, scored):
        return {BRIER.key: np.square(self.columns(scored.outputs)["risk"] - scored.labels[:, 1])}


def sections(metrics, by_site, pooled):
    table = measures_table("performance", "The error at each site.", metrics.measures, by_site, pooled)
    return [Section("Survival", [table])]

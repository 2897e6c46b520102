"""With no outcome there is nothing to measure."""

import numpy as np

from clinmm.evaluation.metrics import Scored, TaskMetrics
from clinmm.statistics.estimates import Estimates, Floats, Statistic


class Metrics(TaskMetrics):
    measures = ()
    cells = 0
    summary_text = ""

    def contributions(self, scored: Scored) -> Floats:
        return np.zeros((len(scored.labels), 0))

    def released(self, summary: Floats, noise: float) -> Estimates:
        return {}

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        return {}

    def target(self) -> str:
        return ""

    def cohort_text(self) -> str:
        task = self.task
        if task.labels:
            return "The stays and their times came from each site's table or label files."
        return f"A stay began with {task.index}. One that had ended {task.observe} later was left out."

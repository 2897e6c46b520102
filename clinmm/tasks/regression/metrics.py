"""A number. The model predicts its median, which is what makes the absolute error least.

A held-out site releases three parts: means of its errors and predictions, its real values over fixed knots, and a
coarse table of predicted against real values.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import Columns, Outcomes, Scored, TaskMetrics
from clinmm.evaluation.performance import BySite, estimates_of
from clinmm.evaluation.settings import AnyStudy
from clinmm.report.statements import estimate_text
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimates,
    Floats,
    Measure,
    Statistic,
    interval,
    normal_scores,
    one_hot,
    ratio,
    too_few,
)
from clinmm.statistics.means import Bounded, Means
from clinmm.study.words import unit_in_words
from clinmm.tasks.regression.config import GAIN, Config
from clinmm.tasks.regression.median import Knots

_GAINS = np.sqrt([0.5, 0.35, 0.15])
"""Of the means, the knots and the table."""
_PREDICTED_EDGES, _REAL_EDGES = [-0.8, -0.4, 0, 0.4, 0.8], [-1.5, -1, -0.5, 0, 0.5, 1, 1.5]
"""In scales from the centre."""
_QUARTILES = (0.25, 0.5, 0.75)


class Metrics(TaskMetrics):
    task: Config
    main_column = "prediction"
    effect_title = "Scales"
    count_text = "how many patients have a value below the study's typical one, and how many do not"
    summary_text = (
        "sums of the model's errors and predictions, a histogram of the real values, and a table of predicted "
        "against real values"
    )
    own_model_text = "a ridge regression of the median on summaries of the same features"

    def __init__(self, study: AnyStudy) -> None:
        super().__init__(study)
        quantity = self.quantity = self.task.quantity
        self.unit = unit_in_words(quantity.unit)
        low, high = quantity.range
        centre = self.amount(quantity.centre)
        self.classes = (f"under {centre}", f"{centre} or more")
        step = f"a factor of {np.exp(min(quantity.scale, 100)):.3g}" if quantity.log else self.amount(quantity.scale)
        self.explained_text = f"the prediction, in scales of {step}"
        self.predicts = "mean" if study.model.name == "glm" else "median"
        digits = int(np.clip(2 - np.floor(np.log10(quantity.spread or 1)), 0, 9))
        meaning = f"the mean distance of a prediction from the real value{f', in {self.unit}' * bool(self.unit)}"
        self.mae = Measure("mae", "MAE", "log", digits, "lower", f"{meaning} (0 at best)")
        self.median_mae = Measure("median_mae", "MAE of the median", "log", digits, "lower", compared=False)
        self.saved = Measure("mae_saved", "MAE saved", "plain", digits, compared=False)
        self.exceeded = Measure("exceeded", "Share above prediction", "logit", 2, better=0.5)
        self.measures = (self.mae, self.median_mae, self.saved, self.exceeded)
        self._means = Means(
            Bounded("mae", 0, high - low, 8), Bounded("exceeded", 0, 1), Bounded("predicted", low, high)
        )
        self._knots = Knots(quantity)
        self._predicted_ends, self._real_ends = quantity.marks(_PREDICTED_EDGES), quantity.marks(_REAL_EDGES)
        self._shape = (len(self._predicted_ends) - 1, len(self._real_ends) - 1)
        self.cells = self._means.cells + len(self._knots) + self._shape[0] * self._shape[1]

    def amount(self, value: float) -> str:
        return f"{value:g} {self.unit}".strip()

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        return self.quantity.value(labels)

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        return labels >= self.quantity.centre

    def rates(self, counts: Floats) -> float:
        """The median's position, were the values spread as the study says."""
        below, above = counts.clip(min=1)
        return float(np.log(above / below))

    def typical_text(self, auroc: float) -> str:
        return "values spread as task.quantity says, and a model that explains a quarter of their variance"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        known, unknown = (GAIN * each.ravel() for each in np.meshgrid(normal_scores(30), normal_scores(60)))
        real = self.quantity.value(0.5 * known + 0.75**0.5 * unknown)
        return counts.sum() * self.contributions(Scored(0.5 * known, real)).mean(0)

    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored:
        from clinmm.statistics.ridge import cross_validated, distance

        positions = self.quantity.position(scored.labels)[:, None]
        return Scored(cross_validated(distance, features, positions, patients)[:, 0], scored.labels)

    def columns(self, outputs: Floats) -> Columns:
        return {"prediction": self.quantity.value(outputs)}

    def main_text(self, value: float) -> str:
        return f"{value:z.{max(0, self.mae.digits - 1)}f} {self.unit}".strip()

    def main_of(self, explained: float) -> float:
        return float(self.quantity.value(GAIN * explained))

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        return {"prediction_sd": self.quantity.value(passes).std(1)} if passes.shape[1] else {}

    def contributions(self, scored: Scored) -> Floats:
        predicted, real = self.quantity.value(scored.outputs), scored.labels
        parts = self._means.contributions(self._values(scored)), self._knots.shares(real), self._cells(predicted, real)
        return np.hstack([gain * part for gain, part in zip(_GAINS, parts, strict=True)])

    def released(self, summary: Floats, noise: float) -> Estimates:
        parts = np.split(summary, np.cumsum([self._means.cells, len(self._knots)]))
        (of_means, of_knots, table), noises = map(np.divide, parts, _GAINS), noise / _GAINS
        means = self._means.released(of_means, noises[0])
        error, exceeded, predicted = means["mae"], means["exceeded"], means["predicted"]
        patients = error.patients if error else max(0.0, of_knots.sum())
        stored: Estimates = {"patients": round(patients), "noise": noise}
        if not (error and exceeded and predicted and patients >= too_few(noises[1], len(self._knots))):
            return self.unestimated("too few patients, by the released count") | stored
        found: Estimates = {self.mae.key: error.estimate("log"), self.exceeded.key: exceeded.estimate("logit")}
        found |= {self.median_mae.key: None, self.saved.key: None, "median": None}
        if median := self._knots.median(of_knots, noises[1]):
            # A patient's two errors differ by no more than their prediction differs from the median.
            paired = (predicted.spread + (predicted.value - median.value) ** 2) / patients
            paired = min(paired, (median.sampling_variance**0.5 + (error.spread / patients) ** 0.5) ** 2)
            found["median"] = median.value
            found[self.median_mae.key] = interval(median.error, median.sampling_variance + median.noise_variance, "log")
            found[self.saved.key] = interval(
                median.error - error.value, paired + error.noise_variance + median.noise_variance, "plain"
            )
        return stored | found | {"calibration": self._released_points(table.reshape(self._shape), noises[2])}

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        values, stays = self._values(scored), np.ones(len(scored.labels))
        of_median = np.abs(scored.labels - np.median(scored.labels))
        return {
            self.mae.key: ratio(stays, values["mae"], 1),
            self.median_mae.key: ratio(stays, of_median, 1),
            self.saved.key: ratio(stays, of_median - values["mae"], 1),
            self.exceeded.key: ratio(stays, values["exceeded"], 1, share=True),
        }

    def details(self, scored: Scored) -> Estimates:
        predicted, real = self.quantity.value(scored.outputs), scored.labels
        groups = np.array_split(np.argsort(predicted), np.clip(len(real) // (5 * FEWEST_PER_CLASS), 1, 10))
        points = [_point(np.median(predicted[rows]), np.quantile(real[rows], _QUARTILES), len(rows)) for rows in groups]
        return {"median": float(np.median(real)), "calibration": points}

    def target(self) -> str:
        if self.task.labels:
            return self.labels_text()
        by_discharge = self.task.horizon == "discharge"
        ends = dict.fromkeys(filter(None, [str(self.task.outcome or ""), self.task.discharge * by_discharge, "death"]))
        return f"the time left until {' or '.join(ends)}{'' if by_discharge else ', up to ' + self.task.horizon}"

    def method_text(self, private: bool) -> str:
        low, high = self.quantity.range
        return (
            f"The model predicts a {self.predicts}. A real or predicted value outside {low:g} to {self.amount(high)} "
            "counts as that end. The median that it is compared with is each site's own, which no other single number "
            "beats there. The interval of the MAE saved errs on the wide side."
        )

    def findings(self, by_site: BySite) -> list[str]:
        saved = estimates_of(self.saved, by_site)
        groups = {
            "clearly lower": [site for site, one in saved.items() if one.low > 0],
            "not clearly different": [site for site, one in saved.items() if one.low <= 0 <= one.high],
            "clearly higher": [site for site, one in saved.items() if one.high < 0],
        }
        parts = [
            f"{how} at {' and '.join(sites) if len(sites) <= 2 else f'{len(sites)} sites'}"
            for how, sites in groups.items()
            if sites
        ]
        if not parts:
            return []
        text = f"Against predicting the site's own median for everyone, the error was {', and '.join(parts)}."
        if len(saved) == 1:
            text += f" The MAE saved was {estimate_text(next(iter(saved.values())), self.saved.digits, signed=True)}."
        return [text]

    def _values(self, scored: Scored) -> dict[str, Floats]:
        predicted = self.quantity.value(scored.outputs)
        exceeded = (1 + np.sign(scored.labels - predicted)) / 2
        return {"mae": np.abs(scored.labels - predicted), "exceeded": exceeded, "predicted": predicted}

    def _cells(self, predicted: Floats, real: Floats) -> Floats:
        """Each stay's cell in the table of predicted against real values."""
        row, column = np.digitize(predicted, self._predicted_ends[1:-1]), np.digitize(real, self._real_ends[1:-1])
        return one_hot(row * self._shape[1] + column, self._shape[0] * self._shape[1])

    def _released_points(self, table: Floats, noise: float) -> list[Estimates]:
        """Return a calibration point for each closed bin of predictions that stands above the noise."""
        ends = self.quantity.position(self._predicted_ends)
        points = []
        for low, high, counts in zip(ends[1:-2], ends[2:-1], table[1:-1], strict=True):
            if counts.sum() >= 2 * too_few(noise, len(counts)):
                shares = np.maximum.accumulate(np.append(0, counts.cumsum())) / counts.sum()
                real = self.quantity.value(np.interp(_QUARTILES, shares, self.quantity.position(self._real_ends)))
                points.append(_point(float(self.quantity.value((low + high) / 2)), real, counts.sum()))
        return points


def _point(predicted: float, quartiles: Floats, patients: float) -> Estimates:
    real = dict(zip(("lower_quartile", "median", "upper_quartile"), quartiles.tolist(), strict=True))
    return {"predicted": float(predicted), **real, "patients": round(patients)}

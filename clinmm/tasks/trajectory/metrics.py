"""A measurement's course. A held-out site releases sums of bounded errors, and a histogram of risks by expansion."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from clinmm.evaluation.metrics import Columns, Outcomes, Scored, TaskMetrics, exact_estimates
from clinmm.evaluation.performance import BySite, estimates_of
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimate,
    Estimates,
    Floats,
    Measure,
    Statistic,
    Z,
    clustered_variance,
    interval,
    normal_scores,
    ratio,
    whole_numbers,
)
from clinmm.statistics.means import Bounded, Mean, Means
from clinmm.study.features import BOUND
from clinmm.study.words import duration_in_words, unit_in_words
from clinmm.tasks.binary.metrics import Metrics as BinaryMetrics
from clinmm.tasks.trajectory.config import Config

if TYPE_CHECKING:
    from clinmm.tasks.trajectory.errors import Errors
    from clinmm.tasks.trajectory.forecast import Forecast

SAVED = Measure("mse_saved", "MSE saved", "plain", compared=False)
MAE = Measure("mae", "MAE", "log", better="lower")
COVERAGE = Measure("coverage", "Coverage", "logit", better=0.95)
WIDTH = Measure("width", "Width", "log", 2, better="lower")
VC = Measure("variance_calibration", "VC", "log", 2, better=1.0)
RNH = Measure("rnh", "RNH", "logit", 2, better="lower")
_ERRORS_GAIN, _COURSE_GAIN = 1.5, 0.6
"""The size of these two parts of the release beside the histogram's."""


class Expansion(BinaryMetrics):
    classes = ("without expansion", "with expansion")
    remedy = "A site that measures more or less often than the training sites did can cause that."


class Metrics(TaskMetrics):
    task: Config
    classes = Expansion.classes
    count_text = "how many patients had an expansion and how many did not"
    input_noise = 0.1

    def __init__(self, study: AnyStudy) -> None:
        super().__init__(study)
        self.course = self.task.trajectory
        self.feature = study.features[self.course.feature]
        self.expansion = Expansion(study)
        scales = self.course.largest_error if study.privacy.enabled else 2 * BOUND
        self.largest = largest = scales * (self.feature.scale or 1.0)
        self.largest_ratio = 9 if study.privacy.enabled else 100
        self.errors = Means(
            Bounded("mse", 0, largest**2, share=4),
            Bounded(SAVED.key, -(largest**2), largest**2, share=4),
            Bounded(MAE.key, 0, largest),
            Bounded(COVERAGE.key, 0, 1, share=3),
            Bounded(WIDTH.key, 0, 2 * largest, share=0.5),
            Bounded(VC.key, 0, self.largest_ratio, share=0.5),
            Bounded(RNH.key, 0, 1, share=0.5),
        )
        self.at_a_time = Means(Bounded("forecast", -largest, largest), Bounded("error", -largest, largest, share=2))
        self.name = self.course.feature.replace("_", " ")
        self.unit = "natural logarithms" if self.feature.log else unit_in_words(self.feature.unit) or "its own unit"
        meaning = f"the mean squared error of the forecasts of {self.name}, in {self.unit} (0 at best)"
        mse = Measure("mse", "MSE", "log", better="lower", meaning=meaning)
        self.of_errors = (mse, SAVED, MAE, COVERAGE, WIDTH, VC, RNH)
        self.measures = self.of_errors + self.expansion.measures
        self.brief = (self.headline, SAVED, COVERAGE, self.expansion.headline)
        self.cells = self.expansion.cells + self.errors.cells + len(self.course.at) * self.at_a_time.cells
        # A stay's shares of the study's times add up to 1, so together they weigh no more than one time does.
        self.sensitivity = (self.expansion.sensitivity**2 + _ERRORS_GAIN**2 + _COURSE_GAIN**2) ** 0.5
        fitted = ", one covariance and one calibration" if self.course.calibrated else " and one covariance"
        self.own_model_text = (
            "a ridge regression of each stay's rise on summaries of the same features, with one shape of course"
            f"{fitted} that were fitted to all of its stays"
        )
        self.summary_text = (
            f"sums of the errors of its forecasts of {self.name}, each patient's bounded, "
            f"and a histogram of risks by expansion, in {len(self.expansion.bins)} fixed bins"
        )

    @cached_property
    def forecast(self) -> "Forecast":
        from clinmm.tasks.trajectory.forecast import Forecast  # Planning and reports do without torch.

        return Forecast(self.course, self.task.horizon, self.feature)

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        return _expanded(labels)

    def counts_at(self, rate: float | None) -> Floats | None:
        return self.expansion.counts_at(rate)

    def typical_text(self, auroc: float) -> str:
        return f"forecasts that miss by half of the feature's scale, and {self.expansion.typical_text(auroc)}"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        spread = 0.5 * (self.feature.scale or 1.0)
        errors = spread * normal_scores()
        values = {
            "mse": errors**2,
            SAVED.key: 0.5 * spread * errors,
            MAE.key: abs(errors),
            COVERAGE.key: abs(errors) < Z * spread,
            WIDTH.key: np.full(len(errors), 2 * Z * spread),
            VC.key: (errors / spread) ** 2,
            RNH.key: np.zeros(len(errors)),
        }
        of_errors = _ERRORS_GAIN * counts.sum() * self.errors.contributions(values).mean(0)
        course = np.zeros(len(self.course.at) * self.at_a_time.cells)
        return np.hstack([self.expansion.expected(counts, auroc), of_errors, course])

    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored:
        from clinmm.tasks.trajectory.local_baseline import own_outputs

        return Scored(own_outputs(self.forecast, features, scored, patients), scored.labels)

    def columns(self, outputs: Floats) -> Columns:
        import torch

        forecast, given = self.forecast, torch.tensor(outputs)
        mean, covariance = forecast.moments(given)
        reach = Z * covariance.diagonal(dim1=1, dim2=2).sqrt()
        values = {"latest": given[:, 0], "threshold": forecast.threshold(given[:, 0])}
        for at, centre, side in zip(self.course.at, mean.T, reach.T, strict=True):
            values |= {f"forecast_{at}": centre, f"low_{at}": centre - side, f"high_{at}": centre + side}
        in_units = {name: forecast.value(each).numpy() for name, each in values.items()}
        return {"risk": forecast.risk(given).numpy(), **in_units}

    def contributions(self, scored: Scored) -> Floats:
        by_measure, by_time = self._errors(scored)
        course = [
            _COURSE_GAIN * self.at_a_time.contributions(each, dict.fromkeys(each, share)) for share, each in by_time
        ]
        risks = self.expansion.contributions(self._risks(scored))
        return np.hstack([risks, _ERRORS_GAIN * self.errors.contributions(by_measure), *course])

    def released(self, summary: Floats, noise: float) -> Estimates:
        risks, errors, course = np.split(summary, np.cumsum([self.expansion.cells, self.errors.cells]))
        found = self.expansion.released(risks, noise) | {"sums": summary[len(risks) :].tolist()}
        means = self.errors.released(errors / _ERRORS_GAIN, noise / _ERRORS_GAIN)
        if not (headline := means[self.headline.key]):
            return found | self.unestimated("too few patients, by the released count") | {"patients": found["patients"]}
        found.pop("not_estimated", None)
        # The sums count the patients with less noise than the histogram's many cells do.
        expanded = np.clip(found["events"] / headline.patients, 0, 1)
        found["classes"] = whole_numbers(headline.patients * np.array([1 - expanded, expanded]))
        found |= {"patients": sum(found["classes"]), "events": found["classes"][1], "course": []}
        for time, cells in zip(self.course.at, course.reshape(len(self.course.at), -1), strict=True):
            forecast, error = self.at_a_time.released(cells / _COURSE_GAIN, noise / _COURSE_GAIN).values()
            if forecast and error:
                found["course"].append(_point(time, forecast.value, error.value, error.estimate("plain").se))
        return found | {measure.key: _estimate(measure, means[measure.key]) for measure in self.of_errors}

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        return self.expansion.statistics(self._risks(scored)) | _error_statistics(self._errors(scored))

    def exact(self, scored: Scored, patients: NDArray[np.int64]) -> Estimates:
        errors = self._errors(scored)
        course = []
        for time, (share, each) in zip(self.course.at, errors.by_time, strict=True):
            forecast, error = (ratio(np.ones(len(share)), share * values, share) for values in each.values())
            if forecast and error and share.sum() >= FEWEST_PER_CLASS:
                se = clustered_variance(error.slopes, patients) ** 0.5
                course.append(_point(time, forecast.value, error.value, se))
        of_errors = exact_estimates(self.of_errors, _error_statistics(errors), patients)
        return of_errors | self.expansion.exact(self._risks(scored), patients) | {"course": course}

    def target(self) -> str:
        return f"the course of {self.name} over {self.task.horizon}, with its expansion ({self.rise_text})"

    def cohort_text(self) -> str:
        task = self.in_words().task
        when = "the times that each site supplied" if task.labels else f"{task.observe} after {task.index}"
        return (
            f"Forecasts were made at {when}. Stays were left out unless {self.name} was measured both in the "
            f"{task.observe} up to then and in the {task.horizon} that followed."
        )

    @property
    def rise_text(self) -> str:
        rise, relative = self.course.rise, self.course.relative_rise
        rises = [rise and f"{rise:g} {unit_in_words(self.feature.unit)}".strip(), relative and f"{100 * relative:g}%"]
        return f"a rise of {' or '.join(text for text in rises if text)}"

    @property
    def times_text(self) -> str:
        return ", ".join(map(duration_in_words, self.course.at))

    def method_text(self, private: bool) -> str:
        limit = self.largest
        clipped = (
            f"Its squared error counted as at most {limit**2:.3g}, its absolute error as {limit:.3g} and its width as "
            f"{2 * limit:.3g}, in {self.unit}, and its VC as {self.largest_ratio}, so larger ones are understated. "
        )
        return (
            "A stay had one figure for each measure, the mean over its later measurements. "
            f"{clipped * private}For the risks: {self.expansion.method_text(private)}"
        )

    def findings(self, by_site: BySite) -> list[str]:
        def at(sites: list[str]) -> str:
            return " and ".join(sites) if len(sites) <= 2 else f"{len(sites)} sites"

        better = [site for site, one in estimates_of(SAVED, by_site).items() if one.low > 0]
        worse = [site for site, one in estimates_of(SAVED, by_site).items() if one.high < 0]
        narrow = [site for site, one in estimates_of(COVERAGE, by_site).items() if one.high < 0.95]
        ways = [f"{way} at {at(sites)}" for way, sites in (("better", better), ("worse", worse)) if sites]
        beside = f"were clearly {', and '.join(ways)}" if ways else "were not clearly better or worse"
        covered = f"were too narrow at {at(narrow)}" if narrow else "show no clear sign of being too narrow"
        return [
            f"Beside carrying the latest value forward, the forecasts {beside}. Their 95% intervals {covered}.",
            *self.expansion.findings(by_site),
        ]

    def _errors(self, scored: Scored) -> "Errors":
        from clinmm.tasks.trajectory.errors import errors_of

        return errors_of(self.forecast, scored)

    def _risks(self, scored: Scored) -> Scored:
        import torch

        return Scored(logit(self.forecast.risk(torch.tensor(scored.outputs)).numpy()), _expanded(scored.labels))


def _error_statistics(errors: "Errors") -> dict[str, Statistic | None]:
    """Return the exact mean of each error. None is clipped."""
    return {key: ratio(np.ones(len(x)), x, 1, share=key == COVERAGE.key) for key, x in errors.by_measure.items()}


def _estimate(measure: Measure, mean: Mean | None) -> Estimate | None:
    """Return a mean with its interval: Wilson's for coverage, and on the plain scale if noise was added."""
    if mean is None:
        return None
    if measure is COVERAGE:
        return interval(mean.value, mean.estimate("plain").se ** 2, "logit", mean.patients)
    return mean.estimate("plain" if mean.noise_variance else measure.scale)


def _point(time: str, forecast: float, error: float, se: float) -> Estimates:
    """The mean change at one of the study's times."""
    return {"at": time, "forecast": forecast, "observed": forecast + error, "margin": Z * se}


def _expanded(labels: Outcomes) -> NDArray[np.int64]:
    return (labels[:, 0] > 0).astype(np.int64)

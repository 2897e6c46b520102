"""The time until an outcome. A held-out site releases its stays by risk, and by how and when follow-up ended."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtri

from clinmm.evaluation.metrics import Columns, Outcomes, Scored, TaskMetrics
from clinmm.evaluation.pairing import Factors
from clinmm.evaluation.performance import BySite, estimates_of
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimate,
    Estimates,
    Floats,
    Statistic,
    interval,
    one_hot,
    whole_numbers,
)
from clinmm.study.words import code_in_words, duration_in_words, listed, task_in_words
from clinmm.tasks.binary import metrics as binary
from clinmm.tasks.binary.measures import OE_RATIO, SLOPE
from clinmm.tasks.survival import measures
from clinmm.tasks.survival.config import CENSORED, COMPETING, OUTCOME, Config
from clinmm.tasks.survival.measures import C_INDEX, OBSERVED, risks_of, scores_of
from clinmm.tasks.survival.risk_sets import RiskSets
from clinmm.tasks.survival.tables import KNOTS, CurveTable, Fit, RiskTable, curves

_CURVE_PARTS = 8
"""An exact curve has so many points in each interval."""
_MOST_GROUPS, _OUTCOMES_IN_GROUP = 5, 20
"""Of a calibration plot."""
_LEAST_SPREAD = 0.2
"""Scores with a smaller standard deviation lie too close together for a noised table to give their slope."""


class Metrics(TaskMetrics):
    """`Scored.outputs` are the log-odds of the risk at the horizon, and its `labels` are as `Labels.tensor` gives."""

    task: Config
    brief = (C_INDEX, OE_RATIO, SLOPE)
    count_text = "how many patients have the outcome, a competing event or neither, and how many are censored early"
    linear_name = "proportional hazards"
    enough_text = f"{FEWEST_PER_CLASS} stays with the outcome"

    def __init__(self, study: AnyStudy) -> None:
        super().__init__(study)
        task = self.task
        competes = task.causes > 1
        self.curve = CurveTable(task)
        self.table = RiskTable(self.curve)
        self.cells = self.table.cells
        self.observed = (OBSERVED, *(measures.COMPETING_RISK, measures.KAPLAN_MEIER) * competes)
        self.measures = (*measures.OF_MODEL, *self.observed)
        self.calibration_intercepts = task.causes
        rivals = ("with a competing event",) * competes
        self.classes = ("event-free at the horizon", "censored before it", *rivals, "with the outcome")
        self.summary_text = (
            f"overlapping sums of a table of patients by predicted risk, by how their follow-up ended, and by when, in "
            f"{task.intervals} fixed intervals"
        )
        self._rivals = listed(map(code_in_words, task.competing_events))
        self._binary = binary.Metrics(study)

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        return labels.astype(np.float64)

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        time, ending = labels.T
        return np.select([ending == OUTCOME, ending == COMPETING, time < 1], [len(self.classes) - 1, 2, 1], 0)

    def rates(self, counts: Floats) -> Floats:
        """Return each cause's hazard, as if those who left did so halfway to the horizon."""
        reached, censored, *events = counts.clip(min=1)
        return np.array(events[::-1]) / (reached + (censored + sum(events)) / 2)

    def counts_at(self, rate: float | None) -> Floats | None:
        return None if rate is None else np.array([1 - rate, *[0] * (len(self.classes) - 2), rate])

    def typical_text(self, auroc: float) -> str:
        return f"a calibrated model with an AUROC of about {auroc:g}, and events and censoring spread evenly over time"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        """Scores are normal, and hazards proportional."""
        curve = self.curve
        reached, censored, *events = counts.clip(min=1e-6)
        widths = np.diff(curve.edges)
        totals = np.hstack([censored * np.convolve(widths, [0.5, 0.5]), reached, *np.outer(events[::-1], widths)])
        centres = np.linspace(-7, 1.5, 86)
        densities = np.exp(-np.square((KNOTS - centres[:, None]) / max(_LEAST_SPREAD, 1.3 * ndtri(auroc))) / 2)
        misses = densities @ risks_of(KNOTS) / densities.sum(1) - curve.sets(totals).incidence(OUTCOME).value
        return self.table.summary(self.table.spread(densities[abs(misses).argmin()], np.exp(KNOTS), totals))

    def contributions(self, scored: Scored) -> Floats:
        return self.table.contributions(scores_of(scored.outputs), scored.labels)

    def factors(self) -> Factors:
        return Factors(self.table.recovery, self.curve.recovery)

    def score_sums(self, outputs: Floats) -> Floats:
        return self.table.by_score(scores_of(outputs))

    def outcome_sums(self, labels: Outcomes) -> Floats:
        return self.curve.contributions(labels)

    def rank_slopes(self, summary: Floats, noise: float) -> dict[str, Floats]:
        sets = self.table.fit(self.table.recovered(summary), noise).sets
        found = measures.of_model(sets, self.table.scores)
        return {key: one.slopes.reshape(len(KNOTS), -1) for key, one in found.items() if one}

    def released_curves(self, counts: Floats, noise: float) -> Estimates:
        """Return all of a `Performance` that needs no model, from the recovered counts of a `CurveTable`."""
        curve = self.curve
        labels = np.column_stack([curve.steps == curve.last, curve.endings])
        classes = whole_numbers(counts @ one_hot(self.class_of(labels), len(self.classes)))
        found = {"patients": whole_numbers(counts.sum(keepdims=True))[0], "events": classes[-1], "classes": classes}
        return dict.fromkeys(measure.key for measure in self.measures) | found | curve.released(counts, noise)

    @property
    def outcome_cells(self) -> int:
        return self.curve.cells

    def outcome_contributions(self, labels: Outcomes) -> Floats:
        return self.curve.contributions(labels)

    def outcome_released(self, sums: Floats, noise: float) -> Estimates:
        found = self.released_curves(sums @ self.curve.recovery, noise)
        found.pop("ratios", None)
        return found | {"rate": found[OBSERVED.key]}

    def outcome_exact(self, labels: Outcomes) -> Estimates:
        sets, _ = _exact(labels)
        risks = measures.of_curves(sets, self.task.causes).items() if _reaches_horizon(sets) else ()
        found: Estimates = {key: _risk(one) for key, one in risks}
        return found | {"patients": len(labels), "curves": self.exact_curves(labels), "rate": found.get(OBSERVED.key)}

    def rate_text(self) -> str:
        return f"The risk of the outcome at {duration_in_words(self.task.horizon)}"

    def released(self, summary: Floats, noise: float) -> Estimates:
        table = self.table.recovered(summary)
        found = self.released_curves(table.sum(0), noise * self.table.noise_of_rows(np.ones(len(KNOTS))))
        ratios = found.pop("ratios", {})
        has_few = found["events"] < FEWEST_PER_CLASS + noise
        reason = {"not_estimated": "too few patients with the outcome, by the released count"}
        if has_few and not noise:
            return found | reason
        fit = self.table.fit(table, noise)
        statistics = measures.of_model(fit.sets, self.table.scores)
        if not ratios:
            statistics = {key: statistics[key] for key in (C_INDEX.key, SLOPE.key)}
            found["caution"] = "too few patients were followed to the horizon to estimate the risk at that time"
        if noise and (found["events"] < binary.fewest_for_all(noise) or self._spread(fit) < _LEAST_SPREAD):
            statistics[SLOPE.key] = None
        for measure in measures.OF_MODEL:
            if one := statistics.get(measure.key):
                own = self.table.for_ranks(fit) if measure in (C_INDEX, measures.AUROC) else fit
                ratios[measure.key] = own.ratio(one, measure.scale)
                found[measure.key] = None if has_few else ratios[measure.key].estimate(measure.scale)
        found |= {"ratios": ratios} if noise else {}
        if not found[C_INDEX.key]:
            return found | reason
        return found | {"calibration": list(self._calibration(table, fit, noise)) if found[OBSERVED.key] else []}

    def _spread(self, fit: Fit) -> float:
        shares = fit.sets.counts / fit.sets.at_risk[0]
        return float(abs(shares @ np.square(self.table.scores - shares @ self.table.scores)) ** 0.5)

    def _calibration(self, table: Floats, fit: Fit, noise: float) -> Iterator[Estimates]:
        """Yield the observed risk in groups of knots. They are cut by the fit, which is smooth."""
        fitted = fit.sets.counts.reshape(table.shape)
        stays = fitted.sum(1).clip(min=0)
        groups = _groups(stays, fitted[:, self.curve.endings == OUTCOME].sum() / (1 + noise / 2))
        for rows in 1.0 * (np.unique(groups)[:, None] == groups):
            own_noise = noise * self.table.noise_of_rows(rows)
            own = self.curve.fit(rows @ table, own_noise)
            if self.curve.followed_steps(own, own_noise / 4) == self.task.intervals and rows @ stays > 0:
                observed = own.estimate(measures.of_curves(own.sets, 1)[OBSERVED.key])
                yield from _point(np.average(risks_of(KNOTS), weights=rows * stays), observed, rows @ stays)

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        sets, _ = _exact(scored.labels)
        found = measures.of_model(sets, scores_of(scored.outputs)) | measures.of_curves(sets, self.task.causes)
        return (
            found if _reaches_horizon(sets) else dict.fromkeys(found) | {m.key: found[m.key] for m in (C_INDEX, SLOPE)}
        )

    def exact_curves(self, labels: Outcomes) -> list[Estimates]:
        """Return the `curves` of a `Performance`, from the exact times."""
        sets, moments = _exact(labels)
        times = np.interp(
            np.arange(1, _CURVE_PARTS * self.task.intervals + 1) / _CURVE_PARTS,
            np.arange(self.curve.last),
            self.curve.edges,
        )
        times = times if _reaches_horizon(sets) else times[times <= labels[:, 0].max()]
        steps = np.searchsorted(moments, times, "right")
        points = (measures.of_curves(sets, self.task.causes, step) for step in steps)
        estimates = [{key: _risk(one) for key, one in point.items()} for point in points]
        return curves(times, estimates, len(labels) - np.searchsorted(np.sort(labels[:, 0]), times).astype(float))

    def details(self, scored: Scored) -> Estimates:
        outcomes = int(self.count(scored.labels)[-1])
        _, levels, stays = np.unique(scores_of(scored.outputs), return_inverse=True, return_counts=True)
        groups = _groups(stays, outcomes)[levels]
        points: list[Estimates] = []
        for part in (scored[groups == group] for group in np.unique(groups)):
            if _reaches_horizon(sets := _exact(part.labels)[0]):
                observed = _risk(measures.of_curves(sets, 1)[OBSERVED.key])
                points += _point(expit(part.outputs).mean(), observed, len(part.labels))
        return {"events": outcomes, "curves": self.exact_curves(scored.labels), "calibration": points}

    def is_enough(self, scored: Scored) -> bool:
        return bool(self.count(scored.labels)[-1] >= FEWEST_PER_CLASS)

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        return {"risk_sd": expit(passes).std(1)} if passes.shape[1] else {}

    def target(self) -> str:
        task = self.task
        outcome = self.labels_text() if task.labels else task.outcome
        rivals = "other events" if task.labels else self._rivals
        return f"the risk of {outcome} {self.horizon_text()}" + f", with {rivals} competing" * bool(self._rivals)

    def cohort_text(self) -> str:
        task = self.task
        horizon = duration_in_words(task.horizon)
        if task.labels:
            start = f"Each site supplied its own patients, with {self.labels_text()} and the length of follow-up."
        else:
            last_seen = f"each patient's last {code_in_words(task.followed_until)}" if task.followed_until else None
            ends = " or ".join(filter(None, (last_seen or "the end of an observation period", task.data_until)))
            start = (
                f"Follow-up began {duration_in_words(task.observe)} after {task_in_words(task).index}, for patients "
                f"with no event by then, and ended at {ends}."
            )
        competing = f" Competing events ({self._rivals}) counted as one cause." * bool(self._rivals)
        return f"{start} Patients with no event were censored at the end of follow-up, or at {horizon}.{competing}"

    def method_text(self, private: bool) -> str:
        task = self.task
        ends = ", ".join(f"{day:.0f}" if day >= 100 else f"{day:.3g}" for day in task.days * task.edges[1:])
        estimator, slope = ("Aalen-Johansen", "Fine and Gray's") if task.causes > 1 else ("Kaplan-Meier", "Cox's")
        corrected = (
            " Each measure was taken on a smooth fit to the table, and corrected to first order for what the fit "
            "missed. Intervals are Fieller's."
        )
        return (
            f"The model's cause-specific hazards were constant within intervals that ended at {ends} days, and its "
            f"risk is the cumulative incidence at the last. Observed risks are {estimator} estimates on those "
            "intervals, with each censored patient at risk for their part of one. The C-index is Harrell's. The AUROC "
            "and the Brier score are at the horizon, weighted by the inverse probability of censoring. The calibration "
            f"slope is the coefficient of log(-log(1 - risk)) in {slope} model. All assume that censoring is unrelated "
            f"to a patient's risk.{corrected * private}"
        )

    def findings(self, by_site: BySite) -> list[str]:
        if not (risks := estimates_of(OBSERVED, by_site)):
            return []
        ranked = sorted(risks, key=lambda site: risks[site].estimate)
        low, high = risks[ranked[0]], risks[ranked[-1]]
        spread = f"ran from {low.estimate:.1%} ({ranked[0]}) to {high.estimate:.1%} ({ranked[-1]})"
        if len(risks) == 1:
            spread = f"was {low.estimate:.1%} (95% interval {low.low:.1%} to {low.high:.1%})"
        horizon = duration_in_words(self.task.horizon)
        return [f"The observed risk of the outcome at {horizon} {spread}.", *self._binary.findings(by_site)]


def _exact(labels: Outcomes) -> tuple[RiskSets, Floats]:
    return RiskSets.exact(labels[:, 0], labels[:, 1].astype(np.int64))


def _reaches_horizon(sets: RiskSets) -> bool:
    """Return whether the curve goes as far: someone was followed that long, or the last to leave had an event."""
    return bool((sets.steps == sets.last).any() or CENSORED not in sets.endings[sets.steps == sets.steps.max()])


def _risk(one: Statistic) -> Estimate | None:
    return interval(one.value, float(np.square(one.slopes).sum()), "logit", one.out_of)


def _groups(stays: NDArray[Any], outcomes: float) -> NDArray[np.int64]:
    """Return the group of each level of risk, given its stays. The groups are of about one size."""
    parts = np.clip(outcomes // _OUTCOMES_IN_GROUP, 1, _MOST_GROUPS)
    return ((stays.cumsum() - stays / 2) * parts // stays.sum()).clip(0, parts - 1).astype(np.int64)


def _point(predicted: float, observed: Estimate | None, stays: float) -> Iterator[Estimates]:
    if observed:
        ends = {"observed": observed.estimate, "low": observed.low, "high": observed.high}
        yield {"predicted": float(predicted), **ends, "patients": round(float(stays))}

"""The base class of each task's `Metrics`: what a held-out site releases, and the measures made from it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from clinmm.evaluation.pairing import Factors
from clinmm.evaluation.performance import BySite
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.distributions import share_of
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimates,
    Floats,
    Measure,
    Statistic,
    clustered_variance,
    interval,
    one_hot,
    whole_numbers,
)
from clinmm.study.registry import TASKS
from clinmm.study.words import code_in_words, duration_in_words, task_in_words

Outcomes = NDArray[Any]
"""[B, ...]: what happened, in the task's own form."""
Columns = dict[str, Any]
"""Named arrays or lists, with one value for each stay."""


@dataclass(frozen=True)
class Scored:
    """B stays, with what a model made of each and what happened."""

    outputs: Floats
    """[B, ...]: the head's, such as log-odds [B] or logits [B, classes]."""
    labels: Outcomes
    plan_valid: NDArray[np.bool_] | None = None
    """[B]: whether the proposed plan keeps to the study's rules."""
    plan_agreement: Floats | None = None
    """[B]: from 0 to 1, how well it agrees with the real plan."""
    disturbed: Floats | None = None
    """The outputs again, with the task's `input_noise`."""

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: value[rows] for name, value in vars(self).items() if value is not None})


class TaskMetrics(ABC):
    """How one kind of task is evaluated: from a noised sum of each stay's contribution, or exactly at a site.

    A task must give `measures`, `cells`, `summary_text` and the abstract methods. All else has a default.
    """

    measures: tuple[Measure, ...]
    """The first is the headline."""
    cells: int
    """The length of a summary."""
    summary_text: str
    """What a summary holds, in words."""
    sensitivity: float = 1.0
    """The gate holds a patient's contribution to this norm for each row that may count. A longer one is biased."""
    classes: tuple[str, ...] = ("in the cohort",)
    """The groups that `count` puts each patient in."""
    tallies = 0
    """The length of `tally`."""
    count_text = "how many patients there are"
    """What the released `count` and `tally` hold, in words."""
    cluster_groups = 0
    """Where `design_effect` tells the labels 0, 1 and so on apart: how many there are."""
    calibration_intercepts = 0
    """The intercepts that calibration fits: one for all of the head's log-odds, one for each, or none to skip it."""
    linear_name = ""
    """What a linear model of this task is called, if that is not the model's own name."""
    own_model_text = ""
    """What `own_model` is, in words. Empty if the task has none."""
    enough_text = f"{2 * FEWEST_PER_CLASS} stays"
    """What `is_enough` asks for, in words."""
    input_noise = 0.0
    """If it measures robustness: the noise to put on measurements, in each feature's scale."""
    main_column = "risk"
    """The one of `columns` by which stays are explained, from its highest value down."""
    explains = True
    """Whether `predict` can explain `main_column`, and follow it through the window."""
    explained_text = "the log-odds of the risk"
    """What the head's `explained` is."""
    effect_title = "Log-odds"
    """The heading of a feature's part in `explained`."""

    def __init__(self, study: AnyStudy) -> None:
        self.task = study.task
        self.has_model = study.has_model

    @property
    def headline(self) -> Measure:
        return self.measures[0]

    @cached_property
    def brief(self) -> tuple[Measure, ...]:
        """The few measures that a short table shows."""
        return self.measures

    @abstractmethod
    def contributions(self, scored: Scored) -> Floats:
        """Return what each stay adds to the released summary, [B, cells], from its own row of `scored` alone."""

    @abstractmethod
    def released(self, summary: Floats, noise: float) -> Estimates:
        """Return the keys of a `Performance`, from a summary with this much noise on each cell.

        They are `patients`, each measure, and perhaps `classes` and details. Intervals hold the noise too.
        """

    @abstractmethod
    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        """Return each measure exactly, with a slope for each stay."""

    @abstractmethod
    def target(self) -> str:
        """Return what is predicted, in words."""

    def factors(self) -> Factors:
        """Return how a summary is made of `score_sums` and `outcome_sums`. Only a task with comparators has these."""
        raise NotImplementedError

    def score_sums(self, outputs: Floats) -> Floats:
        raise NotImplementedError

    def outcome_sums(self, labels: Outcomes) -> Floats:
        raise NotImplementedError

    def rank_slopes(self, summary: Floats, noise: float) -> dict[str, Floats]:
        """Return how one more stay would move each released measure of ranking, [scores, outcomes]."""
        raise NotImplementedError

    def details(self, scored: Scored) -> Estimates:
        """Return the exact form of what `released` gives beside its measures."""
        return {}

    def exact(self, scored: Scored, patients: NDArray[np.int64]) -> Estimates:
        """Return the keys of a `Performance` over every stay. They are not private, and stay at the site."""
        return {
            "patients": len(np.unique(patients)),
            "stays": len(patients),
            "classes": whole_numbers(self.count(scored.labels)),
            **exact_estimates(self.measures, self.statistics(scored), patients),
            **self.details(scored),
        }

    def unestimated(self, reason: str) -> Estimates:
        return {"patients": None, **dict.fromkeys(measure.key for measure in self.measures), "not_estimated": reason}

    def design_effect(self, measure: Measure, stays: Floats, effects: Floats) -> float:
        """Return how many stays are worth one patient, given that for all stays and then each of `cluster_groups`."""
        return float(effects[0])

    def most_in_groups(self, cap: int) -> Floats:
        """Return the most rows that one patient can have: in all, and then in each of `cluster_groups`."""
        return np.full(1 + self.cluster_groups, float(cap))

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        """Return the outcomes that a cohort's label tensor stands for."""
        return labels

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        """Return each stay's place in `classes`, [B]."""
        return np.zeros(len(labels), np.int64)

    def count(self, labels: Outcomes) -> Floats:
        """Return the number of stays in each of `classes`."""
        return one_hot(self.class_of(labels), len(self.classes)).sum(0)

    @property
    def outcome_cells(self) -> int:
        """The length of the sums that describe the outcome in a study with no model. Zero if there are none."""
        return len(self.classes) * (len(self.classes) > 1)

    def outcome_contributions(self, labels: Outcomes) -> Floats:
        """Return what each stay adds to those sums, [B, outcome_cells], with a norm of at most 1."""
        return one_hot(self.class_of(labels), len(self.classes))

    def outcome_released(self, sums: Floats, noise: float) -> Estimates:
        """Return the keys of a `Performance` from those sums: `patients`, the outcome's `rate`, and any details."""
        total = float(sums.sum())
        errors = noise**2 * np.array([[1, 1], [1, len(sums)]])
        is_clear = total >= max(1, 4 * errors[1, 1] ** 0.5)
        shares = [asdict(share_of(count, total, errors)) if is_clear else None for count in sums.tolist()]
        return {"patients": max(0, round(total)), "shares": shares, "rate": shares[-1]}

    def outcome_exact(self, labels: Outcomes) -> Estimates:
        """Return the same from one stay of each patient, at the site."""
        return self.outcome_released(self.outcome_contributions(labels).sum(0), 0)

    def rate_text(self) -> str:
        """Return what the `rate` is, to begin a sentence."""
        last = self.classes[-1]
        return f"The share of patients {last if last.startswith('with') else f'in the class {last}'}"

    def tally(self, labels: Outcomes) -> Floats:
        """Return what each stay adds to further sums that are released with the count: [B, tallies], of norm <= 1."""
        return np.zeros((len(labels), 0))

    def rates(self, counts: Floats) -> Any:
        """Return what an untrained head should predict for everyone, given the released counts and then tallies."""
        return None

    def counts_at(self, rate: float | None) -> Floats | None:
        """Return what a patient adds to the count and the tallies on average, if `rate` of all are in the last class.

        None means that a forecast cannot do without the rate.
        """
        others = len(self.classes) - 1
        last = rate if rate and others else 1 / len(self.classes)
        return np.array([(1 - last) / max(1, others)] * others + [last] + [0] * self.tallies)

    def typical_text(self, auroc: float) -> str:
        """Return what `expected` assumes, in words. Empty if the task has no forecast."""
        return ""

    def expected(self, counts: Floats, auroc: float) -> Floats:
        """Return the mean summary of a typical model at a site with these counts and then tallies, for a forecast."""
        raise NotImplementedError

    def is_enough(self, scored: Scored) -> bool:
        """Return whether these stays support exact metrics, and a model of their own."""
        return len(scored.labels) >= 2 * FEWEST_PER_CLASS

    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored | None:
        """Return the same stays under a model that the site builds alone from their summaries, cross-validated."""
        return None

    def columns(self, outputs: Floats) -> Columns:
        """Return what `predict` says of each stay."""
        return {self.main_column: expit(outputs)}

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        """Return more columns, given also the outputs [B, passes, ...] under dropout. There may be no passes."""
        return {}

    def main_text(self, value: float) -> str:
        """Return a value of `main_column` as text."""
        return f"{value:.1%}"

    def main_of(self, explained: float) -> float:
        """Return the value of `main_column` for the head's `explained`."""
        return float(expit(explained))

    def inputs_text(self) -> str:
        """Return what the target is predicted from, in words."""
        task = self.task
        if task.every:
            return f"the {task.observe} before each prediction. It predicts {self._schedule_text()}"
        if not re.search("[1-9]", task.observe):
            return f"what was known at {'the time of prediction' if task.labels else task.index}"
        return f"the {task.observe} {'before the time of prediction' if task.labels else f'after {task.index}'}"

    def _schedule_text(self) -> str:
        every, until = (duration_in_words(str(each)) for each in (self.task.every, self.task.until))
        return f"every {every.removeprefix('1 ')}, for up to {until} of a stay"

    def labels_text(self) -> str:
        """Return what a study's label files hold, in words."""
        return f"the outcome “{str(self.task.labels).replace('_', ' ')}”"

    def in_words(self) -> Self:
        """Return a copy whose sentences have words in place of the task's codes and lengths of time."""
        worded = copy(self)
        worded.task = task_in_words(self.task)
        return worded

    def horizon_text(self) -> str:
        return f"by {self.task.discharge}" if self.task.horizon == "discharge" else f"within {self.task.horizon}"

    def cohort_text(self) -> str:
        """Return the sentences of a report's methods on which stays count."""
        worded = self.in_words()
        task = worded.task
        if task.labels:
            return (
                f"Each site supplied its own patients, with {self.labels_text()} and the time of prediction for each."
            )
        if task.every:
            share = f"One in {self.task.stride} of those times" if self.task.stride > 1 else "Each of those times"
            return (
                f"Each stay began with {task.index}. A prediction was made {self._schedule_text()}, "
                f"until discharge, death or the outcome, from the {task.observe} before it. The outcome was "
                f"{worded.target()}{', during the stay' * (task.horizon != 'discharge')}. {share} counted, whatever "
                "the length of the stay, and all weighed the same. So each count and measure is of predictions, and "
                "not of patients. Stays whose end was unknown were excluded."
            )
        last_seen = task.followed_until and f"each patient's last {code_in_words(task.followed_until)}"
        ends = " or ".join(filter(None, (last_seen, task.data_until)))
        return (
            f"Each stay began with {task.index}, and the time of prediction was {task.observe} later. The outcome was "
            f"{worded.target()}. Patients who had {'been discharged, ' * (task.horizon == 'discharge')}died or had "
            "the outcome by the time of prediction were excluded, as were those whose outcome was unknown."
            f"{f' Follow-up ended at {ends}.' * bool(ends)}"
        )

    def method_text(self, private: bool) -> str:
        """Return the sentences of a report's methods on how the measures follow from a released summary."""
        return ""

    def findings(self, by_site: BySite) -> list[str]:
        """Return what a report's opening says beyond the headline measure."""
        return []


def metrics_of(study: AnyStudy) -> TaskMetrics:
    """Return the `Metrics` of a study's task."""
    return TASKS.part(study.task.kind, "Metrics")(study)


def exact_estimates(
    measures: Sequence[Measure], statistics: Mapping[str, Statistic | None], patients: NDArray[np.int64]
) -> Estimates:
    """Return each measure with an interval that allows for a patient's stays being alike."""
    return {
        measure.key: (one := statistics.get(measure.key))
        and interval(one.value, clustered_variance(one.slopes, patients), measure.scale, one.out_of)
        for measure in measures
    }


def describe_task(study: AnyStudy, *, in_words: bool = False) -> str:
    """Return a study in one sentence: with its own codes, which a site approves, or `in_words` for a report."""
    model = study.model
    name = model.name if model.is_linear else f"{model.size} {model.name}"
    name = re.sub(r"\b(kstamm|mstgca|dhg4dp|mskt)$", lambda acronym: acronym[0].upper(), name)
    name = "generalised linear" if name == "glm" else name
    metrics = metrics_of(study).in_words() if in_words else metrics_of(study)
    name = (metrics.linear_name if model.is_linear else None) or name
    if not study.has_model:
        outcome = f" and of their outcome, {metrics.target()}" * bool(metrics.outcome_cells)
        return f"A description of the patients{outcome}. No model is fitted."
    return f"A {name} model predicts {metrics.target()}, from {metrics.inputs_text()}."

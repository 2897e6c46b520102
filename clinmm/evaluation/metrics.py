"""What evaluation needs to know about one kind of task. Nothing outside the kinds looks at `task.kind`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from clinmm.statistics.estimates import (
    Estimate,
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
from clinmm.study.schema import Study
from clinmm.study.words import task_in_words

Outcomes = NDArray[Any]
"""[B, ...]: what happened, in the kind's own form."""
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
    """The outputs again, with the kind's `input_noise`."""

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: value[rows] for name, value in vars(self).items() if value is not None})


class TaskMetrics(ABC):
    classes: tuple[str, ...]
    """The groups that `count` puts each patient in. One will do."""
    tallies = 0
    """The length of `tally`."""
    measures: tuple[Measure, ...]
    """The first is the headline."""
    brief: tuple[Measure, ...]
    """The few that a short table shows."""
    cells: int
    """The length of a summary."""
    sensitivity: float = 1.0
    """The norm to which the gate holds a stay's contribution. One that is longer biases the measures."""
    cluster_groups = 0
    """Where `design_effect` tells the labels 0, 1 and so on apart: how many there are."""
    calibration_intercepts = 0
    """The intercepts that calibration fits: one for all of the head's log-odds, one for each, or none to skip it."""
    count_text: str
    summary_text: str
    """The two releases, in words."""
    own_model_text: str
    enough_text: str
    """`own_model` and `is_enough`, in words."""
    input_noise = 0.0
    """If it measures robustness: the noise to put on measurements, in each feature's scale."""
    main_column = "risk"
    """Of `columns`. Stays are explained from its highest value down."""
    explains = True
    """Whether `predict` can explain `main_column`, and follow it through the window."""
    explained_text, effect_title = "the log-odds of the risk", "Log-odds"
    """What the head's `explained` is, and the heading of a feature's part in it."""

    @classmethod
    @abstractmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Build it from a study's settings."""

    @property
    def headline(self) -> Measure:
        return self.measures[0]

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        """From a cohort's label tensor."""
        return labels

    @abstractmethod
    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        """[B]: each stay's place in `classes`."""

    def count(self, labels: Outcomes) -> Floats:
        """The number of stays in each of `classes`."""
        return one_hot(self.class_of(labels), len(self.classes)).sum(0)

    def tally(self, labels: Outcomes) -> Floats:
        """[B, tallies]: what each stay adds, at most 1 in norm, to further sums that are released with the count."""
        return np.zeros((len(labels), 0))

    @abstractmethod
    def is_enough(self, scored: Scored) -> bool:
        """Whether these stays support exact metrics, and a model of their own."""

    @abstractmethod
    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored:
        """The same stays under what a site could build alone from their summaries, cross-validated by patient."""

    @abstractmethod
    def columns(self, outputs: Floats) -> Columns:
        """What `predict` says of each stay."""

    def main_text(self, value: float) -> str:
        """A value of `main_column`."""
        return f"{value:.1%}"

    def main_of(self, explained: float) -> float:
        """From the head's `explained`."""
        return float(expit(explained))

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        """More columns, given also the outputs [B, passes, ...] under dropout. There may be no passes."""
        return {}

    @abstractmethod
    def rates(self, counts: Floats) -> Any:
        """What an untrained head should predict for everyone, given the sum of the released counts and then tallies."""

    @abstractmethod
    def contributions(self, scored: Scored) -> Floats:
        """[B, cells]: what each stay adds to the released summary, from its own row of `scored` alone."""

    @abstractmethod
    def released(self, summary: Floats, noise: float) -> Estimates:
        """From a noised summary, with `patients` and perhaps their `classes`. Intervals hold the noise too."""

    def design_effect(self, measure: Measure, stays: Floats, effects: Floats) -> float:
        """How many stays are worth one patient, given that figure for all stays and then each of `cluster_groups`."""
        return float(effects[0])

    @abstractmethod
    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        """Each measure, exactly, with a slope for each stay."""

    @abstractmethod
    def details(self, scored: Scored) -> Estimates:
        """The exact form of what `released` gives beside its measures."""

    @abstractmethod
    def target(self, task: Mapping[str, Any]) -> str:
        """What is predicted, in words."""

    def inputs_text(self, task: Mapping[str, Any]) -> str:
        """What it is predicted from."""
        when = "before the time of each label" if task["labels"] else f"after {task['index']}"
        return f"the {task['observe']} {when}"

    def cohort_text(self, task: Mapping[str, Any]) -> str:
        """For a report's methods."""
        if task["labels"]:
            return (
                "The stays, their times of prediction and their outcomes came from each site's label files for "
                f"{task['labels']}."
            )
        last_seen = task.get("followed_until") and f"each patient's last {task['followed_until']}"
        ends = " or ".join(filter(None, (last_seen, task["data_until"])))
        return (
            f"A stay began with {task['index']}, and {self.target(task)} was predicted {task['observe']} later. Stays "
            f"that by then had ended in {'discharge, ' * (task['horizon'] == 'discharge')}death or the outcome were "
            f"left out, as were those whose outcome is unknown.{f' Follow-up ended at {ends}.' * bool(ends)}"
        )

    @abstractmethod
    def method_text(self, private: bool) -> str:
        """How the measures follow from a released summary."""

    def findings(self, by_site: Mapping[str, Estimates]) -> list[str]:
        """What a report's opening says beyond the headline measure."""
        return []

    def exact(self, scored: Scored, patients: NDArray[np.int64]) -> Estimates:
        """Metrics over every stay. They are not private, and stay at the site."""
        found = self.statistics(scored)

        def estimate(measure: Measure) -> Estimate | None:
            if (one := found.get(measure.key)) is None:
                return None
            return interval(one.value, clustered_variance(one.slopes, patients), measure.scale, one.out_of)

        sizes: Estimates = {"patients": len(np.unique(patients)), "stays": len(patients)}
        sizes["classes"] = whole_numbers(self.count(scored.labels))
        return sizes | {measure.key: estimate(measure) for measure in self.measures} | self.details(scored)

    def unestimated(self, reason: str) -> Estimates:
        return {"patients": None, **dict.fromkeys(measure.key for measure in self.measures), "not_estimated": reason}


def metrics_of(study: Study | Mapping[str, Any]) -> TaskMetrics:
    """From a study, or from its settings as results hold them."""
    settings = study.settings() if isinstance(study, Study) else study
    return TASKS.part(settings["task"]["kind"], "Metrics").of(settings)


def describe_task(study: Mapping[str, Any], *, in_words: bool = False) -> str:
    """With the study's own codes, which are what a site approves; or `in_words`, for a report's opening."""
    task, model = task_in_words(study["task"]) if in_words else study["task"], study["model"]
    name = model["name"] if model["name"] == "logistic" else f"{model['size']} {model['name']}"
    kind = metrics_of(study)
    return f"A {name} model predicts {kind.target(task)}, from {kind.inputs_text(task)}."

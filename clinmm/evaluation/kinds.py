"""The kind of task that a study has."""

from collections.abc import Mapping
from typing import Any

from clinmm.evaluation.binary import Binary
from clinmm.evaluation.kind import Kind
from clinmm.evaluation.multiclass import Multiclass
from clinmm.evaluation.multilabel import Multilabel
from clinmm.evaluation.next_visit import NextVisit
from clinmm.evaluation.regression import Regression
from clinmm.evaluation.trajectory import Trajectory
from clinmm.evaluation.words import task_in_words
from clinmm.study.quantity import Quantity
from clinmm.study.schema import Study


def kind_of(study: Study | Mapping[str, Any]) -> Kind:
    """From a study, or from its settings as results hold them."""
    settings = study.settings() if isinstance(study, Study) else study
    task = settings["task"]
    if task["kind"] == "multiclass":
        return Multiclass(task["classes"], plans=bool(task.get("plan")))
    if task["kind"] == "next-visit":
        return NextVisit(task["visits"]["codes"])
    if task["kind"] == "multilabel":
        return Multilabel(sorted(task["phenotypes"]["groups"]))
    if task["kind"] == "regression":
        return Regression(Quantity(**task["quantity"]))
    if task["kind"] == "trajectory":
        return Trajectory(settings)
    return Binary(settings["evaluation"]["thresholds"])


def describe_task(study: Mapping[str, Any], *, in_words: bool = False) -> str:
    """With the study's own codes, which are what a site approves; or `in_words`, for a report's opening."""
    task, model = task_in_words(study["task"]) if in_words else study["task"], study["model"]
    name = model["name"] if model["name"] == "logistic" else f"{model['size']} {model['name']}"
    kind = kind_of(study)
    return f"A {name} model predicts {kind.target(task)}, from {kind.inputs_text(task)}."

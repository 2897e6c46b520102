"""The keys of `[training]` for a regression."""

from typing import Literal

from pydantic import Field

from clinmm.study.model import Model
from clinmm.study.schema import MethodConfig, Privacy, Study
from clinmm.study.task import TaskConfig
from clinmm.study.terms import terms_of

FAMILIES = {"binary": ("logistic",), "regression": ("linear", "poisson"), "survival": ("hazards",)}
"""By the kind of task. The first is its default."""
ROUNDS = 6
MOST_EXACT_ROUNDS = 40


class Config(MethodConfig):
    method: Literal["glm"] = Field("glm", description="glm: Newton's method on summed scores and information.")
    rounds: int = Field(
        ROUNDS, ge=1, le=10_000, description="Steps of Newton's method. Without DP it stops when it has converged."
    )

    def for_privacy(self, privacy: Privacy, task: TaskConfig) -> "Config":
        is_open = not privacy.enabled and "rounds" not in self.model_fields_set
        return self.model_copy(update={"rounds": MOST_EXACT_ROUNDS}) if is_open else self

    def check(self, study: Study) -> None:
        kind = study.task.kind
        if study.model.name != "glm":
            raise ValueError('training.method = "glm" needs model.name = "glm"')
        if kind not in FAMILIES:
            raise ValueError(f"a glm serves a task of kind {' or '.join(FAMILIES)}. Choose another model.name")
        if study.model.family not in (None, *FAMILIES[kind]):
            raise ValueError(f"for a {kind} task, model.family should be {' or '.join(FAMILIES[kind])}")
        if study.model.family == "poisson" and study.task.quantity.range[0] < 0:  # type: ignore[attr-defined]
            raise ValueError("a Poisson regression needs a task.quantity.range that starts at zero or above")
        if study.knowledge:
            raise ValueError('a glm cannot read concepts. Set model.without = ["knowledge"]')
        if self.start:
            raise ValueError("a glm is fitted from the data alone. Remove training.start")
        if study.privacy.enabled and study.privacy.noise == "shared" and not study.aggregation.secure:
            raise ValueError('privacy.noise = "shared" needs secure aggregation')
        terms_of(study.features, study.model.terms)

    def describe(self, privacy: Privacy, model: Model, task: TaskConfig) -> str:
        clusters = f", with {task.rows_text} of a patient as one cluster" * (task.most_rows > 1)
        if not privacy.enabled:
            errors = f"robust (sandwich){clusters}" if clusters else "the model's own"
            return (
                "The coefficients are the maximum-likelihood estimates for all sites' patients together, with no "
                "penalty. They were found by Newton's method, on scores and information summed over the sites. "
                f"Standard errors are {errors}."
            )
        return (
            "The coefficients were found by Newton's method, on scores and information summed over the sites with "
            "Gaussian noise. Each stay's part was bounded by a weight that depends on its features alone (Mallows "
            f"weights). Standard errors are robust (sandwich){clusters}, and hold the noise. The first {self.rounds} "
            "steps were shrunk against the noise, and a fold took no others. The reported fit has no penalty."
        )

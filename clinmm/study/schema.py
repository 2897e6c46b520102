"""The study: task, cohort, features, model, training, privacy and evaluation. It is data, never code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from clinmm.study.cohort import Criteria
from clinmm.study.comparators import KINDS, MOST_COMPARATORS, Comparator, ComparatorName
from clinmm.study.encoders import reads_measurements
from clinmm.study.features import EMBEDDED, MEASURED, MOST_EMBEDDED, Feature, built_in_dictionary, names
from clinmm.study.model import Model
from clinmm.study.pretrained import Digest, Images, Knowledge, Notes
from clinmm.study.registry import METHODS, TASKS
from clinmm.study.table import Table
from clinmm.study.task import TaskConfig
from clinmm.study.terms import named_features

MOST_SITES = 100
MOST_NUMBERS_A_STAY = 250_000
"""In a model's inputs, which a site holds in memory for its whole cohort."""


class About(Table):
    """What a site's data steward reads first. It is part of what sites approve, and has no effect on the model."""

    purpose: str | None = Field(None, max_length=2000, description="Why the study is done, in a few plain sentences.")
    investigator: str | None = Field(None, max_length=300, description="Who answers for it, and how to reach them.")
    ethics: str | None = Field(None, max_length=300, description="The ethics committee, and its reference.")

    def stated(self) -> dict[str, str]:
        """Return the three under their titles, each as "Not stated" if it is missing or blank."""
        titled = {"Purpose": self.purpose, "Investigator": self.investigator, "Ethics reference": self.ethics}
        return {title: (text or "").strip() or "Not stated" for title, text in titled.items()}


class MethodConfig(Table):
    """The `[training]` table. Each method's `Config` adds its own keys."""

    method: str
    rounds: int = Field(60, ge=1, le=10_000, description="Rounds of each training.")
    start: Digest | None = Field(None, description="The hash of the model to start from. --start-from fills it in.")

    def check(self, study: "Study") -> None:
        """Raise `ValueError` if the method cannot serve the rest of the study."""

    def for_privacy(self, privacy: "Privacy", task: TaskConfig) -> "MethodConfig":
        """Return it with the defaults that depend on whether there is noise."""
        return self

    def first_final_round(self, privacy: "Privacy") -> int:
        """Return the rounds that the final training skips by going on from the folds. With none, it starts afresh."""
        return 0

    def describe(self, privacy: "Privacy", model: Model, task: TaskConfig) -> str:
        """Return what a training does, in whole sentences for the report."""
        return f"Each training used {self.method} for {self.rounds} rounds."


class Privacy(Table):
    enabled: bool = Field(True, description="Patient-level differential privacy for all that leaves a site.")
    epsilon: float = Field(3.0, gt=0, le=100, description="The total for each site: every fold and release.")
    delta: float = Field(1e-5, ge=1e-10, le=1e-2, description="Keep it well below 1 / patients at a site.")
    clip: float = Field(
        4.0, ge=1e-3, le=1e3, description="The largest norm of one stay's gradient. More features raise the default."
    )
    buckets: int = Field(
        32, ge=1, le=4096, description="With the patients graph, a step's patients are dealt into these."
    )
    noise: Literal["local", "shared"] = Field(
        "local", description="local: each site adds all of its noise. shared: it relies on the others for part."
    )
    evaluation_share: float = Field(0.2, ge=0.2, le=0.8, description="The held-out evaluation's part of the budget.")


class Aggregation(Table):
    secure: bool = Field(True, description="The coordinator sees updates only as a sum over sites.")
    min_sites: int = Field(
        2, ge=2, le=MOST_SITES, description="No sum holds fewer sites, where a training has so many."
    )
    colluders: int = Field(0, ge=0, le=MOST_SITES, description="Sites assumed to collude with the coordinator.")


class Evaluation(Table):
    """How the models are validated, and what the held-out sites release for the report."""

    thresholds: list[Annotated[float, Field(ge=0.001, le=0.999)]] = Field(
        [0.1, 0.2, 0.5], min_length=1, max_length=8, description="The risks at which a patient would be flagged."
    )
    folds: Annotated[int, Field(ge=0, le=100)] | None = Field(
        None, description="More sites than this are held out in so many groups: by default 6. 0 holds none out."
    )
    characteristics: bool = Field(True, description="Release the noised sums that Table 1 is made from.")
    subgroups: bool | list[str] = Field(
        False, description="Release results by sex and age too, or by a list of categories. Training pays for them."
    )
    ages: list[Annotated[int, Field(ge=1, le=120)]] = Field(
        [65], min_length=1, max_length=5, description="The ages in years at which a new subgroup begins."
    )

    @field_validator("folds")
    @classmethod
    def _leaves_sites_to_train(cls, folds: int | None) -> int | None:
        if folds == 1:
            raise ValueError("one fold would hold every site out. Use 2 or more, or 0 for no held-out validation")
        return folds

    @field_validator("subgroups", mode="before")
    @classmethod
    def _is_switch_or_list(cls, given: Any) -> Any:
        """A shell leaves `--set evaluation.subgroups=["sex","ward"]` as `[sex,ward]`."""
        if isinstance(given, str):
            given = [name.strip() for name in given.strip("[]").split(",")]
        is_list = isinstance(given, list) and len(given) <= 10 and all(isinstance(name, str) for name in given)
        if not (is_list or isinstance(given, bool)):
            raise ValueError('should be true, false, or a list of up to 10 categories, such as ["sex", "ward"]')
        return list(dict.fromkeys(given)) if is_list else given

    @field_validator("thresholds", "ages")
    @classmethod
    def _in_order(cls, values: list[float]) -> list[float]:
        return sorted(set(values))


class Synthetic(Table):
    scenario: Literal["icu", "pneumonia", "rehabilitation", "visits", "hematoma"] = Field(
        "icu", description="icu, pneumonia, rehabilitation, visits or hematoma."
    )
    sites: int = Field(4, ge=2, le=MOST_SITES, description="Synthetic hospitals to make when no data is given.")
    patients: int = Field(1000, ge=50, le=200_000, description="Patients at a hospital, on average.")


class Study(Table):
    format: Literal[1] = 1
    name: str = Field(min_length=1, max_length=100)
    drafted: Literal["from-data", "declared-public"] | None = None
    about: About = About()
    task: Annotated[SerializeAsAny[TaskConfig], BeforeValidator(TASKS.config)]
    cohort: Criteria = Criteria()
    privacy: Privacy = Privacy()
    model: Model = Field(Model(), validate_default=True)
    features: dict[str, Feature] = Field("icu", validate_default=True, min_length=1, max_length=5000)
    notes: Notes | None = Field(None, validate_default=True)
    images: Images | None = Field(None, validate_default=True)
    knowledge: Knowledge | None = None
    training: Annotated[SerializeAsAny[MethodConfig], BeforeValidator(METHODS.config)] = Field(
        {}, validate_default=True
    )
    aggregation: Aggregation = Aggregation()
    evaluation: Evaluation = Evaluation()
    comparators: dict[ComparatorName, Comparator] = Field({}, max_length=MOST_COMPARATORS)
    synthetic: Synthetic | None = None

    def of_model(self) -> Self:
        """Return the study as its model knows it: with the features that the model reads, and no comparators."""
        if not (self.comparators or self.model.features):
            return self
        model = self.model.model_copy(update={"features": None})
        features = self._features_of(self.model)
        kinds = {feature.modality for feature in features.values()}
        unread = {key: None for key in EMBEDDED if key not in kinds}
        evaluation = self.evaluation
        if len(features) < len(self.features):
            evaluation = evaluation.model_copy(update={"subgroups": False})
        own = {"model": model, "features": features, "evaluation": evaluation, "comparators": {}}
        return self.model_copy(update=own | unread | ({} if self.has_model else {"cohort": Criteria()}))

    def trained_comparators(self) -> dict[str, "Study"]:
        """Return, for each comparator that is a model, the study that it would be on its own."""
        return {name: self._of_comparator(each) for name, each in sorted(self.comparators.items()) if each.model}

    def _of_comparator(self, comparator: Comparator) -> "Study":
        assert comparator.model
        listed = comparator.features or comparator.model.features or self.model.features
        model = comparator.model.model_copy(update={"features": listed})
        if model.steps not in (self.model.steps, Model().steps):
            raise ValueError("its model takes the steps of the study's own. Remove model.steps")
        if reads_measurements(model.name) and not reads_measurements(self.model.name):
            raise ValueError(f"{model.name} needs inputs of its own. Make it the study's model, and compare the other")
        content = self.model_dump(exclude={"comparators": True, "training": {"start"}, "evaluation": {"subgroups"}})
        del content["cohort"]  # Its stays are the study's, and a rule may name a feature that it lacks.
        content["features"] = {name: content["features"][name] for name in self._features_of(model)}
        content["model"] = model.model_dump() | {"features": None, "steps": self.model.steps}
        if model.method != self.model.method:
            del content["training"]
        if self.privacy.clip == self.usual_clip:
            del content["privacy"]["clip"]
        if listed or model.name == "glm":
            del content["knowledge"]
        return Study.model_validate(content)

    def _features_of(self, model: Model) -> dict[str, Feature]:
        if not self.has_model:
            return self.features
        if model.features:
            read = named_features(self.features, model.features)
        else:
            in_terms = {name for entry in model.terms for name in entry.names}
            read = self.features.keys() - ({each.feature for each in self.comparators.values()} - in_terms)
        return {name: feature for name, feature in self.features.items() if name in read}

    @property
    def unbounded(self) -> set[str]:
        """The features whose inputs are not held within `BOUND`, since a regression or an equation reads them."""
        found = set(self.features) if self.model.name == "glm" else set()
        for each in self.comparators.values():
            found |= each.reads(self.features).keys()
            if each.model and each.model.name == "glm":
                found |= self._of_comparator(each).features.keys()
        return found

    def settings(self) -> dict[str, Any]:
        """Return what results record of the study. Of its features, that is only those that the task requires."""
        features = {name: self.features[name].model_dump() for name in self.task.required_features}
        return self.model_dump(exclude={"features", "format"}) | ({"features": features} if features else {})

    def as_saved(self) -> Self:
        """Return the study as a saved model or a frozen study means it, where its text lacks keys that came later."""
        return self.model_copy(update={"task": self.task.as_saved()})

    @property
    def has_model(self) -> bool:
        return self.model.name != "none"

    @property
    def flow_reasons(self) -> list[str]:
        """Why a patient leaves at each step on the way into the cohort. Empty if the study releases no flow."""
        if self.has_model and not self.cohort.has_rules:
            return []
        stay = "first stay" if self.cohort.stays == "first" else "stay"
        unknown = ["had no known outcome"] * (self.task.kind != "none")
        return [
            f"had no {stay} that was eligible at the prediction time",
            *self.cohort.reasons(self.features),
            *unknown,
        ]

    @property
    def codes(self) -> list[str]:
        """Every code that the task and the cohort's rules read."""
        return list(dict.fromkeys([*self.task.codes, *self.cohort.codes]))

    @property
    def usual_clip(self) -> float:
        """The default of `privacy.clip`. A gradient grows with the root of the number of features."""
        return min(100.0, max(Privacy().clip, round(0.9 * len(names(self.features, *MEASURED)) ** 0.5, 1)))

    @property
    def gradient_clip(self) -> float:
        """The longest gradient of a patient, of a bucket of the patients graph, or without DP of a whole step.

        A patient's rows are clipped as one.
        """
        by_patient = self.privacy.enabled and self.model.graph != "patients"
        return self.privacy.clip * (self.task.clip_factor if by_patient else 1)

    @model_validator(mode="before")
    @classmethod
    def _allow_no_outcome(cls, study: Any) -> Any:
        """A study with no model may name no outcome, and one with no outcome need not say that it has no model."""
        if not isinstance(study, dict) or not isinstance(model := study.get("model", {}), dict):
            return study
        keys = task if isinstance(task := study.get("task"), dict) else {"kind": getattr(task, "kind", None)}
        if keys.get("kind") == "none":
            return study | {"model": {"name": "none"} | model}
        has_outcome = (
            keys is not task or keys.get("kind", "binary") != "binary" or keys.get("outcome") or keys.get("labels")
        )
        return study | {"task": keys | {"kind": "none"}} if model.get("name") == "none" and not has_outcome else study

    @field_validator("features", mode="before")
    @classmethod
    def _expand_dictionary(cls, features: Any) -> Any:
        return built_in_dictionary(features) if isinstance(features, str) else features

    @field_validator("features")
    @classmethod
    def _leave_out_modalities(cls, features: dict[str, Feature], info: ValidationInfo) -> dict[str, Feature]:
        without = info.data.get("model", Model()).without
        kept = {name: feature for name, feature in features.items() if feature.modality not in without}
        if not kept:
            raise ValueError("model.without leaves no feature")
        if len(names(kept, *EMBEDDED)) > MOST_EMBEDDED:
            raise ValueError(f"at most {MOST_EMBEDDED} may be notes or images. Give one feature several codes")
        return info.data["task"].adapt_features(kept) if "task" in info.data else kept

    @field_validator("notes", "images")
    @classmethod
    def _encode_what_there_is(cls, table: Notes | Images | None, info: ValidationInfo) -> Notes | Images | None:
        if not any(feature.modality == info.field_name for feature in info.data.get("features", {}).values()):
            return None
        return table or (Notes() if info.field_name == "notes" else Images())

    @field_validator("knowledge")
    @classmethod
    def _leave_out_knowledge(cls, knowledge: Knowledge | None, info: ValidationInfo) -> Knowledge | None:
        return None if "knowledge" in info.data.get("model", Model()).without else knowledge

    @field_validator("training", mode="wrap")
    @classmethod
    def _follow_the_model(cls, table: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        model = info.data.get("model", Model())
        training = validate({"method": model.method} | table if model.method and isinstance(table, dict) else table)
        if model.method not in (None, training.method):
            raise ValueError(f'model.name = "{model.name}" needs method = "{model.method}", or none given')
        task = info.data.get("task")
        return training.for_privacy(info.data.get("privacy", Privacy()), task) if task else training

    @field_validator("model")
    @classmethod
    def _choose_graph(cls, model: Model, info: ValidationInfo) -> Model:
        if model.name != "mstgca":
            if model.graph:
                raise ValueError('graph applies only to name = "mstgca"')
            return model
        if "graph" in model.without:
            return model.model_copy(update={"graph": None})
        private = info.data.get("privacy", Privacy()).enabled
        return model.model_copy(update={"graph": model.graph or ("prototypes" if private else "patients")})

    @model_validator(mode="after")
    def _choose_clip(self) -> Self:
        if "clip" not in self.privacy.model_fields_set:
            vars(self)["privacy"] = self.privacy.model_copy(update={"clip": self.usual_clip})
        return self

    @model_validator(mode="after")
    def _hold_nobody_out_of_no_training(self) -> Self:
        if not self.has_model:
            vars(self)["evaluation"] = self.evaluation.model_copy(update={"folds": 0})
        return self

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        widths = {"notes": self.notes and self.notes.width, "images": self.images and self.images.width}
        timed = (feature for feature in self.features.values() if feature.modality != "static")
        if (size := self.model.steps * sum(widths.get(each.modality) or 1 for each in timed)) > MOST_NUMBERS_A_STAY:
            raise ValueError(
                f"each stay would take {size:,} numbers, and the limit is {MOST_NUMBERS_A_STAY:,}. "
                "Use fewer model.steps, or fewer features"
            )
        return self

    @model_validator(mode="after")
    def _suits_its_task_and_method(self) -> Self:
        self.cohort.check(self.features)
        if self.cohort.lookback and self.task.visit_history:
            raise ValueError("a next-visit task reads a patient's whole history. Remove cohort.lookback")
        if (own := self.of_model()) is self:
            self.task.check(self)
            self.training.check(self)
            return self
        if unread := [rule.feature for rule in own.cohort.rules if rule.feature and rule.feature not in own.features]:
            raise ValueError(
                f"a rule of [cohort] names {unread[0]!r:.80}, which the model does not read, so a saved model could "
                "not apply it. List it in model.features, or write the rule with codes"
            )
        if not own.features:
            raise ValueError('the comparators leave the model no feature. Add some, or set model.name = "none"')
        withheld = [feature for name, feature in self.features.items() if name not in own.features]
        if self.knowledge and any(feature.modality != "static" for feature in withheld):
            raise ValueError('concepts would tell the model what it is not to read. Set model.without = ["knowledge"]')
        with _as_problem_of("its model"):
            Study.model_validate(own.model_dump())
        return self

    @model_validator(mode="after")
    def _suits_its_comparators(self) -> Self:
        if self.comparators and self.task.kind not in KINDS:
            raise ValueError(f"comparators need a task of kind {' or '.join(KINDS)}. Remove them")
        for name, each in self.comparators.items():
            with _as_problem_of(f"comparators.{name}"):
                if not each.model:
                    each.check(self.task.kind, self.features)
                elif "none" in (self.model.name, each.model.name):
                    raise ValueError("a model is compared only with another model. Make it the study's own")
                else:
                    self._of_comparator(each)
        return self


@contextmanager
def _as_problem_of(part: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise ValueError(f"{part}: {cause.removeprefix('Value error, ')}") from None

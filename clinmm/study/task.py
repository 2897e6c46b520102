"""The `[task]` table: what a study predicts, for whom and when. Each kind of task adds its own keys."""

import re
from datetime import date, timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from clinmm.study.features import Feature
from clinmm.study.registry import TASKS
from clinmm.study.table import Code, Codes, Duration, Table, duration
from clinmm.study.vocabulary import Visits

if TYPE_CHECKING:
    from clinmm.study.schema import Study

MOST_CLASSES = 50
MOST_STAYS = 64
LONGEST_STAY = timedelta(days=365)
"""An outcome or a discharge later than this belongs to another stay: this one's discharge is missing."""
MOST_TIMES = 2000
"""The prediction times of one stay."""
USUAL_COUNTED_TIMES = 16
COUNTING_KEYS = ("data_until", "followed_until", "max_stays", "max_times")
"""They say which stays are counted, and not what is predicted. So a saved model may be validated with others."""
Name = Annotated[str, Field(min_length=1, max_length=100)]
KINDS = f"One of {', '.join(TASKS)}."
"""The description of `kind`."""


class TaskConfig(Table):
    """The keys that every kind of task has, and what the rest of clinmm asks about a task.

    A kind's `Config` narrows `kind` to its own name, adds its keys, and overrides only what differs for it.
    """

    head_parts: ClassVar[tuple[str, ...]] = ()
    """What `model.without` can switch off in the task's head."""
    why_not_drafted: ClassVar[str | None] = None
    """Why `clinmm new --from` cannot draft such a study from data, if it cannot."""
    can_repeat: ClassVar[bool] = False
    """Whether its labels allow for `every`."""

    kind: str
    labels: str | None = Field(
        None, description="The name of each site's label files, in place of index, outcome and horizon."
    )
    index: Codes | None = Field(
        None, description="The event that starts a stay, or a list of them. For next-visit, the one that ends a visit."
    )
    observe: Duration = Field(
        description="The window that ends at the prediction. It begins at a stay's start, unless every is given."
    )
    outcome: Codes | None = Field(
        None, description="The event to predict, or a list of them. A class is the event OUTCOME//CLASS."
    )
    horizon: str = Field(
        "discharge",
        description='How long after the prediction the outcome counts: "discharge", or such as "30d".',
    )
    discharge: Code = Field("HOSPITAL_DISCHARGE", description='The event that horizon = "discharge" means.')

    data_until: str | None = Field(
        None, description='The date when follow-up ends, such as "2024-12-31". A horizon past it gives no label.'
    )
    followed_until: Code | None = Field(
        None, description="The event that shows that a patient was still followed. Their last one ends follow-up."
    )
    max_stays: int = Field(
        1, ge=1, le=MOST_STAYS, description="The most stays of one patient that count. The noise grows with it."
    )
    every: Duration | None = Field(None, description='Predict again and again during a stay, such as every "1h".')
    until: Duration | None = Field(None, description='With every: how far into a stay to predict, such as "4d".')
    max_times: Annotated[int, Field(ge=1, le=MOST_STAYS)] | None = Field(
        None, description=f"With every: the most times of one stay that count. By default {USUAL_COUNTED_TIMES}."
    )

    @property
    def times(self) -> int:
        """The prediction times of the longest stay."""
        return duration(self.until) // duration(self.every) if self.every and self.until else 1

    @property
    def stride(self) -> int:
        """Training and evaluation count one in so many prediction times, whatever the length of the stay."""
        return -(-self.times // (self.max_times or 1))

    @property
    def most_rows(self) -> int:
        """The most rows of one patient that count. A row is a stay at one prediction time."""
        return self.max_stays * -(-self.times // self.stride)

    @property
    def most_outcomes(self) -> int:
        """The most rows of one stay that count and can have the outcome."""
        counted = self.most_rows // self.max_stays
        if not self.every or self.horizon == "discharge":
            return counted
        return min(counted, max(1, -(-duration(self.horizon) // (self.stride * duration(self.every)))))

    @property
    def clip_factor(self) -> float:
        """A patient's longest gradient over that of one row. It grows with the root of the number of stays.

        Within a stay, the rows with the outcome all pull one way. Those without it pull the other way, about as far
        in all but with no fixed limit, so they get twice the room.
        """
        return float(self.max_stays**0.5 * min(self.most_rows // self.max_stays, 2 * self.most_outcomes))

    @property
    def row_name(self) -> str:
        """What a reader should call one of a cohort's rows."""
        return "prediction" if self.every else "stay"

    @property
    def rows_text(self) -> str:
        """How many rows of one patient count, in words."""
        return f"one {self.row_name}" if self.most_rows == 1 else f"up to {self.most_rows} {self.row_name}s"

    @property
    def window_trails(self) -> bool:
        """Whether the window is counted back from the prediction, and does not begin with an index event."""
        return bool(self.labels or self.every)

    @property
    def ends_at_discharge(self) -> bool:
        """Whether only what happens during the stay counts."""
        return self.horizon == "discharge" or bool(self.every)

    @property
    def index_codes(self) -> list[str]:
        return [self.index] if isinstance(self.index, str) else list(self.index or ())

    @property
    def outcome_codes(self) -> list[str]:
        return [self.outcome] if isinstance(self.outcome, str) else list(self.outcome or ())

    @property
    def needs_follow_up(self) -> bool:
        """Whether a label says that nothing happened for a fixed time, which only someone's follow-up can show."""
        return not self.ends_at_discharge

    @property
    def codes(self) -> list[str]:
        """Every code that the task reads in a site's events."""
        discharge = self.discharge if self.ends_at_discharge else None
        named = [*self.index_codes, *self.outcome_codes, discharge, "MEDS_DEATH", self.followed_until]
        return [] if self.labels else list(dict.fromkeys(filter(None, named)))

    @property
    def hidden_codes(self) -> dict[str, list[str]]:
        """The codes that would give a label away, by the label's name. No model reads their events."""
        return {}

    @property
    def required_features(self) -> list[str]:
        """The measured features without which a stay has no prediction."""
        return []

    @property
    def visit_history(self) -> Visits | None:
        """The codes that a model reads visit by visit, as `Inputs.visits`, if the task gives it any."""
        return None

    def adapt_features(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """Return the study's features as this task needs them. Raises `ValueError` if they cannot serve it."""
        return features

    def check(self, study: "Study") -> None:
        """Raise `ValueError` if the task does not fit the rest of the study."""

    def check_cohort(self) -> None:
        """Raise `ValueError` unless the keys say in exactly one way where stays and their outcomes come from."""
        if self.labels is None and not (self.index and self.outcome):
            raise ValueError("needs index and outcome, or else labels")
        if self.labels and (self.index or self.outcome or self.data_until or self.horizon != "discharge"):
            raise ValueError(
                "labels give the stays and their outcomes, so remove index, outcome, horizon and data_until"
            )

    def as_saved(self) -> Self:
        """Return the task as a saved model means it. Its file states every key but those that came later."""
        return self

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, table: Any) -> Any:
        """Stored studies and results of format 1 hold a null for each key of the other kinds."""
        if not isinstance(table, dict):
            return table
        return {key: value for key, value in table.items() if value is not None or key in cls.model_fields}

    @model_validator(mode="after")
    def _has_few_enough_times(self) -> Self:
        if not self.every:
            if self.until or self.max_times:
                raise ValueError('until and max_times need every, such as "1h". Add it, or remove them')
            return self
        if not self.can_repeat:
            raise ValueError("every is for binary tasks only. Remove it")
        if self.labels or self.data_until or self.followed_until:
            raise ValueError(
                "every follows each stay to its discharge, so remove labels, data_until and followed_until"
            )
        if not self.until:
            raise ValueError('every needs until, which says how far into a stay to predict, such as "4d"')
        if not timedelta(0) < duration(self.every) <= duration(self.until) <= LONGEST_STAY:
            raise ValueError(f"every should be above zero, and until from every up to {LONGEST_STAY.days} days")
        if self.times > MOST_TIMES:
            raise ValueError(
                f"a stay would have {self.times:,} prediction times, and the limit is {MOST_TIMES:,}. "
                "Lengthen every, or shorten until"
            )
        vars(self)["max_times"] = self.max_times or USUAL_COUNTED_TIMES
        if self.most_rows > MOST_STAYS:
            raise ValueError(
                f"{self.most_rows} prediction times of one patient would count, and the limit is {MOST_STAYS}. "
                "Lower max_times or max_stays"
            )
        return self

    @model_validator(mode="after")
    def _has_one_cohort(self) -> Self:
        if self.followed_until and not self.needs_follow_up:
            cause = 'needs a horizon such as "30d"' if self.horizon == "discharge" else f"is not for {self.kind} tasks"
            raise ValueError(f"followed_until {cause}. Remove it")
        if len(self.outcome_codes) > 1 and hasattr(self, "classes"):
            raise ValueError("each class is an event OUTCOME//CLASS, so outcome should be one code")
        self.check_cohort()
        return self

    @field_validator("labels")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        """A study comes from outside, and may not name a path."""
        if name is not None and not re.fullmatch(r"[^\W_][^/\\:\x00-\x1f]{0,199}", name):
            raise ValueError("should be the name of a folder in each site's labels/, and no path")
        return name

    @field_validator("data_until", mode="before")
    @classmethod
    def _is_date(cls, day: object) -> str | None:
        try:
            return None if day is None else date.fromisoformat(str(day)).isoformat()
        except ValueError:
            raise ValueError('should be a date such as "2024-12-31"') from None

    @field_validator("horizon")
    @classmethod
    def _is_discharge_or_duration(cls, horizon: str) -> str:
        if horizon != "discharge":
            try:
                duration(horizon)
            except ValueError as error:
                raise ValueError(f'{error}, or "discharge"') from None
        return horizon

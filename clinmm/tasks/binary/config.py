"""The `[task]` table for an outcome that happens or does not."""

from typing import Literal

from pydantic import Field

from clinmm.study.task import KINDS, TaskConfig


class Config(TaskConfig):
    can_repeat = True

    kind: Literal["binary"] = Field("binary", description=KINDS)

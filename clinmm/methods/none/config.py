"""The `[training]` table of a study that trains nothing."""

from typing import Literal

from pydantic import Field

from clinmm.study.schema import MethodConfig, Study


class Config(MethodConfig):
    method: Literal["none"] = Field("none", description="none: nothing is trained.")

    def check(self, study: Study) -> None:
        if study.has_model:
            raise ValueError('training.method = "none" needs model.name = "none"')
        if self.start:
            raise ValueError("a study with no model starts from none. Remove training.start")
        if study.evaluation.subgroups:
            raise ValueError("evaluation.subgroups divides a model's results, and this study has no model. Remove it")
        if not study.evaluation.characteristics:
            raise ValueError("Table 1 is what a study with no model gives. Remove evaluation.characteristics")

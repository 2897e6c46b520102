"""The last layer of a network that is never trained."""

from clinmm.models.head import TaskHead
from clinmm.study.schema import Study


class Head(TaskHead):
    def __init__(self, width: int, study: Study) -> None:
        super().__init__(width, 1)

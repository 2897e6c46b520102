"""What a study predicts, as a site's records give it. Each kind of task has one `Target`."""

from clinmm.data.targets.binary import BinaryTarget
from clinmm.data.targets.multiclass import ClassTarget
from clinmm.data.targets.multilabel import PhenotypeTarget
from clinmm.data.targets.next_visit import NextVisitTarget
from clinmm.data.targets.regression import NumberTarget
from clinmm.data.targets.target import Target
from clinmm.data.targets.trajectory import TrajectoryTarget
from clinmm.study.schema import Study

TARGETS: dict[str, type[Target]] = {
    "binary": BinaryTarget,
    "multiclass": ClassTarget,
    "next-visit": NextVisitTarget,
    "multilabel": PhenotypeTarget,
    "regression": NumberTarget,
    "trajectory": TrajectoryTarget,
}


def target_of(study: Study) -> Target:
    return TARGETS[study.task.kind](study)

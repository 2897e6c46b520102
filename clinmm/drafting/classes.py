"""The order of a label's classes, from best to worst."""

import re
import shlex
from collections.abc import Sequence

from clinmm.runtime.errors import ClinmmError
from clinmm.study.spellings import plain
from clinmm.tasks.multiclass.config import class_key

_SCALES = (
    "none|no|absent|normal, minimal|very low, low|mild|slight, moderate|medium|mid|intermediate, high|severe|marked,"
    " very high|very severe, critical|life threatening, dead|death|died|fatal",
    "excellent, very good, good, fair, poor|bad, very poor, dead|death|died",
    "alive|survived, dead|death|died|deceased",
    "keine?, leicht|niedrig|gering, mittel|mittelgradig|massig, schwer|hoch",
    "0, i, ii, iii, iv, v, vi",
)
_SHARED = r"\b(stage|grade|class|level|risk|stadium|grad|nyha|killip|asa|mrs|ecog)\b"


def ordered_classes(found: Sequence[str], given: Sequence[str], label: str) -> list[str]:
    """The classes that were `found`, from best to worst: in the order `given`, or else by their names."""
    flags = " ".join(f"--class={shlex.quote(name)}" for name in found)
    if given:
        spelled = {class_key(name): name for name in found}
        if sorted(map(class_key, given)) != sorted(spelled):
            raise ClinmmError(f"--class must name each class of {label} once. Put these from best to worst: {flags}")
        return [spelled[class_key(name)] for name in given]
    for ranks in _rankings(found):
        if len(set(ranks)) == len(found):
            return [name for _, name in sorted(zip(ranks, found, strict=True))]
    raise ClinmmError(
        f"The risk is the chance of the worst class of {label}, and their names do not say which that is. "
        f"Put these in order, from best to worst, and add them: {flags}"
    )


def _rankings(names: Sequence[str]) -> list[list[float]]:
    """The rank of each name, in each scale that has them all."""
    numbers = [re.sub(_SHARED, "", name.lower().replace("_", " ")).strip() for name in names]
    if all(re.fullmatch(r"-?\d+(\.\d+)?", number) for number in numbers):
        return [list(map(float, numbers))]
    words = [re.sub(_SHARED, "", plain(name)).strip() for name in names]
    steps = ([step.strip() for step in scale.split(",")] for scale in _SCALES)
    ranks = ([rank for word in words for rank, step in enumerate(own) if re.fullmatch(step, word)] for own in steps)
    return [list(map(float, own)) for own in ranks if len(own) == len(names)]

"""Refusing a `model.without` that would switch nothing off, while the report said that it had.

This is for the studies that people write. A frozen or saved one has already lost the features that it leaves out.
"""

from collections.abc import Mapping
from typing import Any

from clinmm.runtime.errors import ClinmmError
from clinmm.study.encoders import ENCODERS
from clinmm.study.features import built_in_dictionary
from clinmm.study.model import INPUTS
from clinmm.study.schema import Study


def check_without(study: Study, written: Mapping[str, Any], source: str) -> None:
    """Raise if `model.without` names what the model lacks. `written` is the file, which still has all inputs."""
    model, inputs = study.model, _inputs(study, written)
    # An installed encoder is handed the list, and only its own code knows what it makes of it.
    own = [part for part in model.without if part not in INPUTS] if model.package else ENCODERS[model.name].parts
    parts = list(dict.fromkeys([*own, *study.task.head_parts]))
    if lacking := [part for part in model.without if part not in (*parts, *inputs)]:
        has = f"The parts of {model.name} are {', '.join(parts)}" if parts else f"{model.name} has no parts to take out"
        raise ClinmmError(
            f"{source}: model.without names {', '.join(lacking)}, which this model lacks. Remove "
            f"{'it' if len(lacking) == 1 else 'them'}. {has}, and the study's inputs are {', '.join(inputs)}."
        )


def _inputs(study: Study, written: Mapping[str, Any]) -> list[str]:
    features = written.get("features", Study.model_fields["features"].default)
    features = built_in_dictionary(features) if isinstance(features, str) else features
    given = {feature["modality"] for feature in features.values()} | ({"knowledge"} & written.keys())
    if "format" in written:  # The study.toml of a saved model.
        given |= set(study.model.without)
    return [name for name in INPUTS if name in given]

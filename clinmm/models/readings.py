"""Each feature's value in its own unit, for describing patients and for choosing them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from clinmm.statistics.estimates import Floats
from clinmm.study.features import CODED, EMBEDDED, MEASURED, Feature, names

if TYPE_CHECKING:
    from clinmm.models.inputs import Inputs


def levels_by_column(features: Mapping[str, Feature]) -> dict[str, list[str]]:
    """Return the static flags that are levels of one column, such as `smoker//never`, where it has two or more."""
    found: dict[str, list[str]] = {}
    for name in names(features, "static"):
        feature = features[name]
        if not feature.range and ("//" in feature.codes[0] or feature.reference):
            found.setdefault(feature.codes[0].partition("//")[0], []).append(name)
    return {column: levels for column, levels in found.items() if len(levels) > 1}


def feature_values(features: Mapping[str, Feature], inputs: "Inputs") -> dict[str, Floats]:
    """Return each feature's value in each stay, [B].

    A number is its last value by the prediction time, or NaN. Any other is 1 where it is present, and otherwise 0.
    """
    measured, static = names(features, *MEASURED), names(features, "static")
    known = np.hstack([inputs.seen.any(1).numpy(), inputs.known.numpy()])
    numbers = np.where(known, inputs.readings.numpy(), np.nan)
    found = dict(zip([*measured, *static], numbers.T, strict=True))
    for at, name in enumerate(static):
        if not features[name].range:
            is_on = features[name].reference | (inputs.static[:, at].numpy() > 0)
            found[name] = inputs.known[:, at].numpy() & is_on
    for levels in levels_by_column(features).values():
        has_other = np.any([found[name] for name in levels if not features[name].reference], 0)
        found |= {name: found[name] & ~has_other for name in levels if features[name].reference}
    found |= zip(names(features, *CODED), (inputs.codes != 0).any(1).numpy().T, strict=True)
    for modality in EMBEDDED:
        found |= zip(names(features, modality), (getattr(inputs, modality) != 0).any(3).any(1).numpy().T, strict=True)
    return {name: values.astype(np.float64) for name, values in found.items()}

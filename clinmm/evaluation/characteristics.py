"""A site's patients and missing data, in counts: what a held-out site releases so that others see how it differs.

A patient adds 1 to one of three cells for each feature: not recorded, at most the dictionary's centre, or above it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.records import Record
from clinmm.statistics.estimates import FEWEST_PER_CLASS, Floats
from clinmm.study.features import CODED, MEASURED, names
from clinmm.study.schema import Study

if TYPE_CHECKING:
    from clinmm.models.inputs import Inputs

MOST_FEATURES = 64
"""Each one raises the noise on all."""
LARGEST_ERROR = 0.1
"""A share with a larger standard error is not given."""


class Share(Record):
    estimate: float
    se: float


class Characteristic(Record):
    """One feature at each site. A share is None where too few patients support it."""

    modality: str
    unit: str | None
    centre: float | None
    recorded: dict[str, Share | None]
    """The share of patients with a record."""
    above: dict[str, Share | None]
    """The share of those whose value is above the centre."""


def described(study: Study) -> list[str]:
    """Return the features that are counted. A reference level is not, since its column's other levels imply it."""
    return [name for name in _in_order(study) if not study.features[name].reference][:MOST_FEATURES]


def _in_order(study: Study) -> list[str]:
    return names(study.features, "static", *MEASURED, *CODED)


def has_static(study: Study, inputs: "Inputs") -> NDArray[np.bool_]:
    """Return whether each static number is known, or each flag is on, [B, S]."""
    static = (study.features[name] for name in names(study.features, "static"))
    may_be_zero = np.array([bool(feature.range) or feature.reference for feature in static], bool)
    return np.asarray(inputs.known.numpy() & (may_be_zero | (inputs.static.numpy() != 0)))


def characteristic_cells(study: Study, inputs: "Inputs") -> Floats:
    """Return what each stay adds to the counts, [B, features * 3]."""
    coded, columns = (inputs.codes != 0).any(1).numpy(), list(map(_in_order(study).index, described(study)))
    recorded = np.hstack([has_static(study, inputs), inputs.seen.any(1).numpy(), coded])[:, columns]
    above = np.hstack([inputs.static.numpy() > 0, inputs.summaries[..., 0].numpy() > 0, coded])[:, columns]
    cells = [~recorded, recorded & ~above, recorded & above]
    return np.stack(cells, 2).reshape(len(inputs), 3 * len(columns)).astype(np.float64)


def characteristics(
    study: Study, counts: Mapping[str, Floats], noise: Mapping[str, float]
) -> dict[str, Characteristic]:
    """Return each feature's shares, from each site's released counts and their noise."""
    about = {name: study.features[name].model_dump(include={"modality", "unit", "centre"}) for name in described(study)}
    table = {name: Characteristic(**keys, recorded={}, above={}) for name, keys in about.items()}
    for site, flat in counts.items():
        cells = flat.reshape(-1, 3)
        patients = cells.sum(1).mean()
        cells = cells + (patients - cells.sum(1, keepdims=True)) / 3  # Every row holds the same patients.
        for row, (missing, lower, above) in zip(table.values(), cells, strict=True):
            row.recorded[site] = _share(patients - missing, patients, noise[site], of_all=True)
            if row.centre is not None:
                row.above[site] = _share(above, lower + above, noise[site], of_all=False)
    return table


def _share(part: float, whole: float, noise: float, *, of_all: bool) -> Share | None:
    """Return part / whole with its standard error. A whole `of_all` patients has next to no noise."""
    if whole < FEWEST_PER_CLASS:
        return None
    share = float(np.clip(part / whole, 0, 1))
    added = 2 / 3 * noise**2 * (1 if of_all else 1 - share + share**2)
    se = float(np.sqrt(added / whole**2 + share * (1 - share) / whole))
    return Share(estimate=round(share, 4), se=round(se, 4)) if se <= LARGEST_ERROR else None

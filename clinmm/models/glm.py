"""The design matrix of a regression, as an encoder with no weights."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.models.encoder import ALONE, Encoder, Mode
from clinmm.models.inputs import SUMMARIES, Inputs
from clinmm.study.features import CODED, MEASURED, names
from clinmm.study.schema import Study
from clinmm.study.terms import Term, terms_of

_READ = ("static", "known", "summaries", "codes")
_FLAG_SHARE = 0.3
_MISSING_SHARE = 0.15


class Design(Encoder):
    """Gives each term, less its value for a typical patient and over its spread, as [B, terms].

    A product is that of its factors' columns. So the columns are `scaling` times [1, the terms in their own units],
    and weights of about 1 suit them whatever the units. A missing number counts as its centre.
    """

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.features = study.features
        self.terms = terms_of(study.features, study.model.terms)
        self.width = len(self.terms)
        groups = MEASURED, CODED, ("static",)
        self._counts = [len(names(study.features, *group)) for group in groups]
        self._places = {name: at for group in groups for at, name in enumerate(names(study.features, *group))}
        self.centres, self.spreads = zip(*map(self._centre_and_spread, self.terms), strict=True)

    def trunk(self, inputs: Inputs, mode: Mode = ALONE) -> Tensor:
        columns = self._columns({name: getattr(inputs, name).double() for name in _READ}, torch)
        return torch.stack(columns, -1).float()

    def matrix(self, inputs: Inputs, stays: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the columns of some stays in float64, [terms, B]. No bit of one stay's depends on another."""
        arrays = {name: getattr(inputs, name).numpy()[stays].astype(np.float64) for name in _READ}
        return np.stack(self._columns(arrays, np))

    def imagined(self, count: int) -> NDArray[np.float64]:
        """Return the columns of made-up stays, whose features are independent and spread as the study says."""
        random = np.random.default_rng(0)
        measured, coded, static = self._counts
        arrays = {
            "static": random.standard_normal((count, static)).clip(-3, 3),
            "known": np.ones((count, static)),
            "summaries": random.standard_normal((count, measured, len(SUMMARIES))).clip(-3, 3),
            "codes": 1.0 * (random.random((count, 1, coded)) < _FLAG_SHARE),
        }
        for at, name in enumerate(names(self.features, "static")):
            if not self.features[name].range:
                arrays["static"][:, at] = (random.random(count) < _FLAG_SHARE) / (self.features[name].scale or 1)
        columns = np.stack(self._columns(arrays, np))
        is_missing = np.array([term.kind == "missing" for term in self.terms])
        columns[is_missing] = random.random((is_missing.sum(), count)) < _MISSING_SHARE
        return columns

    @property
    def scaling(self) -> NDArray[np.float64]:
        """The matrix from [1, the terms in their own units] to [1, the columns]."""
        matrix = np.eye(1 + self.width)
        for at, term in enumerate(self.terms, 1):
            matrix[at, [0, at]] = np.array([-self.centres[at - 1], 1]) / self.spreads[at - 1]
            if term.factors:
                one, other = (factor + 1 for factor in term.factors)
                parts = np.outer(matrix[one, [0, one]], matrix[other, [0, other]])
                matrix[at] = np.bincount([0, other, one, at], parts.ravel(), len(matrix))
        return matrix

    def _columns(self, arrays: Mapping[str, Any], library: ModuleType) -> list[Any]:
        columns: list[Any] = []
        for term, centre, spread in zip(self.terms, self.centres, self.spreads, strict=True):
            if term.factors:
                columns.append(columns[term.factors[0]] * columns[term.factors[1]])
            else:
                columns.append((self._value(term, arrays, library) - centre) / spread)
        return columns

    def _value(self, term: Term, arrays: Mapping[str, Any], library: ModuleType) -> Any:
        feature = self.features[term.features[0]]
        places = [self._places[name] for name in term.features]
        if feature.modality in CODED:
            return arrays["codes"][:, :, places[0]].sum(1).clip(max=1)
        if feature.modality in MEASURED:
            summary = "measured" if term.kind == "missing" else term.options.summary
            given = arrays["summaries"][:, places[0], SUMMARIES.index(summary)]
        elif term.kind == "missing":
            given = arrays["known"][:, places].sum(1).clip(max=1)
        else:
            given = arrays["static"][:, places[0]]
        if term.is_indicator:
            return 1 - given if term.kind == "missing" else given * (feature.scale or 1)
        return term.of_number(feature.unscaled(given, library).clip(*feature.range or ()), library)

    def _centre_and_spread(self, term: Term) -> tuple[float, float]:
        if term.is_indicator or term.factors:
            return 0.0, 1.0
        feature = self.features[term.features[0]]
        assert feature.range
        values = feature.unscaled(np.array([-1.0, 0.0, 1.0]), np).clip(feature.range[0], feature.range[1])
        ends = values[[0, 2]].clip(min=values[2] / 100) if term.options.log and values[2] > 0 else values[[0, 2]]
        spread = np.ptp(np.log(ends) if term.options.log and ends[0] > 0 else ends) / 2
        return float(term.of_number(values, np)[1]), float(spread or 1)

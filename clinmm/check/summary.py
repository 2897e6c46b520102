"""The figures of a check at one site. They are exact, so they stay at the site."""

from collections import defaultdict
from typing import Any

import numpy as np
import polars as pl
import torch

from clinmm.check.survey import Survey
from clinmm.data.duplicates import duplicate_patients
from clinmm.data.mapping.mapper import RouteUsage
from clinmm.data.mapping.mismatch import quantile
from clinmm.data.mapping.routes import Route
from clinmm.data.mapping.suggest import evidence
from clinmm.data.mapping.units import Conversion, is_unitless
from clinmm.data.site import Cohort
from clinmm.study.features import CODED, EMBEDDED, MEASURED, Feature, names
from clinmm.study.schema import Study


def summarise(cohort: Cohort, survey: Survey, study: Study) -> dict[str, Any]:
    """Return the flow of stays, the features' coverage and the unmapped codes of a labelled cohort."""
    stays = cohort.stays
    outcomes = int(stays["label"].sum()) if stays["label"].dtype == pl.Boolean else None
    return {
        "patients": survey.patients,
        "events": survey.events,
        "row_name": study.task.row_name,
        "flow": {
            "stays_found": len(stays) + cohort.excluded.total(),
            "excluded": dict(sorted(cohort.excluded.items())),
            "stays": len(stays),
            "patients": stays["subject_id"].n_unique(),
            "outcomes": outcomes,
            "classes": cohort.classes,
            "counts": cohort.target.counts(stays) if len(stays) else {},
            "unlabelled": cohort.excluded[cohort.target.unknown],
            "outcome_rate": outcomes / len(stays) if outcomes is not None and len(stays) else None,
        },
        "features": _features(cohort, survey, study),
        "unmapped": _unmapped(survey),
        "duplicates": {
            "events": survey.repeated.total(),
            "patients": len(duplicate_patients(cohort.records)),
        },
    }


def _features(cohort: Cohort, survey: Survey, study: Study) -> dict[str, Any]:
    inputs, sources = cohort.inputs, defaultdict(list)
    static = (study.features[name] for name in names(study.features, "static"))
    may_be_zero = torch.tensor([bool(feature.range) or feature.reference for feature in static], dtype=torch.bool)
    present = {
        MEASURED: inputs.seen.any(1),
        CODED: inputs.codes.any(1),
        ("static",): inputs.known & (may_be_zero | (inputs.static != 0)),
        ("notes",): inputs.notes.any(3).any(1),
        ("images",): inputs.images.any(3).any(1),
    }
    stays = {
        name: count
        for modalities, flags in present.items()
        for name, count in zip(names(study.features, *modalities), flags.sum(0).tolist(), strict=True)
    }
    for usage in survey.usage:
        for name in usage.route.features:
            sources[name].append(usage)
    return {
        name: {
            "unit": feature.unit,
            "stays": stays[name],
            "coverage": stays[name] / len(inputs) if len(inputs) else None,
            "events": sum(each.events for each in sources[name]),
            "numbers": sum(each.numbers for each in sources[name]),
            "zeros": sum(int(each.counts[each.values == 0].sum()) for each in sources[name]),
            "quantiles": _quantiles(sources[name]) if feature.range and not feature.elapsed else None,
            "implausible": 0 if feature.modality in EMBEDDED else cohort.impossible[name],
            "unreadable": cohort.impossible[name] if feature.modality in EMBEDDED else 0,
            "refused": sum(each.numbers for each in sources[name] if each.route.refusal),
            "codes": list(dict.fromkeys(each.route.code for each in sources[name])),
            "converted": sorted({str(each.route.unit) for each in sources[name] if each.route.convert != Conversion()}),
            "assumed": sum(each.numbers for each in sources[name] if _is_assumed(each.route, feature)),
        }
        for name, feature in study.features.items()
    }


def _is_assumed(route: Route, feature: Feature) -> bool:
    return bool(feature.unit) and not (route.unit or route.refusal or feature.elapsed or is_unitless(feature.unit))


def _quantiles(group: list[RouteUsage]) -> dict[str, float] | None:
    """Of all the site's values, in the feature's unit."""
    if not (usable := [each for each in group if len(each.values) and not each.route.refusal]):
        return None
    values = np.concatenate([each.route.convert(each.values) for each in usable])
    counts, order = np.concatenate([each.counts for each in usable]), values.argsort()
    shares = {"p10": 0.1, "median": 0.5, "p90": 0.9}
    return {key: float(f"{quantile(values[order], counts[order], share):.3g}") for key, share in shares.items()}


def _unmapped(survey: Survey) -> list[dict[str, Any]]:
    return [
        {"code": code, "events": sum(each.events for each in group), "about": evidence(survey, group)}
        for code, group in survey.unmapped().items()
    ]

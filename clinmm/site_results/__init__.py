"""A site's own results. They are exact, and so never leave it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from clinmm.data.site import Cohort, label_problem
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.scoring import scored
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.models.inputs import Layout
from clinmm.models.logistic import Summaries
from clinmm.models.network import Network
from clinmm.models.saved import SavedModel
from clinmm.report.page import REPORT_FILES
from clinmm.report.site import METRICS, RECALIBRATION, site_report
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import write_json
from clinmm.site_results.paired import paired_differences
from clinmm.site_results.recalibration import Recalibration
from clinmm.statistics.estimates import Estimates
from clinmm.statistics.ridge import FOLDS
from clinmm.study.roster import FrozenStudy
from clinmm.study.schema import Study

__all__ = ["METRICS", "SITE_FILES", "scored_cohort", "site_metrics", "write_site_results"]
SITE_FILES = {METRICS, RECALIBRATION, *REPORT_FILES}


def scored_cohort(network: Network, cohort: Cohort) -> Scored:
    """What `predict` gives the stays whose outcome is known. Their neighbours come from the whole cohort."""
    known, labelled = cohort.stays["label"].is_not_null().to_numpy(), cohort.labelled()
    labels = labelled.labels.new_zeros((len(known), *labelled.labels.shape[1:]))
    labels[torch.tensor(known)] = labelled.labels
    return scored(network, cohort.inputs, labels)[known]


def site_metrics(study: Study, found: Scored, cohort: Cohort) -> Estimates:
    """The exact metrics of a labelled cohort, overall and by subgroup."""
    kind, patients, subgroups = metrics_of(study), cohort.inputs.patient.numpy(), {}
    for group in subgroups_of(study):
        inside = group.holds(cohort.inputs)
        if kind.is_enough(part := found[inside]):
            exact = kind.exact(part, patients[inside])
            subgroups[group.title] = {key: exact[key] for key in ("stays", *(m.key for m in kind.measures))}
        else:
            subgroups[group.title] = kind.unestimated("too few stays") | {"stays": int(inside.sum())}
    return {**kind.exact(found, patients), "subgroups": subgroups, **cohort.flow}


def against_own_model(study: Study, found: Scored, cohort: Cohort) -> Estimates | None:
    """The metrics of a model of the site's data alone, and the paired `difference` of the study's model from it."""
    kind, inputs, patients = metrics_of(study), cohort.inputs, cohort.inputs.patient.numpy()
    if not kind.is_enough(found):
        return None
    summarise = Summaries(Layout.of(study), study.model)
    with torch.no_grad():
        features = np.vstack([summarise(inputs[at : at + 4096]).numpy() for at in range(0, len(inputs), 4096)])
    own = kind.own_model(features, found, patients)
    exact = kind.exact(own, patients)
    return {
        "folds": FOLDS,
        "alone": {measure.key: exact[measure.key] for measure in kind.measures},
        "difference": paired_differences(kind, found, own, patients),
    }


def write_site_results(
    folder: Path, site: str, frozen: FrozenStudy, cohort: Cohort, unseen: Network | None, final: SavedModel
) -> dict[str, Any] | None:
    """A recalibration of the final model; and, if the site scored a model that never saw it, metrics and a report."""
    study, kind, labelled = frozen.study, metrics_of(frozen.study), cohort.labelled()
    if problem := label_problem(labelled, study):
        raise ClinmmError(problem)
    by_final, patients = scored_cohort(final.network, cohort), labelled.inputs.patient.numpy()
    if recalibration := Recalibration.fit(site, final.hash, kind, by_final):
        write_json(folder / RECALIBRATION, recalibration.model_dump())
    if unseen is None:
        return None
    found, before = scored_cohort(unseen, cohort), kind.exact(by_final, patients)
    metrics = {
        "study": {"hash": frozen.hash, **study.settings()},
        "site": site,
        "seen": bool(frozen.model_hash) and site in final.seen_at,
        "private": False,
        "synthetic": final.synthetic or any(member.origin == "synthetic" for member in frozen.roster),
        **site_metrics(study, found, labelled),
        **cohort.target.described(cohort.stays),
        "joining": against_own_model(study, found, labelled),
        "final_model": {"trained_here": site in final.trained_at, **{m.key: before[m.key] for m in kind.brief}},
        "recalibration": recalibration and recalibration.model_dump(include={"slope", "intercepts"}),
    }
    write_json(folder / METRICS, metrics)
    site_report(metrics).write(folder)
    return metrics

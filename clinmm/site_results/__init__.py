"""A site's own results. They are exact, and so never leave it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from clinmm.data.site import Cohort, label_problem
from clinmm.evaluation.comparators import meaningful
from clinmm.evaluation.exact import AgainstComparator, ExactPerformance, Joining, SiteResults
from clinmm.evaluation.metrics import Scored, exact_estimates, metrics_of
from clinmm.evaluation.scoring import scored, scored_by_comparators
from clinmm.evaluation.settings import StudySettings
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.models.inputs import Layout
from clinmm.models.logistic import Summaries
from clinmm.models.narrowing import narrowed
from clinmm.models.network import Network
from clinmm.models.saved import SavedModel
from clinmm.report.page import REPORT_FILES
from clinmm.report.site import METRICS, RECALIBRATION, site_report
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import write_json
from clinmm.site_results.description import site_description
from clinmm.site_results.paired import paired_differences
from clinmm.site_results.recalibration import Recalibration
from clinmm.statistics.ridge import FOLDS
from clinmm.study.roster import FrozenStudy
from clinmm.study.schema import Study

__all__ = ["METRICS", "SITE_FILES", "scored_cohort", "site_metrics", "write_site_results"]
SITE_FILES = {METRICS, RECALIBRATION, *REPORT_FILES}


def scored_cohort(network: Network, cohort: Cohort) -> Scored:
    """Return what `predict` gives the stays whose outcome is known, with neighbours from the whole cohort."""
    known, labelled = cohort.stays["label"].is_not_null().to_numpy(), cohort.labelled()
    labels = labelled.labels.new_zeros((len(known), *labelled.labels.shape[1:]))
    labels[torch.tensor(known)] = labelled.labels
    return scored(network, cohort.inputs, labels)[known]


def site_metrics(study: Study, found: Scored, cohort: Cohort) -> dict[str, Any]:
    """Return the keys of an `ExactPerformance`, as JSON holds them: a labelled cohort's, overall and by subgroup."""
    metrics = metrics_of(study)
    patients = cohort.inputs.patient.numpy()
    subgroups = {}
    for group in subgroups_of(study):
        inside = group.holds(cohort.inputs)
        if metrics.is_enough(part := found[inside]):
            estimates = exact_estimates(metrics.measures, metrics.statistics(part), patients[inside])
        else:
            estimates = metrics.unestimated("too few stays")
        subgroups[group.title] = estimates | {"stays": int(inside.sum())}
    performance = ExactPerformance(**metrics.exact(found, patients), subgroups=subgroups, **cohort.flow)
    return performance.model_dump(exclude_unset=True)


def against_own_model(study: Study, found: Scored, cohort: Cohort) -> Joining | None:
    """Compare the study's model with one of the site's data alone, if the task has one and the site is large enough."""
    metrics = metrics_of(study)
    if not metrics.is_enough(found):
        return None
    own_study = study.of_model()
    inputs = narrowed(cohort.inputs, study, own_study)
    patients = inputs.patient.numpy()
    summarise = Summaries(Layout.of(own_study), study.model)
    with torch.no_grad():
        features = np.vstack([summarise(inputs[at : at + 4096]).numpy() for at in range(0, len(inputs), 4096)])
    if not (own := metrics.own_model(features, found, patients)):
        return None
    alone = exact_estimates(metrics.measures, metrics.statistics(own), patients)
    return Joining(folds=FOLDS, alone=alone, difference=paired_differences(metrics, found, own, patients))


def against_comparators(network: Network, found: Scored | None, cohort: Cohort) -> dict[str, AgainstComparator]:
    """Return each comparator's exact measures on a labelled cohort, with DeLong's difference from what was `found`."""
    study = network.study
    metrics = metrics_of(study)
    results = {}
    for name, other in scored_by_comparators(network, cohort.inputs, cohort.labels).items():
        known = ~np.isnan(other.outputs)
        patients = cohort.inputs.patient.numpy()[known]
        own = metrics.unestimated("too few stays")
        difference = None
        if metrics.is_enough(other[known]):
            own = exact_estimates(metrics.measures, metrics.statistics(other[known]), patients)
            if found:
                both = paired_differences(metrics, found[known], other[known], patients)
                difference = meaningful(study.comparators[name], both)
        own = meaningful(study.comparators[name], own) | {"stays": int(known.sum()), "unscored": int((~known).sum())}
        results[name] = AgainstComparator(own=own, difference=difference)
    return results


def write_site_results(
    folder: Path, site: str, frozen: FrozenStudy, cohort: Cohort, unseen: Network | None, final: SavedModel | None
) -> SiteResults | None:
    """Write a recalibration of any final model; and, if the site scored a model, its metrics and a report."""
    study = frozen.study
    metrics = metrics_of(study)
    labelled = cohort.labelled()
    if problem := label_problem(labelled, study):
        raise ClinmmError(problem)
    recalibration = None
    of_final = None
    if final:
        network = final.network
        if study.of_model() is not study:  # The cohort has features that the saved model does not know of.
            network = Network(study)
            network.set_weights(final.network.weights())
        by_final = scored_cohort(network, cohort)
        if recalibration := Recalibration.fit(site, final.hash, metrics, by_final):
            write_json(folder / RECALIBRATION, recalibration.model_dump())
        estimates = exact_estimates(metrics.brief, metrics.statistics(by_final), labelled.inputs.patient.numpy())
        of_final = {"trained_here": site in final.trained_at, **estimates}
    if unseen is None:
        return None
    of_model: dict[str, Any] = {"joining": None}
    found = scored_cohort(unseen, cohort) if study.has_model else None
    if found:
        of_model = {"joining": against_own_model(study, found, labelled), **site_metrics(study, found, labelled)}
    results = SiteResults(
        study=StudySettings.of(study, hash=frozen.hash),
        site=site,
        seen=bool((frozen.model_hash or study.evaluation.folds == 0) and final and site in final.seen_at),
        private=False,
        synthetic=bool(final and final.synthetic) or any(member.origin == "synthetic" for member in frozen.roster),
        comparators=against_comparators(unseen, found, labelled),
        final_model=of_final,
        recalibration=recalibration and recalibration.model_dump(),
        **of_model,
        **site_description(study, site, labelled),
        **cohort.target.described(cohort.stays),
    )
    results.write(folder / METRICS)
    site_report(results).write(folder)
    return results

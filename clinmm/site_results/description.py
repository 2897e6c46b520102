"""A site's own flow of patients, Table 1 and outcome, exactly."""

from typing import Any

import numpy as np
import torch

from clinmm.data.site import Cohort
from clinmm.evaluation.contributions import last_rows
from clinmm.evaluation.flow import Flow
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.table_one import table_one
from clinmm.evaluation.table_one_sums import TableOneLayout
from clinmm.statistics.estimates import whole_numbers
from clinmm.study.schema import Study

_AT_A_TIME = 1024


def site_description(study: Study, site: str, cohort: Cohort) -> dict[str, Any]:
    """Return those keys of `SiteResults` for a labelled cohort, from each patient's first stay or last time."""
    metrics = metrics_of(study)
    layout = TableOneLayout(study, exact=True)
    truth = metrics.truth(cohort.labels.numpy())
    patients = cohort.inputs.patient.numpy()
    described = np.unique(last_rows(patients)) if study.task.every else np.unique(patients, return_index=True)[1]
    sums = np.zeros(layout.size)
    for rows in np.array_split(described, 1 + len(described) // _AT_A_TIME):
        sums += layout.contributions(cohort.inputs[torch.from_numpy(rows)], metrics.class_of(truth[rows])).sum(0)
    found: dict[str, Any] = {"table_one": table_one(layout, {site: (sums, 0)})}
    if study.flow_reasons:
        counts = np.bincount(cohort.steps, minlength=len(study.flow_reasons) + 1).astype(np.float64)
        found["flow"] = Flow.of(study, {site: (counts, 0)})
    if study.has_model:
        return found
    found |= {"patients": len(described), "stays": len(truth), "classes": whole_numbers(metrics.count(truth))}
    outcome = metrics.outcome_exact(truth[described]) if metrics.outcome_cells else None
    return found | {"outcome": outcome, "subgroups": {}, **cohort.flow}

"""What each stay adds to the queries of `clinmm.evaluation.queries`."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clinmm.evaluation.clusters import cluster_contributions
from clinmm.evaluation.comparators import comparator_rows
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.queries import WITHOUT_MODEL
from clinmm.evaluation.scoring import scored, scored_by_comparators
from clinmm.evaluation.subgroups import subgroups_of
from clinmm.evaluation.table_one_sums import TableOneLayout
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.privacy.query import Query
from clinmm.privacy.sums import Rows
from clinmm.statistics.estimates import Floats, one_hot


def contributions(query: Query, network: Network, inputs: Inputs, labels: Tensor) -> Rows:
    """Return the function that gives the rows of some of these stays, under the network's present weights."""
    study = network.study
    metrics = metrics_of(study)
    layout = TableOneLayout(study) if query.name == "characteristics" else None
    describes = study.task.every and query.name in WITHOUT_MODEL
    lasts = cache(lambda: last_rows(inputs.patient.numpy()))  # Not yet, since the gate's deadline must cover it.

    def rows(positions: NDArray[np.int64]) -> Floats:
        stays = torch.from_numpy(lasts()[positions] if describes else positions)
        truth = metrics.truth(labels[stays].numpy())
        if query.name == "count":
            return np.hstack([one_hot(metrics.class_of(truth), len(metrics.classes)), metrics.tally(truth)])
        if query.name == "clusters":
            return cluster_contributions(metrics, truth, inputs.patient[stays].numpy(), query.stays)
        if query.name == "outcome":
            return metrics.outcome_contributions(truth)
        own = inputs[stays]
        if layout:
            return layout.contributions(own, metrics.class_of(truth))
        if query.name == "comparators":
            model = scored(network, own, labels[stays], alone=True) if study.has_model else None
            return comparator_rows(metrics, model, scored_by_comparators(network, own, labels[stays]))
        results = metrics.contributions(scored(network, own, labels[stays], alone=True))
        if query.name == "subgroups":
            return np.hstack([results * group.holds(own)[:, None] for group in subgroups_of(study)])
        return results

    return rows


def last_rows(patients: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each row, its patient's last. With `task.every` that one describes them, as it has their outcome."""
    _, from_end, patient = np.unique(patients[::-1], return_index=True, return_inverse=True)
    return (len(patients) - 1 - from_end)[patient[::-1]].astype(np.int64)

"""Each site's predictions by the model that never saw it. They are exact, and would stay at the site."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from scipy.special import expit

from clinmm.data.site import Cohort
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.scoring import scored_by_comparators
from clinmm.models.network import Network
from clinmm.predict import write_csv
from clinmm.site_results import scored_cohort
from clinmm.study.schema import Study

PREDICTIONS = "predictions.csv"


def write_held_out(
    folder: Path, study: Study, cohorts: Mapping[str, Cohort], scored: Mapping[str, NDArray[np.float32]]
) -> None:
    """Write a row for each labelled stay: what happened, what the model said, and each comparator's risk.

    `scored` has the weights that each site was sent. With no folds they are of a model that saw it, so none is written.
    """
    if study.evaluation.folds == 0 if study.has_model else not study.comparators:
        return
    metrics = metrics_of(study)
    network = Network(study)
    for site, weights in scored.items():
        network.set_weights(torch.tensor(weights))
        labelled = cohorts[site].labelled()
        columns = metrics.columns(scored_cohort(network, cohorts[site]).outputs) if study.has_model else {}
        for name, other in scored_by_comparators(network, labelled.inputs, labelled.labels).items():
            key = f"score_of_{name}" if study.comparators[name].only_ranks else f"risk_of_{name}"
            columns[key] = pl.Series(expit(other.outputs)).fill_nan(None)
        plain = labelled.stays.drop(pl.selectors.nested() | pl.selectors.duration()).drop(list(columns), strict=False)
        stays = labelled.folder.with_source_ids(plain.cast({pl.Boolean: pl.Int8}))
        write_csv([stays.hstack(pl.DataFrame(columns))], folder / site / PREDICTIONS)

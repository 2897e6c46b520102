"""The sizes of sites for a forecast: as someone expects them, or exact from their records."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from clinmm.data.mapping.mapper import Mapper
from clinmm.data.stays import Stays
from clinmm.data.store import EVENTS, SiteFolder
from clinmm.data.task_labels import labels_of
from clinmm.evaluation.clusters import cluster_contributions
from clinmm.evaluation.metrics import metrics_of
from clinmm.planning.forecast import SiteSize
from clinmm.privacy.randomness import Randomness
from clinmm.privacy.sampling import Patients, stays_in
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Study

MOST_PATIENTS = 10**9


def given_sizes(study: Study, sites: Sequence[str], patients: Sequence[int], rate: float | None) -> dict[str, SiteSize]:
    """Return the sizes of sites with so many patients, each with one stay. One number stands for every site."""
    if len(patients) not in (1, len(sites)):
        raise ClinmmError(f"--patients has {len(patients)} numbers for {len(sites)} sites. Give one, or one for each.")
    if not all(1 <= each <= MOST_PATIENTS for each in patients):
        raise ClinmmError(f"--patients should be from 1 to {MOST_PATIENTS:,} at each site.")
    if rate is not None and not 0 < rate < 1:
        raise ClinmmError(f"--rate {rate:g} is no share of patients. Give one between 0 and 1, such as 0.1 for 10%.")
    if (shares := metrics_of(study).counts_at(rate)) is None:
        raise ClinmmError("The intervals depend on how many patients have the outcome. Add --rate, such as 0.1.")
    sizes = {each: SiteSize(each * shares) for each in patients}
    return {site: sizes[patients[place % len(patients)]] for place, site in enumerate(sites)}


def size_at(study: Study, folder: SiteFolder) -> SiteSize:
    """Return a site's exact size. It reads the stays and their labels, and builds no features."""
    mapper = Mapper(folder.path, study)
    finder = Stays(folder, study)
    columns = ("subject_id", *finder.target.columns)

    def labelled(events: pl.DataFrame) -> pl.DataFrame:
        return finder.of(events).filter(pl.col("excluded").is_null()).select(columns).drop_nulls("label")

    found = [labelled(mapper.apply(events)) for events in folder.shards()] or [labelled(EVENTS.to_frame())]
    return size_of(study, pl.concat(found))


def size_of(study: Study, stays: pl.DataFrame) -> SiteSize:
    """Return the exact size of a cohort's labelled stays, with no more of each patient's than the study counts."""
    metrics = metrics_of(study)
    if stays.is_empty():
        return SiteSize(np.zeros(len(metrics.classes) + metrics.tallies))
    cap = study.task.most_rows
    stays = stays.sort("subject_id", maintain_order=True)
    patients = stays["subject_id"].rle_id().to_numpy().astype(np.int64)
    rows = stays_in(Patients(patients).sample(1.0, cap, Randomness.seeded(0, "forecast")))
    truth = metrics.truth(labels_of(study).array(stays)[rows])
    tallies = sum(metrics.tally(part).sum(0) for part in np.array_split(truth, 1 + len(truth) // 4096))
    clusters = cluster_contributions(metrics, truth, patients[rows], cap).sum(0) if cap > 1 else None
    return SiteSize(np.append(metrics.count(truth), tallies), clusters)

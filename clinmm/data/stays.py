"""A site's stays for a study, from its events or from its label files, a shard at a time."""

import polars as pl

from clinmm.data.labels import LABELS, read_labels
from clinmm.data.rules import with_rules
from clinmm.data.schedule import Times, at_all_times, first_of_each_stay, within_max_stays
from clinmm.data.store import SiteFolder
from clinmm.data.task_labels import TaskLabels, labels_of
from clinmm.study.schema import Study
from clinmm.study.table import duration


class Stays:
    """Finds the stays of one site in each of its shards."""

    def __init__(self, site: SiteFolder, study: Study, times: Times = "counted") -> None:
        """`times` matters only to a task with `every`."""
        self._times = times
        self.target = labels_of(at_all_times(study) if study.task.every and times != "counted" else study)
        self._listed = None if study.task.labels is None else _listed_stays(site, self.target)
        self._seen = [pl.Series(dtype=pl.Int64)]

    def of(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return a shard's stays, as `find_stays` does. With a column `since`, a stay sees nothing before that time."""
        task = self.target.task
        if self._listed is None:
            stays = self.target.found(events)
        else:
            self._seen.append(events["subject_id"].unique())
            stays = self._listed.filter(pl.col("subject_id").is_in(self._seen[-1].implode()))
        if task.every:
            stays = stays.with_columns(window_start=pl.col("prediction_time") - duration(task.observe))
        stays = with_rules(self.target.completed(stays, events), events, self.target.study)
        if not task.every or self._times == "all":
            return stays
        return first_of_each_stay(stays) if self._times == "first" else within_max_stays(stays, task)

    def without_events(self) -> int:
        """How many labels were for patients in none of the shards so far."""
        if self._listed is None:
            return 0
        return int((~self._listed["subject_id"].is_in(pl.concat(self._seen).implode())).sum())


def _listed_stays(site: SiteFolder, target: TaskLabels) -> pl.DataFrame:
    task = target.task
    labels, now = read_labels(site, str(task.labels)), pl.col("prediction_time")
    labels = labels.with_columns(label=target.listed())
    if not labels["label"].count() and any(labels[name].count() for name in LABELS.names()[2:]) and target.wants:
        site.on_fault(f"{site.path}: the labels {task.labels} are not {target.wants}")
    label, moment = pl.col("label"), ("subject_id", "prediction_time")
    excluded = (
        pl.when(label.drop_nulls().n_unique().over(moment) > 1)
        .then(pl.lit("have different labels for one time"))
        .when(~pl.struct(moment).is_first_distinct())
        .then(pl.lit("repeat another's patient and time"))
    )
    stays = labels.sort(*moment, label, nulls_last=True).select(
        "subject_id", (now - duration(task.observe)).alias("index_time"), now, excluded=excluded, label=label
    )
    return stays.with_columns(since=now) if site.rows_apart() else stays

"""A site's cohort for one study, ready for a model, and the checks that run before anything leaves."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from clinmm.data.cohort import NO_END
from clinmm.data.duplicates import RECORDS, duplicate_patients, record_hashes
from clinmm.data.mapping.findings import Finding, mapping_findings
from clinmm.data.mapping.icd_revisions import revision_findings
from clinmm.data.mapping.mapper import Mapper
from clinmm.data.mapping.values import value_findings
from clinmm.data.schedule import Times
from clinmm.data.stay_cap import fitting_cap, shifted_rates
from clinmm.data.stays import Stays
from clinmm.data.store import EVENTS, SiteFolder
from clinmm.data.task_labels import TaskLabels
from clinmm.data.tensors import build_inputs
from clinmm.models.inputs import Inputs
from clinmm.runtime.errors import MOST_PROBLEMS_SHOWN, ClinmmError
from clinmm.study.features import EMBEDDED, names
from clinmm.study.schema import Study
from clinmm.study.words import counted

MOST_LOST = 0.1
"""The share of stays whose follow-up may end early. Leaving out more would bias the rest."""
OPTED_OUT = "opted out"
_DROPPED = pl.Schema({"subject_id": pl.Int64(), "step": pl.Int64()})


@dataclass(frozen=True)
class Cohort:
    """The stays to predict for, in order of patient and time, and the count of all that was left out."""

    folder: SiteFolder
    target: TaskLabels
    stays: pl.DataFrame  # subject_id, prediction_time, and the target's columns
    inputs: Inputs
    events: int
    excluded: Counter[str]
    impossible: Counter[str]
    mapper: Mapper | None = None
    lost: Counter[str] = field(default_factory=Counter)
    """The stays that were not followed to their horizon, as `find_stays` gives the reasons."""
    records: pl.DataFrame = field(default_factory=RECORDS.to_frame)
    """As `record_hashes` gives them."""
    suspect: Counter[str] = field(default_factory=Counter)
    """As `TaskLabels.suspect_events` counts them."""
    warnings: tuple[str, ...] = ()
    """The doubts about the mapping, in a cohort that was stored without its mapper."""
    dropped: pl.DataFrame = field(default_factory=_DROPPED.to_frame)
    """If the study releases a flow: the `subject_id` of the stays that were left out, and the `step` of each."""

    @property
    def patients(self) -> pl.Series:
        """Everyone who can add to a release: those with a stay here, and those who only count in the flow."""
        return pl.concat([self.stays["subject_id"], self.dropped["subject_id"]]).unique().sort()

    @property
    def steps(self) -> NDArray[np.int64]:
        """The furthest step of the flow that each of `patients` reached. The last is the cohort."""
        last = len(self.target.study.flow_reasons)
        kept = self.stays.select("subject_id", step=last - pl.col("label").is_null().cast(pl.Int64))
        return pl.concat([kept, self.dropped]).group_by("subject_id").max().sort("subject_id")["step"].to_numpy()

    @property
    def labels(self) -> torch.Tensor:
        return torch.from_numpy(self.target.array(self.stays))

    @property
    def classes(self) -> dict[str, int] | None:
        """The stays of each class, if the task has classes."""
        return self.target.counts(self.stays) if self.stays["label"].dtype == pl.Enum else None

    @property
    def flow(self) -> dict[str, Any]:
        """The stays left out, by reason; the values outside their feature's range; and doubts about the mapping."""
        warnings = [finding.text for finding in mapping_findings(self.mapper)] if self.mapper else [*self.warnings]
        return {
            "excluded": dict(sorted(self.excluded.items())),
            "impossible_values": dict(sorted(self.impossible.items())),
            "warnings": warnings,
        }

    def summary(self) -> str:
        """Return a sentence that counts a labelled cohort's stays, and those left out."""
        left_out = "".join(f"; {count:,} left out as they {why}" for why, count in self.flow["excluded"].items())
        found = self.target.counts(self.stays)
        counts = "".join(f", {count:,} {name}" for name, count in found.items())
        return f"{len(self.stays):,} {self.target.task.row_name}s{counts}{left_out}."

    def labelled(self) -> Self:
        """Return the cohort without the stays whose outcome is not yet known."""
        unknown = self.stays["label"].is_null()
        smaller = self._without_stays(unknown, self.target.unknown)
        if not (steps := len(self.target.study.flow_reasons)) or not unknown.any():
            return smaller
        dropped = self.stays.filter(unknown).select("subject_id", step=pl.lit(steps - 1, pl.Int64))
        return replace(smaller, dropped=pl.concat([self.dropped, dropped]))

    def without(self, patients: Collection[int], why: str) -> Self:
        """Return the cohort without these patients. `why` follows "left out as they"."""
        gone = pl.col("subject_id").is_in(_ids(patients))
        smaller = self._without_stays(self.stays.select(gone).to_series(), why)
        return replace(smaller, records=self.records.filter(~gone), dropped=self.dropped.filter(~gone))

    def without_repeats(self, more: pl.DataFrame) -> Self:
        """Return the cohort with one id for each person who is there twice. `more` has further rows on patients.

        Only a patient who is like another in every way goes, so one patient more adds one contribution or none.
        """
        suspects = self.records.filter(pl.col("record").is_duplicated()).sort("subject_id")
        rows_of = self.stays.select("subject_id").with_row_index().join(suspects, "subject_id", maintain_order="left")
        more = more.join(suspects, "subject_id", "semi").sort(pl.all())
        further = more.partition_by("subject_id", as_dict=True, include_key=False)
        seen, repeats = set(), []
        for (patient, record), own in rows_of.group_by("subject_id", "record", maintain_order=True):
            rows = own["index"].to_list()
            inputs = self.inputs[torch.tensor(rows)]
            parts = [getattr(inputs, each.name).numpy().tobytes() for each in fields(inputs) if each.name != "patient"]
            tables = self.stays[rows].drop("subject_id").rows(), further.get((patient,), more.clear()).rows()
            key = record, repr(tables), hashlib.sha256(b"".join(parts)).digest()
            repeats += [patient] * (key in seen)
            seen.add(key)
        outside = self.dropped.join(self.stays, "subject_id", "anti").group_by("subject_id").max()
        outside = outside.join(suspects, "subject_id").sort("subject_id")
        repeats += outside.filter(~pl.struct("record", "step").is_first_distinct())["subject_id"].to_list()
        return self.without(repeats, "repeat another patient's whole record")

    def _without_stays(self, gone: pl.Series, why: str) -> Self:
        if not gone.any():
            return self
        excluded = self.excluded + Counter({why: int(gone.sum())})
        inputs = self.inputs[torch.tensor((~gone).to_numpy())]
        return replace(self, stays=self.stays.filter(~gone), inputs=inputs, excluded=excluded)


def _ids(patients: Collection[int]) -> pl.Series:
    return pl.Series([patient for patient in patients if abs(patient) < 2**63], dtype=pl.Int64).implode()


def load_cohort(
    folder: SiteFolder,
    study: Study,
    opted_out: Collection[int] = (),
    mapper: Mapper | None = None,
    times: Times = "counted",
) -> Cohort:
    """Read a site's stays and inputs for a study, through its mapping and without the patients who opted out.

    A record that cannot be read is given to `folder.on_fault`, and is left out if that returns.
    """
    mapper = mapper or Mapper(folder.path, study)
    tables, parts, records, total = [], [], [RECORDS.to_frame()], 0
    excluded: Counter[str] = Counter()
    impossible: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    suspect: Counter[str] = Counter()

    finder = Stays(folder, study, times)
    dropped = [_DROPPED.to_frame()]
    steps = {reason: step for step, reason in reversed(list(enumerate(study.flow_reasons)))}
    gone = pl.col("subject_id").is_in(_ids(opted_out))

    def add(recorded: pl.DataFrame) -> None:
        events = mapper.apply(recorded)
        found = finder.of(events)
        stays = found.filter(pl.col("excluded").is_null())
        inputs, left_out = build_inputs(events, stays, study, folder.path)
        nearly = finder.target.suspect_events(events)
        mapper.note_stays(stays, events, inputs)
        records.append(record_hashes(recorded))
        excluded.update(found["excluded"].drop_nulls())
        lost.update(stays["lost"].drop_nulls() if "lost" in stays else ())
        tables.append(stays.select("subject_id", "prediction_time", *finder.target.columns))
        parts.append(inputs)
        if steps:  # The task's own reasons are all the first step.
            step = pl.col("excluded").replace_strict(steps, default=0, return_dtype=pl.Int64)
            dropped.append(found.drop_nulls("excluded").select("subject_id", step=step).unique())
        impossible.update(left_out)
        suspect.update(nearly)

    def count_opted_out(recorded: pl.DataFrame) -> None:
        excluded[OPTED_OUT] += len(finder.of(mapper.apply(recorded, count=False)))

    add(EVENTS.to_frame())  # What fails with no patient at all, such as a missing encoder, is nobody's fault.
    for events in folder.shards():
        _without_failures(count_opted_out, events.filter(gone), folder)
        _without_failures(add, events.filter(~gone), folder)
        total += len(events)
    excluded["have a label but no events"] += finder.without_events()
    stays = pl.concat(tables).with_row_index().sort("subject_id", "prediction_time")
    inputs = Inputs.join(parts)
    parts.clear()
    if not stays["index"].is_sorted():
        inputs = inputs[torch.tensor(stays["index"].to_numpy(), dtype=torch.int64)]
    stays, hashes = stays.drop("index"), pl.concat(records)
    cohort = Cohort(folder, finder.target, stays, inputs, total, +excluded, impossible, mapper, lost, hashes, suspect)
    return replace(cohort, dropped=pl.concat(dropped))


def _without_failures(work: Callable[[pl.DataFrame], None], events: pl.DataFrame, folder: SiteFolder) -> None:
    """Do the work on all of these events but those of the patients whose own record makes it fail."""
    if events.is_empty():
        return
    try:
        work(events)
    except (ClinmmError, OSError, MemoryError):
        raise
    except (Exception, pl.exceptions.PanicException) as failure:
        patients = events["subject_id"].unique().sort()
        if len(patients) == 1:
            return folder.on_fault(
                f"{folder.path}: the record of patient {patients[0]} cannot be read ({failure!r:.200}). "
                "Correct its times and values, and import the data again."
            )
        for half in events.with_columns(half=pl.col("subject_id") < patients[len(patients) // 2]).partition_by(
            "half", include_key=False
        ):
            _without_failures(work, half, folder)


def reading_findings(mapper: Mapper) -> list[Finding]:
    """All that the study would misread in the events that the mapper has seen."""
    about_units = mapping_findings(mapper)
    return [*about_units, *value_findings(mapper, about_units), *revision_findings(mapper)]


def cohort_findings(cohort: Cohort) -> Iterator[Finding]:
    """Yield what looks wrong in a labelled cohort: in its labels, and patients who are there twice."""
    yield from cohort.target.findings(cohort.stays, cohort.excluded, cohort.suspect)
    if (found := duplicate_patients(cohort.records)).is_empty():
        return
    second, first = cohort.folder.with_source_ids(pl.DataFrame({"subject_id": found.row(0)}))["subject_id"]
    text = f"{counted(len(found), 'patient')} would count twice: {first} and {second} have exactly the same record."
    remedy = "Give each person one id, and import again: epsilon holds only for each id."
    yield Finding("duplicates", text, remedy, is_error=True)


def input_problem(cohort: Cohort, study: Study) -> str | None:
    """Why no model can score this cohort, if so."""
    where, inputs = cohort.folder.path, cohort.inputs
    if not cohort.events:
        return f"{where}: the site has no events. Import its data again, or move the folder out."
    if not len(inputs) and not cohort.excluded and study.task.labels:
        return f"{where}: its label files for {study.task.labels} are empty. Make them again."
    if cohort.mapper and (errors := [each for each in reading_findings(cohort.mapper) if each.is_error]):
        return "\n".join(f"{where}: {error}" for error in errors[:MOST_PROBLEMS_SHOWN])
    if not len(inputs) and not cohort.excluded:
        return f"{where}: no event has the index code {study.task.index!r}. Check task.index against the site's codes."
    if not len(inputs):
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in cohort.excluded.items())
        keys = "the rules under [cohort], and " * study.cohort.has_rules + cohort.target.keys
        return f"{where}: no stay is left ({reasons}). Check {keys}."
    for modality in EMBEDDED:
        readable = getattr(inputs, modality).any(-1).sum((0, 1))
        for name, count in zip(names(study.features, modality), readable, strict=True):
            if cohort.impossible[name] > count:
                return f"{where}: most files of {name} cannot be read. Check their paths and their format."
    if inputs.are_blank().all():
        return f"{where}: no stay has any of the study's features. Check the features' codes against the site's."
    return None


def outcome_problem(cohort: Cohort, study: Study) -> str | None:
    """Why this cohort of labelled stays cannot take part in the study, if so."""
    return label_problem(cohort, study) or _at_site(cohort, _cap_problem(cohort, study))


def label_problem(cohort: Cohort, study: Study) -> str | None:
    """Why a model cannot be judged on all of this cohort's labelled stays, if so."""
    return (
        _at_site(cohort, _follow_up_problem(cohort, study))
        or input_problem(cohort, study)
        or _at_site(cohort, next((str(each) for each in cohort_findings(cohort) if each.is_error), None))
        or _at_site(cohort, cohort.target.problem(cohort.stays))
    )


def _at_site(cohort: Cohort, problem: str | None) -> str | None:
    return problem and f"{cohort.folder.path}: {problem}"


def _follow_up_problem(cohort: Cohort, study: Study) -> str | None:
    task, lost = study.task, cohort.lost.total()
    stays = len(cohort.stays) + lost
    if lost <= MOST_LOST * stays:
        return None
    if task.ends_at_discharge:
        return (
            f"{lost:,} of its {stays:,} {task.row_name}s have no {task.discharge}, and leaving so many out would "
            "bias the rest. Check task.discharge against the site's codes, or export only stays that have ended."
        )
    if lost == cohort.lost[NO_END] and not task.followed_until:
        return (
            f"nothing says how long its patients were followed, so nobody is known to be without the outcome after "
            f'{task.horizon}. Under [task], add data_until = "YYYY-MM-DD" if all were followed until that day, or '
            'followed_until = "CODE" if each was followed until their last event of that code.'
        )
    return (
        f"{lost:,} of its {stays:,} stays were lost to follow-up within the horizon of {task.horizon}, and leaving out "
        "more than a tenth would bias the rest. Shorten task.horizon"
        + (f", or check that patients have {task.followed_until} events" if cohort.lost[NO_END] else "")
        + ("." if task.data_until else '. If the data end on one day, add data_until = "YYYY-MM-DD" under [task].')
    )


def _cap_problem(cohort: Cohort, study: Study) -> str | None:
    stays, cap = cohort.stays.select("subject_id", label=cohort.target.contrast()), study.task.most_rows
    if not (shifted := shifted_rates(stays, cap)):
        return None
    (true, capped), better = shifted[0], fitting_cap([stays])
    return (
        f"counting at most {counted(cap, 'stay')} of each patient would make an outcome's rate look like {capped:.1%}, "
        f"where over all stays it is {true:.1%}. "
        + (f"Under [task], set max_stays = {better}." if better > cap else "Choose a rarer task.index.")
    )

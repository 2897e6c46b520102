"""FHIR R4: a bulk export's NDJSON files, or Bundles."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl

from clinmm.data.importers.fhir.attachments import note_text
from clinmm.data.importers.fhir.clinical import Event, events_of, is_unissued_lab
from clinmm.data.importers.fhir.codings import as_text
from clinmm.data.importers.fhir.encounters import Encounters
from clinmm.data.importers.fhir.lookups import LOOKUP_KINDS, Lookups
from clinmm.data.importers.fhir.modifiers import LeftOut
from clinmm.data.importers.fhir.references import Index
from clinmm.data.importers.fhir.times import Clock
from clinmm.data.importers.fhir.versions import Resources
from clinmm.data.importers.job import Job
from clinmm.data.importers.mimic import items as mimic
from clinmm.data.importers.source import Source
from clinmm.data.importers.standard_codes import CodeInfo, icd_category, with_code_info, with_glasgow_totals
from clinmm.data.importers.stays import at_discharge
from clinmm.runtime.errors import ClinmmError

Events = Iterator[tuple[str, Event]]
"""Each with its `subject_id`."""
_UNUSED = "Binary resources that are not the text of a note"
_BATCH_BYTES, _EVENT_BYTES = 24 << 20, 400
_EVENTS = pl.Schema(
    {"subject_id": pl.String(), **dict.fromkeys(Event._fields, pl.String())}
    | {"time": pl.Datetime("us"), "numeric_value": pl.Float64(), "at_discharge": pl.Boolean()}
)


def read(paths: Sequence[Path], job: Job) -> Iterator[pl.DataFrame]:
    resources = Resources(paths, job)
    lookups = Lookups(resources, job.left_out)
    if not lookups.people.records:
        raise ClinmmError(
            f"{', '.join(map(str, paths))}: has no Patient resource in any .ndjson, .ndjson.gz or .json file. "
            "Give the folder of the whole export, with Patient among its types."
        )
    job.former_ids |= {former: present for former, present in lookups.people.present.items() if former != present}
    clocks = lookups.clocks(job.time_zone)
    encounters = Encounters(lookups, clocks, job)
    yield from encounters.events()
    for events in _batches(_clinical_events(resources, lookups, clocks, job)):
        yield with_code_info(at_discharge(events, encounters.timeline.hospital, pl.col("at_discharge")), job, _info_of)


def _clinical_events(resources: Resources, lookups: Lookups, clocks: Mapping[str, Clock], job: Job) -> Events:
    """Yield the events of the clinical resources. Notes whose text is in a Binary come last, in a second pass."""
    unissued, binaries, waiting = 0, Index[tuple[Path, int, int]](), []
    for entry in resources.current():
        if entry.kind == "Binary":
            with entry.checked():
                binaries.add(entry, entry.place)
            job.left_out[_UNUSED] += 1
        elif entry.kind not in LOOKUP_KINDS:
            try:
                with entry.checked():
                    subject_id, events = events_of(entry, lookups, clocks)
                    unissued += is_unissued_lab(entry)
            except LeftOut as reason:
                job.left_out[f"{entry.kind} resources {reason}"] += 1
            else:
                yield from ((subject_id, event) for event in events if not event.binary)
                waiting += [(entry.file, subject_id, event) for event in events if event.binary]
    awaited = defaultdict(list)
    for file, subject_id, note in waiting:
        awaited[binaries.get(note.binary, file)].append((subject_id, note))
    for entry in resources.current(["Binary"]) if awaited else ():
        try:
            with entry.checked():
                text = as_text(note_text(entry.resource)) if entry.place in awaited else None
        except LeftOut as reason:
            job.left_out[f"notes {reason}"] += len(awaited.pop(entry.place))
            continue
        if text:
            job.left_out[_UNUSED] -= 1
            yield from ((subject_id, note._replace(text_value=text)) for subject_id, note in awaited.pop(entry.place))
    job.left_out["notes whose text is in a Binary that the export lacks"] += sum(map(len, awaited.values()))
    if unissued:
        job.remarks.append(
            f"{unissued:,} laboratory results have no `issued`, so they are put at the time of sampling, "
            "which is before they were known. Export `issued` if the server has it."
        )


def _batches(events: Events) -> Iterator[pl.DataFrame]:
    rows, size = [], 0
    for subject_id, event in events:
        rows.append((subject_id, *event))
        size += _EVENT_BYTES + len(event.text_value or "")
        if size > _BATCH_BYTES:
            yield pl.DataFrame(rows, _EVENTS, orient="row")
            rows, size = [], 0
    yield pl.DataFrame(rows, _EVENTS, orient="row")


def _info_of(code: str) -> CodeInfo:
    return mimic.info_of(code) if code.startswith("MIMIC/") else icd_category(code)


def _finish(events: pl.DataFrame, job: Job) -> pl.DataFrame:
    """Drop second copies of notes, which US Core asks servers to give, and add the Glasgow totals."""
    is_note = pl.col("code").str.starts_with("NOTE//")
    notes = events.filter(is_note).sort("code")
    notes = job.keep(notes, pl.struct("subject_id", "time", "text_value").is_first_distinct(), "second copies of notes")
    return with_glasgow_totals(pl.concat([events.filter(~is_note), notes]), job, mimic.GLASGOW_PARTS)


SOURCE = Source("FHIR R4", read, site_columns={"organization": "hospital", "location": "unit"}, finish=_finish)

"""The events of OMOP's clinical tables."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from clinmm.data.importers.export import Column, Export, key, number, optional, text
from clinmm.data.importers.omop.concepts import CONCEPT, Concepts, concept_id
from clinmm.data.importers.omop.times import best_time, time_columns
from clinmm.data.importers.omop.visits import Visits
from clinmm.data.importers.standard_codes import ICD
from clinmm.data.importers.stays import REST_OF_DAY, at_discharge

Events = Iterator[pl.DataFrame]
CODED = {
    "condition_occurrence": ("condition", "condition_start"),
    "drug_exposure": ("drug", "drug_exposure_start"),
    "procedure_occurrence": ("procedure", "procedure"),
    "device_exposure": ("device", "device_exposure_start"),
    "measurement": ("measurement", "measurement"),
    "observation": ("observation", "observation"),
}
"""How the names of each table's concept columns, and of its time columns, begin."""
TABLES = (*CODED, "note", "image_occurrence")
_PROBLEM_LIST = [32840, 38000245]  # EHR problem list, and the type concept that it replaced.
_VALUES: dict[str, Column] = {
    "value_as_number": optional(number),
    **dict.fromkeys(("value_as_concept_id", "unit_concept_id"), CONCEPT),
    **dict.fromkeys(("value_as_string", "value_source_value", "unit_source_value", "measurement_time"), optional(text)),
}


@dataclass(frozen=True)
class Clinical:
    """The reader of OMOP's clinical tables. `listed` is true for the rows of a patient in the table `person`."""

    export: Export
    concepts: Concepts
    visits: Visits
    listed: pl.Expr

    def read(self) -> Events:
        used = pl.Series(dtype=pl.Int64)
        for table, (stem, clock) in CODED.items():
            for events in self._coded(table, stem, clock):
                if (column := f"{stem}_concept_id") in events:
                    used = used.append(events[column].drop_nulls()).unique()
                yield events
        self.export.job.describe(self.concepts.parent_codes(used))
        yield from self._notes()
        yield from self._images()

    def _rows(self, table: str, clock: str, **columns: Column) -> Events:
        columns |= time_columns(clock)
        for rows in self.export.read(table, person_id=key, visit_occurrence_id=optional(key), **columns):
            yield rows.with_columns(subject_id="person_id", time=best_time(clock))

    def _coded(self, table: str, stem: str, clock: str) -> Events:
        standard_id, source_id, source_value = f"{stem}_concept_id", f"{stem}_source_concept_id", f"{stem}_source_value"
        columns = {standard_id: concept_id, source_id: CONCEPT, source_value: optional(text)}
        columns |= {f"{stem}_type_concept_id": CONCEPT} | (_VALUES if stem in ("measurement", "observation") else {})
        for rows in self._rows(table, clock, **columns):
            standard, source = self.concepts.find(rows[standard_id]), self.concepts.find(rows[source_id])
            unknown = "OMOP/" + pl.col(standard_id).cast(pl.String)
            rows = rows.with_columns(
                code=pl.coalesce(standard["code"], unknown, source["code"], f"OMOP//{stem}//" + pl.col(source_value)),
                description=pl.coalesce(standard["name"], source["name"], source_value),
                icd=pl.when(source["code"].str.contains(ICD)).then(source["code"]),
                icd_name=source["name"],
            )
            rows = self._with_values(rows) if "value_as_number" in rows else rows
            rows = self.export.valid_events(table, rows, self.listed)
            # Codes such as "do not resuscitate" are filed as observations, but are discharge diagnoses all the same.
            billed = pl.col("icd").is_not_null() | pl.col("code").str.contains(ICD) | (stem == "condition")
            listed_problem = pl.col(f"{stem}_type_concept_id").is_in(_PROBLEM_LIST).fill_null(False)
            rows = self._at_end_of_visit(rows, billed & ~listed_problem)
            yield rows
            icd = rows.filter(pl.col("icd") != pl.col("code"))
            yield icd.select("subject_id", "time", code="icd", description="icd_name")

    def _with_values(self, rows: pl.DataFrame) -> pl.DataFrame:
        answer = self.concepts.find(rows["value_as_concept_id"])["name"]
        words = pl.coalesce(
            answer, "value_as_string", pl.when(pl.col("value_as_number").is_null()).then("value_source_value")
        )
        code, name = self.concepts.find(rows["unit_concept_id"])
        # SNOMED has units too, whose codes are numbers.
        unit = name.zip_with(code.str.starts_with("SNOMED/").fill_null(False), code.str.replace("^[^/]*/", ""))
        # CDM 5 still has `measurement_time`, in which some exports keep the time of day.
        clock = pl.col("measurement_time").str.extract(r"(?i)^(\d\d?:\d\d(?::\d\d)?)(?:\.\d+)?$")
        clock = clock.str.replace(r"^\d+:\d+$", "$0:00").str.to_time("%H:%M:%S", strict=False).cast(pl.Duration("ns"))
        time = pl.col("time")
        is_date = time - time.dt.truncate("1d") == REST_OF_DAY
        timed = pl.when(is_date & (clock.dt.total_seconds() > 0)).then(
            time.dt.truncate("1d") + clock.dt.cast_time_unit("us")
        )
        return rows.with_columns(
            time=timed.otherwise(time),
            numeric_value="value_as_number",
            text_value=words,
            unit=pl.coalesce(unit, "unit_source_value"),
        )

    def _at_end_of_visit(self, rows: pl.DataFrame, which: pl.Expr) -> pl.DataFrame:
        """Move these rows to the end of their visit, since most exports date a discharge diagnosis to the admission."""
        if not rows.select(which.any()).item():
            return rows
        rows = at_discharge(rows, self.visits.timeline.hospital, which)
        rows = rows.join(self.visits.ends, on=["subject_id", "visit_occurrence_id"], how="left")
        time = pl.when(which).then(pl.max_horizontal("time", "end")).otherwise("time")
        return rows.with_columns(time=time).drop("end")

    def _notes(self) -> Events:
        columns = {"note_class_concept_id": CONCEPT, "note_title": optional(text), "note_text": text}
        for rows in self._rows("note", "note", **columns):
            kind = self.concepts.find(rows["note_class_concept_id"])["name"].fill_null("note")
            rows = rows.with_columns(code="NOTE//" + kind, text_value="note_text")
            rows = self.export.job.keep(rows, pl.col("note_text").is_not_null(), "rows of note with no text")
            is_summary = pl.any_horizontal(pl.col("code", "note_title").str.contains("(?i)discharge"))
            yield self._at_end_of_visit(self.export.valid_events("note", rows, self.listed), is_summary)

    def _images(self) -> Events:
        """Yield the images of the medical imaging extension. A relative `local_path` starts at its table's folder."""
        table = "image_occurrence"
        for rows in self._rows(table, table, local_path=text, modality_concept_id=CONCEPT):
            rows = self.export.job.keep(rows, pl.col("local_path").is_not_null(), f"rows of {table} with no local_path")
            folder = self.export.folder(table)
            paths = pl.Series([str(folder / path) for path in rows["local_path"]], dtype=pl.String)
            kind = self.concepts.find(rows["modality_concept_id"])["name"].fill_null("image")
            rows = rows.with_columns(code="IMAGE//" + kind, text_value=paths)
            yield self.export.valid_events(table, rows, self.listed)

"""The events of each CLIF table. Each names a hospitalization or a patient, and one with no time is at discharge."""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from clinmm.data.importers.clif.items import MEASURED
from clinmm.data.importers.export import Column, Export, number, optional, plain_number, text
from clinmm.data.importers.rows import Rows

Events = Iterator[pl.DataFrame]
STAY = "hospitalization_id"
ids: Column = Rows.ids
known: Column = Rows.time_known
_BLOOD = "blood|plasma|serum|arter|venous|capillary|unknown"
_RESPELLED = {
    r"^(\(?no units?\)?|none|unitless|ratio)$": "",
    r"^([mnu]?g|i?u)[._]([dm]?l)\.?$": "$1/$2",
    r"^(mm(\.| of )hg|millimetres of mercury)$": "mmHg",
    r"^second ?\(s\)$": "s",
    r"cu\.mm$": "mm3",
}
_DIAGNOSES = {"icd9": "ICD9CM/", "icd9cm": "ICD9CM/", "icd10": "ICD10CM/", "icd10cm": "ICD10CM/"}
_PROCEDURES = {"cpt": "CPT4/", "cpt4": "CPT4/", "hcpcs": "HCPCS/", "icd10": "ICD10PCS/", "icd10pcs": "ICD10PCS/"}
_PROCEDURES |= dict.fromkeys(("icd9", "icd9cm", "icd9proc", "icd9pcs"), "ICD9PROC/")


def category(rows: Rows, column: str) -> pl.Series:
    """The column in one spelling: `high_flow_nc` for `High Flow NC`."""
    texts = rows.text(column)
    distinct = texts.drop_nulls().unique()
    tidy = distinct.str.to_lowercase().str.replace_all(r"[\W_]+", "_").str.strip_chars("_")
    return texts.replace(distinct, tidy.replace("", None))


def _unit(rows: Rows, column: str) -> pl.Series:
    """The column as units, without the spellings that only CLIF allows, such as `mg_dl` and `(no units)`."""
    texts = rows.text(column)
    tidy = distinct = texts.drop_nulls().unique()
    for pattern, replacement in _RESPELLED.items():
        tidy = tidy.str.replace(f"(?i){pattern}", replacement)
    return texts.replace(distinct, tidy.replace("", None))


def _code(table: str, *parts: str | pl.Expr) -> pl.Expr:
    return pl.concat_str(pl.lit(f"CLIF//{table.removeprefix('clif_')}"), *parts, separator="//")


def _vitals(export: Export, name: str) -> Events:
    columns = {STAY: ids, "recorded_dttm": known, "vital_category": category, "vital_value": number}
    for rows in export.read(name, **columns):
        yield rows.select(STAY, time="recorded_dttm", code=_code(name, "vital_category"), numeric_value="vital_value")


def _labs(export: Export, name: str) -> Events:
    """Yield the results when they were reported. Those of another fluid than blood get codes of their own."""
    test, fluid = pl.col("lab_category"), pl.col("lab_specimen_category")
    value = pl.col("lab_value_numeric").fill_null(plain_number(pl.col("lab_value")))
    for rows in export.read(
        name,
        hospitalization_id=ids,
        lab_result_dttm=known,
        lab_collect_dttm=optional(known),
        lab_category=category,
        lab_specimen_category=optional(category),
        lab_value=optional(text),
        lab_value_numeric=optional(number),
        reference_unit=optional(_unit),
    ):
        yield rows.select(
            STAY,
            time=pl.max_horizontal("lab_result_dttm", "lab_collect_dttm"),
            code=_code(name, pl.when(~fluid.str.contains(_BLOOD)).then(test + "_in_" + fluid).otherwise(test)),
            numeric_value=value,
            text_value=pl.when(value.is_null()).then("lab_value"),
            unit="reference_unit",
        )


def _assessments(export: Export, name: str) -> Events:
    """Yield the scores. An answer that has no number becomes part of the code."""
    code, answer = _code(name, "assessment_category"), pl.col("categorical_value")
    is_answer = pl.col("numerical_value").is_null() & answer.is_not_null()
    columns = {STAY: ids, "recorded_dttm": known, "assessment_category": category, "numerical_value": number}
    for rows in export.read(name, categorical_value=optional(category), **columns):
        yield rows.select(
            STAY,
            time="recorded_dttm",
            code=pl.when(is_answer).then(code + "//" + answer).otherwise(code),
            numeric_value="numerical_value",
        )


def _medications(export: Export, name: str) -> Events:
    """Yield the doses that were given. An infusion that stops has the rate 0."""
    action = pl.col("mar_action_category")
    withheld = (action == "not_given") | (
        (pl.col("mar_action_group") == "not_administered") & action.ne_missing("stop")
    )
    columns = {STAY: ids, "admin_dttm": known, "med_category": category, "med_dose": number, "med_dose_unit": text}
    for rows in export.read(
        name, mar_action_category=optional(category), mar_action_group=optional(category), **columns
    ):
        yield export.job.keep(rows, ~withheld.fill_null(False), f"rows of {name} that record no dose given").select(
            STAY,
            time="admin_dttm",
            code=_code(name, "med_category"),
            numeric_value=pl.when(action == "stop").then(0.0).otherwise("med_dose"),
            unit="med_dose_unit",
        )


def _devices(export: Export, name: str, *, kinds: tuple[str, ...]) -> Events:
    """Yield an event for each filled cell of a table that has a column for each setting."""
    numbers = list(MEASURED.get(name.removeprefix("clif_"), ()))
    columns = dict.fromkeys(kinds, optional(category)) | dict.fromkeys(numbers, optional(number))
    column, cell, keys = pl.col("variable"), pl.col("value"), [STAY, "time"]
    for rows in export.read(name, hospitalization_id=ids, recorded_dttm=known, **columns):
        rows = rows.rename({"recorded_dttm": "time"})
        words = rows.unpivot(kinds, index=keys).drop_nulls("value")
        word = cell.replace({"true": "1", "false": "0", "1_0": "1", "0_0": "0"})
        yield words.select(*keys, code=_code(name, column, word))
        if numbers:
            values = rows.unpivot(numbers, index=keys).drop_nulls("value")
            unit = pl.when(column.str.contains("^f[id]o2"), cell > 1).then(pl.lit("%"))  # It should be a fraction.
            yield values.select(*keys, code=_code(name, column), numeric_value=cell, unit=unit)


def _microbiology(export: Export, name: str, *, parts: tuple[str, ...]) -> Events:
    for rows in export.read(name, hospitalization_id=ids, result_dttm=known, **dict.fromkeys(parts, category)):
        yield rows.select(STAY, time="result_dttm", code=_code(name, *parts))


def _code_status(export: Export, name: str) -> Events:
    for rows in export.read(name, patient_id=ids, start_dttm=known, code_status_category=category):
        yield rows.select(subject_id="patient_id", time="start_dttm", code=_code(name, "code_status_category"))


def _billed(export: Export, name: str, *, column: str, systems: dict[str, str]) -> Events:
    """Yield billing codes with no time. They are assigned after discharge, even those present on admission."""
    system = pl.col(f"{column}_format").str.replace_all("_", "").replace_strict(systems, default=None)
    for rows in export.read(name, **{STAY: ids, column: text, f"{column}_format": category}):
        yield rows.select(STAY, code=system + pl.col(column).str.to_uppercase().str.replace(".", "", literal=True))


TABLES: dict[str, Callable[[Export, str], Events]] = {
    "clif_vitals": _vitals,
    "clif_labs": _labs,
    "clif_patient_assessments": _assessments,
    "clif_medication_admin_continuous": _medications,
    "clif_medication_admin_intermittent": _medications,
    "clif_respiratory_support": partial(_devices, kinds=("device_category", "mode_category", "tracheostomy")),
    "clif_crrt_therapy": partial(_devices, kinds=("crrt_mode_category",)),
    "clif_ecmo_mcs": partial(_devices, kinds=("device_category", "mcs_group")),
    "clif_position": partial(_devices, kinds=("position_category",)),
    "clif_microbiology_culture": partial(_microbiology, parts=("fluid_category", "organism_category")),
    "clif_microbiology_nonculture": partial(_microbiology, parts=("organism_category", "result_category")),
    "clif_code_status": _code_status,
    "clif_hospital_diagnosis": partial(_billed, column="diagnosis_code", systems=_DIAGNOSES),
    "clif_patient_procedures": partial(_billed, column="procedure_code", systems=_PROCEDURES),
}

"""Turning the cells of a plain table into events.

A number is an event with that value, and a word is the code `NAME//WORD`. In a category, a number is a word too. The
recipe says which columns those are, and all else is settled cell by cell.
"""

import re
import unicodedata
from dataclasses import replace
from datetime import timedelta

import meds
import polars as pl

from clinmm.data.importers.header import words
from clinmm.data.importers.personal_data import is_contact
from clinmm.data.importers.rows import Rows
from clinmm.data.mapping.units import is_unit

LONGEST_CATEGORY = 60
IMAGE_FILE = r"(?i)\.(png|jpe?g|tiff?|bmp|dcm)$"
_NOTES = r"\b(notes?|text|report|comments?)\b"
_CODED = r"\b(id|code|icd\d*(cm)?|diag\d*|diagnosis|dx\d*|drg|type)\b"
_COUNTED = r"\b(number|num|n|count|age|days|months|years|since|at)\b"
_QUANTITY = r"^(?<amount>(?:[<>≤≥]=? ?)?-?\d[\d.,]*)(?<unit>\s?%|\s[gmlL]|\s\D\S{1,15})$"
_PARTS = ("amount", "unit")
_UNIT = r"[(\[]\s*([^()\[\]=]*[/%°][^()\[\]=]*|[kmµμ]?g|[cm]?m|[mµμ]?[lL]|lbs?|mm ?Hg|kPa|bpm|s|min|h|years?)\s*[)\]]$"


def category(texts: pl.Series) -> pl.Series:
    """The texts in one spelling, so that `Yes`, `yes.` and `YES` are equal, and so are `1` and `1.0`."""
    distinct = texts.drop_nulls().unique()
    tidy = distinct.str.normalize("NFKC").str.to_uppercase().str.replace_all(r"[\s\p{Cc}]+", " ").str.strip_chars(" ")
    tidy = tidy.str.replace(r"^(-?\d+)[.,]0$|^([^.]+)\.$", "$1$2")
    return texts.replace(distinct, tidy)


def header_unit(header: str) -> str | None:
    """The unit in a column's header: `mg/dL` for `Creatinine (mg/dL)`, and None for `Smoker (yes/no)`."""
    found = re.search(_UNIT, unicodedata.normalize("NFKC", header))
    return found[1].strip() if found and not re.fullmatch(r"(?i)(y|yes|m|f|0|1) ?/ ?(n|no|f|m|0|1)", found[1]) else None


def is_coded(column: str) -> bool:
    """Whether a column's name shows that its numbers are categories, as in `admission_type_id` or `diag_1`."""
    return bool(re.search(_CODED, words(column))) and not re.search(_COUNTED, words(column))


def date_code(column: str) -> str:
    """Return the code of the events in a column of dates."""
    name = words(column)
    code = meds.birth_code if re.search(r"birth|geburts|naissance|nacimiento|\b(dob|born)\b", name) else column
    return meds.death_code if re.search(r"death|sterbe|todes|d[eé]c[eè]s\b|defunci|\b(dod|died)\b", name) else code


def dated_events(rows: Rows, column: str) -> pl.DataFrame:
    """A date is an event at the last instant of its day, and so is hidden from any prediction on or before it."""
    code = date_code(column)
    time = rows.time(column, strict=False)
    if code != meds.birth_code:
        known = rows.time_known(column, strict=False)
        time = (known + timedelta(milliseconds=999)).zip_with((known != time).fill_null(False), time)
    rows.job.left_out[f"cells of {column} that are not dates with a four-digit year"] += (
        time.null_count() - rows.text(column).null_count()
    )
    return time.to_frame("time").with_columns(code=pl.when(time.is_not_null()).then(pl.lit(code)))


def values(rows: Rows, column: str, code: str | pl.Series, kind: str = "number") -> pl.DataFrame:
    """The `code`, `numeric_value`, `text_value` and `unit` of each cell. An empty cell has no code of its own.

    `kind` is one of the recipe's. A cell that is an email or a phone number counts as missing.
    """
    coded, numeric = kind == "category", kind == "number"
    number = rows.number(column, strict=False) if numeric else pl.Series(dtype=pl.Float64).clear(len(rows))
    text = rows.text(column) if not numeric or not rows.table[column].dtype.is_numeric() else number.clear(len(rows))
    text, unit = text.cast(pl.String), pl.Series(dtype=pl.String).clear(len(rows))
    others = text.filter(number.is_null()).drop_nulls()
    if len(others) and len(contacts := others.filter(is_contact(others))):
        rows.job.left_out["cells that are emails or phone numbers"] += len(contacts)
        text = text.set(text.is_in(contacts.implode()).fill_null(False), None)
    if numeric and len(others) and len(quantities := _quantities(others)):
        amount, unit = (text.replace_strict(quantities["text"], quantities[part], default=None) for part in _PARTS)
        number = number.fill_null(replace(rows, table=amount.to_frame(column)).number(column, strict=False))
    table = pl.DataFrame({"numeric_value": number, "text": text, "unit": unit}).with_columns(
        code=pl.lit(code) if isinstance(code, str) else code
    )
    name, cell, is_number = pl.col("code"), pl.col("text"), pl.col("numeric_value").is_not_null()
    table = table.with_columns(text=pl.when(~is_number | _starts_with(cell, "<>≤≥")).then(cell))
    if table["text"].count():
        is_image = cell.str.contains(IMAGE_FILE)
        is_note = (cell.str.len_chars() > LONGEST_CATEGORY) & (not coded) | name.str.contains(f"(?i){_NOTES}")
        if isinstance(code, str) and re.search(_NOTES, words(code)) and not coded:
            is_note = pl.lit(True)
        folder = f"{rows.path.resolve().parent}/"
        table = table.with_columns(
            code=pl.when(is_number | cell.is_null())
            .then(name)
            .when(is_image)
            .then("IMAGE//" + name.str.strip_prefix("IMAGE//"))
            .when(is_note)
            .then("NOTE//" + name.str.strip_prefix("NOTE//"))
            .otherwise(name + "//" + category(table["text"])),
            text=pl.when(is_image & ~cell.str.contains(r"^(/|[A-Za-z]:)")).then(folder + cell).otherwise(cell),
        )
    if isinstance(code, str):
        table = table.with_columns(code=pl.when(is_number | cell.is_not_null()).then(name))
    return table.select("code", "numeric_value", text_value=cell, unit=pl.when(is_number).then("unit"))


def _quantities(texts: pl.Series) -> pl.DataFrame:
    """The `text`, `amount` and `unit` of each text such as `45%` or `72 kg`. `2 A` is more likely a stage."""
    texts = texts.unique().rename("text")
    parts = texts.str.extract_groups(_QUANTITY).struct.unnest().with_columns(texts).drop_nulls()
    parts = parts.with_columns(pl.col("unit").str.strip_chars())
    return parts.filter(pl.col("unit").is_in([unit for unit in parts["unit"].unique() if is_unit(unit, rare=False)]))


def _starts_with(cell: pl.Expr, characters: str) -> pl.Expr:
    return pl.any_horizontal(cell.str.starts_with(character) for character in characters)

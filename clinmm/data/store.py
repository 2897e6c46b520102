"""A site's data on disk: one MEDS 0.4 folder."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clinmm.data.ids import FORMER_IDS, ROWS_AS_PATIENTS, SOURCE_IDS
from clinmm.data.numbering import numbered
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_json, write_json
from clinmm.study.meds_names import CODES_FILE, DATA_FOLDER
from clinmm.study.roster import Origin

if TYPE_CHECKING:  # Only writing needs pyarrow and meds, which are slow to import.
    import pyarrow as pa

EVENTS = pl.Schema(
    {
        "subject_id": pl.Int64(),
        "time": pl.Datetime("us"),
        "code": pl.String(),
        "numeric_value": pl.Float32(),
        "unit": pl.String(),
        "text_value": pl.String(),
    }
)
CODES = pl.Schema({"code": pl.String(), "description": pl.String(), "parent_codes": pl.List(pl.String())})
IDS = pl.Schema({"subject_id": pl.Int64(), "source_id": pl.String()})
LABELS_FOLDER, UNLABELLED = "labels", "_unlabelled"
LABEL_CODE = "\0label"
"""Marks a label among events to write: 1 or 0 in `numeric_value`, a class in `text_value`, a number in both.

One with days of follow-up has those in `unit`, and may be a 2 with the name of a competing event.
"""
_KINDS: dict[object, str] = {
    pl.Int64: "an integer",
    pl.Datetime: "a timestamp with no time zone",
    **dict.fromkeys((pl.Float32, pl.Float64), "a number"),
    pl.Boolean: "true or false",
    pl.String: "text",
    pl.List: "a list",
}
_OURS = Path("metadata", "clinmm.json")
_FORMAT = 2
"""The second has `patient_ids`."""
_REMEDY = "Import or copy the site's data again."
_REQUIRED = ("subject_id", "time", "code")
OnFault = Callable[[str], None]


def refuse(text: str) -> NoReturn:
    raise ClinmmError(text)


@dataclass(frozen=True)
class SiteFolder:
    """One site's MEDS folder, for reading."""

    name: str
    path: Path
    origin: Origin
    on_fault: OnFault = refuse
    """Is told of each fault in some patient's records. If it returns, that value, event or patient is left out."""

    def shards(self) -> Iterator[pl.DataFrame]:
        """Yield the events a file at a time. MEDS keeps all of a patient's events in one file."""
        paths = self._files()
        split = self._in_several(paths)
        for path in paths:
            events = read_parquet(path, EVENTS, _REQUIRED, "MEDS data", self.on_fault)
            if events["subject_id"].has_nulls() or events["code"].has_nulls():
                self.on_fault(f"{path}: some events have no subject_id or no code. {_REMEDY}")
                events = events.drop_nulls(["subject_id", "code"])
            yield events.filter(~pl.col("subject_id").is_in(split.implode())) if len(split) else events

    def _in_several(self, paths: list[Path]) -> pl.Series:
        """Return the patients who are in more than one of these files."""
        only_ids, seen, split = pl.Schema({"subject_id": pl.Int64()}), set[int](), set[int]()
        for path in paths if len(paths) > 1 else ():
            ids = read_parquet(path, only_ids, _REQUIRED, "MEDS data", self.on_fault)["subject_id"]
            subjects = set(ids.drop_nulls().unique().to_list())
            if twice := seen & subjects:
                self.on_fault(
                    f"{path}: patient {min(twice)} is also in another file of this site, which MEDS forbids. "
                    "Remove the copy, or put all of a patient's events in one file."
                )
            split |= twice
            seen |= subjects
        return pl.Series(list(split), dtype=pl.Int64)

    def digest(self) -> str:
        """Return the SHA-256 of what `sha256sum` prints for the site's Parquet files and its mapping, in order."""
        paths = [*self.path.glob("mapping.toml")]
        for part in (DATA_FOLDER, LABELS_FOLDER, "metadata"):
            paths += (self.path / part).rglob("[!.]*.parquet")
        whole = hashlib.sha256()
        for name in sorted(path.relative_to(self.path).as_posix() for path in paths if path.is_file()):
            with (self.path / name).open("rb") as file:
                whole.update(os.fsencode(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n"))
        return whole.hexdigest()

    def source_ids(self, name: Path = SOURCE_IDS) -> pl.DataFrame:
        """Each `subject_id` that stands for a `source_id` which is text."""
        self.check_complete()
        path = self.path / name
        return read_parquet(path, IDS, IDS.names(), "a list of ids") if path.exists() else IDS.to_frame()

    def merged_ids(self) -> NDArray[np.int64]:
        """Return [pairs, 2]: each patient into whom the source has merged a record, and that record's `subject_id`."""
        former = self.source_ids(FORMER_IDS)
        return np.stack([former["subject_id"], numbered(former["source_id"])["subject_id"]], 1)

    def with_source_ids(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the table with `subject_id` as the source had it. It becomes text if any of the site's ids is."""
        if (ids := self.source_ids()).is_empty():
            return table
        subject = pl.col("subject_id")
        return table.with_columns(subject.replace_strict(*ids, default=subject.cast(pl.String)))

    def rows_apart(self) -> bool:
        """Whether the site came from a table whose rows have no order, so that a prediction may see only its own."""
        return bool(self._about().get("rows_apart"))

    def about_ids(self) -> str:
        """A sentence on where the patients' ids came from. Epsilon holds only if one id is one whole patient."""
        if source := self._about().get("patient_ids"):
            return f"Patients are told apart by {source}."
        return (
            "Where the patients' ids came from is not recorded. "
            "Epsilon holds only if all of a patient's records have one subject_id."
        )

    def has_row_numbers(self) -> bool:
        """Whether any patient's id is only the number of a table's row."""
        return ROWS_AS_PATIENTS in (self._about().get("patient_ids") or "")

    def has_lasting_ids(self) -> bool:
        """Whether the ids are known to be the source's own, and so could name the same people in another import."""
        about = self._about()
        return not about or (bool(about.get("patient_ids")) and not self.has_row_numbers())

    def wrote(self, path: Path) -> bool:
        """Whether the import made this file of the site."""
        return path.relative_to(self.path).as_posix() in self._about().get("files", [])

    def check_complete(self) -> None:
        for path in (self.path / name for name in self._about().get("files", [])):
            if not path.is_file():
                raise ClinmmError(f"{path}: the import wrote this file, but it is gone. {_REMEDY}")

    def _about(self) -> dict[str, Any]:
        return read_json(self.path / _OURS, _FORMAT) if (self.path / _OURS).exists() else {}

    def _files(self) -> list[Path]:
        self.check_complete()
        return sorted((self.path / DATA_FOLDER).rglob("[!.]*.parquet"))


def find_sites(folder: Path) -> list[SiteFolder]:
    """The sites in a folder of MEDS folders, or the one site that the folder is."""
    if not folder.is_dir():
        raise ClinmmError(f"{folder}: there is no such folder. Check the path, or make it with `clinmm import`.")
    if _is_meds(folder):
        return [_open(folder)]
    children = sorted(path for path in folder.glob("[!._]*") if path.is_dir())
    if not any(map(_is_meds, children)):
        raise ClinmmError(
            f"{folder}: holds no site data (SITE/data/*.parquet). Give the folder that `clinmm import --out` wrote."
        )
    for child in children:
        if not _is_meds(child):
            raise ClinmmError(f"{child}: has no data folder, so it is not a site. Move it out of {folder}.")
    return [_open(child) for child in children]


def is_import(folder: Path) -> bool:
    """Whether the folder holds imported sites and nothing else."""
    return all((child / _OURS).is_file() for child in folder.glob("[!.]*"))


def _is_meds(folder: Path) -> bool:
    data = folder / DATA_FOLDER
    return (folder / _OURS).is_file() or (data.is_dir() and not (data / DATA_FOLDER).is_dir())


def _open(path: Path) -> SiteFolder:
    origin = read_json(path / _OURS, _FORMAT).get("origin") if (path / _OURS).exists() else "hospital"
    if origin not in get_args(Origin):
        raise ClinmmError(f"{path / _OURS}: damaged. {_REMEDY}")
    return SiteFolder(path.resolve().name if path.name in ("", "..") else path.name, path, origin)  # type: ignore[arg-type]


def read_parquet(
    path: Path, schema: pl.Schema, required: Sequence[str], what: str, on_fault: OnFault = refuse
) -> pl.DataFrame:
    """Raises if the file as a whole is not `what`. A value of the wrong type goes to `on_fault`, and is null."""
    try:
        found = pl.scan_parquet(path, glob=False).collect_schema()
        if missing := [column for column in required if column not in found]:
            raise ClinmmError(f"{path}: not {what}: it has no column {', '.join(missing)}. {_REMEDY}")
        if "numeric_value" in schema and "numeric_value" not in found and "value" in found:
            raise ClinmmError(
                f"{path}: not {what}: it has value for numeric_value. Read it with `clinmm import table`."
            )
        table = pl.read_parquet(path, columns=[name for name in schema if name in found], glob=False)
        if text_bytes(table.lazy()) > max(1e9, 100 * path.stat().st_size):
            raise ClinmmError(
                f"{path}: its text unpacks to over the limit of 1 GB and 100 times the file's size. "
                "Write it again without the long text that its rows repeat, or as several files."
            )
        columns = []
        for column in table:
            kind = schema[column.name]
            columns.append(_converted(column, kind))
            # pandas stores a column with no value as floats, so only another type is wrong whatever it holds.
            is_never = not (_may_be(column.dtype, kind) or column.dtype.is_float()) and column.name in required
            if is_never or columns[-1].count() < column.count():
                (refuse if is_never else on_fault)(
                    f"{path}: not {what}: {column.name} must be {_KINDS[kind.base_type()]}, but is {column.dtype}. "
                    "Write the file again with that type."
                )
        return conform(pl.DataFrame(columns), schema)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise ClinmmError(f"{path}: not a readable Parquet file; it may be cut short. {_REMEDY}") from None


def text_bytes(table: pl.LazyFrame) -> int:
    """The length of all of a table's text. Polars holds a repeated text of a Parquet file once, until it is changed."""
    lengths = (pl.col(pl.String).str.len_bytes(), pl.col(pl.Categorical, pl.Enum).cat.len_bytes())
    sums = table.select(length.cast(pl.Int64).sum() for length in lengths).collect(engine="streaming")
    return sum(column.item() for column in sums)


def _may_be(found: pl.DataType, wanted: pl.DataType) -> bool:
    if found in (wanted, pl.Null):
        return True
    if isinstance(found, pl.Datetime):
        return wanted == pl.Datetime and found.time_zone in (None, "UTC")
    if wanted == pl.Boolean or wanted.is_numeric():
        return found.is_numeric()
    return found.is_nested() == wanted.is_nested() and wanted != pl.Datetime


def _converted(column: pl.Series, wanted: pl.DataType) -> pl.Series:
    """Null wherever a cast would change what a value means. pandas stores whole numbers with gaps as floats."""
    found, value = column.dtype, pl.col(column.name)
    if not (column.count() and _may_be(found, wanted)):
        return pl.Series(column.name, dtype=wanted).extend_constant(None, len(column))
    if wanted == pl.Boolean and found != wanted:
        value = pl.when((value == 0) | (value == 1)).then(value)
    elif wanted.is_integer() and found.is_float():
        value = pl.when(value == value.round(), value.abs() < 2 ** (53 if found == pl.Float64 else 24)).then(value)
    return column.to_frame().select(value.cast(wanted, strict=False)).to_series()


def conform(table: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Return just the schema's columns, in its types. Those that the table lacks are null."""
    absent = [pl.lit(None).alias(name) for name in schema if name not in table]
    return table.with_columns(absent).select(schema.names()).cast(schema)


class SiteWriter:
    """Writes one MEDS folder, some whole patients at a time."""

    def __init__(self, path: Path, labels: str | None = None) -> None:
        self._path, self._labels, self._shards = path, labels, 0
        self._files: list[str] = []
        self._codes: set[str] = set()
        self._ids = [IDS.to_frame()]

    def add(self, events: pl.DataFrame, ids: pl.DataFrame | None = None) -> int:
        """Write some whole patients' events, and return their number. `ids` gives any `source_id` that is text."""
        import meds

        events, is_label = conform(events, EVENTS), pl.col("code") == LABEL_CODE
        if len(labels := events.filter(is_label)):
            self._add_labels(labels)
            events = events.filter(~is_label)
        # A sort by one key is quick, and leaves the sort by four little to do.
        for order in (["subject_id"], ["subject_id", "time", "code", "numeric_value"]):
            events = events.sort(order, maintain_order=True, multithreaded=False)
        self._write(meds.DataSchema.align(events.to_arrow()), Path(DATA_FOLDER, f"{self._shards}.parquet"))
        self._shards += 1
        self._codes.update(events["code"].unique())
        self._ids += [] if ids is None else [ids]
        return len(events)

    def add_former_ids(self, ids: pl.DataFrame) -> None:
        if len(ids):
            self._write(ids.sort(pl.all()).to_arrow(), FORMER_IDS)

    def _add_labels(self, labels: pl.DataFrame) -> None:
        import meds

        number, text = pl.col("numeric_value"), pl.col("text_value")
        is_followed = pl.col("unit").is_not_null() & number.is_not_null()
        if len(followed := labels.filter(is_followed)):
            ends = {"integer_value": number.cast(pl.Int64), "float_value": pl.col("unit").cast(pl.Float32)}
            followed = followed.select("subject_id", prediction_time="time", **ends, categorical_value=text)
            name = Path(LABELS_FOLDER, str(self._labels), f"{self._shards}.parquet")
            self._write(meds.LabelSchema.align(followed.sort(pl.all()).to_arrow()), name)
            labels = labels.filter(~is_followed)
        values = {
            "boolean_value": pl.when(text.is_null()).then(number == 1),
            "categorical_value": pl.when(number.is_null()).then(text),
            "float_value": pl.when(text.is_not_null()).then(number),
        }
        labels = labels.select("subject_id", prediction_time="time", **values).sort(pl.all())
        parts = {name: labels.drop_nulls(name).drop(set(values) - {name}) for name in values}
        parts[UNLABELLED] = labels.filter(pl.all_horizontal(pl.col(list(values)).is_null())).drop(*values)
        for kind, part in parts.items():
            if len(part):
                folder = Path(LABELS_FOLDER, UNLABELLED if kind == UNLABELLED else str(self._labels))
                self._write(meds.LabelSchema.align(part.to_arrow()), folder / f"{self._shards}.parquet")

    def _write(self, table: "pa.Table", name: Path) -> None:
        import pyarrow.parquet as pq

        (self._path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            table,
            self._path / name,
            compression="zstd",
            use_dictionary=["subject_id", "code", "unit", "text_value"],
            column_encoding={"time": "DELTA_BINARY_PACKED"},
            write_statistics=["subject_id"],
        )
        self._files.append(name.as_posix())

    def close(
        self,
        origin: Origin,
        source: str,
        descriptions: pl.DataFrame | None = None,
        *,
        rows_apart: bool = False,
        patient_ids: str | None = None,
    ) -> None:
        """Write the metadata. `patient_ids` is words that can follow "Patients are told apart by"."""
        import meds
        import pyarrow.parquet as pq

        (self._path / "metadata").mkdir(exist_ok=True)
        codes = pl.DataFrame({"code": sorted(self._codes)}, {"code": pl.String})
        if descriptions is not None:
            codes = codes.join(descriptions, on="code", how="left", maintain_order="left")
        table = meds.CodeMetadataSchema.align(conform(codes, CODES).to_arrow())
        pq.write_table(table, self._path / CODES_FILE)
        dataset = {
            "dataset_name": source,
            "etl_name": "clinmm",
            "etl_version": version("clinmm"),
            "meds_version": version("meds"),
            "code_modifier_columns": ["unit"],
        }
        (self._path / meds.dataset_metadata_filepath).write_text(json.dumps(dataset, indent=2) + "\n", encoding="utf-8")
        ids = pl.concat(self._ids).sort("subject_id")
        if len(ids):
            self._write(ids.to_arrow(), SOURCE_IDS)
        about = {"origin": origin, "files": self._files, "rows_apart": rows_apart, "patient_ids": patient_ids}
        write_json(self._path / _OURS, about, _FORMAT)


def write_sites(folder: Path, shards: Iterable[tuple[str, pl.DataFrame]], origin: Origin, source: str) -> None:
    """Write (site name, events) pairs as MEDS folders. A patient's events must all be in one pair."""
    sites: dict[str, SiteWriter] = {}
    for name, events in shards:
        if name not in sites:
            sites[name] = SiteWriter(folder / name)
        sites[name].add(events)
    for site in sites.values():
        site.close(origin, source, patient_ids=f"the source's own ids ({source})")

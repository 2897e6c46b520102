"""A site's MEDS label files, as ACES and `clinmm import table` write them."""

import shutil
from pathlib import Path

import polars as pl

from clinmm.data.numbering import numbered
from clinmm.data.store import LABELS_FOLDER, UNLABELLED, SiteFolder, read_parquet
from clinmm.runtime.errors import ClinmmError

LABELS = pl.Schema(
    {
        "subject_id": pl.Int64(),
        "prediction_time": pl.Datetime("us"),
        "boolean_value": pl.Boolean(),
        "integer_value": pl.Int64(),
        "float_value": pl.Float64(),
        "categorical_value": pl.String(),
    }
)
_WRITTEN = pl.Schema({**LABELS, "subject_id": pl.String()})


def label_names(site: SiteFolder) -> list[str]:
    paths = (site.path / LABELS_FOLDER).glob("[!._]*")
    return sorted({path.name.removesuffix(".parquet") for path in paths if path.is_dir() or path.suffix == ".parquet"})


def read_labels(site: SiteFolder, name: str) -> pl.DataFrame:
    """Return the labels in `labels/NAME.parquet` or under `labels/NAME/`, with the table's rows that had none."""
    folder, names = site.path / LABELS_FOLDER, label_names(site)
    site.check_complete()
    unlabelled = _files(folder, UNLABELLED)
    if name not in names and (names or not unlabelled):
        others = f"name one that is there ({', '.join(names)})" if names else "import the table with --label"
        raise ClinmmError(
            f"{folder}: has no labels called {name}. Put the Parquet label files in {folder / name}, or {others}."
        )
    labelled = _files(folder, name)
    if labelled and not site.wrote(labelled[0]):
        unlabelled = []
    labels = pl.concat([_WRITTEN.to_frame(), *(_read(path, site) for path in labelled + unlabelled)])
    return labels.with_columns(subject_id=_subjects(labels["subject_id"], site))


def carry_labels(earlier: Path, draft: Path) -> None:
    """Copy the label files that were added to each site into the import that is about to replace `earlier`."""
    for folder in sorted(earlier.glob(f"*/{LABELS_FOLDER}")):
        site, new = SiteFolder(folder.parent.name, folder.parent, "hospital"), draft / folder.parent.name
        added = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file() and not site.wrote(path)]
        written = label_names(SiteFolder(site.name, new, site.origin))
        for path in added:
            name = path.relative_to(folder)
            if not new.is_dir() or name.parts[0].removesuffix(".parquet") in written:
                raise ClinmmError(f"{path} would be lost in this import. Move the file out, or choose another --out.")
            if site.has_row_numbers():
                raise ClinmmError(
                    f"{path} names patients by their row numbers, which may have shifted. Move the file out, and make "
                    "it again after this import."
                )
            (new / LABELS_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, new / LABELS_FOLDER / name)


def _subjects(ids: pl.Series, site: SiteFolder) -> pl.Series:
    """Return each label's `subject_id`. A label may give that, or the id that the source had."""
    known = site.source_ids()
    own = numbered(ids.str.replace(r"^(0|-?[1-9][0-9]*)\.0$", "$1"))["subject_id"]
    return ids.replace_strict(known["source_id"], known["subject_id"], default=own, return_dtype=pl.Int64)


def _files(folder: Path, name: str) -> list[Path]:
    single = folder / f"{name}.parquet"
    return [single] * single.is_file() + sorted((folder / name).rglob("[!.]*.parquet"))


def _read(path: Path, site: SiteFolder) -> pl.DataFrame:
    labels = read_parquet(path, _WRITTEN, ("subject_id", "prediction_time"), "a MEDS label file", site.on_fault)
    if labels["subject_id"].has_nulls() or labels["prediction_time"].has_nulls():
        site.on_fault(
            f"{path}: some labels have no subject_id or no prediction_time. In ACES, give a window an index_timestamp."
        )
    return labels.drop_nulls(["subject_id", "prediction_time"])

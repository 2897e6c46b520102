"""Small exports in their publishers' layouts, and what an import makes of them."""

import csv
import gzip
import shutil
from datetime import datetime
from pathlib import Path

import polars as pl

from clinmm.data.cohort import find_stays
from clinmm.data.importers import Job, import_sites
from clinmm.tasks.binary.config import Config


def write_table(path, header, rows):
    """Each row names only the cells that it fills."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, header.split())
        writer.writeheader()
        writer.writerows(rows)


def case(name, folder):
    """A copy of one of tests/cases, beside which an import may write."""
    return Path(shutil.copytree(Path(__file__).parents[2] / "cases" / name, folder / Path(name).name))


def at(text):
    return datetime.fromisoformat(text)


class Sites:
    """An import, read back."""

    def __init__(self, format, *sources, **options):
        out = self.path = sources[0].parent / "sites"
        self.result = import_sites(format, sources, out, Job(**options), overwrite=True)
        self.left_out, self.remarks = dict(+self.result.left_out), " ".join(self.result.remarks)
        self.events = stored(out)
        self.codes = pl.read_parquet(out / "*/metadata/codes.parquet").unique("code")

    def of(self, code, *columns):
        """These columns of the code's events, in order of patient and time."""
        rows = self.events.filter(code=code).select(columns or "time")
        return rows.rows() if len(columns) > 1 else rows.to_series().to_list()

    def spans(self, place):
        """The start and the end of each stay, which must all have ended."""
        return list(zip(self.of(f"{place}_ADMISSION"), self.of(f"{place}_DISCHARGE"), strict=True))

    def about(self, code):
        return self.codes.filter(code=code).select("description", "parent_codes").row(0)

    def died_in_hospital(self, index="HOSPITAL_ADMISSION"):
        return died_in_hospital(self.events, index)


def stored(out):
    files = sorted(out.glob("*/data/*.parquet"))
    events = pl.concat(pl.read_parquet(file).with_columns(site=pl.lit(file.parts[-3])) for file in files)
    return events.sort("subject_id", "time", "code", "numeric_value", "text_value", "unit")


def died_in_hospital(events, index):
    """Each stay's label, as a study finds it."""
    return find_stays(events, Config(index=index, observe="1h", outcome="MEDS_DEATH"))["label"].to_list()

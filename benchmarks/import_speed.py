"""How fast, and in how much memory, large CSV files become a cohort.

python benchmarks/import_speed.py [MILLIONS_OF_EVENTS...]

The files are invented: one row per measurement, with text ids and four hospitals. Rows come in order of time, so every
patient is spread over the whole file. The largest takes 3.2 GB in the temporary folder, and its import 2 GB more.
The yardstick is DuckDB, with no limit on memory: it reads the same file, sorts it and writes one Parquet file.
"""

import sys
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
from measure import clinmm, header, row, run

from clinmm.study.file import load_study

EVENTS_A_PATIENT = 500
ROWS_AT_A_TIME = 1_000_000
_DUCKDB = """
import sys
import duckdb

table, out = sys.argv[1:]
config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": out + ".tmp"}
duckdb.connect(config=config).read_csv(table).order("patient, time").write_parquet(out)
"""
_COHORTS = """
import sys
from pathlib import Path
from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.study.file import load_study

cohorts = [load_cohort(site, load_study("icu-mortality")).labelled() for site in find_sites(Path(sys.argv[1]))]
assert sum(cohort.events for cohort in cohorts) == int(sys.argv[2])
assert sum(len(cohort.stays) for cohort in cohorts) == int(sys.argv[3])
"""


def write_events(path: Path, events: int) -> int:
    """Each patient has an admission, measurements for 48 hours, and a discharge or a death. Returns the patients."""
    features = [each for each in load_study("icu-mortality").features.values() if each.modality in ("vitals", "labs")]
    tests = pl.DataFrame(
        [(each.codes[0], each.unit, each.centre) for each in features], ["test", "unit", "usual"], orient="row"
    )
    patients, random = events // EVENTS_A_PATIENT, np.random.default_rng(0)
    turn, patient = pl.col("row") // patients, pl.col("row") % patients
    is_first, is_last = turn == 0, turn == EVENTS_A_PATIENT - 1
    end = pl.when(patient % 7 == 0).then(pl.lit("MEDS_DEATH")).otherwise(pl.lit("HOSPITAL_DISCHARGE"))
    seconds = pl.when(is_last).then(5 * 86400).otherwise(turn * 340) + patient
    with path.open("wb") as file:
        for start in range(0, events, ROWS_AT_A_TIME):
            count = min(ROWS_AT_A_TIME, events - start)
            rows = tests[random.integers(len(tests), size=count)].with_row_index("row", start)
            rows.select(
                patient="MRN" + patient.cast(pl.String).str.zfill(7),
                hospital="H" + (patient % 4).cast(pl.String),
                time=datetime(2024, 1, 1) + pl.duration(seconds=seconds),
                test=pl.when(is_first).then(pl.lit("ICU_ADMISSION")).when(is_last).then(end).otherwise("test"),
                result=pl.when(~is_first & ~is_last).then(pl.col("usual") * random.normal(1, 0.03, count)),
                unit=pl.when(~is_first & ~is_last).then("unit"),
            ).write_csv(file, include_header=not start, float_precision=2, datetime_format="%Y-%m-%d %H:%M:%S")
    return patients


def main(millions: list[float]) -> None:
    columns = (
        "CSV, GB",
        "import, s",
        "million events a second",
        "import, MB",
        "DuckDB, s",
        "DuckDB, MB",
        "import / DuckDB",
        "cohort, s",
        "cohort, MB",
    )
    header("Import and cohort", "events", *columns, "both, s a million")
    for size in millions:
        with tempfile.TemporaryDirectory() as scratch:
            table, sites, events = Path(scratch, "events.csv"), Path(scratch, "sites"), round(size * 1e6)
            patients = write_events(table, events)
            flags = ["--subject", "patient", "--time", "time", "--code", "test", "--value", "result", "--unit", "unit"]
            read = clinmm("import", "table", table, "--out", sites, "--site-by", "hospital", *flags)
            bare = run(sys.executable, "-c", _DUCKDB, table, Path(scratch, "sorted.parquet"))
            cohort = run(sys.executable, "-c", _COHORTS, sites, events, patients)
            row(
                f"{events:,}",
                f"{table.stat().st_size / 1e9:.2f}",
                f"{read.seconds:.1f}",
                f"{size / read.seconds:.2f}",
                f"{read.megabytes:,.0f}",
                f"{bare.seconds:.1f}",
                f"{bare.megabytes:,.0f}",
                f"{read.seconds / bare.seconds:.2f}",
                f"{cohort.seconds:.1f}",
                f"{cohort.megabytes:,.0f}",
                f"{(read.seconds + cohort.seconds) / size:.2f}",
            )


if __name__ == "__main__":
    main([float(size) for size in sys.argv[1:]] or [5, 15, 50])

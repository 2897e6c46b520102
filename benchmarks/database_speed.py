"""How much longer OMOP takes to import from PostgreSQL than from CSV files, and in how much memory.

python benchmarks/database_speed.py [--concepts MILLIONS] [MILLIONS_OF_EVENTS...]

The CDM is invented, with 500 measurements a patient in order of time, and all the columns of CDM 5.4. The server runs
on the same cores as the import. The largest size takes 15 GB in the temporary folder.
"""

import argparse
import os
import secrets
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import postgres
import psycopg
from measure import clinmm, header, row

EVENTS_A_PATIENT = 500
ROWS_AT_A_TIME = 1_000_000
TESTS = 2000
_START = datetime(2024, 1, 1)
_row = pl.col("row")


def _rows(count: int) -> Iterator[pl.DataFrame]:
    for start in range(0, count, ROWS_AT_A_TIME):
        yield pl.select(row=pl.int_range(start, min(count, start + ROWS_AT_A_TIME)))


def _write(path: Path, tables: Iterator[pl.DataFrame]) -> None:
    with path.open("wb") as file:
        for number, table in enumerate(tables):
            table.write_csv(file, include_header=not number, float_precision=2, datetime_format="%Y-%m-%d %H:%M:%S")


def _times(stem: str, seconds: pl.Expr) -> dict[str, pl.Expr]:
    time = _START + pl.duration(seconds=seconds)
    return {f"{stem}_date": time.dt.date(), f"{stem}_datetime": time}


def write_cdm(folder: Path, events: int, concepts: int) -> None:
    patients, random = events // EVENTS_A_PATIENT, np.random.default_rng(0)
    person = _row % patients

    def measurements(rows: pl.DataFrame) -> pl.DataFrame:
        test = pl.lit(pl.Series(random.integers(2, TESTS, size=len(rows))))
        value = pl.lit(pl.Series(random.normal(100, 15, len(rows))))
        return rows.select(
            measurement_id=_row,
            person_id=person,
            measurement_concept_id=test * (concepts // TESTS),
            **_times("measurement", _row // patients * 340 + person),
            measurement_type_concept_id=32817,
            value_as_number=value,
            value_as_concept_id=0,
            unit_concept_id=1,
            visit_occurrence_id=person,
            measurement_source_value=pl.format("LAB{}", test),
            measurement_source_concept_id=0,
            unit_source_value=pl.lit("mg/dL"),
            value_source_value=value,
            **dict.fromkeys(["measurement_time", "operator_concept_id", "range_low", "range_high", "provider_id"]),
            **dict.fromkeys(["visit_detail_id", "unit_source_concept_id", "measurement_event_id"]),
            meas_event_field_concept_id=None,
        )

    people = {"person_id": _row, "gender_concept_id": 8507, "year_of_birth": 1930 + _row % 70}
    visits = {"visit_occurrence_id": _row, "person_id": _row, "visit_concept_id": 9201, "care_site_id": _row % 4}
    visits |= _times("visit_start", _row) | _times("visit_end", _row + 5 * 86400)
    vocabulary = {
        "concept_id": _row,
        "concept_name": pl.format("Substance number {} [Mass/volume] in Serum or Plasma by some method", _row),
        "vocabulary_id": pl.when(_row == 1).then(pl.lit("UCUM")).otherwise(pl.lit("LOINC")),
        "concept_code": pl.when(_row == 1).then(pl.lit("mg/dL")).otherwise(pl.format("{}-0", _row)),
    }
    _write(folder / "person.csv", (rows.select(**people) for rows in _rows(patients)))
    _write(folder / "visit_occurrence.csv", (rows.select(**visits) for rows in _rows(patients)))
    _write(folder / "concept.csv", (rows.select(**vocabulary) for rows in _rows(concepts)))
    _write(folder / "measurement.csv", map(measurements, _rows(events)))


def digest(sites: Path) -> tuple[int, int]:
    """The number of events, and a hash of them that ignores their order."""
    events = pl.scan_parquet(sites / "*/data/*.parquet")
    return events.select(pl.len(), pl.struct(pl.all()).hash().sum()).collect(engine="streaming").row(0)


def main(millions: list[float], concepts: int) -> None:
    columns = ("concepts", "CSV, GB", "from CSV, s", "MB", "from PostgreSQL, s", "MB", "ratio")
    header("OMOP from a database", "events", *columns)
    password = os.environ["CLINMM_DATABASE_PASSWORD"] = secrets.token_hex()
    for size in millions:
        with tempfile.TemporaryDirectory() as scratch, postgres.server(password) as address:
            folder, events = Path(scratch, "cdm"), round(size * 1e6)
            folder.mkdir()
            write_cdm(folder, events, concepts)
            with psycopg.connect(address, password=password, autocommit=True) as connection:
                postgres.load(connection, "cdm", list(folder.iterdir()))
                connection.execute("ANALYZE")
            os.sync()
            flags = ["--site-by", "care_site_id", "--out"]
            files = clinmm("import", "omop", folder, *flags, Path(scratch, "files"))
            database = clinmm("import", "omop", address, "--schema", "cdm", *flags, Path(scratch, "database"))
            found = digest(Path(scratch, "database"))
            assert found == digest(Path(scratch, "files"))
            assert found[0] >= events
            row(
                f"{events:,}",
                f"{concepts:,}",
                f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.2f}",
                *(text for cost in (files, database) for text in (f"{cost.seconds:.1f}", f"{cost.megabytes:,.0f}")),
                f"{database.seconds / files.seconds:.2f}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[15, 50])
    parser.add_argument("--concepts", type=float, default=0.1, metavar="MILLIONS")
    arguments = parser.parse_args()
    main(arguments.millions, max(TESTS, round(arguments.concepts * 1e6)))

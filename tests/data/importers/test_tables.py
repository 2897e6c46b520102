"""Reading a table's cells, however it was saved."""

import csv
import gzip
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from clinmm.data.importers import Job, delimited
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import TableFile
from clinmm.runtime.errors import ClinmmError

CLEAN = "id,day,value,note\n007,2024-01-31,1.25,fine\n8,2024-02-01,1234.5,\n9,2024-02-02,,Ödem\n"
CONTENT = [
    ("007", datetime(2024, 1, 31), 1.25, "fine"),
    ("8", datetime(2024, 2, 1), 1234.5, None),
    ("9", datetime(2024, 2, 2), None, "Ödem"),
]


def content(path, job=None):
    columns = ["id", "day", "value", "note"]
    batches = TableFile(path, job or Job(), columns).batches(columns)
    return [
        row
        for rows in batches
        for row in zip(rows.ids("id"), rows.time("day"), rows.number("value"), rows.text("note"), strict=True)
    ]


def column(*cells, **options):
    return Rows(Path("t.csv"), pl.DataFrame({"c": cells}, {"c": pl.String}), Job(**options))


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        (CLEAN.rstrip(), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", ";").replace("1234.5", "1.234,5").replace("1.25", "1,25"), {}),
        (CLEAN.replace(",", "\t").replace("id\tday", "ID \tDay"), {}),
        (CLEAN.replace("1234.5", '"1,234.5"').replace(",", ", ").replace("1, 234", "1,234"), {}),
        (CLEAN.replace(",,", ",?,").replace(",\n", ",NULL\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ('Ward 3, "all" patients\n\nExported,today\n' + CLEAN, {"rows above a header": 2}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {"rows above a header": 1}),
        (CLEAN.replace("fine\n", "fine\n\n  \n") + ",,,\n", {"empty rows": 3}),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text, left_out):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert content(tmp_path / "t.csv", job := Job()) == CONTENT
    assert +job.left_out == left_out


def test_every_kind_of_file(tmp_path):
    (tmp_path / "t.CSV.GZ").write_bytes(gzip.compress(CLEAN.encode()))
    pl.DataFrame(CONTENT, ["ID", "day", "value", "note"], orient="row").write_parquet(tmp_path / "t.parquet")
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Read me").write(0, 0, "The data is on the next sheet")
        sheet = book.add_worksheet("Data")
        for number, row in enumerate([["A title"], [], ["id", "day", "value", "note"], *CONTENT]):
            sheet.write_row(number, 0, row)
        sheet.write(4, 0, 8)
    for name in ("t.CSV.GZ", "t.parquet", "t.xlsx"):
        assert content(tmp_path / name) == CONTENT


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", CLEAN.encode()[:-12], "row 4: the header has 4 cells, but this row has 2"),
        ("t.csv", CLEAN.replace("1.25", "1,25").encode(), "row 2: the header has 4 cells, but this row has 5"),
        ("t.csv", CLEAN.replace("fine", '"fine').encode(), "never closed"),
        ("t.csv", CLEAN.replace("1234.5", "high").encode(), "row 3, column value: 'high' is not a number"),
        ("t.csv", CLEAN.replace("007", "1.33E+11").encode(), "row 2, column id.*rounded"),
        ("t.csv", CLEAN.replace("value", "result").encode(), "no column value. Its columns are: id, day, result"),
        ("t.csv", b"id,day,value,note,Note\n1,,,,\n", "two columns are called note"),
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-10], "cut short"),
        ("t.parquet", CLEAN.encode(), "cannot be read"),
        ("t.xlsx", CLEAN.encode(), "cannot be read"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, name, saved, message):
    (tmp_path / name).write_bytes(saved)
    with pytest.raises(ClinmmError, match=f"{name}.*{message}"):
        content(tmp_path / name)


CELLS = st.one_of(st.text("ab1", max_size=3), st.text('a ,"\n', max_size=2))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text("xy", min_size=1, max_size=3), CELLS, CELLS), max_size=30), st.booleans())
def test_blocks_of_any_size_read_as_the_csv_module_wrote_them(tmp_path_factory, rows, crlf):
    path = tmp_path_factory.mktemp("blocks") / "t.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\r\n" if crlf else "\n").writerows([("p", "q", "r"), *rows])
    file = TableFile(path, Job(), ["p", "r", "q"])  # With the usual limit on a cell, which trying each separator needs.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", 32)
        read = [row for batch in file.batches(["p", "r", "q"]) for row in batch.table.rows()]
    assert read == [(p, r.strip() or None, q.strip() or None) for p, q, r in rows]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["<0.01", "> 89", "≤ 5", "1e3", "\u22122", "\uff11\uff12"], [0.01, 89, 5, 1000, -2, 12]),
        (["?", "NA", "NULL", "n/a", "#DIV/0!", "inf", "-", None], [None] * 8),
        (["1,250", "0,5", "1.234", "1\u00a0234,5"], [1.25, 0.5, 1234, 1234.5]),
        (["1,250", "0.5", "1.234", "1,234,567"], [1250, 0.5, 1.234, 1234567]),
        (["1.020", "1.015"], [1.02, 1.015]),
        (["1,5", "2.5"], [1.5, 2.5]),
    ],
)
def test_numbers(cells, numbers):
    assert column(*cells).number("c").to_list() == numbers


@pytest.mark.parametrize(
    "cells", [["1,250", "12"], ["1,5", "2.5", "1.250"], ["1.250"] * 9 + ["1,5"], ["1,250"] * 9 + ["1.5"]]
)
def test_an_ambiguous_number_is_never_guessed(cells):
    with pytest.raises(ClinmmError, match=r"1.250' could have a decimal mark or a thousands separator"):
        column(*cells).number("c", strict=False)


SPELLINGS = ["%Y-%m-%dT%H:%M", "%Y/%m/%d %H:%M:%S.%f", "%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p"]
SPELLINGS += ["%d %b %Y %H:%M", "%d%b%Y:%H:%M:%S", "%B %d, %Y %H:%M", "%Y%m%d %H%M", "%Y-%m-%d %H:%M:%SZ"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_times_in_every_spelling(spelling):
    times = [datetime(1931, 1, 1) + timedelta(minutes=1_000_003 * step) for step in range(120)]
    assert column(*(time.strftime(spelling) for time in times)).time("c").to_list() == times


def test_the_order_of_day_and_month_is_proved_or_asked_for():
    with pytest.raises(ClinmmError, match=r"'01/02/2024' could have the day or the month first.*--dates"):
        column("01/01/2024", "01/02/2024").time("c")
    with pytest.raises(ClinmmError, match="both orders"):
        column("13/01/2024", "01/13/2024").time("c")
    assert column("01/02/2024", dates="month-first").time("c")[0] == datetime(2024, 1, 2)
    assert column("01/02/2024", dates="day-first").time("c")[0] == datetime(2024, 2, 1)


@pytest.mark.parametrize("cell", ["31/01/24", "24-01-31", "2024-02-30", "2024-01-01 25:00", "45292", "soon"])
def test_what_is_no_certain_date_is_refused(cell):
    with pytest.raises(ClinmmError, match="is not a date"):
        column(cell).time("c")


def test_time_zones():
    cells = ["2024-07-01T10:00:00+02:00", "2024-07-01 04:00-0400", "2024-07-01T08:00:00Z"]
    assert set(column(*cells).time("c")) == {datetime(2024, 7, 1, 8)}
    with pytest.raises(ClinmmError, match=r"has a time zone, but .* has none.*--time-zone"):
        column(*cells, "2024-07-01 10:00").time("c")
    assert set(column(*cells, "2024-07-01 10:00", time_zone="Europe/Berlin").time("c")) == {datetime(2024, 7, 1, 10)}

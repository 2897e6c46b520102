"""Reading a table's cells, however it was saved."""

import csv
import gzip
import re
import subprocess
import sys
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from clinmm.data.importers import Columns, Job, delimited, import_sites
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.table_file import TableFile
from clinmm.data.store import read_parquet
from clinmm.runtime.errors import ClinmmError

CASES = Path(__file__).parents[2] / "cases"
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
        (CLEAN.replace("007", "\u00a0007").replace("fine", "fine\t"), {}),
        (CLEAN.replace(",,", ",?,").replace(",\n", ",NULL\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ('Ward 3, "all" patients\n\nExported,today\n' + CLEAN, {"rows above a header": 2}),
        ('"A title, on\ntwo lines"\n' + CLEAN, {"rows above a header": 1}),
        (re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).replace(",", ", "), {}),
        (
            CLEAN.replace(",", " | ").replace("\n", "\n---+---+---+---\n", 1) + "(3 rows)\n",
            {"lines of dashes under a header": 1, "lines under a table, such as (2 rows affected)": 1},
        ),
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
        ("t.csv", CLEAN.replace("\n", ",5\n").replace("note,5", "note").encode(), "row 2: the header has 4"),
        pytest.param("t.csv", b"id,day,value,note" + b",x" * 5000, "more than 5,000 columns", id="wide"),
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


def imported(out, source, job=None, **columns):
    found = import_sites("table", [source], out, job, Columns(label="died", **columns), overwrite=True)
    return found, pl.read_parquet(out / "*/data/*.parquet").sort("subject_id")


def test_an_encoding_is_asked_for_and_kept_in_the_recipe(tmp_path):
    source = CASES / "windows-1252/in.csv"
    with pytest.raises(ClinmmError, match="--encoding windows-1252"):
        imported(tmp_path / "out", source, Job(site_by="site"), subject="id")
    for name in ("ansi-ish", "base64"):
        with pytest.raises(ClinmmError, match="no such encoding"):
            imported(tmp_path / "out", source, Job(encoding=name), subject="id")
    for job in (Job(site_by="site", encoding="windows-1252"), None):
        assert imported(tmp_path / "out", source, job, subject="id")[0].patients == {"Zürich": 1, "Genève": 1}


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1", "utf-8-sig", "gb18030"])
def test_other_encodings(tmp_path, encoding):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode(encoding)))
    assert content(tmp_path / "t.csv.gz", Job(encoding=encoding)) == CONTENT


@pytest.mark.parametrize("encoding", [None, "ascii"])
def test_a_wrong_encoding_is_noticed_far_into_a_file(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes(b"id,day,value,note\n" + b"1,,,%100s\n" % b"a" * 20_000 + b"2,,,\xd6dem\n")
    with pytest.raises(ClinmmError, match="--encoding"):
        content(tmp_path / "t.csv", Job(encoding=encoding))


def test_rows_that_r_has_numbered(tmp_path):
    found, events = imported(tmp_path / "out", CASES / "r-row-names/in.csv", one_row_per_patient=True)
    assert (found.patients.total(), found.outcomes.total()) == (3, 1)
    assert set(events["code"]) == {"VISIT", "age", "sex//MALE", "sex//FEMALE"}
    assert events.filter(code="age")["numeric_value"].to_list() == pytest.approx([62.8, 60.3, 52.7])


def test_points_that_may_separate_thousands(tmp_path):
    source = CASES / "thousands-points/in.csv"
    with pytest.raises(ClinmmError, match=r"'152\.000'.*--decimal comma"):
        imported(tmp_path / "out", source, subject="id")
    _, events = imported(tmp_path / "out", source, Job(decimal="comma"), subject="id")
    assert events["numeric_value"].drop_nulls().to_list() == pytest.approx([1.35, 152_000, 0.92, 98_000])


def test_the_output_of_sqlcmd(tmp_path):
    found = import_sites("omop", [CASES / "omop-sqlcmd/export"], tmp_path / "out")
    assert found.patients.total() == 2
    assert found.left_out["lines of dashes under a header"] == 1
    assert found.left_out["lines under a table, such as (2 rows affected)"] == 1


def write_ods(path, gap):
    """Two rows, and one more cell `gap` rows and 70 columns away. Empty cells fill the rest, as in LibreOffice."""

    def row(*texts, before=""):
        cells = (f'<table:table-cell office:value-type="string"><text:p>{t}</text:p></table:table-cell>' for t in texts)
        return f"<table:table-row>{before}{''.join(cells)}{empty(900)}</table:table-row>"

    def empty(columns):
        return f'<table:table-cell table:number-columns-repeated="{columns}"/>'

    def blank(rows):
        return f'<table:table-row table:number-rows-repeated="{rows}">{empty(1024)}</table:table-row>'

    rows = row("mrn", "died") + row(1, 0) + blank(gap) + row(1, before=empty(70)) + blank(1_000_000)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')


def write_repeated_text(path, length, **options):
    rows = np.arange(400_000)
    notes = pa.DictionaryArray.from_arrays(np.zeros_like(rows), ["a" * length])
    pq.write_table(pa.table({"mrn": rows, "note": notes, "died": rows % 2}), path, **options)


def test_a_stray_cell_near_the_table_does_no_harm(tmp_path):
    write_ods(tmp_path / "t.ods", 100)
    assert imported(tmp_path / "out", tmp_path / "t.ods")[0].patients.total() == 1


def test_a_workbook_may_not_repeat_a_long_text(tmp_path):
    pl.DataFrame({"mrn": range(4000), "note": "a" * 32_000}).write_excel(tmp_path / "t.xlsx")
    with pytest.raises(ClinmmError, match="limit of 100 MB"):
        TableFile(tmp_path / "t.xlsx", Job())


def test_a_long_text_in_parquet_may_be_left_unread(tmp_path):
    write_repeated_text(tmp_path / "t.parquet", 100_000)
    batches = TableFile(tmp_path / "t.parquet", Job()).batches(["mrn", "died"])
    assert sum(map(len, batches)) == 400_000


def test_a_site_from_another_tool_may_not_repeat_a_long_text_either(tmp_path):
    write_repeated_text(tmp_path / "0.parquet", 100_000, store_schema=False)
    with pytest.raises(ClinmmError, match="limit of 1 GB"):
        read_parquet(tmp_path / "0.parquet", pl.Schema({"note": pl.String}), ["note"], "notes")


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")
def test_small_files_that_would_fill_the_memory_are_refused(tmp_path):
    write_ods(tmp_path / "t.ods", 1_000_000)
    write_repeated_text(tmp_path / "categories.parquet", 100_000)
    write_repeated_text(tmp_path / "text.parquet", 100_000, store_schema=False)
    script = """
import resource, sys
from pathlib import Path
from clinmm.data.importers import Columns, import_sites
resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))  # A failure must not take the machine down.
for name in sys.argv[2:]:
    try:
        import_sites("table", [Path(name)], Path(sys.argv[1]), columns=Columns(label="died"))
    except Exception as error:
        print(error)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    sources = [*sorted((CASES / "stray-cell").iterdir()), tmp_path / "t.ods", *tmp_path.glob("*.parquet")]
    command = [sys.executable, "-c", script, tmp_path / "out", *sources]
    *messages, kilobytes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = ["1,048,576 and column 16,384, past the limit of 5,000,000 cells", "column 78,", "column 71,"]
    expected += ["The limit is 100 MB"] * 2
    assert all(part in message for part, message in zip(expected, messages, strict=True))
    assert int(kilobytes) < 1e6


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


@pytest.mark.parametrize(
    "cell", ["31/01/24", "24-01-31", "2024-02-30", "2024-01-01 25:00", "45292", "Jan 2024", "soon"]
)
def test_what_is_no_certain_date_is_refused(cell):
    with pytest.raises(ClinmmError, match="is not a date"):
        column(cell).time("c")


@pytest.mark.parametrize(
    ("cell", "time"),
    [
        ("3rd Sept. 2024 24:00", datetime(2024, 9, 4)),
        ("August 1st, 2024 0:30 am", datetime(2024, 8, 1, 0, 30)),
        ("2024-1-3, 830", datetime(2024, 1, 3, 8, 30)),
        ("1. 2. 2024 8.30.15,5", datetime(2024, 2, 1, 8, 30, 15, 500_000)),
        ("2024-01-31 12:00 AM GMT+5:30", datetime(2024, 1, 30, 18, 30)),
    ],
)
def test_times_as_people_type_them(cell, time):
    assert column(cell).time("c")[0] == time


def test_stored_times_with_and_without_a_zone_are_not_mixed_in_silence():
    local = pl.Series([datetime(2024, 7, 1, 10)])
    table = pl.DataFrame({"utc": local.dt.replace_time_zone("UTC"), "born": local.dt.truncate("1d"), "local": local})
    rows = Rows(Path("t.parquet"), table, Job())
    assert (rows.time("utc")[0].hour, rows.time("born")[0].hour) == (10, 0)
    with pytest.raises(ClinmmError, match=r"has a time zone, but .* has none.*--time-zone"):
        rows.time("local")


def test_time_zones():
    cells = ["2024-07-01T10:00:00+02:00", "2024-07-01 04:00-0400", "2024-07-01T08:00:00Z"]
    assert set(column(*cells).time("c")) == {datetime(2024, 7, 1, 8)}
    with pytest.raises(ClinmmError, match=r"has a time zone, but .* has none.*--time-zone"):
        column(*cells, "2024-07-01 10:00").time("c")
    assert set(column(*cells, "2024-07-01 10:00", time_zone="Europe/Berlin").time("c")) == {datetime(2024, 7, 1, 10)}

"""`clinmm import table`, and the engine under every format."""

import random
from collections import Counter
from datetime import datetime, timedelta

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

from clinmm.data.importers import Columns, Job, delimited, grouping, import_sites, table_file
from clinmm.data.labels import read_labels
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError
from tests.data.importers.exports import died_in_hospital

END = timedelta(hours=23, minutes=59, seconds=59)
VISITS = """\
Patient ID,Hospital,Visit date,Birth date,Sex,Creatinine (mg/dL),diag_1,Scan,Notes,Died
007,North,2021-03-14,1950-01-01,f,<0.1,250.83,a/1.png,"Short of breath, at rest",no
007,north.,2021-05-02,1950-01-01,F,haemolysed,V27,,,YES
7,South,2021-01-05,?,M,2.5,038,,,
"""


@pytest.fixture
def run(tmp_path):
    def run(text, columns=None, **options):
        texts = text if isinstance(text, dict) else {"t.csv": text}
        for name, content in texts.items():
            (tmp_path / name).write_text(content, encoding="utf-8")
        paths = [tmp_path / name for name in texts]
        imported = import_sites(
            "table", paths, tmp_path / "out", Job(**options), columns, overwrite=True, new_recipe=True
        )
        return imported, {site.name: site for site in find_sites(tmp_path / "out")}

    return run


def events(site, *columns):
    return site.with_source_ids(pl.concat(site.shards())).select(columns or pl.all()).rows()


def labels(site, name):
    return site.with_source_ids(read_labels(site, name)).select("subject_id", "prediction_time", "boolean_value").rows()


def test_one_row_per_visit(run, tmp_path):
    imported, sites = run(VISITS, Columns(label="died"), site_by="hospital")
    first, second = datetime(2021, 3, 14) + END, datetime(2021, 5, 2) + END
    assert [row[1:] for row in events(sites["North"])] == [
        (datetime(1950, 1, 1), "MEDS_BIRTH", None, None, None),
        (first, "IMAGE//scan", None, None, "images/a/1.png"),
        (first, "NOTE//notes", None, None, "Short of breath, at rest"),
        (first, "VISIT", None, None, None),
        (first, "creatinine (mg/dl)", pytest.approx(0.1), "mg/dL", "<0.1"),
        (first, "diag_1//250.83", None, None, "250.83"),
        (first, "sex//F", None, None, "f"),
        (second, "VISIT", None, None, None),
        (second, "creatinine (mg/dl)//HAEMOLYSED", None, None, "haemolysed"),
        (second, "diag_1//V27", None, None, "V27"),
        (second, "sex//F", None, None, "F"),
    ]
    assert labels(sites["North"], "died") == [("007", first, False), ("007", second, True)]
    assert labels(sites["South"], "died") == [(7, datetime(2021, 1, 5) + END, None)]
    assert (imported.patients, +imported.outcomes) == ({"North": 1, "South": 1}, {"North": 1})
    meds.DataSchema.validate(pq.read_table(sites["North"].path / "data/0.parquet"))
    meds.LabelSchema.validate(pq.read_table(sites["North"].path / "labels/died/0.parquet"))


def test_one_row_per_measurement(run):
    text = """\
mrn,hour,test,result,unit,sex,nurse,dead
a,1,NA,140,mmol/L,F,x,0
a,2.5,na,> 160,mmol/L,F,y,0
a,,NA,120,mmol/L,F,z,0
a,3,NULL,1,,F,x,0
,4,K,4,mmol/L,M,x,1
b,,GENDER//M,,,M,x,1
b,0,culture,Positive,,M,y,1
Total,,,425,,,,
"""
    imported, sites = run(text, Columns(time="hour", label="dead", code="test", predict_after="last-row"))
    assert +imported.left_out == {
        "rows with no time": 1,
        "events with no code": 1,
        "rows with no patient id": 1,
        "rows of totals": 1,
    }
    found = {(who, time and f"{time:%H:%M}", *rest) for who, time, *rest, _ in events(sites["t"])}
    assert found == {
        ("a", "01:00", "NA", 140, "mmol/L"),
        ("a", "02:30", "NA", 160, "mmol/L"),
        ("a", "01:00", "sex//F", None, None),
        ("b", None, "GENDER//M", None, None),
        ("b", "00:00", "culture//POSITIVE", None, None),
        ("b", "00:00", "sex//M", None, None),
    }
    assert sorted((who, time.hour, label) for who, time, label in labels(sites["t"], "dead")) == [
        ("a", 3, False),
        ("b", 0, True),
    ]


@pytest.mark.parametrize(
    ("header", "cells", "times"),
    [
        ("date,time", ["31.01.2024,8:30", "01.02.2024,"], [datetime(2024, 1, 31, 8, 30), datetime(2024, 2, 1) + END]),
        ("date", ["45292.5", "45293"], [datetime(2024, 1, 1, 12), datetime(2024, 1, 2)]),
        ("date", ["20240131", "20240201"], [datetime(2024, 1, 31) + END, datetime(2024, 2, 1) + END]),
        ("date", ["45292", "45293"], [datetime(2024, 1, 1) + END, datetime(2024, 1, 2) + END]),
        ("date", ["2024-01-01 23:00", "2024-01-02 00:00"], [datetime(2024, 1, 1, 23), datetime(2024, 1, 2)]),
        ("time (days)", ["-1", "1.5"], [datetime(1999, 12, 31), datetime(2000, 1, 2, 12)]),
        ("encounter_id", ["443867222", "12522"], [datetime(2000, 1, 2), datetime(2000, 1, 1)]),
    ],
)
def test_kinds_of_time(run, header, cells, times):
    _, sites = run(f"mrn,x,{header}\n1,0,{cells[0]}\n1,1,{cells[1]}\n", Columns(time=header.split(",")[0]))
    stored = events(sites["t"], "time", "code", "numeric_value")
    assert {row for row in stored if row[1] != "VISIT"} == {(times[0], "x", 0), (times[1], "x", 1)}


@pytest.mark.parametrize(
    ("cells", "positive", "expected"),
    [
        (["<30", ">30", "NO", "?"], ["<30"], [True, False, False, None]),
        (["1.0", "0", "2", "3"], ["1", "2"], [True, False, True, False]),
        (["Y", "yes", "No", "TRUE"], [], [True, True, False, True]),
        (["Dead", "alive", "dead.", "DEAD"], ["dead"], [True, False, True, True]),
    ],
)
def test_labels(run, cells, positive, expected):
    columns = Columns(label="y", positive=positive, one_row_per_patient=True)
    _, sites = run("x,y\n" + "".join(f"5,{cell}\n" for cell in cells), columns)
    assert [label for *_, label in sorted(labels(sites["t"], "y"))] == expected


def test_classes_are_settled_by_all_the_files(run):
    files = {"a.csv": "mrn,x,y\n1,5,0\n2,5,1\n", "b.csv": "mrn,x,y\n3,5,2\n4,5,1.0\n"}
    _, sites = run(files, Columns(label="y"), site_by="file")
    found = {name: read_labels(site, "y")["categorical_value"].to_list() for name, site in sites.items()}
    assert found == {"a": ["0", "1"], "b": ["2", "1"]}


@pytest.mark.parametrize(
    "dates", ["1950-01-21,2024-01-01,2024-01-01", "18284,45292,45292", "19500121,20240101,20240101"]
)
def test_what_happened_on_the_day_of_a_row_is_after_its_prediction(run, dates):
    _, sites = run(f"mrn,y,DOB,visit date,intubation date\n1,1,{dates}\n", Columns(label="y"))
    times = dict(events(sites["t"], "code", "time"))
    assert times["MEDS_BIRTH"] == datetime(1950, 1, 21)
    assert labels(sites["t"], "y")[0][1] == times["VISIT"] < times["intubation date"] < datetime(2024, 1, 2)


def test_a_label_on_measurements_is_predicted_when_the_user_says(run, tmp_path):
    records = {
        "long": [(0, 0), (20, 0), (90, 0)],
        "labelled last": [(5, ""), (29, ""), (40, 1)],
        "died early": [(0, 1), (7, 1)],
        "came back": [(0, 0), (30, 0), (900, 1), (990, 1)],
        "left and came back": [(0, 0), (900, 1)],
        "still here": [(2, "")],
    }
    rows = [f"{who},{hour},pulse,{hour + 60},{died}" for who, own in records.items() for hour, died in own]
    text = "\n".join(["mrn,hour,code,value,died", "long,-400000,MEDS_BIRTH,,0", *rows])
    with pytest.raises(ClinmmError, match=r"(?s)--predict-after 24h.*--predict-after last-row"):
        run(text, Columns(label="died"))
    for wait, remedy in (("1 week", "length of time"), ("99d", "Shorten")):
        with pytest.raises(ClinmmError, match=remedy):
            run(text.rpartition("\n")[0], Columns(label="died", predict_after=wait))
    imported, sites = run(text, Columns(label="died", predict_after="24h"))
    found = labels(sites["t"], "died")
    assert {(who, (time - datetime(2000, 1, 1)) / timedelta(hours=1), died) for who, time, died in found} == {
        ("long", 24, False),
        ("labelled last", 29, True),
        ("came back", 24, False),
        ("still here", 26, None),
    }
    assert list((+imported.left_out).values()) == [1, 1]
    import_sites("table", [tmp_path / "t.csv"], tmp_path / "out", overwrite=True)
    assert labels(sites["t"], "died") == found


def test_a_death_with_only_a_date_is_in_hospital_if_the_stay_ended_that_day(run):
    rows = ["2024-01-01 08:00,HOSPITAL_ADMISSION,", "2024-01-05 10:00,HOSPITAL_DISCHARGE,"]
    rows = [f"{who},{row}" for who in (1, 2) for row in rows] + ["1,2024-01-05,MEDS_DEATH,", "2,2024-01-06,MEDS_DEATH,"]
    _, sites = run("mrn,time,code,value\n" + "\n".join(rows))
    assert died_in_hospital(pl.concat(sites["t"].shards()), "HOSPITAL_ADMISSION") == [True, False]


def test_a_long_table_keeps_its_hours_and_its_texts_without_being_told(run):
    _, sites = run("subject_id,hours,code,numeric_value,text_value\n1,2,HR,80,\n1,3,NOTE//ward,,Slept well\n")
    found = [(time.hour, *rest) for time, *rest in events(sites["t"], "time", "code", "numeric_value", "text_value")]
    assert found == [(2, "HR", 80, None), (3, "NOTE//ward", None, "Slept well")]


def test_a_number_may_bring_its_unit(run):
    cells = ["45%", "< 1,5 %", "72 kg", "80", "2 A", "3 tablets"]
    _, sites = run("mrn;x (lb)\n" + "".join(f"{number};{cell}\n" for number, cell in enumerate(cells)))
    assert [row for row in events(sites["t"], "code", "numeric_value", "unit") if row[0] != "VISIT"] == [
        ("x (lb)", 45, "%"),
        ("x (lb)", 1.5, "%"),
        ("x (lb)", 72, "kg"),
        ("x (lb)", 80, "lb"),
        ("x (lb)//2 A", None, None),
        ("x (lb)//3 TABLETS", None, None),
    ]
    _, sites = run("mrn,code,value,unit\n1,a,5 mg,\n1,b,6,g\n")
    assert events(sites["t"], "numeric_value", "unit") == [(5, "mg"), (6, "g")]


def test_a_spreadsheet_with_the_date_and_the_time_of_day_apart(tmp_path):
    moment = datetime(2024, 1, 31, 8, 30)
    pl.DataFrame({"mrn": [1], "Date": moment.date(), "Time": moment.time()}).write_excel(tmp_path / "t.xlsx")
    import_sites("table", [tmp_path / "t.xlsx"], tmp_path / "out")
    assert events(find_sites(tmp_path / "out")[0], "time", "code") == [(moment, "VISIT")]


def test_a_category_that_sounds_like_a_total_keeps_its_rows(run):
    imported, _ = run("build,x\nAverage,1\nSlim,2\nAverage,3\nTotal,6\n", Columns(one_row_per_patient=True))
    assert (imported.patients.total(), +imported.left_out) == (3, {"rows of totals": 1})


SEVENTHS = "".join(f"{number},{number / 7:.2f}\n" for number in range(100))
MANY = "".join(f"{number},{number % 2},{'AB'[number % 2]}\n" for number in range(100, 140))


@pytest.mark.parametrize(
    ("text", "columns", "options", "message"),
    [
        ("mrn,y\n1,alive\n2,dead\n", Columns(label="y"), {}, "ALIVE .*Name the outcome with --positive"),
        ("mrn,y\n1,a\n2,b\n", Columns(label="y", positive=["c"]), {}, "no y is C. Give --positive one of"),
        ("mrn,y\n" + "5,yes\n6,no\n" * 30 + "7,yse\n", Columns(label="y"), {}, "row 62.*'yse' is neither yes nor no"),
        ("mrn,y\n" + SEVENTHS * 2 + "7,999\n", Columns(label="y"), {}, "row 202.*'999' may be a code for an unknown"),
        ("mrn,code,value\n1,,2\n", None, {}, "holds no patient's events. Left out: 1 events with no code"),
        ("1,2.5\n2,3\n", None, {}, "has no header"),
        ("mrn,time,code,value\n1,45292.5,a,1\n", None, {}, "time is a number with no unit"),
        ("mrn,y\n", None, {}, "has a header but no rows"),
        ("mrn,y\n1,2\n", Columns(exclude=["z"]), {}, "has no column z"),
        ("mrn,y\n1,2\n", Columns(label="y"), {"site_by": "Y"}, "Two options name the column y"),
        ("mrn,y\n1,2\n", None, {"site_by": "y", "deal": 2}, "Give one of them"),
        ("mrn,y\n1,2\n", None, {"deal": 2}, "too few patients"),
        ("mrn,x,y\n1,2,\n", None, {"site_by": "y"}, "no patient has a value there"),
        ("mrn,patient,y\n1,2,3\n", None, {}, "could be mrn or patient. Name it with --subject"),
        ("case_no,x,y\n" + MANY, None, {}, "which column is the patient's id"),
        ("mrn,y\n1,A\n2,A\n1,B\n2,B\n", None, {"site_by": "y"}, "--ids per-site"),
        ("mrn,x,y\n" + MANY + "100,1,B\n102,1,B\n", None, {"site_by": "y"}, "2 patient ids are at more than one"),
    ],
)
def test_a_failed_import_names_the_cause_and_leaves_the_destination(run, tmp_path, text, columns, options, message):
    run(VISITS)
    before = {path: path.is_file() and path.read_bytes() for path in (tmp_path / "out").rglob("*")}
    with pytest.raises(ClinmmError, match=message):
        run(text, columns, **options)
    assert {path: path.is_file() and path.read_bytes() for path in (tmp_path / "out").rglob("*")} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "t.csv"]


def test_a_patient_is_at_their_first_site_only_and_no_site_is_a_path(run, tmp_path):
    text = "mrn,date,site\n1,2020-02-01,../B\n1,2020-01-01,St. Mary's\n2,2020-01-01,../B\n3,2020-01-01,NA\n"
    imported, sites = run(text, site_by="site")
    assert {name: events(site, "subject_id") for name, site in sites.items()} == {"B": [(2,)], "St-Marys": [(1,)] * 2}
    assert imported.patients["_no-site"] == 1
    assert any("more than one site: 1." in remark for remark in imported.remarks)


def test_files_that_each_number_their_own_patients(run):
    files = {"a.csv": "mrn,x\n1,10\n2,20\n", "b.tsv": "MRN\tX\n1\t30\n2\t40\n"}
    _, sites = run(files, site_by="file", ids="per-site")
    assert {
        name: {row for row in events(site, "subject_id", "numeric_value") if row[1]} for name, site in sites.items()
    } == {
        "a": {("1", 10), ("2", 20)},
        "b": {("1", 30), ("2", 40)},
    }
    assert list(run(files, site_by="file", ids="shared")[1]) == ["a"]


def test_text_ids_keep_their_numbers_in_another_export(run):
    ids = ["007", "7", "A-1", "a-1", "=1+1", "99999999999999999999", "-5"]
    _, sites = run("mrn,x\n" + "".join(f"{text},1\n" for text in ids))
    numbers = dict(sites["t"].source_ids().select("source_id", "subject_id").rows())
    assert {row[0] for row in events(sites["t"])} == set(ids)
    _, sites = run("mrn,x\nnew,1\nA-1,2\n007,3\n")
    assert {text: numbers[text] for text in ("007", "A-1")}.items() < {
        (b, a) for a, b in sites["t"].source_ids().rows()
    }


def test_dealing_is_the_same_in_any_order_and_any_shards(run, monkeypatch):
    def dealt(rows):
        _, sites = run("mrn,x,y\n" + "".join(rows), deal=4)
        assert {site.origin for site in sites.values()} == {"artificial"}
        return {name: set(events(site, "subject_id")) for name, site in sites.items()}

    rows = MANY.splitlines(keepends=True)
    whole = dealt(rows)
    assert [len(patients) for patients in whole.values()] == [11, 7, 12, 10]  # A later version must deal alike.
    monkeypatch.setattr(grouping, "SHARD_BYTES", 8000)
    monkeypatch.setattr(grouping, "_PARTITIONS", 3)
    assert dealt(rows[::-1]) == whole


def test_a_source_larger_than_memory_gives_what_a_plain_loop_gives(run, monkeypatch):
    draw = random.Random(1)
    rows = [
        (
            f"p{draw.randrange(60)}" if draw.random() < 0.9 else "big",
            day,
            draw.choice("AB"),
            draw.choice("XYZ"),
            day % 7,
        )
        for day in draw.sample(range(2000), 2000)
    ]
    first_site = {who: site for who, _, site, *_ in sorted(rows, reverse=True)}
    monkeypatch.setattr(grouping, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(grouping, "_PARTITIONS", 3)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(table_file, "BATCH_BYTES", 1)
    text = "mrn,day,site,test,result\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    _, sites = run(text, Columns(time="day", code="test"), site_by="site", ids="shared")
    stored = Counter(
        (name, who, (time - datetime(2000, 1, 1)).days, code, value)
        for name, site in sites.items()
        for who, time, code, value, *_ in events(site)
    )
    assert stored == Counter((first_site[who], who, day, test, result) for who, day, _, test, result in rows)
    assert all(len(list(site.shards())) > 2 for site in sites.values())

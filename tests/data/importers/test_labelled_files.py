"""The files of Stata, SPSS and SAS."""

from datetime import date, datetime

import pandas as pd
import polars as pl
import pyreadstat
import pytest

from clinmm.data.importers import Job, labelled_file
from clinmm.data.importers.recipe import earlier_recipe
from clinmm.data.importers.table_file import TableFile
from clinmm.data.store import find_sites
from clinmm.predict import predict
from clinmm.simulate import simulate
from tests.data.importers.as_user import advice, drafted, events, imported, labels, refused, seen
from tests.data.importers.exports import case

OPTIONS = "--subject id --label died"
WRITERS = {".dta": pyreadstat.write_dta, ".sav": pyreadstat.write_sav, ".xpt": pyreadstat.write_xport}


def write(path, columns, value_labels=None, **more):
    frame = pd.DataFrame({"id": range(1, 1 + len(next(iter(columns.values())))), **columns})
    WRITERS[path.suffix](frame, path, **({"variable_value_labels": value_labels} if value_labels else {}), **more)
    return path


def outcomes(out):
    return labels(out)["boolean_value"].to_list()


@pytest.mark.parametrize("name", ["in.dta", "in.sav", "in.xpt"])
def test_four_patients_from_each(name, tmp_path):
    imported(case("stata-spss-sas-files", tmp_path) / name, OPTIONS, out := tmp_path / "sites")
    assert events(out).filter(code="age")["subject_id", "numeric_value"].rows() == [(1, 70), (2, 61), (3, 85), (4, 55)]
    assert outcomes(out) == [True, False, True, False]
    assert [site.name for site in find_sites(out)] == ["in"]


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_categories_by_their_labels_and_numbers_by_their_values(suffix, tmp_path):
    columns = {
        "centre": [1, 1, 2, 3],
        "sex": [1, 2, 2, 9],
        "pain": [0, 4, 7, 10],
        "age": [90, 999, 61, 75],
        "sbp": [120, 130, 98, 97],
        "died": [0, 1, 0, 1],
    }
    named = {
        "centre": {1: "Leeds", 2: "York"},
        "sex": {1: "1. Male", 2: "2. Female", 9: "Unknown"},
        "pain": {0: "None", 10: "Worst imaginable"},
        "age": {90: "90 or older", 999: "Entfällt"},
        "sbp": {130: "Not measured"},
        "died": {0: "Alive", 1: "Dead"},
    }
    path, out = write(tmp_path / f"t{suffix}", columns, named, column_labels={"sbp": "Systolic"}), tmp_path / "sites"
    printed = imported(path, f"{OPTIONS} --site-by centre", out)
    assert [site.name for site in find_sites(out)] == ["3", "Leeds", "York"]
    assert seen(out, 1) == [("age", 90), ("pain", 0), ("sbp", 120), ("sex//MALE", None)]
    assert seen(out, 2) == [("pain", 4), ("sex//FEMALE", None)]
    assert seen(out, 4) == [("age", 75), ("pain", 10), ("sbp", 97), ("sex//UNKNOWN", None)]
    assert outcomes(out) == [False, True, False, True]
    assert "In died, 0 is Alive, 1 is Dead." in printed
    assert "1 cells of age whose label says that there is no value" in printed
    assert pl.read_parquet(out / "York/metadata/codes.parquet").filter(code="sbp")["description"][0] == "Systolic"


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ({0: "No", 1: "Yes"}, ""),
        ({2: "No", 1: "Yes"}, ""),
        ({1: "No", 0: "Yes"}, ""),
        ({1: "Alive", 2: "Dead"}, "--positive dead"),
        ({1: "Alive", 2: "Dead"}, "--positive 2"),
        ({1: "Alive", 0: "Dead"}, "--positive Dead"),
    ],
)
def test_a_labelled_outcome(named, options, tmp_path):
    no, yes = named
    path = write(tmp_path / "t.dta", {"age": [50, 60, 70], "died": [no, yes, no]}, {"died": named})
    if options:
        assert "died is ALIVE (2), DEAD (1). Name the outcome" in refused(path, OPTIONS, tmp_path / "sites")
    imported(path, f"{OPTIONS} {options}", tmp_path / "sites")
    assert outcomes(tmp_path / "sites") == [False, True, False]


def test_an_outcome_labelled_unknown_is_asked_about(tmp_path):
    path = write(
        tmp_path / "t.sav", {"age": [5, 6, 7], "died": [0, 1, 2]}, {"died": {0: "Alive", 1: "Dead", 2: "Refused"}}
    )
    for answer in (advice(refused(path, OPTIONS, tmp_path / "sites"))[0], "--unknown 2"):
        imported(path, f"{OPTIONS} {answer} --overwrite --new-recipe", tmp_path / "sites")
        assert outcomes(tmp_path / "sites") == [False, True, None]


@pytest.mark.parametrize(
    ("name", "code", "declared"),
    [
        ("t.dta", "a", {"missing_user_values": {"sbp": ["a"], "died": ["a"]}}),
        ("t.sav", 7, {"missing_ranges": {"sbp": [{"lo": 0, "hi": 9}], "died": [7]}}),
    ],
)
def test_declared_missing_codes_are_missing(name, code, declared, tmp_path):
    named = {"died": {0: "Alive", 1: "Dead", code: "Emigrated"}}
    path = write(tmp_path / name, {"sbp": [120, code, 90], "died": [0, 1, code]}, named, **declared)
    imported(path, OPTIONS, out := tmp_path / "sites")
    assert (seen(out, 2), outcomes(out)) == ([], [False, True, None])


def test_a_missing_code_among_dates_of_death_is_asked_about(tmp_path):
    given = {"variable_format": {"died": "%td"}, "missing_user_values": {"died": ["a"]}}
    path = write(tmp_path / "t.dta", {"age": [5, 6, 7, 8], "died": [22000, 22100, None, "a"]}, **given)
    answer = advice(refused(path, OPTIONS, out := tmp_path / "sites"))[0]
    imported(path, f"{OPTIONS} {answer}", out)
    assert outcomes(out) == [True, True, False, None]


DAYS = (date(2021, 3, 4) - date(1960, 1, 1)).days
SPSS_DAYS = (date(2021, 3, 4) - date(1582, 10, 14)).days


@pytest.mark.parametrize(
    ("suffix", "form", "number", "text"),
    [
        (".dta", "%td", DAYS, "2021-03-04"),
        (".dta", "%tdDD/NN/CCYY", -1, "1959-12-31"),
        (".dta", "%dD_m_Y", DAYS, "2021-03-04"),
        (".dta", "%tcCCYY-NN-DD_HH:MM", (DAYS * 86400 + 60) * 1000, "2021-03-04 00:01:00"),
        (".dta", "%tcHH:MM", 3_600_000, "01:00:00"),
        (".dta", "%ty", 2021, "2021"),
        (".sav", "EDATE10", SPSS_DAYS * 86400, "2021-03-04"),
        (".sav", "DATETIME20", SPSS_DAYS * 86400 + 61, "2021-03-04 00:01:01"),
        (".sav", "TIME5", 3600, "01:00:00"),
        (".xpt", "DDMMYY10", DAYS, "2021-03-04"),
        (".xpt", "E8601DA10", DAYS, "2021-03-04"),
        (".xpt", "DATETIME19", DAYS * 86400, "2021-03-04 00:00:00"),
        (".xpt", "TIMEPT", 2, "2"),
    ],
)
def test_times_in_each_display_format(suffix, form, number, text, tmp_path):
    path = write(tmp_path / f"t{suffix}", {"seen": [float(number), None]}, variable_format={"seen": form})
    (rows,) = TableFile(path, Job()).batches(["id", "seen"])
    assert rows.text("seen").to_list() == [text, None]


def test_dates_that_pandas_wrote_give_an_age(tmp_path):
    dates = {"dob": [datetime(1950, 1, 2)], "visit_date": [datetime(2020, 3, 4)]}
    frame = pd.DataFrame({"id": [1], **dates, "died": [1]})
    frame.to_stata(tmp_path / "t.dta", convert_dates={"dob": "td", "visit_date": "tc"}, write_index=False)
    imported(tmp_path / "t.dta", OPTIONS, out := tmp_path / "sites")
    assert events(out)["code", "time"].rows() == [
        ("MEDS_BIRTH", datetime(1950, 1, 2)),
        ("VISIT", datetime(2020, 3, 4, 23, 59, 59)),
    ]


@pytest.mark.parametrize("suffix", WRITERS)
def test_reading_in_parts_changes_nothing(suffix, tmp_path, monkeypatch):
    columns = {"note": ["", "", "", "a", "b", ""], "x": [None, None, None, 1.5, 2, 3]}
    path = write(tmp_path / f"t{suffix}", columns)
    monkeypatch.setattr(labelled_file, "_BATCH_CELLS", 6)
    (rows,) = TableFile(path, Job()).batches(["x", "id", "note"])
    assert rows.table.rows() == [(x, n + 1, columns["note"][n] or None) for n, x in enumerate(columns["x"])]


def test_the_recipe_fixes_which_columns_are_read_by_their_labels(tmp_path):
    named = {"pain": {0: "None", 10: "Worst"}, "sex": {1: "Male", 2: "Female"}}
    path = write(tmp_path / "t.dta", {"pain": [0, 3, 5], "sex": [1, 2, 1], "died": [0, 1, 0]}, named)
    imported(path, OPTIONS, out := tmp_path / "sites")
    before = seen(out, 1)
    imported(write(path, {"pain": [0, 10, 10], "sex": [1, 3, 4], "died": [0, 1, 0]}, named), "--overwrite", out)
    assert seen(out, 1) == before == [("pain", 0), ("sex//MALE", None)]
    assert earlier_recipe(out).labelled == ["sex"]


def test_a_model_predicts_for_a_file_as_for_its_sites(tmp_path):
    columns = {"site": [1, 2] * 40, "pain": [n % 11 for n in range(80)], "sex": [1, 1, 2, 2] * 20}
    columns["died"] = [int(n % 3 == 0) for n in range(80)]
    named = {"pain": {0: "None", 10: "Worst"}, "sex": {1: "Male", 2: "Female"}}
    imported(write(tmp_path / "t.sav", columns, named), f"{OPTIONS} --site-by site", out := tmp_path / "sites")
    simulate(drafted(out)[0], out, tmp_path / "run", seed=0)
    at_sites = predict(tmp_path / "run/model", out, tmp_path / "a.csv")[0].filter(subject_id=1)
    first = write(tmp_path / "new.sav", {"pain": [0], "sex": [1]}, named)
    found = predict(tmp_path / "run/model", first, tmp_path / "b.csv")[0]
    assert found.select("risk", "warning").row(0) == (pytest.approx(at_sites["risk"][0]), None)


def test_a_sas_catalogue_beside_the_file_gives_its_labels(tmp_path, monkeypatch):
    path = write(tmp_path / "t.xpt", {"sex": [1.0, 2.0], "died": [0, 1]}, variable_format={"sex": "SEXF"})
    assert "no formats.sas7bcat beside it has their labels: sex." in imported(path, OPTIONS, tmp_path / "codes")
    (tmp_path / "FORMATS.sas7bcat").write_text("not one")
    assert "FORMATS.sas7bcat: cannot be read" in refused(path, OPTIONS, tmp_path / "sites")
    about = pyreadstat.metadata_container(value_labels={"SEXF": {1.0: "Male", 2.0: "Female"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, about))  # Only SAS writes catalogues.
    imported(path, OPTIONS, tmp_path / "sites")
    assert seen(tmp_path / "sites", 2) == [("sex//FEMALE", None)]


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_file_that_is_cut_short(suffix, share, tmp_path):
    path = write(tmp_path / f"t{suffix}", {"age": range(401), "died": [0, 1] * 200 + [0]})
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size) + 1])
    assert "Export it again" in refused(path, OPTIONS, tmp_path / "sites")

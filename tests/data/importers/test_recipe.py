"""The recipe: under it, no patient changes how another is read."""

import random
import shutil
from collections import Counter
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

from clinmm.data.importers import Columns, Job, import_sites
from clinmm.runtime.errors import ClinmmError
from tests.data.importers.invented import FORMATS

CASES = Path(__file__).parents[2] / "cases/one-more-patient"
SEEDS = range(2)


def patients(out):
    """Each patient's site, events and labels."""
    found = {}
    for path in [*out.glob("*/data/*.parquet"), *out.glob("*/labels/*/*.parquet")]:
        site, kind = path.relative_to(out).parts[:2]
        for who, *row in pl.read_parquet(path).rows():
            found.setdefault(who, Counter())[site, kind, *row] += 1
    return found


@pytest.fixture
def load(tmp_path):
    def load(text, out="out", *, name="t.csv", recipe=None, new_recipe=False, job=None, **columns):
        (tmp_path / name).write_text(text, encoding="utf-8")
        place, source = tmp_path / out, [tmp_path / name]
        options = {"overwrite": True, "recipe": recipe, "new_recipe": new_recipe}
        return import_sites("table", source, place, job, Columns(**columns), **options)

    return load


def values(out, code):
    return pl.read_parquet(out / "*/data/*.parquet").filter(code=code).sort("subject_id")["numeric_value"].to_list()


def codes(out):
    return set(pl.read_parquet(out / "*/data/*.parquet")["code"]) - {"VISIT"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FORMATS)
def test_adding_a_patient_changes_no_other_patients_events_labels_or_site(tmp_path, name, seed):
    format, write, options, columns = FORMATS[name]
    draw, source, out = random.Random(seed), tmp_path / "source", tmp_path / "sites"
    people = [(number, draw.random(), False) for number in draw.sample(range(1, 500), 12)]
    write(source, people)
    import_sites(format, [source], out, Job(**options[seed % len(options)]), columns)
    before = patients(out)
    shutil.rmtree(source)
    people.insert(draw.randrange(len(people)), (777, draw.random(), True))
    write(source, people)
    import_sites(format, [source], out, overwrite=True)
    after = patients(out)
    assert (len(before), len(after)) == (12, 13)
    if columns and columns.one_row_per_patient:  # The ids are row numbers, which shift.
        before, after = (Counter(frozenset(rows.items()) for rows in each.values()) for each in (before, after))
        assert before < after
    else:
        assert {who: after[who] for who in before} == before


@pytest.mark.parametrize("name", ["long", "points"])
def test_one_more_patient(tmp_path, name):
    for suffix, out, recipe in (("", "first", None), ("-plus-one", "second", tmp_path / "first")):
        source = shutil.copy(CASES / f"{name}{suffix}.csv", tmp_path / "t.csv")
        columns = Columns(label="died", predict_after="last-row" if name == "long" else None)
        import_sites("table", [source], tmp_path / out, columns=columns, recipe=recipe)
    first, second = patients(tmp_path / "first"), patients(tmp_path / "second")
    assert (len(first), set(second) - set(first)) == (20, {99})
    assert first.items() < second.items()
    if name == "long":
        assert values(tmp_path / "first", "hiv") == [0] * 20
    else:
        assert values(tmp_path / "second", "gravity") == pytest.approx([1.011 + n / 1000 for n in range(20)] + [1.02])


def test_one_odd_cell_does_not_decide_a_new_recipe_either(load, tmp_path):
    text = (CASES / "points-plus-one.csv").read_text()
    with pytest.raises(ClinmmError, match="--decimal point or --decimal comma"):
        load(text)
    load(text, job=Job(decimal="point"))
    assert values(tmp_path / "out", "gravity")[0] == pytest.approx(1.011)
    load("mrn,date,x\n1,2024-01-01 00:00,1\n2,2024-01-02 00:00,1\n3,2024-01-03 08:00,1\n", "days")
    assert pl.read_parquet(tmp_path / "days/t/data")["time"].min() == datetime(2024, 1, 1, 23, 59, 59)
    load("mrn,date,dob\n1,45292,18284\n2,45293,18285\n3,45294,unknown\n", "born")
    assert len(values(tmp_path / "born", "MEDS_BIRTH")) == 2


def test_identical_rows_are_different_patients_and_are_dealt_apart(load):
    imported = load("x,y\n" + "1,0\n" * 200, one_row_per_patient=True, job=Job(deal=2))
    assert imported.patients.total() == 200
    assert min(imported.patients.values()) > 80


def test_the_order_of_dates_outlasts_the_rows_that_showed_it(load, tmp_path):
    load("mrn,date\n1,01/02/2024\n2,01/13/2024\n")
    load("mrn,date\n1,01/02/2024\n")
    assert pl.read_parquet(tmp_path / "out/t/data")["time"][0].month == 1
    with pytest.raises(ClinmmError, match=r"(?s)against --dates or the recipe.*--new-recipe"):
        load("mrn,date\n1,01/02/2024\n2,13/01/2024\n")


def test_an_export_that_has_changed_its_decimal_mark_is_refused(load):
    load("mrn;x\n1;0.5\n2;1250\n")
    with pytest.raises(ClinmmError, match=r"'1\.250' could have a decimal mark"):
        load("mrn;x\n1;0,5\n2;1.250\n3;2,5\n")


def test_files_keep_their_own_formats(tmp_path):
    def refresh(*names):
        import_sites("table", [tmp_path / name for name in names], tmp_path / "out", overwrite=True)
        return values(tmp_path / "out", "x")

    (tmp_path / "de.csv").write_text("mrn;x\n1;1,250\n2;0,5\n3;2,5\n")
    (tmp_path / "uk.csv").write_text('patient id,x\n4,"1,250"\n5,0.5\n6,2.5\n')
    assert refresh("de.csv", "uk.csv") == [1.25, 0.5, 2.5, 1250, 0.5, 2.5]
    (tmp_path / "de.csv").write_text("mrn;x\n1;1,250\n")
    assert refresh("uk.csv", "de.csv") == [1.25, 1250, 0.5, 2.5]
    (tmp_path / "de.csv").rename(tmp_path / "new.csv")
    with pytest.raises(ClinmmError, match="none for this file"):
        refresh("new.csv", "uk.csv")


def test_a_sheet_that_grows_does_not_take_the_place_of_the_one_that_was_read(tmp_path):
    for others in (1, 9):
        with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
            for name, count in (("Cohort", 3), ("Screened", others)):
                sheet = book.add_worksheet(name)
                for number, row in enumerate([("mrn", "x"), *((who, 1) for who in range(count))]):
                    sheet.write_row(number, 0, row)
        assert import_sites("table", [tmp_path / "t.xlsx"], tmp_path / "out", overwrite=True).patients.total() == 3


def test_a_refresh_keeps_the_options_and_takes_new_ones(load, tmp_path):
    text = "id,a,b,c,y,z\n1,1,1,1,Y,0\n2,2,2,2,N,1\n3,3,3,3,U,1\n"
    load(text, subject="id", label="y", unknown=["U"], exclude=["a"])
    load(text, exclude=["B"], category=["c"])
    assert codes(tmp_path / "out") == {"c//1", "c//2", "c//3", "z"}
    assert pl.read_parquet(tmp_path / "out/t/labels/y")["boolean_value"].to_list() == [True, False]
    imported = load(text, label="z")
    assert imported.recipe.options.given() == {"subject": "id", "label": "z", "exclude": ["a", "b"], "category": ["c"]}
    assert codes(tmp_path / "out") == {"c//1", "c//2", "c//3"}  # The former label does not slip in as a feature.
    assert "made afresh" in load(text, subject="a").remarks[0]
    load(text, subject="id", new_recipe=True)
    assert {"a", "b", "c", "z"} < codes(tmp_path / "out")


def test_a_new_column_is_named_but_not_read_and_a_lost_one_stops_the_refresh(load, tmp_path):
    load("mrn,a,b c\n1,1,1\n")
    imported = load("mrn,outcome,b c,a\n1,1,1,1\n")
    assert codes(tmp_path / "out") == {"a", "b c"}
    assert any("recipe does not have them: outcome." in remark for remark in imported.remarks)
    with pytest.raises(ClinmmError, match="add: --exclude 'b c'"):
        load("mrn,a\n1,1\n")
    load("mrn,a\n1,1\n", exclude=["b c"])
    assert codes(tmp_path / "out") == {"a"}


def test_an_id_that_appears_in_a_refresh_is_used(load):
    load("x\n1\n2\n", one_row_per_patient=True)
    assert load("patient_id,x\n7,1\n7,2\n").patients.total() == 1


def test_rows_to_predict_for_are_read_as_the_training_rows_were(load, tmp_path):
    load("mrn,killip,date of death\n1,1/2,\n2,3,2020-01-01\n3,5/6,\n", label="date of death")
    load("mrn,killip\n9,3\n", "new", recipe=tmp_path / "out/t/metadata/recipe.toml")
    assert codes(tmp_path / "new") == {"killip//3"}
    assert [path.name for path in (tmp_path / "new/t/labels").iterdir()] == ["_unlabelled"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-8], "not a recipe, or damaged"),
        (lambda text: text.split("source")[0], "cut short"),
        (lambda text: text.replace('"number"', '"numbr"'), "x should be one of number, category"),
        (lambda text: text.replace("decimal", "decimals"), "formats.0.decimals"),
        (lambda text: text.replace("format = 1", "format = 2"), "needs a later clinmm"),
        (lambda text: text.replace('"table"', '"omop"'), "is a recipe for `clinmm import omop`"),
    ],
)
def test_a_damaged_recipe_is_named(load, tmp_path, edit, message):
    load("mrn,x\n1,2\n")
    (tmp_path / "r.toml").write_text(edit((tmp_path / "out/t/metadata/recipe.toml").read_text()))
    with pytest.raises(ClinmmError, match=message):
        load("mrn,x\n1,2\n", "other", recipe=tmp_path / "r.toml")


def test_an_edited_recipe_is_followed_and_sites_must_agree_on_it(load, tmp_path):
    text = "mrn,site,x\n1,A,2\n2,B,3\n"
    load(text, job=Job(site_by="site"))
    path = tmp_path / "out/A/metadata/recipe.toml"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b'"number"', b'"category"').replace(b"\n", b"\r\n"))
    with pytest.raises(ClinmmError, match="Name the one to follow with --recipe"):
        load(text)
    load(text, recipe=path)
    assert codes(tmp_path / "out") == {"x//2", "x//3"}

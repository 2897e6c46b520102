"""What a table's columns are taken for: the patient's id, the label, categories, and what is never imported."""

import re
import shlex
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from clinmm.cli import app
from clinmm.data.importers import Columns, Job, import_sites
from clinmm.data.labels import read_labels
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError

CASES = Path(__file__).parents[2] / "cases"


@pytest.fixture
def load(tmp_path):
    """From a file, or from columns of cells with a patient for each row."""

    def load(table, **columns):
        if isinstance(table, dict):
            pl.DataFrame(table).with_row_index("patient_id").write_csv(table := tmp_path / "t.csv")
        imported = import_sites("table", [table], tmp_path / "out", Job(), Columns(**columns), overwrite=True)
        return imported, find_sites(tmp_path / "out")[0]

    return load


def codes(site):
    return set(pl.concat(site.shards())["code"]) - {"VISIT"}


def labels(site, name="y"):
    table = read_labels(site, name).sort("subject_id", "prediction_time")
    return [next((value for value in row[2:] if value is not None), None) for row in table.rows()]


@pytest.mark.parametrize(("name", "people"), [("record", 40), ("study-number-20-people", 20)])
def test_patient_id_not_seen_and_both_offers_work_when_pasted(tmp_path, name, people):
    command = ["import", "table", str(CASES / f"patient-id-not-seen/{name}.csv"), "--label", "cvd", "--out"]
    refusal = CliRunner().invoke(app, [*command, str(tmp_path / "out")]).exception
    subject, rows = re.findall(r"(?m): (--.*)$", str(refusal))
    for offer, count, source in ((subject, people, "the column"), (rows, 3 * people, "row numbers")):
        out = tmp_path / str(count)
        assert (
            f"Options: {offer} --label cvd" in CliRunner().invoke(app, [*command, str(out), *shlex.split(offer)]).stdout
        )
        (site,) = find_sites(out)
        assert pl.concat(site.shards())["subject_id"].n_unique() == count
        assert site.about_ids().startswith(f"Patients are told apart by {source}")


@pytest.mark.parametrize("header", ["id,x", "chart,x", "IPP,x", "CPR,x", "id,case", "study_id,x", "record_id,pt"])
def test_a_name_that_does_not_say_whose_id_it_is_is_asked_about(load, tmp_path, header):
    (tmp_path / "t.csv").write_text(f"{header}\n1,7\n2,7\n")
    with pytest.raises(ClinmmError, match=r"(?s)--subject .*--one-row-per-patient"):
        load(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["Patient ID", "MRN", "subject_id", "person_id", "patient_nbr", "Patientennummer"])
@pytest.mark.parametrize("declared", [False, True])
def test_the_patients_own_id_wins_over_a_row_counter(load, tmp_path, name, declared):
    (tmp_path / "t.csv").write_text(f"id,{name}\n1,7\n2,7\n")
    assert load(tmp_path / "t.csv", one_row_per_patient=declared)[0].patients.total() == 1


def test_a_site_from_another_tool_does_not_claim_to_know_its_ids(load):
    _, site = load({"x": [1]})
    (site.path / "metadata/clinmm.json").unlink()
    assert "not recorded" in find_sites(site.path)[0].about_ids()


@pytest.mark.parametrize(
    ("name", "positive", "code", "counts"),
    [("in", [], "U", (2, 2, 2)), ("in", ["Y"], "U", (2, 2, 2)), ("in-9", [], "9", (4, 12, 4))],
)
def test_label_unknown(load, name, positive, code, counts):
    table, columns = CASES / f"label-unknown/{name}.csv", {"subject": "id", "label": "died", "positive": positive}
    with pytest.raises(ClinmmError, match=f"add: --unknown {code}"):
        load(table, **columns)
    found = labels(load(table, **columns, unknown=[code.lower()])[1], "died")
    assert tuple(map(found.count, (True, False, None))) == counts


@pytest.mark.parametrize(
    ("cells", "positive", "offer", "expected"),
    [
        (["dead", "alive", "Lost to follow-up"], ["dead"], "'LOST TO FOLLOW-UP'", [True, False, None]),
        (["ja", "nein", "unbekannt"], ["ja"], "UNBEKANNT", [True, False, None]),
        (["yes", "no", "maybe"], ["yes"], "MAYBE", [True, False, None]),
        (["2", "1", "-99"], ["2"], "-99", [True, False, None]),
        (["0", "3", "6", "9.0"], [], "9", ["0", "3", "6", None]),
        (["mild", "severe", "fatal", "N/K"], [], "N/K", ["MILD", "SEVERE", "FATAL", None]),
        ([*map(str, range(60)), "999"], [], "999", [*range(60), None]),
        (["2020-01-01", None, "2020-01-02", "yes"], [], "YES", [True, False, True, None]),
        (["2020-01-01", None, "2020-01-02", "9999-12-31"], [], "9999-12-31", [True, False, True, None]),
    ],
)
def test_whatever_may_mean_unknown_is_asked_about(load, cells, positive, offer, expected):
    with pytest.raises(ClinmmError, match=f"add: --unknown {offer}\n"):
        load({"y": cells}, label="y", positive=positive)
    assert labels(load({"y": cells}, label="y", positive=positive, unknown=shlex.split(offer))[1]) == expected


@pytest.mark.parametrize(
    ("cells", "columns", "expected"),
    [
        (["0", "1", "9"], {"known": ["9"]}, ["0", "1", "9"]),
        (["0", "1", "9"], {"known": ["9"], "positive": ["1"]}, [False, True, False]),
        (["7", "8", "9"], {}, ["7", "8", "9"]),
        (["-1", "1"], {"positive": ["1"]}, [False, True]),
    ],
)
def test_a_real_answer_stays_one(load, cells, columns, expected):
    assert labels(load({"y": cells}, label="y", **columns)[1]) == expected


def test_a_value_that_is_new_in_a_refresh_is_not_taken_for_no_outcome(load):
    load({"y": ["dead", "alive"]}, label="y", positive=["dead"])
    with pytest.raises(ClinmmError, match=r"(?s)'deceased' is not in the recipe.*--positive DEAD --positive DECEASED"):
        load({"y": ["dead", "alive", "deceased"]})


def test_label_is_a_date(load):
    table = CASES / "label-is-a-date/in.csv"
    _, site = load(table, subject="id", label="date_of_death")
    assert labels(site, "date_of_death") == pl.read_csv(table).sort("id")["date_of_death"].is_not_null().to_list()
    assert "MEDS_DEATH" not in codes(site)


@pytest.mark.parametrize("date", ["03/04/2020", "3.4.20", "4 Mar 2020", "43893", "20200303", "2020-03-03T10:00:00Z"])
def test_a_date_in_any_form_means_the_outcome(load, date):
    _, site = load({"Sterbedatum": [date, None, "NA", "?"]}, label="sterbedatum")
    assert labels(site, "sterbedatum") == [True, False, False, None]


def test_a_date_on_one_of_a_patients_measurements_is_their_outcome(load, tmp_path):
    rows = "1,2020-01-01,a,1,\n1,2020-01-02,a,1,2020-02-01\n2,2020-01-01,a,1,\n"
    (tmp_path / "t.csv").write_text("mrn,time,code,value,y\n" + rows)
    assert labels(load(tmp_path / "t.csv", label="y", predict_after="0h")[1]) == [True, False]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1/2", "3", "4.0", "5/6"], {"x//1/2", "x//3", "x//4", "x//5/6"}),
        (["<=20", "20-50", ">50", "20-50"], {"x//<=20", "x//20-50", "x//>50"}),
        (["<65", ">=65"], {"x//<65", "x//>=65"}),
        (["0", "1", "2"] * 50 + ["3+"] * 2, {"x//0", "x//1", "x//2", "x//3+"}),
        (["neg", "trace", "1", "2"], {"x//NEG", "x//TRACE", "x//1", "x//2"}),
        (["0", "1", "unknown", "unknown"], {"x", "x//UNKNOWN"}),
        (["0.7", "1.3", "clotted", "lost"], {"x", "x//CLOTTED", "x//LOST"}),
    ],
)
def test_a_column_of_levels_is_one_category(load, cells, expected):
    assert codes(load({"x": cells})[1]) == expected


def test_levels_that_only_a_later_file_shows_are_asked_about(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    paths[0].write_text("mrn,x\n1,3\n2,4\n")
    paths[1].write_text("mrn,x\n3,1/2\n4,5/6\n5,3\n")
    with pytest.raises(ClinmmError, match="add: --category x"):
        import_sites("table", paths, tmp_path / "out")


def test_identifiers_as_features(load):
    imported, site = load(CASES / "identifiers-as-features/in.csv", subject="record_id", label="died")
    assert codes(site) == {"age", "site//A", "site//B"}
    said = "\n".join(imported.recipe.sentences())
    assert all(
        f"Not read ({why}): {name}." in said
        for name, why in (("last_name", "names"), ("phone", "phone numbers"), ("zip", "addresses"), ("email", "emails"))
    )


WORDS = [first + last for first in ("Fen", "Tin", "Mar", "Ols") for last in ("ley", "wick", "ton", "by", "ham")]


def test_names_and_contacts_are_known_by_the_columns_name_or_by_its_cells(load):
    few, numbers = WORDS[:2] * 10, [f"55501{n % 2}8064" for n in range(20)]
    names = "name,Nachname,Prénom,APELLIDOS,PatientFirstName,name_last,Straße,Anschrift,next_of_kin_name,姓名,Фамилия"
    table = dict.fromkeys(names.split(","), few) | dict.fromkeys(
        ["Téléphone", "PhoneNumber", "tel_1", "Handy"], numbers
    )
    table |= {"a": [f"{word}@example.org" for word in few], "b": [f"+49 30 12345{n % 2}" for n in range(20)]}
    table |= {"c": [f"12 {word} Road" for word in few], "d": [f"{word}, Ann" for word in WORDS]}
    table |= {
        "e": [f"Dr. {word}" for word in few],
        "f": [f"0171 23456{n:02}" for n in range(20)],
        "e-mail": [None] * 20,
    }
    imported, site = load(table)
    assert codes(site) == set()
    assert [kind[:9] for kind in imported.recipe.columns.values()] == ["not read:"] * len(table)


def test_clinical_columns_are_not_taken_for_them(load):
    table = dict.fromkeys(["drug_name", "test name", "Diagnosis name", "drug full name"], WORDS)
    table |= {"has_phone": ["yes", "no"] * 10, "mobile": ["walks", "bedbound"] * 10, "street drugs": ["a", "b"] * 10}
    table |= {"nombre": [10, 25] * 10, "cell count": range(10**6, 10**6 + 20), "ethnicity": ["White", "Asian"] * 10}
    assert {code.split("//")[0] for code in codes(load(table)[1])} == set(map(str.lower, table))


def test_a_contact_in_one_cell_or_one_row_is_left_out(load, tmp_path):
    rows = ["last_name,Fenley", "Phone number,5550108064", "phone consult,1", "other,ann@example.org", "drug name,A"]
    (tmp_path / "t.csv").write_text("mrn,code,value\n" + "".join(f"1,{row}\n" for row in rows))
    events = pl.concat(load(tmp_path / "t.csv")[1].shards())
    assert set(events.select("code", "text_value").rows()) == {
        ("phone consult", None),
        ("other", None),
        ("drug name//A", "A"),
    }


@pytest.mark.parametrize(
    ("yes", "no", "other"), [("ja", "nein", "offen"), ("oui", "non", "NR"), ("tot", "lebt", "k.A.")]
)
def test_a_third_answer_in_any_language_is_asked_about(load, tmp_path, yes, no, other):
    rows = [f"{number},{50 + number},{answer}" for number, answer in enumerate([yes, no, other] * 3)]
    (tmp_path / "t.csv").write_text("\n".join(["mrn,age,y", *rows]))
    with pytest.raises(ClinmmError, match=f"--unknown {other.upper()}"):
        load(tmp_path / "t.csv", label="y", positive=[yes])

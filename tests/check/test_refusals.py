"""What would give a wrong result fails a check and stops a study, and the remedy lets it run."""

import shutil
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from clinmm.check import check_sites
from clinmm.data.importers import Columns, Job, import_sites
from clinmm.data.site import load_cohort, outcome_problem
from clinmm.data.store import find_sites, write_sites
from clinmm.drafting import draft_study
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import parse_study
from clinmm_client.home import Home
from tests.support import event_table

STAY = '[task]\nindex = "IN"\nobserve = "1d"\noutcome = "{outcome}"\ndischarge = "OUT"\n[features]\n'
AGE = 'age = {modality = "static", codes = ["AGE"], range = [0, 120], centre = 60, scale = 15}\n'
VISITS = """[task]
kind = "next-visit"
index = "HOSPITAL_DISCHARGE"
observe = "1d"
visits = {codes = ["ICD10CM/I00-I59"]}
"""


@pytest.fixture
def site(tmp_path):
    def write(rows):
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
        write_sites(tmp_path, [("a", event_table(*rows))], "hospital", "A test")
        return tmp_path / "a"

    return write


def stays(*more, outcome="BAD"):
    """Each of `more` gives a patient's further event from their number."""
    for who in range(60):
        yield from [(who, 0, "IN"), (who, 99, "OUT"), (who, 0, "AGE", 30.0 + who), *[(who, 50, outcome)] * (who % 2)]
        yield from ((who, *event(who)) for event in more)


def refusal(folder, text, *settings):
    """Why a study would stop. A check must agree."""
    study, sites = parse_study('name = "s"\n' * (not text.startswith("#")) + text, "s", settings), find_sites(folder)
    problem = outcome_problem(load_cohort(*sites, study).labelled(), study)
    assert check_sites(study, sites)["passed"] == (problem is None)
    return problem


def with_feature(keys, outcome="BAD"):
    return STAY.format(outcome=outcome) + AGE + f"x = {{{keys}}}"


def test_most_values_in_another_unit_need_a_word_from_the_site(site):
    keys = 'modality = "labs", codes = ["W"], unit = "kg", range = [1, 400], centre = 75, scale = 15'
    folder = site(stays(lambda who: (1, "W", 140.0 + who, "kg")))
    assert "they may be in [lb_av]" in refusal(folder, with_feature(keys))
    for unit in ("kg", "lb"):
        (folder / "mapping.toml").write_text(f'W = {{unit = "{unit}"}}')
        assert refusal(folder, with_feature(keys)) is None


@pytest.mark.parametrize(
    ("high", "value", "problem"),
    [
        (20, lambda who: 100.0 + 7 * who if who % 3 else who / 10, "are outside 0 to 20"),
        (20, lambda who: 999.0 if who % 3 else who / 10, None),
        (99999, lambda who: who / 10 if who % 5 else 9999.0, "is 9999 in 12 events"),
    ],
    ids=["mostly impossible", "a code outside the range", "a code inside it"],
)
def test_impossible_values_and_codes_for_none(site, high, value, problem):
    text = with_feature(f'modality = "labs", codes = ["X"], range = [0, {high}], centre = 3, scale = 2')
    folder = site(stays(lambda who: (1, "X", value(who))))
    assert problem in refusal(folder, text) if problem else refusal(folder, text) is None
    for target in ("ignore", "x") if high > 20 else ():
        (folder / "mapping.toml").write_text(f'X = {{to = "{target}", if_at_least = 9999}}')
        assert refusal(folder, text) is None


def test_the_other_revision_of_icd(site):
    text = with_feature('modality = "codes", codes = ["ICD10CM/I50*"]')
    assert refusal(site(stays(lambda who: (0, "ICD10CM/I509" if who % 3 else "ICD9CM/4280"))), text) is None
    folder = site(stays(lambda who: (0, "ICD9CM/4280" if who % 3 else "ICD10CM/I509")))
    assert "40 ICD-9 diagnoses" in refusal(folder, text)
    (folder / "mapping.toml").write_text('"ICD9CM/428*" = "x"')
    assert refusal(folder, text) is None
    folder = site(stays(lambda who: (50, "ICD9CM/486" if who % 6 == 0 else "OTHER"), outcome="ICD10CM/J18"))
    assert "misses every patient" in refusal(folder, STAY.format(outcome="ICD10CM/J18") + AGE)


@pytest.mark.parametrize(("modality", "problem"), [("codes", "after it"), ("medication", "not used"), ("static", None)])
def test_only_a_static_feature_may_have_no_time(site, modality, problem):
    folder = site(stays(lambda who: (None, "ICD10CM/I50" if who % 3 else "ICD10CM/E11")))
    found = refusal(folder, with_feature(f'modality = "{modality}", codes = ["ICD10CM/I50"]'))
    assert problem in found if problem else found is None


def test_deaths_just_after_discharge(site):
    text = STAY.format(outcome="MEDS_DEATH").replace('"OUT"', '"HOSPITAL_DISCHARGE"') + AGE
    leaving = [lambda who: (49, "HOSPITAL_DISCHARGE//20") if who % 4 == 1 else (99, "HOSPITAL_DISCHARGE//1")]
    folder = site(stays(*leaving, outcome="MEDS_DEATH"))
    assert "15 stays have MEDS_DEATH just after" in refusal(folder, text)
    (folder / "mapping.toml").write_text('"HOSPITAL_DISCHARGE//20" = "HOSPITAL_DISCHARGE//DIED"')
    assert refusal(folder, text) is None


def test_a_zero_is_no_outcome(site):
    folder = site(stays(lambda who: (60, "bled", float(who % 3 == 0))))
    (folder / "mapping.toml").write_text('bled = "BAD"')
    assert "40 of them are 0" in refusal(folder, STAY.format(outcome="BAD") + AGE)


@pytest.mark.parametrize("starts", [True, False])
def test_codes_that_are_entered_after_their_visit(site, starts):
    def visits(delay):
        for who in range(30):
            for end in (100, 2000, 4000):
                yield from [(who, end - 90, "HOSPITAL_ADMISSION")] * starts
                yield from [(who, end, "HOSPITAL_DISCHARGE"), (who, end - 80, "ICD10CM/I10")]
                yield who, end + (delay if who % 5 == 0 else 0), f"ICD10CM/I{20 + who}"

    assert refusal(site(visits(0)), VISITS) is None
    folder = site(visits(60))
    assert 'coded_within = "3d"' in refusal(folder, VISITS)
    assert refusal(folder, VISITS, "task.visits.coded_within=3d") is None


def imported(folder, name, table, **columns):
    table.write_csv(folder / f"{name}.csv")
    import_sites("table", [folder / f"{name}.csv"], folder / name, Job(), Columns(**columns), overwrite=True)
    return folder / name


def test_levels_that_a_small_table_shows_as_numbers(tmp_path):
    random = np.random.default_rng(0)
    table = pl.DataFrame({"mrn": range(200), "age": random.integers(20, 90, 200), "y": random.integers(2, size=200)})
    table = table.with_columns(killip=pl.Series(random.choice(["1/2", "3", "4"], 200)))
    text = draft_study(imported(tmp_path, "all", table, label="y"), "s")[0]
    new = table.filter(pl.col("killip") != "1/2")
    assert "--recipe" in refusal(imported(tmp_path, "new", new, label="y"), text)
    assert refusal(imported(tmp_path, "new", new, label="y", category=["killip"]), text) is None


def test_a_row_number_cannot_opt_out_or_carry_a_label(tmp_path):
    table = pl.DataFrame({"age": [50, 60, 70], "y": [0, 1, 0]})
    data = imported(tmp_path, "t", table, label="y", one_row_per_patient=True)
    home = SimpleNamespace(path=tmp_path, enrolment=SimpleNamespace(data=str(data)))
    (tmp_path / "opt-out.txt").write_text("# Nobody.")
    assert Home.opt_outs.fget(home) == set()
    (tmp_path / "opt-out.txt").write_text("2")
    with pytest.raises(ClinmmError, match="row numbers"):
        Home.opt_outs.fget(home)
    shutil.copytree(data / "t/labels/y", data / "t/labels/mine")
    with pytest.raises(ClinmmError, match="may have shifted"):
        imported(tmp_path, "t", table)
    shutil.rmtree(data)
    imported(tmp_path, "t", table.with_row_index("mrn"), label="y")
    assert Home.opt_outs.fget(home) == {2}


def test_a_mapped_row_still_replaces_the_one_before(tmp_path):
    table = pl.DataFrame({"mrn": [1, 1], "day": [0, 900], "lactate": [9.0, None], "y": [1, 0]})
    folder = imported(tmp_path, "t", table, label="y", time="day") / "t"
    (folder / "mapping.toml").write_text('VISIT = "HOSPITAL_DISCHARGE"')
    lactate = 'x = {modality = "static", codes = ["lactate"], range = [0, 30], centre = 2, scale = 2}'
    study = parse_study(f'name = "s"\ntask = {{labels = "y", observe = "0m"}}\n[features]\n{lactate}', "s")
    assert load_cohort(*find_sites(folder), study).inputs.known.flatten().tolist() == [True, False]

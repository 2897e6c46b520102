import json
import re
import shutil
from datetime import timedelta

import polars as pl
import pytest
import torch

from clinmm.check import check_sites
from clinmm.cli.check import show_check
from clinmm.data.importers import import_sites
from clinmm.data.site import input_problem, load_cohort, outcome_problem
from clinmm.data.store import CODES, find_sites
from clinmm.runtime.errors import ClinmmError
from tests.support import TASKS, clinmm, study

STUDY = study()
CREATININE, TEMPERATURE, SODIUM, PULSE = "LOINC/2160-0", "LOINC/8310-5", "LOINC/2951-2", "LOINC/8867-4"
CODE, VALUE, UNIT = pl.col("code"), pl.col("numeric_value"), pl.col("unit")


@pytest.fixture
def site(sites, tmp_path):
    return shutil.copytree(sites / "synthetic-teaching", tmp_path / "site")


def rewrite(site, change):
    change(pl.read_parquet(site / "data/0.parquet")).write_parquet(site / "data/0.parquet")


def change(site, where, **columns):
    literal = {name: new if isinstance(new, pl.Expr) else pl.lit(new) for name, new in columns.items()}
    changed = [pl.when(where).then(new).otherwise(name).alias(name) for name, new in literal.items()]
    rewrite(site, lambda events: events.with_columns(changed))


def check(folder, **options):
    return check_sites(STUDY, find_sites(folder), **options)


def found(report):
    return {(each["level"], each["topic"], each["feature"]) for each in report["findings"]}


def cohort(folder):
    return load_cohort(*find_sites(folder), STUDY)


def same_cohort(first, second):
    one, other = cohort(first), cohort(second)
    close = (
        torch.allclose(getattr(one.inputs, key), getattr(other.inputs, key), atol=1e-3) for key in ("values", "static")
    )
    return one.stays.equals(other.stays) and all(close) and torch.equal(one.inputs.codes, other.inputs.codes)


def test_clean_sites_have_no_findings_and_their_figures_are_those_of_the_events(sites):
    report = check(sites, opted_out=[1_000_000])
    assert (report["passed"], report["findings"], list(sites.glob("*/mapping.toml"))) == (True, [], [])
    events = pl.read_parquet(sites / "synthetic-teaching/data/0.parquet")
    shown, own = report["sites"]["synthetic-teaching"], events.filter(pl.col("subject_id") != 1_000_000)
    assert (shown["events"], shown["patients"]) == (len(own), 419)
    assert shown["flow"]["stays_found"] == len(events.filter(code="ICU_ADMISSION"))
    assert shown["flow"]["stays"] == len(own.filter(code="ICU_ADMISSION"))
    assert shown["flow"]["outcomes"] == len(own.filter(code="MEDS_DEATH"))
    assert shown["features"]["sodium"]["quantiles"]["median"] == round(
        own.filter(code=SODIUM)["numeric_value"].median()
    )
    assert shown["features"]["age"]["coverage"] == 1
    assert report["sites"]["synthetic-rural"]["features"]["lactate"]["coverage"] == 0
    assert "GENDER//F" in [each["code"] for each in shown["unmapped"]]


def test_a_site_with_its_own_codes_and_units_reaches_the_same_cohort_through_the_draft(sites, site):
    change(site, CODE == CREATININE, code="LAB//17", numeric_value=VALUE * 88.4017, unit="µmol/l")
    change(site, CODE == TEMPERATURE, code="temp", numeric_value=VALUE * 1.8 + 32, unit=None)
    change(site, CODE == SODIUM, code="LAB//18", unit="mEq/L")
    change(site, CODE == "ICU_ADMISSION", code="ADT//icu admit")
    change(site, CODE.str.starts_with("ICD"), code=CODE.str.replace("ICD10CM/", "dx//"))
    decoys = {"LAB//19": "Creatinine, Urine", "LAB//20": "Creatinine"}
    rewrite(site, lambda e: pl.concat([e, *(e.filter(code="LAB//17").with_columns(code=pl.lit(c)) for c in decoys)]))
    names = [
        ("LAB//17", "Creatinine (serum)", None),
        ("LAB//18", None, [SODIUM]),
        *((*d, None) for d in decoys.items()),
    ]
    pl.DataFrame(names, CODES, orient="row").write_parquet(site / "metadata/codes.parquet")

    first = clinmm("check", "demo", "--data", site)
    assert first.returncode == 1
    assert all(part in first.stdout for part in ("Patient flow", "ICU_ADMISSION", "--accept", "1 error"))
    assert not len(cohort(site).stays), "a suggestion has no effect"
    draft = (site / "mapping.toml").read_text()
    assert '#? "temp" = { to = "temperature", default_unit = "[degF]" }' in draft
    assert "LAB//19" not in draft

    edited = "".join(line for line in draft.splitlines(True) if not line.startswith('#? "LAB//20"')) + "# Ask Kim."
    (site / "mapping.toml").write_text(edited)
    assert not check(site)["passed"]
    assert (site / "mapping.toml").read_text() == edited
    second = clinmm("check", "demo", "--data", site, "--accept", "--json")
    assert (second.returncode, json.loads(second.stdout)["findings"]) == (0, [])
    assert (site / "mapping.toml").read_text() == edited.replace("\n#? ", "\n")
    assert same_cohort(site, sites / "synthetic-teaching")


def test_every_problem_is_reported_at_once_and_each_offered_line_fixes_its_own(sites, site):
    change(site, CODE == CREATININE, numeric_value=VALUE * 88.4017)
    change(site, CODE == TEMPERATURE, numeric_value=VALUE * 1.8 + 32, unit=None)
    change(site, CODE == SODIUM, unit="millimol pro Liter")
    report = check(site)
    assert found(report) == {
        ("error", "likely unit mismatch", "creatinine"),
        ("error", "likely unit mismatch", "temperature"),
        ("error", "unit refused", "sodium"),
    }
    assert all(name in input_problem(cohort(site), STUDY) for name in ("creatinine", "temperature", "sodium"))
    (site / "mapping.toml").write_text("\n".join(each["line"] for each in report["findings"]))
    assert check(site)["findings"] == []
    assert same_cohort(site, sites / "synthetic-teaching")


@pytest.mark.parametrize(("code", "name", "factor"), [(CREATININE, "creatinine", 88.4), (SODIUM, "sodium", 0.3)])
def test_a_part_of_the_values_in_another_unit_is_found_and_can_be_left_out(site, code, name, factor):
    wrong = (code == CODE) & (pl.col("subject_id") % 6 == 0)
    count = len(pl.read_parquet(site / "data/0.parquet").filter(wrong))
    change(site, wrong, numeric_value=VALUE * factor)
    (finding,) = check(site)["findings"]
    assert (finding["topic"], finding["feature"]) == ("likely unit mismatch", name)
    assert int(re.search(r"(\d+) values", finding["text"])[1]) == pytest.approx(count, rel=0.01)  # The tails overlap.
    (site / "mapping.toml").write_text(finding["line"])
    assert check(site)["findings"] == []


def test_a_few_values_in_a_refused_unit_are_left_out_with_a_warning(site):
    change(site, (CODE == PULSE) & (pl.col("subject_id") == 1_000_003), unit="kg")
    loaded = cohort(site)
    assert input_problem(loaded, STUDY) is None
    assert "in 'kg' are left out" in loaded.flow["warnings"][0]


def test_bare_values_beside_another_unit_are_not_taken_for_the_studys(site):
    change(site, CODE == CREATININE, numeric_value=VALUE * 10, unit="mg/L")
    change(site, (CODE == CREATININE) & (pl.col("subject_id") == 1_000_003), unit=None)
    assert found(check(site)) == {("error", "no unit", "creatinine")}


def test_mistakes_in_a_mapping_and_placeholders_are_found(site):
    change(site, CODE == "GENDER//M", code="sex", numeric_value=1.0)
    change(site, CODE == "GENDER//F", code="sex", numeric_value=0.0)
    change(site, (CODE == PULSE) & (pl.col("subject_id") % 10 == 0), numeric_value=999.0)
    (site / "mapping.toml").write_text('sex = "male"\n"gender//x" = "creatinin"\nA = "frailty"\nB = "gait"')
    texts = " ".join(f"{each['text']} {each['remedy']}" for each in check(site)["findings"])
    for part in (
        "Did you mean creatinine?",
        "A, B, gender//x",
        "frailty, gait",
        "is 999 in",
    ):
        assert part in texts


def test_repeated_events_and_patients_are_found_within_and_between_sites(site):
    other = shutil.copytree(site, site.with_name("twin"))
    rewrite(other, lambda events: events.filter(pl.col("subject_id") % 2 == 0))
    twins = pl.read_parquet(site / "data/0.parquet").filter(pl.col("subject_id") < 1_000_003)
    rewrite(site, lambda e: pl.concat([e, e.filter(code=PULSE), twins.with_columns(-pl.col("subject_id"))]))
    report = check(site.parent)
    repeated = len(pl.read_parquet(site / "data/0.parquet")) - len(pl.read_parquet(site / "data/0.parquet").unique())
    assert report["sites"]["site"]["duplicates"] == {"events": repeated, "patients": 3}
    assert [each["topic"] for each in report["findings"]] == ["duplicates"] * 3
    assert "210 patients have exactly the record of a patient at site" in report["findings"][-2]["text"]
    assert "3 patients would count twice" in outcome_problem(cohort(site).labelled(), STUDY)
    assert not report["passed"]


def test_sites_are_compared_where_the_study_cannot_tell(sites, tmp_path):
    shutil.copytree(sites, tmp_path / "sites")
    change(tmp_path / "sites/synthetic-rural", CODE == SODIUM, numeric_value=VALUE * 2.3)
    wide = STUDY.features["sodium"].model_copy(update={"range": [0.0, 999.0], "centre": 200.0, "scale": 100.0})
    report = check_sites(STUDY.model_copy(update={"features": {"sodium": wide}}), find_sites(tmp_path / "sites"))
    assert [(each["site"], each["feature"]) for each in report["findings"]] == [("synthetic-rural", "sodium")]


def describe(site, **descriptions):
    rows = [(code, text, None) for code, text in descriptions.items()]
    pl.DataFrame(rows, CODES, orient="row").write_parquet(site / "metadata/codes.parquet")


def suggested(report):
    return {each["code"]: each["to"] for each in report["sites"]["site"]["mapping"]["suggestions"]}


def test_diagnoses_in_snomed_alone_are_not_taken_for_none(site):
    change(site, CODE.str.starts_with("ICD"), code="SNOMED/" + (pl.col("subject_id") % 30).cast(pl.String))
    names = ["Chronic congestive heart failure (disorder)", "Heart failure education", "History of heart failure"]
    describe(site, **{f"SNOMED/{number}": name for number, name in enumerate(names)})
    report = check(site)
    assert suggested(report) == {"SNOMED/0": "heart_failure"}
    assert ("warning", "diagnoses", None) in found(report)
    report = check(site, accept=True)
    assert report["sites"]["site"]["features"]["heart_failure"]["stays"] > 0
    assert ["heart_failure" in each["text"] for each in report["findings"] if each["topic"] == "diagnoses"] == [False]


def test_deaths_that_are_dated_after_their_discharge_are_found(site):
    events = pl.read_parquet(site / "data/0.parquet")
    deaths = events.filter(code="MEDS_DEATH").head(12)
    ends = deaths.with_columns(code=pl.lit("HOSPITAL_DISCHARGE"), time=pl.col("time") - timedelta(minutes=1))
    rewrite(site, lambda events: pl.concat([events, ends]))
    (finding,) = check(site)["findings"]
    assert finding["text"].startswith("12 stays have MEDS_DEATH just after HOSPITAL_DISCHARGE")
    assert (finding["level"], outcome_problem(cohort(site).labelled(), STUDY)) == ("warning", None)


def test_a_class_under_another_name_is_found_and_can_be_mapped(site):
    grade = pl.lit(pl.Series(["GRADE//low", "GRADE//High", "GRADE//mid"])).gather(pl.col("subject_id") % 3)
    ends = pl.read_parquet(site / "data/0.parquet").filter(CODE.is_in(["HOSPITAL_DISCHARGE", "MEDS_DEATH"]))
    rewrite(site, lambda events: pl.concat([events, ends.with_columns(code=grade)]))
    graded = study(*TASKS["multiclass"], "task.outcome=GRADE")
    texts = [each["text"] for each in check_sites(graded, find_sites(site))["findings"]]
    assert [text.split()[-1] for text in texts] == ["GRADE//mid.", "moderate."]
    (site / "mapping.toml").write_text('"GRADE//mid" = "GRADE//moderate"')
    report = check_sites(graded, find_sites(site))
    flow = report["sites"]["site"]["flow"]
    assert (report["findings"], sum(flow["classes"].values())) == ([], flow["stays_found"])


def test_an_outcome_in_one_revision_of_icd_is_not_missed_in_the_other(site):
    coded = study("task.outcome=ICD10CM/J18*")
    change(site, CODE == "MEDS_DEATH", code="icd10/J18.9")
    before = check_sites(coded, find_sites(site))["sites"]["site"]["flow"]["outcomes"]
    change(site, (CODE == "icd10/J18.9") & (pl.col("subject_id") % 2 == 0), code="ICD9CM/486")
    assert "coded in ICD-9" in str(check_sites(coded, find_sites(site))["findings"])
    (site / "mapping.toml").write_text('"ICD9CM/486*" = "ICD10CM/J18"')
    report = check_sites(coded, find_sites(site))
    assert "coded in ICD-9" not in str(report["findings"])
    assert report["sites"]["site"]["flow"]["outcomes"] == before > 0


def test_a_site_whose_codes_are_unmapped_is_warned_wherever_it_is_loaded(site, capsys):
    change(site, CODE.str.starts_with("LOINC"), code=CODE.str.replace("LOINC/", "LAB//"))
    assert "features are not found" in cohort(site).flow["warnings"][0]
    report = check(site)
    for every in (False, True):
        show_check(report, every)
        shown = capsys.readouterr().out
        assert all(each["code"] in shown for each in report["sites"]["site"]["unmapped"]) == every


def test_a_draft_is_read_as_people_edit_it(site):
    for code, name in ((CREATININE, "creatinine"), (SODIUM, "Na"), (PULSE, "pulse")):
        change(site, code == CODE, code=name)
    (path := site / "mapping.toml").write_text('"*//crea" = "creatinine"\n')
    check(site)
    draft = path.read_text()
    assert draft.count("#? ") == 3, "a code is not mistaken for the feature of the same name"
    path.write_text(draft.replace('#? "Na" = "sodium"', '#? "Na" = sodium'))
    line = draft[: draft.index('#? "Na"')].count("\n") + 1
    assert f"at line {line}," in check(site, accept=True)["findings"][0]["text"]
    path.write_text(draft.replace('#? "Na"', '  #?"Na"').replace('#? "pulse"', '# "pulse"'))
    report = check(site, accept=True)
    assert (report["sites"]["site"]["mapping"]["accepted"], suggested(report)) == (2, {"pulse": "heart_rate"})
    assert "suggestions" not in {each["topic"] for each in report["findings"]}


def test_sites_that_share_a_file_accept_nothing_unread(site):
    change(site, CODE == SODIUM, code="Na")
    (site / "mapping.toml").write_text("")
    other = shutil.copytree(site, site.with_name("twin"), ignore=shutil.ignore_patterns("mapping.toml"))
    (other / "mapping.toml").symlink_to(site / "mapping.toml")
    check(site.parent, accept=True)
    assert (other / "mapping.toml").read_text().count('#? "Na"') == 1


def test_a_broken_site_does_not_hide_the_others(sites, tmp_path):
    shutil.copytree(sites, tmp_path / "sites")
    (tmp_path / "sites/synthetic-rural/mapping.toml").write_text("A = 1\nB = 2")
    result = clinmm("check", "demo", "--data", tmp_path / "sites")
    assert result.returncode == 1
    assert all(part in result.stdout for part in ("synthetic-general", "Error at synthetic-rural", "2 errors"))


def test_a_mapping_outlives_a_new_import_or_stops_it(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.csv").write_text("mrn,years,pulse\n1,50,80\n2,60,90\n")
    import_sites("table", [tmp_path / "one.csv"], tmp_path / "sites")
    (mapping := tmp_path / "sites/one/mapping.toml").write_bytes(b"# Mine.\r\nA = 'age'")
    import_sites("table", [tmp_path / "one.csv"], tmp_path / "sites", overwrite=True)
    with pytest.raises(ClinmmError, match=r"mapping\.toml would be lost"):
        import_sites("table", [tmp_path / "two.csv"], tmp_path / "sites", overwrite=True)
    assert mapping.read_bytes() == b"# Mine.\r\nA = 'age'"

"""Exports of REDCap with events and repeating instruments."""

import re

import polars as pl
import pytest

import clinmm
from clinmm.data.importers.recipe import earlier_recipe
from clinmm.predict import predict
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from tests.data.importers.as_user import advice, drafted, events, imported, labels, refused, seen
from tests.data.importers.exports import case

OPTIONS = "--label died --site-by redcap_data_access_group"
TRIAL = """\
record_id,redcap_event_name,centre,mrn,sbp,weight,died
1,screening_arm_1,a,007,100,70,
1,baseline_arm_1,,,110,,
1,day_30_arm_1,,,120,,0
1,day_90_arm_1,,,130,,1
2,screening_arm_2,b,008,101,80,
2,baseline_arm_2,,,111,,
3,day_30_arm_1,a,009,122,,1
"""
REPEATS = """\
record_id,redcap_repeat_instrument,redcap_repeat_instance,enrolled,died,bp_date,sbp,drug,dose
1,,,2020-01-10,1,,,,
1,bp,1,,,2020-01-10,100,,
1,bp,2,,,2020-01-11,60,,
1,drugs,1,,,,,aspirin,1
1,drugs,2,,,,,heparin,2
2,,,2020-02-10,0,,,,
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "sites"


@pytest.fixture
def export(tmp_path):
    def write(text):
        (tmp_path / "export.csv").write_text(text)
        return tmp_path / "export.csv"

    return write


def outcomes(out):
    return labels(out)["subject_id", "boolean_value"].rows()


@pytest.mark.parametrize("name", ["in.csv", "with-dates.csv"])
def test_day_30_is_predicted_from_the_baseline_row(name, tmp_path, out):
    imported(path := case("redcap-events", tmp_path) / name, OPTIONS, out)
    source = pl.read_csv(path)
    assert outcomes(out) == source.drop_nulls("died").select("record_id", pl.col("died") == 1).rows()
    assert set(events(out)["code"]) == {"VISIT", "age", "sbp", "redcap_arm//ARM 1"}
    assert seen(out, 4)[::2] == [("age", 64), ("sbp", 145)]
    assert "2022-02-09" not in str(
        events(out)["time"].unique().to_list() + labels(out)["prediction_time"].cast(str).to_list()
    )
    study, errors = drafted(out)
    assert (set(study.features), errors) == ({"age", "sbp"}, [])


def test_an_export_with_labels_for_headers_reads_alike(export, out):
    text = """\
Record ID,Event Name,Data Access Group,Age,Complete?,Died,Complete?
1,Baseline (Arm 1: Drug),North,88,Complete,,
1,Day 30 (Arm 1: Drug),North,,,Yes,Complete
"""
    imported(export(text), "--label died --site-by 'data access group'", out)
    assert (seen(out, 1), outcomes(out)) == ([("age", 88), ("redcap_arm//ARM 1", None)], [(1, True)])


def test_whether_a_form_is_complete_is_no_feature_of_a_flat_export_either(export, out):
    imported(export("record_id,age,died,outcome_complete\n1,50,1,2\n"), "--subject record_id --label died", out)
    assert seen(out, 1) == [("age", 50)]


def test_it_asks_where_the_outcome_is_and_what_is_known(export, out):
    path, options = export(TRIAL), "--label died --site-by centre"
    assert advice(refused(path, options, out)) == ["--label-from day_90", "--label-from day_30"]
    options += " --label-from day_30"
    offers = advice(refused(path, options, out))
    assert offers[:2] == ["--predict-from screening", "--predict-from screening --predict-from baseline"]
    printed = imported(path, f"{options} {offers[1]}", out)
    assert outcomes(out) == [("007", False), ("008", None)]
    assert seen(out, "007") == [("redcap_arm//ARM 1", None), ("sbp", 110), ("weight", 70)]
    assert "1 records with no row of screening, baseline" in printed
    imported(path, "--label-from day_30 --label-from Day_90_arm_1 --overwrite", out)
    assert outcomes(out)[0] == ("007", True)


def test_an_export_that_r_saved_reads_alike(export, out, tmp_path):
    options = "--label died --site-by centre --label-from day_30 --predict-from screening --predict-from baseline"
    imported(export(TRIAL), options, out)
    imported(export(re.sub("(?<=,)(?=[,\n])", "NA", TRIAL)), options, other := tmp_path / "other")
    assert events(other).equals(events(out))
    assert labels(other).equals(labels(out))


def test_rows_out_of_order_are_no_ground_for_a_guess(export, out):
    text = "record_id,redcap_event_name,sbp,died\n1,12_months_arm_1,1,\n1,3_months_arm_1,2,1\n1,baseline_arm_1,3,\n"
    assert "what is known when the prediction is made?" in refused(export(text), "--label died", out)
    imported(export(text), "--label died --predict-from baseline", out)
    assert ("sbp", 3) in seen(out, 1)


def test_a_blank_date_means_no_outcome_only_where_its_row_is_there(export, out):
    rows = ["1,baseline,5,", "1,end,,2020-01-01", "2,baseline,6,", "2,end,,", "3,baseline,7,"]
    imported(export("\n".join(["record_id,redcap_event_name,age,died", *rows])), "--label died", out)
    assert outcomes(out) == [(1, True), (2, False), (3, None)]


def test_follow_up_comes_from_the_row_of_the_label(export, out):
    text = "record_id,redcap_event_name,age,died,days\n1,baseline,5,,\n1,end,,1,40\n"
    imported(export(text), "--label died --follow-up days", out)
    assert labels(out)["integer_value", "float_value"].rows() == [(1, 40)]


def test_repeats_are_seen_by_their_dates_or_when_named(export, out):
    printed = imported(export(REPEATS), "--label died", out)
    assert seen(out, 1) == [("sbp", 100)]
    assert "2 rows of the repeating instrument drugs" in printed
    (offer,) = (each for each in advice(printed) if each.endswith("drugs"))
    imported(export(REPEATS), f"{offer} --overwrite", out)
    assert seen(out, 1) == [("dose", 2), ("drug//ASPIRIN", None), ("drug//HEPARIN", None), ("sbp", 100)]
    assert outcomes(out) == [(1, True), (2, False)]
    before = events(out)
    imported(export(REPEATS), "--overwrite", out)
    assert events(out).equals(before)


def test_a_spreadsheet_may_have_moved_the_columns_and_numbered_the_days(export, out):
    table = pl.read_csv(export(REPEATS.replace(",,,2020-01-10,100", ",,,43840,100").replace("2020-01-11", "43841")))
    path = export(table.select(reversed(table.columns)).write_csv())
    for options in ("--label died", "--overwrite"):
        imported(path, options, out)
        assert seen(out, 1) == [("sbp", 100)]


def test_a_label_in_a_repeating_instrument(export, out):
    header = "record_id,redcap_repeat_instrument,redcap_repeat_instance,age,sbp,died"
    path = export(f"{header}\n1,,,50,,\n1,visit,1,,120,0\n1,visit,2,,90,1\n")
    options = "--label died " + advice(refused(path, "--label died", out))[0]
    from_baseline, from_own_rows = advice(refused(path, options, out))
    imported(path, f"{options} {from_baseline}", out)
    assert (seen(out, 1), outcomes(out)) == ([("age", 50)], [(1, True)])
    imported(path, f"{from_own_rows} --overwrite", out)
    assert outcomes(out) == [(1, False), (1, True)]
    assert events(out).drop_nulls("numeric_value")["numeric_value"].to_list() == [50, 120, 50, 90]


def test_records_that_each_site_numbers(export, out):
    rows = ["1,baseline,a,5,", "1,end,a,,1", "1,baseline,b,6,", "1,end,b,,0"]
    path = export("\n".join(["record_id,redcap_event_name,redcap_data_access_group,age,died", *rows]))
    assert "row 2, column record_id: '1' has two rows of one event" in refused(path, OPTIONS, out)
    imported(path, f"{OPTIONS} --ids per-site", out)
    assert [labels(out / site)["boolean_value"].item() for site in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TRIAL, "--label-from day_31", "has no event or repeating instrument day_31"),
        (TRIAL, "--label-from day_30 --label-from day_90 --predict-from day_30", "Name all of them, or none"),
        ("patient_id,died\n1,0\n", "--predict-from baseline", "has no events of REDCap"),
        ("sex,redcap_event_name,died\nM,baseline,0\n", "", "which column is the patient's id?"),
        ("id,redcap_event_name,died\n1,baseline,\n2,end,1\n", "--predict-from baseline", "no record has both"),
    ],
)
def test_exports_that_are_refused(text, options, message, export, out):
    assert message in refused(export(text), f"--label died {options}", out)


def test_a_model_predicts_for_an_export_as_for_its_sites(tmp_path, out):
    path = case("redcap-events", tmp_path) / "in.csv"
    frame = pl.read_csv(path)
    sites = clinmm.Sites.from_frame(frame, label="died", site="redcap_data_access_group", out=out)
    assert earlier_recipe(out).options.predict_from == ["baseline"]
    simulate(drafted(out)[0], out, tmp_path / "run", seed=0)
    expected = predict(model := tmp_path / "run/model", out, tmp_path / "a.csv")[0].sort("subject_id")["risk"].to_list()
    found = predict(model, path, tmp_path / "b.csv")[0]
    assert found["risk"].to_list() == pytest.approx(expected)
    assert found["row"].to_list()[:2] == [1, 3]
    new = frame.filter(redcap_event_name="baseline_arm_1").drop("died")
    at_new = clinmm.Model.load(model).predict(clinmm.Sites.from_frame(new, recipe=sites))
    assert at_new.sort("subject_id")["risk"].to_list() == pytest.approx(expected)
    with pytest.raises(ClinmmError, match="predicts from baseline"):
        clinmm.Model.load(model).predict(frame)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "predictions"),
    [
        ("longitudinal", "--label complete_study --predict-from enrollment", 3),
        ("repeating-instruments-sparse", "--label sex --time date_enrolled", 4),
        ("multilevel-model-1", "--label cog_1 --label-from appointment --predict-from appointment", 200),
    ],
)
def test_real_exports(name, options, predictions, real_data, out):
    imported(real_data / "redcap" / name / "data.csv", options, out)
    assert len(labels(out, options.split()[1])) == predictions
    assert not [code for code in events(out)["code"] if re.search("_complete|email|phone|_name", code)]


def test_an_error_about_a_label_names_the_labels_own_row(export, out):
    rows = ["1,baseline,70,", "1,day_30,,0", "2,baseline,80,", "3,baseline,60,", "3,day_30,,1", "2,day_30,,U"]
    path = export("\n".join(["record_id,redcap_event_name,age,died", *rows]))
    assert "row 7, column died: 'U'" in refused(path, "--label died", out)


def test_the_codes_of_a_race_are_no_numbers(export, out):
    imported(export("record_id,race,age,died\n1,4,70,0\n2,6,80,1\n"), "--subject record_id --label died", out)
    assert seen(out, 1) == [("age", 70), ("race//4", None)]

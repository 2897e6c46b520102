import json
import shutil

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

from clinmm.data.importers import import_sites, physionet2019
from clinmm.data.importers.crosswalk import PHYSIONET_2012, PHYSIONET_2019
from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.study.file import load_study

OUTCOMES = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n"


def record(number, unit, *rows, gender=1):
    head = [f"RecordID,{number}", "Age,80", f"Gender,{gender}", "Height,-1", f"ICUType,{unit}", "Weight,-1"]
    return "\n".join(["Time,Parameter,Value", *(f"00:00,{row}" for row in head), *rows]) + "\n"


@pytest.fixture
def source(tmp_path):
    """Invented records in the layout of the 2012 challenge."""
    files = {
        "set-a/1.txt": record(
            1, 3, "00:07,HR,70", "00:07,HR,100", "10:00,pH,735", "48:00,MechVent,1", "48:00,Temp,37.7"
        ),
        "set-a/2.txt": record(2, 3, gender=-1),
        "set-b/3.txt": record(3, 3, "01:00,HR,100"),
        "set-b/4.txt": record(4, 1, "01:00,HR,100"),
        "Outcomes-a.txt": OUTCOMES + "1,16,8,-1,1,1\n2,-1,-1,5,-1,0\n",
        "Outcomes-b.txt": OUTCOMES + "3,9,2,7,7,0\n4,9,2,12,11,1\n5,9,2,12,-1,0\n",
    }
    for name, text in files.items():
        (tmp_path / "source" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "source" / name).write_text(text)
    return tmp_path / "source"


def stored(folder):
    return {site.name: pl.concat(site.shards()).rows() for site in find_sites(folder)}


def test_2012_records_become_cohorts(source, tmp_path):
    imported = import_sites("physionet2012", [source], tmp_path / "out")
    assert imported.patients == {"icu3-medical": 3, "icu1-coronary": 1}
    assert imported.outcomes == {"icu3-medical": 1, "icu1-coronary": 1}
    assert +imported.left_out == {"values marked as missing": 9, "rows of the Outcomes files that have no record": 1}
    study = load_study("icu-mortality")
    cohort = load_cohort(find_sites(tmp_path / "out")[1], study)
    assert cohort.stays["label"].to_list() == [True, False, False]  # Patient 3 died after leaving.
    assert cohort.impossible == {"ph": 1}
    assert cohort.inputs.seen.sum((1, 2)).tolist() == [2, 0, 1]
    assert cohort.inputs.values[0, -1].sum() == pytest.approx(1, abs=1e-4)  # A pulse of 85, and 37.7 degrees at 48:00.
    assert cohort.inputs.codes[0, -1].any()
    assert cohort.inputs.static[:, 0].tolist() == pytest.approx([1, 1, 1])


def test_a_2012_stay_of_unknown_length_has_no_length_to_predict(source, tmp_path):
    (source / "Outcomes-a.txt").write_text(OUTCOMES + "1,16,8,-1,1,1\n2,-1,-1,-1,-1,0\n")
    import_sites("physionet2012", [source], tmp_path / "out")
    site = find_sites(tmp_path / "out")[1]
    assert load_cohort(site, load_study("length-of-stay")).labelled().stays["subject_id"].to_list() == [3]
    assert load_cohort(site, load_study("icu-mortality")).stays["label"].to_list() == [True, False, False]


def test_the_site_and_the_scores_are_in_no_event(source, tmp_path):
    import_sites("physionet2012", [source], tmp_path / "out")
    by_site = stored(tmp_path / "out")
    three, four = (
        [row[2:] for row in by_site[site] if row[0] == who] for site, who in (("icu3-medical", 3), ("icu1-coronary", 4))
    )
    assert three == four


def test_the_output_is_valid_meds(source, tmp_path):
    import_sites("physionet2012", [source], tmp_path / "out")
    site = tmp_path / "out" / "icu3-medical"
    events, codes = pq.read_table(site / "data/0.parquet"), pq.read_table(site / meds.code_metadata_filepath)
    meds.DataSchema.validate(events)
    meds.CodeMetadataSchema.validate(codes)
    meds.DatasetMetadataSchema.validate(json.loads((site / meds.dataset_metadata_filepath).read_text()))
    assert set(codes["code"].to_pylist()) == set(events["code"].to_pylist())
    order = pl.from_arrow(events).select("subject_id", "time")
    assert order.equals(order.sort("subject_id", "time", nulls_last=False))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n") + ",,\n",
        lambda text: text.replace(",", ", ").upper(),
        lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    ],
)
def test_files_saved_another_way_give_the_same_events(source, tmp_path, resave):
    import_sites("physionet2012", [source], tmp_path / "clean")
    for path in source.rglob("*.txt"):
        path.write_bytes(resave(path.read_text()).encode())
    import_sites("physionet2012", [source, source / "set-a"], tmp_path / "out")
    assert stored(tmp_path / "out") == stored(tmp_path / "clean")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("set-b/3.txt", lambda text: text[:-2], "3.txt: stops without ending its last line"),
        ("set-b/3.txt", lambda text: "", "3.txt: .*cut short"),
        ("set-b/3.txt", lambda text: text[:21], "3.txt: has no rows"),
        ("set-b/3.txt", lambda text: text[: text.index("00:00,ICUType")], "3.txt.*ICUType"),
        ("set-b/3.txt", lambda text: text + "02:00,HR\n", "3.txt, line 9.*3 fields"),
        ("set-b/3.txt", lambda text: text + "02:00,HR,fast\n", "3.txt, line 9.*not a number"),
        ("set-b/3.txt", lambda text: text + "02:00,HR,1 0\n", "3.txt, line 9.*not a number"),
        ("set-b/3.txt", lambda text: text + "2.5,HR,80\n", "3.txt, line 9.*HH:MM"),
        ("set-b/3.txt", lambda text: text + "02:00,Pulse,80\n", "3.txt, line 9.*parameter"),
        ("set-b/3.txt", lambda text: text.replace(",", ";"), "3.txt, line 1.*header"),
        ("set-b/3.txt", lambda text: text.replace("RecordID,3", "RecordID,9"), "not the file's name"),
        ("set-b/1.txt", lambda text: record(1, 2), "same record as"),
        ("Outcomes-b.txt", lambda text: text[:-3], "Outcomes-b.txt, line 4.*cut short"),
        ("Outcomes-b.txt", lambda text: text[: text.index("4,9")], "4.txt: has no row in .*Outcomes-b.txt"),
        ("Outcomes-b.txt", lambda text: text + "1,1,1,1,1,0\n", "repeated"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_written(source, tmp_path, name, change, message):
    path = source / name
    path.write_text(change(path.read_text() if path.exists() else ""))
    with pytest.raises(ClinmmError, match=message):
        import_sites("physionet2012", [source], tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_the_wrong_folder_is_named(source, tmp_path):
    with pytest.raises(ClinmmError, match="holds no Outcomes file"):
        import_sites("physionet2012", [source / "set-a"], tmp_path / "out")
    with pytest.raises(ClinmmError, match="holds no records"):
        import_sites("physionet2019", [source], tmp_path / "out")


def write_hours(path, first, last, onset=None):
    def line(hour):
        values = {"HR": 85 + 15 * (hour > 12), "Age": 64, "Gender": 0, "HospAdmTime": -3.5, "ICULOS": hour}
        values["SepsisLabel"] = int(onset is not None and hour >= onset)
        return "|".join(str(values.get(column, "NaN")) for column in physionet2019.COLUMNS)

    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("\n".join(["|".join(physionet2019.COLUMNS), *map(line, range(first, last + 1))]) + "\n")


def test_2019_records_become_the_sepsis_cohort(tmp_path):
    for number, hours in enumerate([(1, 40), (1, 22, 13), (5, 30, 20), (1, 21, 12), (1, 11), (1, 12)], 1):
        write_hours(tmp_path / f"source/training/p{number:06}.psv", *hours)
    shutil.copytree(tmp_path / "source/training", tmp_path / "source/training_setB")
    for path in list((tmp_path / "source/training_setB").iterdir()):
        path.rename(path.with_name("p1" + path.name[2:]))
    imported = import_sites("physionet2019", [tmp_path / "source"], tmp_path / "out")
    assert imported.outcomes == {"hospital-a": 3, "hospital-b": 3}
    cohort = load_cohort(find_sites(tmp_path / "out")[0], load_study("sepsis"))
    assert cohort.stays.select("subject_id", "label").rows() == [(1, False), (2, True), (3, True), (6, False)]
    ends = {(row[0], row[2]) for row in stored(tmp_path / "out")["hospital-a"] if "DISCHARGE" in row[2]}
    assert {who for who, code in ends if code == "ICU_DISCHARGE//TIME_UNKNOWN"} == {2, 3, 4}  # Cut short by sepsis.
    assert cohort.inputs.values.abs().max() == 0  # The pulse rises only after hour 12.
    assert cohort.inputs.seen.any(2).sum(1).tolist() == [6, 6, 4, 6]  # ICULOS, not the row, is the hour.


def test_the_hourly_labels_of_2019_are_the_publishers_up_to_the_onset(tmp_path):
    for number, hours in enumerate([(1, 12), (1, 22, 13), (1, 10, 1)], 1):
        write_hours(tmp_path / f"source/training/p{number:06}.psv", *hours)
    import_sites("physionet2019", [tmp_path / "source"], tmp_path / "out")
    stays = load_cohort(find_sites(tmp_path / "out")[0], load_study("sepsis-hourly"), times="all").stays
    labels = dict(stays.group_by("subject_id").agg("label").iter_rows())
    assert labels == {1: [False] * 12, 2: [False] * 12 + [True] * 6, 3: [True] * 6}


def test_a_truncated_2019_record_is_named(tmp_path):
    write_hours(path := tmp_path / "source/p000001.psv", 1, 20)
    path.write_text(path.read_text()[:-30])
    with pytest.raises(ClinmmError, match=r"p000001\.psv, line 21.*cut short"):
        import_sites("physionet2019", [tmp_path / "source"], tmp_path / "out")


@pytest.mark.parametrize("variables", [PHYSIONET_2012, PHYSIONET_2019])
def test_every_imported_variable_is_in_the_dictionary_in_its_unit(variables):
    units = {code: feature.unit for feature in load_study("demo").features.values() for code in feature.codes}
    assert all(units[code] == unit for code, unit in variables.values())

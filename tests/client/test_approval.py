"""Approval rests on one noised count, and binds a study to the data that were approved."""

import getpass
import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.check import check_for_approval
from clinmm.check.count import doubts
from clinmm.data import site as site_module
from clinmm.data.ids import FORMER_IDS, ROWS_AS_PATIENTS, hashed_id
from clinmm.data.mapping.routes import Router
from clinmm.data.site import load_cohort
from clinmm.data.store import SiteWriter, find_sites
from clinmm.planning.approval import approval_query
from clinmm.privacy import gate
from clinmm.privacy.audit import verified
from clinmm.privacy.deadline import Clock
from clinmm.privacy.ledger import Ledger
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text
from clinmm.runtime.service import write_private
from clinmm.study.file import parse_study
from clinmm.study.roster import Member, freeze
from clinmm.transport.control import Charge
from clinmm.transport.tls import private_pem
from clinmm_client import offers as offers_module
from clinmm_client import snapshot
from clinmm_client.approval import DoubtError, approve
from clinmm_client.charges import settle_claims
from clinmm_client.decisions import describe, own_cohort, withdraw
from clinmm_client.home import Enrolment, Home
from clinmm_client.offers import Offers
from clinmm_client.policy_log import note_policy
from clinmm_server.authority import Authority
from tests.support import event_table

STUDY = """name = "s"
model.name = "logistic"
privacy.epsilon = 3
task = {index = "IN", observe = "1d", outcome = "MEDS_DEATH"}
[features]
temperature = {modality = "vitals", codes = ["T"], unit = "Cel", range = [25, 45], centre = 37, scale = 1}
weight = {modality = "static", codes = ["W"], unit = "kg", range = [1, 400], centre = 75, scale = 15}
failure = {modality = "codes", codes = ["ICD10CM/I50*"]}
"""
PATIENTS = 2000


def record(who):
    """One patient in ten dies."""
    stay = [(0, "IN"), (1, "T", 36 + who % 20 / 10), (1, "W", 60.0 + who % 31, "kg"), (99, "HOSPITAL_DISCHARGE//HOME")]
    return [(who, *event) for event in [*stay, (1, "ICD10CM/I509"), *[(50, "MEDS_DEATH")] * (who % 10 == 0)]]


HEALTHY = event_table(*(event for who in range(PATIENTS) for event in record(who)))
CODE, VALUE = pl.col("code"), pl.col("numeric_value")


def changed(code, /, **columns):
    new = {name: pl.when(code == CODE).then(value).otherwise(name) for name, value in columns.items()}
    return lambda events: events.with_columns(**new)


FAULTS = {
    "Fahrenheit": (changed("T", numeric_value=VALUE * 1.8 + 32), "values of temperature"),
    "whole degrees Fahrenheit": (changed("T", numeric_value=98), "values of temperature"),
    "pounds called kg": (changed("W", numeric_value=VALUE * 2.2), "values of weight"),
    "an unknown unit": (changed("W", unit=pl.lit("blobs")), "values of weight"),
    "a unit of another kind": (changed("T", unit=pl.lit("kg")), "values of temperature"),
    "all zero": (changed("T", numeric_value=0), "values of temperature"),
    "no time": (changed("ICD10CM/I509", time=None), "no time"),
    "the other revision": (changed("ICD10CM/I509", code=pl.lit("ICD9CM/4280")), "revision of ICD"),
    "no discharge": (lambda events: events.filter(~CODE.str.starts_with("HOSPITAL")), "lost to follow-up"),
    "no feature": (lambda events: events.filter(~CODE.is_in(["T", "W", "ICD10CM/I509"])), "none of the study's"),
    "deaths just after discharge": (changed("MEDS_DEATH", time=datetime(2020, 1, 5, 12)), "doubtful label"),
    "no outcomes": (lambda events: events.filter(CODE != "MEDS_DEATH"), "same outcome"),
    "no index event": (lambda events: events.filter(CODE != "IN"), "cohort is empty"),
}


@dataclass
class Site:
    offers: Offers
    study: str

    @property
    def home(self):
        return self.offers.home

    @property
    def data(self):
        return self.home.path.parent / "data"

    def write(self, *shards, ids=None, patient_ids="the record number"):
        shutil.rmtree(self.data, ignore_errors=True)
        writer = SiteWriter(self.data)
        for events in shards:
            writer.add(events, ids)
        writer.close("hospital", "A test", patient_ids=patient_ids)

    def approve(self, **options):
        return approve(self.offers, self.study, **options)

    def cohort(self):
        return own_cohort(self.home, self.offers.study(self.study))

    def count(self):
        return np.array(self.home.ledger.value(self.study, "approval"))

    def log(self, event):
        return [entry for entry in verified(self.home.ledger.database) if entry["event"] == event]

    def end(self, stage):
        self.home.ledger.end(self.study, "", "ended")
        write_private(self.home.path / "stages.json", json_text({"studies": {self.study: stage}}))


@pytest.fixture
def site(tmp_path, request):
    """A site with a study on offer, and no coordinator. A parameter gives settings of the study."""
    keys = {name: Ed25519PrivateKey.generate() for name in "abc"}
    roster = [
        Member(name=name, origin="hospital", signing_key=key.public_key().public_bytes_raw().hex())
        for name, key in keys.items()
    ]
    frozen, path = freeze(parse_study(STUDY, "s", getattr(request, "param", ())), roster), tmp_path / "home"
    files = {"signing.key": private_pem(keys["a"]), "policy.toml": "min_sites = 2", "opt-out.txt": "# Nobody."}
    files["stages.json"] = json_text({"studies": {frozen.hash: "waiting"}})
    for name, text in {**files, f"studies/{frozen.hash}/study.json": frozen.text}.items():
        write_private(path / name, text)
    with closing(Ledger(path / "ledger.sqlite")) as ledger:
        ledger.note("enrolled")
    unused = {"address": "", **vars(Authority.create().credentials("site", "a", timedelta(days=1)))}
    Enrolment(site="a", data=str(tmp_path / "data"), proxy=None, **unused).save(path)
    with closing(Home(path)) as home:
        made = Site(Offers(home), frozen.hash)
        made.write(HEALTHY)
        yield made


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(gate, "noised_counts", lambda exact, *rest: exact)


@pytest.mark.usefixtures("no_noise")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_most_patients_needs_a_persons_word(site, fault):
    damage, words = FAULTS[fault]
    site.write(damage(HEALTHY))
    with pytest.raises(DoubtError, match=f"(?s){words}.*--anyway") as raised:
        site.approve()
    assert len(raised.value.review.doubts) == 1
    assert raised.value.review.check["findings"]
    assert (site.offers.stance(site.study), site.home.ledger.state(site.study)) == ("pending", "reserved")
    assert not list(site.home.path.glob("snapshots/*.zip"))
    site.approve(anyway=True)
    assert (site.offers.stance(site.study), site.log("approved")[0]["anyway"]) == ("approved", True)


def rewritten(change):
    """Add the patient to the first file, as a tool other than clinmm might."""

    def add(site, events):
        path = site.data / "data/0.parquet"
        own = change(events.select(pl.read_parquet(path).columns))
        pl.concat([pl.read_parquet(path), own], how="vertical_relaxed").write_parquet(path)

    return add


def in_two_files(site, events):
    site.write(pl.concat([HEALTHY, events[:3]]), events[3:])


def with_a_copy(site, events):
    readings = event_table(*((PATIENTS, 2, "OTHER", float(number)) for number in range(30)))
    whole = pl.concat([events, readings])
    site.write(pl.concat([HEALTHY, whole, whole.with_columns(-pl.col("subject_id"))]))


ONE_MORE = {
    **{name: rewritten(damage) for name, (damage, _) in FAULTS.items()},
    "no code": rewritten(changed("T", code=None)),
    "no id": rewritten(changed("T", subject_id=None)),
    "half an id": rewritten(lambda events: events.with_columns(pl.col("subject_id") + 0.5)),
    "not a number": rewritten(changed("T", numeric_value=float("nan"))),
    "the end of time": rewritten(lambda events: events.with_columns(time=pl.lit(2**63 - 2).cast(pl.Datetime("us")))),
    "in two files": in_two_files,
    "under two ids": with_a_copy,
}


@pytest.mark.usefixtures("no_noise")
@pytest.mark.parametrize("fault", ONE_MORE)
def test_one_more_patient_with_any_fault_moves_nothing_but_the_sum(site, fault):
    ONE_MORE[fault](site, event_table(*record(PATIENTS)))
    assert site.approve().doubts == []
    assert site.offers.stance(site.study) == "approved"
    before = np.zeros(len(site.count()))
    before[:2] = 0.9 * PATIENTS, 0.1 * PATIENTS
    assert np.linalg.norm(site.count() - before) <= 1.01
    assert set(range(PATIENTS)) == set(patients := site.cohort().stays["subject_id"]) - {PATIENTS, -PATIENTS}
    assert len(patients) <= PATIENTS + 1


@pytest.mark.usefixtures("no_noise")
def test_a_record_that_makes_the_reading_fail_is_left_out_and_shown(site, monkeypatch):
    real = site_module.build_inputs

    def failing(events, *rest):
        return real(events, *rest) if 7 not in events["subject_id"] else 1 / 0

    monkeypatch.setattr(site_module, "build_inputs", failing)
    (finding,) = site.approve().check["findings"]
    assert (finding["level"], "patient 7 cannot be read" in finding["text"]) == ("error", True)
    assert set(range(PATIENTS)) - set(site.cohort().stays["subject_id"]) == {7}
    with pytest.raises(ClinmmError, match="patient 7 cannot be read"):
        load_cohort(*find_sites(site.data), parse_study(STUDY, "s"))


@pytest.mark.usefixtures("no_noise")
def test_a_unit_that_makes_the_mapping_fail_leaves_the_other_patients_as_they_were(site, monkeypatch):
    expected, real = load_cohort(*find_sites(site.data), parse_study(STUDY, "s")), Router.routes
    monkeypatch.setattr(Router, "routes", lambda self, code, unit: 1 / 0 if unit == "?" else real(self, code, unit))
    site.write(pl.concat([HEALTHY, event_table(*record(-1), (-1, 1, "W", 1.0, "?"))]))
    site.approve()
    assert site.cohort().inputs.summaries.equal(expected.inputs.summaries)
    assert site.cohort().inputs.static.equal(expected.inputs.static)


@pytest.mark.usefixtures("no_noise")
@pytest.mark.parametrize("column", ["subject_id", "prediction_time", "boolean_value"])
def test_a_label_that_cannot_be_read_is_left_out(site, column):
    labels = HEALTHY.filter(code="T").select("subject_id", prediction_time="time", boolean_value=(VALUE > 37) * 1.0)
    wrong = pl.when(subject_id=7).then(2.0 if column == "boolean_value" else None).otherwise(column)
    (site.data / "labels").mkdir()
    labels.with_columns(wrong.alias(column)).write_parquet(site.data / "labels/fever.parquet")
    study = parse_study(STUDY, "s", ['task={labels = "fever", observe = "1h"}'])
    cohort, _, report = check_for_approval(study, *find_sites(site.data), ())
    assert set(range(PATIENTS)) - set(cohort.labelled().stays["subject_id"]) == {7}
    assert "fever.parquet" in report["findings"][-1]["text"]


@pytest.mark.usefixtures("no_noise")
def test_a_site_too_small_for_a_result_is_warned_and_not_refused(site):
    site.write(HEALTHY.filter(pl.col("subject_id") < 60))
    review = site.approve()
    assert [each["level"] for each in review.check["findings"] if each["topic"] == "size"] == ["warning"]


@pytest.mark.usefixtures("no_noise")
@pytest.mark.parametrize("who_returns", ["those who die", "everyone"])
def test_uncounted_stays_need_a_word_only_where_they_shift_the_rate(site, who_returns):
    returns = pl.col("subject_id") % (10 if who_returns == "those who die" else 1) == 0
    earlier = HEALTHY.filter(returns, CODE != "MEDS_DEATH").with_columns(pl.col("time").dt.offset_by("-1mo"))
    site.write(pl.concat([HEALTHY, earlier]))
    assert ["max_stays" in doubt for doubt in site.approve(anyway=True).doubts] == [True] * (who_returns != "everyone")


def test_the_count_is_noised_drawn_once_and_charged_to_a_site_that_declines(site):
    site.write(FAULTS["Fahrenheit"][0](HEALTHY))
    with pytest.raises(DoubtError):
        site.approve()
    drawn = site.count()
    assert np.count_nonzero(drawn) > len(drawn) / 2
    site.write(HEALTHY)
    with pytest.raises(DoubtError, match="drawn only once"):
        site.approve()
    assert (site.count().tolist(), len(site.log("release"))) == (drawn.tolist(), 1)
    withdraw(site.offers, site.study)
    assert 0.15 < site.home.ledger.spent(site.study) < 0.35
    assert 0.99 < site.home.account().share_left < 1


@pytest.mark.parametrize("noise", [38, 14, 6])
@pytest.mark.parametrize("patients", [100, 400, 2000, 50_000])
def test_noise_alone_seldom_casts_doubt_on_ordinary_data(noise, patients):
    study, random = parse_study(STUDY, "s"), np.random.default_rng(0)
    exact = np.zeros(approval_query(study).size)
    exact[[0, 1, -1]] = np.array([0.9, 0.06, 0.08]) * patients
    assert sum(bool(doubts(study, random.normal(exact, noise), noise)) for _ in range(1000)) <= 5


@pytest.mark.parametrize("spoilt", ["mapping.toml", "data/0.parquet"])
def test_a_file_that_cannot_be_read_is_refused_for_free(site, spoilt):
    (site.data / spoilt).write_text("PAR1 = = ")
    with pytest.raises(ClinmmError, match=spoilt):
        site.approve(anyway=True)
    assert site.home.ledger.state(site.study) is None


def test_a_mended_mapping_counts_until_the_study_has_started(site):
    site.write(changed("W", code=pl.lit("mass"))(HEALTHY))
    site.approve(anyway=True)
    (site.data / "mapping.toml").write_text('mass = "weight"')
    assert "add --anyway" in site.approve().notes[-1]
    assert not site.cohort().inputs.known.any()
    site.approve(anyway=True)
    assert site.cohort().inputs.known.all()
    first, second = site.log("approved")
    assert (first["data_sha256"] != second["data_sha256"], len(site.log("release"))) == (True, 1)
    site.home.ledger.database.change("INSERT INTO releases VALUES (?, 'count', 9, 1, 1, 1, NULL)", site.study)
    (site.data / "mapping.toml").unlink()
    assert site.approve(anyway=True).check is None
    assert site.cohort().inputs.known.all()


def test_the_snapshot_is_the_cohort_and_outlasts_the_data(site):
    expected = load_cohort(*find_sites(site.data), parse_study(STUDY, "s"))
    site.approve(anyway=True)
    shutil.rmtree(site.data)
    found = site.cohort()
    assert (found.stays.equals(expected.stays), found.flow) == (True, expected.flow)
    assert all(
        getattr(found.inputs, one.name).equal(getattr(expected.inputs, one.name)) for one in fields(found.inputs)
    )
    (path,) = site.home.path.glob("snapshots/*.zip")
    assert path.stat().st_mode & 0o077 == path.parent.stat().st_mode & 0o077 == 0


def test_an_opt_out_is_erased_from_the_snapshot_though_a_later_import_lacks_the_patient(site):
    number = hashed_id("MRN-7")
    ids = pl.DataFrame({"subject_id": [number], "source_id": ["MRN-7"]})
    site.write(HEALTHY.with_columns(pl.col("subject_id").replace(7, number)), ids=ids)
    site.approve(anyway=True)
    site.write(HEALTHY[:50], ids=pl.DataFrame({"subject_id": [hashed_id("B")], "source_id": ["B"]}))
    (site.home.path / "opt-out.txt").write_text("mrn-7\n8")
    assert site.cohort().flow["excluded"] == {"opted out": 2}
    snapshot.tidy(site.offers)
    (site.home.path / "opt-out.txt").write_text("# Nobody.")
    assert set(site.cohort().stays["subject_id"]) == set(range(PATIENTS)) - {7, 8}
    assert b"MRN-7" not in next(site.home.path.glob("snapshots/*.zip")).read_bytes()


def test_an_opt_out_reaches_the_id_that_a_patient_had_before_a_merge(site):
    site.approve(anyway=True)
    (site.home.path / "opt-out.txt").write_text("100")
    snapshot.tidy(site.offers)
    merged = pl.DataFrame({"subject_id": [100], "source_id": ["200"]})
    merged.write_parquet(Path(site.home.enrolment.data) / FORMER_IDS)
    assert site.cohort().flow["excluded"] == {"opted out": 2}
    snapshot.tidy(site.offers)
    (site.home.path / "opt-out.txt").write_text("# Nobody.")
    assert set(site.cohort().stays["subject_id"]) == set(range(PATIENTS)) - {100, 200}


def test_a_snapshot_outlasts_damage_to_the_text_of_its_study(site):
    site.approve(anyway=True)
    text = (path := site.home.folder(site.study) / "study.json").read_text()
    path.write_text(text[:99])
    offers_module._read.cache_clear()
    (site.home.path / "opt-out.txt").write_text("7")
    snapshot.tidy(site.offers)
    path.write_text(text)
    snapshot.tidy(site.offers)
    (site.home.path / "opt-out.txt").write_text("# Nobody.")
    assert len(site.cohort().stays) == PATIENTS - 1


def test_a_study_is_reserved_and_approved_only_when_the_deadlines_of_that_work_have_passed(site, monkeypatch):
    times, waits = iter([0, 1.3, 1.3, 0, 0.2, 0.2]), []
    clock = Clock(lambda: next(times), lambda seconds: waits.append((seconds, site.home.ledger.state(site.study))))
    monkeypatch.setattr("clinmm_client.approval.Clock", lambda: clock)
    site.approve(anyway=True)
    assert waits == [(pytest.approx(0.7), None), (pytest.approx(0.05), "reserved")]


def test_a_steward_is_told_when_nothing_would_come_back(site):
    assert "comes back when it ends" in describe(site.offers, site.study)["price"]
    (site.home.path / "policy.toml").write_text("lifetime_epsilon = 3\nlifetime_delta = 1e-5")
    assert "NONE OF IT COMES BACK" in describe(site.offers, site.study)["price"]
    site.approve(anyway=True)
    assert "NONE OF IT COMES BACK" in describe(site.offers, site.study)["price"]


def test_an_answer_to_unproven_charges_holds_only_for_those_that_were_shown(site):
    ledger, lifetime = site.home.ledger, site.home.policy.lifetime
    honest = Charge(hash="f" * 64, name="small", epsilon=0.1, delta=1e-5)
    ruinous = honest.model_copy(update={"mechanisms": [(0.001, 1.0, 1.0, 1)]})
    with pytest.raises(ClinmmError, match=r"would leave 9\d%"):
        settle_claims(ledger, [honest], lifetime, None)
    with pytest.raises(ClinmmError, match="would leave 0%"):
        settle_claims(ledger, [ruinous], lifetime, True)
    assert site.home.account().share_left == 1


@pytest.mark.parametrize("loss", ["deleted", "cut short", "one bit", "row numbers"])
def test_a_study_without_its_snapshot_waits_to_be_approved_again_for_free(site, loss):
    site.write(HEALTHY, patient_ids=ROWS_AS_PATIENTS)
    site.approve(anyway=True)
    (path,) = site.home.path.glob("snapshots/*.zip")
    content, left = bytearray(path.read_bytes()), site.home.account().left
    content[len(content) // 2] ^= 1
    {
        "deleted": path.unlink,
        "cut short": lambda: path.write_bytes(content[:999]),
        "one bit": lambda: path.write_bytes(content),
        "row numbers": lambda: site.write(HEALTHY, patient_ids=ROWS_AS_PATIENTS),  # The very same rows.
    }[loss]()
    with pytest.raises(RefusalError, match="--anyway"):
        site.cohort()
    assert site.offers.stance(site.study) == Code.APPROVE_AGAIN
    assert "--anyway" in describe(site.offers, site.study)["objection"]
    with pytest.raises(DoubtError):
        site.approve()
    site.approve(anyway=True)
    assert (site.offers.stance(site.study), len(site.cohort().stays)) == ("approved", PATIENTS)
    assert (site.home.account().left, len(site.log("release"))) == (left, 1)


@pytest.mark.parametrize("end", ["withdrawn", "cancelled", "finished"])
def test_a_snapshot_is_deleted_when_nothing_needs_it(site, end):
    site.approve(anyway=True)
    snapshot.tidy(site.offers)
    (path,) = site.home.path.glob("snapshots/*.zip")
    if end == "withdrawn":
        withdraw(site.offers, site.study)
    else:
        site.end(end)
        snapshot.tidy(site.offers)
    if end == "finished":
        assert path.exists()
        os.utime(site.home.folder(site.study) / "ended", (0, 0))
        snapshot.tidy(site.offers)
    assert not path.exists()


@pytest.mark.usefixtures("no_noise")
def test_only_patients_who_were_charged_count_and_take_part(site, monkeypatch):
    (site.home.path / "policy.toml").write_text("patient_accounts = true")
    monkeypatch.setattr(Ledger, "room_of", lambda self, patients, *rest: np.where(patients < 500, 0, 99.0))
    site.write(pl.concat([HEALTHY, FAULTS["Fahrenheit"][0](event_table(*record(-1)[1:]))]))
    assert "500 left out as they cannot afford the study" in site.approve().notes[0]
    assert site.count().sum() == pytest.approx(1500, abs=0.01)
    assert site.cohort().stays["subject_id"].to_list() == site.home.ledger.patients(site.study).tolist()


@pytest.mark.usefixtures("no_noise")
@pytest.mark.parametrize("site", [['cohort.include=[{feature = "weight", min = 70}]']], indirect=True)
def test_everyone_in_the_flow_is_charged_and_kept_and_can_opt_out(site, monkeypatch):
    (site.home.path / "policy.toml").write_text("patient_accounts = true")
    monkeypatch.setattr(Ledger, "room_of", lambda self, patients, *rest: np.where(patients < 500, 0, 99.0))
    assert "they have weight of at least 70 kg" in " ".join(describe(site.offers, site.study)["cohort"])
    site.approve()
    charged = list(range(500, PATIENTS))
    assert site.cohort().patients.to_list() == site.home.ledger.patients(site.study).tolist() == charged
    assert site.cohort().steps.tolist() == [1 if who % 31 < 10 else 3 for who in charged]
    (site.home.path / "opt-out.txt").write_text("527")
    snapshot.tidy(site.offers)
    (site.home.path / "opt-out.txt").write_text("# Nobody.")
    assert site.cohort().patients.to_list() == [who for who in charged if who != 527]


def test_the_log_says_who_approved_which_data_under_which_policy(site):
    (site.data / "mapping.toml").write_text('mass = "weight"')
    note_policy(site.home)
    (site.home.path / "policy.toml").write_text("lifetime_epsilon = 20")
    assert "stay that began with IN" in describe(site.offers, site.study)["cohort"][0]
    assert len(site.log("policy")) == 1
    site.approve(anyway=True, by="The steward", reference="2027/12")
    site.approve(anyway=True)
    assert [entry["changed"] for entry in site.log("policy")] == [{}, {"lifetime_epsilon": [10, 20]}]
    first, second = site.log("approved")
    assert (first["by"], first["reference"], second["by"]) == ("The steward", "2027/12", getpass.getuser())
    if shutil.which("sha256sum"):
        listing = "sha256sum data/0.parquet mapping.toml metadata/codes.parquet | sha256sum"
        assert first["data_sha256"] == subprocess.check_output(listing, shell=True, cwd=site.data, text=True)[:64]
    with pytest.raises(ClinmmError, match="at most 200"):
        site.approve(reference="x" * 201)

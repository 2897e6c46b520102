"""When a site is ready, and when it replies, follow from public values. The clock here counts work."""

import itertools
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from clinmm.models.inputs import Inputs, Layout
from clinmm.models.network import Network
from clinmm.models.random_inputs import fullest_inputs_for
from clinmm.planning.plan import make_plan
from clinmm.privacy.audit import verified
from clinmm.privacy.deadline import Clock, Deadlines
from clinmm.runtime.errors import ClinmmError
from clinmm.transport import protocol
from clinmm_client import rehearsal, workload
from clinmm_client.workload import LOADING_SECONDS, Workload
from tests.support import EVERY_MODALITY, MODELS, TASKS, federation, random_inputs, study


class Time:
    def __init__(self):
        self.now = 0.0
        self.clock = Clock(lambda: self.now, self.add)

    def add(self, seconds):
        assert seconds >= 0
        self.now += seconds

    def taken_by(self, work, *arguments):
        start = self.now
        work(*arguments)
        return round(self.now - start, 6)


@pytest.fixture(autouse=True)
def _short_rehearsals(monkeypatch):
    monkeypatch.setattr(rehearsal, "STAYS_IF_UNCOUNTED", 40)
    monkeypatch.setattr(rehearsal, "_DISTINCT_STAYS", 8)
    monkeypatch.setattr(rehearsal, "_RUNS", 1)


def test_late_work_ends_at_a_doubling_and_the_deadline_stays_doubled_after_a_restart(tmp_path):
    time, late = Time(), []

    def restarted():
        return Deadlines(tmp_path / "deadlines.json", lambda *told: late.append(told), time.clock)

    def work(deadlines, seconds, name="training"):
        with deadlines.held(name, 1.0):
            time.add(seconds)

    first = restarted()
    assert [time.taken_by(work, first, seconds) for seconds in (0, 0.9, 1.1, 0.1, 3600, 0.1)] == [1, 1, 2, 2, 4096, 4]
    assert late == [("training", 2), ("training", 4)]
    assert time.taken_by(work, restarted(), 0.1) == 4
    assert time.taken_by(work, restarted(), 0.1, "evaluation") == 1


def test_work_that_fails_is_held_too(tmp_path):
    time = Time()
    with pytest.raises(MemoryError), Deadlines(tmp_path / "deadlines.json", print, time.clock).held("loading", 4):
        raise MemoryError
    assert time.now == 4


def monitored(stay, readings=6000):
    """The stay with so many readings of two features, in turns."""
    order = torch.arange(readings)
    measurements = torch.stack([order / readings, order % 2, order.sin()], 1)
    return replace(stay, measurement_counts=torch.tensor([readings]), measurements=measurements)


class Site:
    """A real `Workload`, on a machine that takes a millisecond for each stay and each measurement that it picks."""

    def __init__(self, folder, monkeypatch, *settings, heavy=False, simulated=False):
        self.study = study("model.name=timegraph", "training.rounds=3", "training.sampling_rate=0.5", *settings)
        self.time, self.sites = Time(), federation(folder, self.study, (24, 24), seed=1)
        self.hash, self.ledger, self.slowness, self.loads = self.sites.frozen.hash, self.sites.ledgers["a"], 1, 0
        inputs, labels = random_inputs(self.study, 24)
        if heavy:
            inputs = Inputs.join([monitored(inputs[:1]), inputs[1:]])

        def own_cohort(*_):
            self.loads += 1
            self.time.add(len(inputs.measurements) / 4000)
            return SimpleNamespace(labelled=lambda: SimpleNamespace(inputs=inputs, labels=labels, steps=()))

        def picked(inputs, *rows, pick=PICK):
            found = pick(inputs, *rows)
            self.time.add(self.slowness * (len(found) + len(found.measurements)) / 1000)
            return found

        monkeypatch.setattr(workload, "own_cohort", own_cohort)
        monkeypatch.setattr(workload.snapshot, "about", lambda home, study: {"version": 1})
        monkeypatch.setattr(Inputs, "_picked", picked)
        self.home = SimpleNamespace(site="a", ledger=self.ledger, opt_outs=frozenset(), folder=lambda study: folder)
        self.home.signing_key = self.sites.sites["a"]._signing_key
        self.offers = SimpleNamespace(home=self.home, require_allowed=lambda study: self.sites.frozen)
        self.simulated, self.rounds = simulated, itertools.count()
        self.restart()

    def restart(self):
        self.workload = Workload(self.offers, 1, None if self.simulated else self.time.clock)

    def reply_time(self, step):
        weights = np.zeros(self.sites.sites["a"].size, np.float32)
        return self.time.taken_by(lambda: self.workload.participant(self.hash).answer(step, weights))

    def round_time(self):
        count, _ = self.workload.participant(self.hash).answer(protocol.Count(), None)
        return self.reply_time(protocol.Upload(training=1, round=next(self.rounds), counts={"a": count}, keys={}))

    def times(self):
        ready = self.time.taken_by(self.workload.prepare)
        count = self.reply_time(protocol.Count())
        rounds = [self.round_time() for _ in range(self.sites.plan.rounds)]
        return [ready, count, *rounds, self.reply_time(protocol.Evaluate())]

    def late(self):
        return [entry["work"] for entry in verified(self.ledger.database) if entry["event"] == "late"]


PICK = Inputs._picked


def test_a_heavily_monitored_patient_shows_in_no_time_unless_the_deadlines_are_off(tmp_path, monkeypatch):
    times = {}
    for heavy, simulated in itertools.product((False, True), repeat=2):
        site = Site(tmp_path / f"{heavy}{simulated}", monkeypatch, heavy=heavy, simulated=simulated)
        times[heavy, simulated] = site.times()
        assert site.late() == []
    assert times[True, False] == times[False, False]
    assert times[True, False][0] == LOADING_SECONDS
    assert all(times[True, True][place] > times[False, True][place] for place in (0, -1))


@pytest.mark.parametrize(
    ("simulated", "private", "kept"), [(False, "true", 2000), (True, "true", 6000), (False, "false", 6000)]
)
def test_only_a_site_that_keeps_deadlines_thins_a_long_stay(tmp_path, monkeypatch, simulated, private, kept):
    site = Site(tmp_path, monkeypatch, f"privacy.enabled={private}", heavy=True, simulated=simulated)
    inputs, given = site.workload.participant(site.hash).inputs, random_inputs(site.study, 24)[0]
    assert inputs.measurement_counts.tolist() == [kept, *given.measurement_counts[1:]]
    assert torch.equal(inputs[1:].measurements, given[1:].measurements)
    assert torch.equal(inputs.summaries, given.summaries)
    assert torch.equal(inputs[:1].measurements[-2:], monitored(given[:1]).measurements[-2:])


def test_a_study_without_dp_keeps_no_deadline(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, "privacy.enabled=false")
    assert site.time.taken_by(site.workload.prepare) < LOADING_SECONDS / 2
    assert site.reply_time(protocol.Count()) == 0


def test_a_doubling_is_in_the_audit_log_and_outlasts_an_opt_out_and_a_restart(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, "model.name=logistic", "training.rounds=9")
    site.workload.prepare()
    site.round_time()
    usual = site.round_time()
    site.slowness = 5
    assert site.round_time() / usual in (pytest.approx(2), pytest.approx(4))
    assert site.late() == ["training"]
    site.slowness = 1
    assert site.round_time() == pytest.approx(2 * usual)
    for loads, change in enumerate((lambda: setattr(site.home, "opt_outs", frozenset({1})), site.restart), 2):
        change()
        assert [site.time.taken_by(site.workload.prepare) for _ in range(2)] == [LOADING_SECONDS, 0]
        site.round_time()
        assert (site.round_time(), site.loads) == (pytest.approx(2 * usual), loads)


def test_data_that_cannot_be_loaded_are_a_fault_until_they_can(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, "model.name=logistic")

    def missing(*_):
        raise ClinmmError("no such folder")

    with monkeypatch.context() as patch:
        patch.setattr(workload, "own_cohort", missing)
        site.workload.prepare()
    site.workload.prepare()
    assert (site.workload.faulty(), site.loads) == ({site.hash}, 0)
    monkeypatch.setattr(workload, "_RETRY_SECONDS", 0)
    site.workload.prepare()
    assert (site.workload.faulty(), site.loads) == (set(), 1)


@pytest.mark.parametrize(
    "settings",
    [*MODELS.values(), *([*task, "model.name=logistic", "task.max_stays=3"] for task in TASKS.values())],
    ids=[*MODELS, *TASKS],
)
def test_every_query_can_be_rehearsed_and_leaves_the_weights_as_they_were(settings):
    chosen = study(*settings, "privacy.epsilon=8")
    plan, network, shape = make_plan(chosen, "ab"), Network(chosen), random_inputs(chosen, 1)[1].shape[1:]
    before = network.weights()
    for query in plan.queries.values():
        if query.name != "approval":
            assert rehearsal.deadline_of(query, plan, network, shape, None, Clock()) > rehearsal.SLACK_SECONDS
    assert torch.equal(network.weights(), before)


def test_only_the_measurements_grow_with_a_record_and_the_rehearsal_has_the_most():
    """A new input with a row for each record would need a cap, and a place in `fullest_inputs_for`."""
    chosen = study(*EVERY_MODALITY, "model.name=timegraph")
    inputs = fullest_inputs_for(chosen, 3, torch.Generator())
    assert [field.name for field in fields(inputs) if len(getattr(inputs, field.name)) != 3] == ["measurements"]
    assert len(inputs[1:2].measurements[:, 0].unique()) == Layout.of(chosen).measurements_in_deadline == 2000
    assert replace(Layout.of(chosen), labs=4996).measurements_in_deadline == 50_000

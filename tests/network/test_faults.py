"""Whatever fails, the study finishes or says why not, no sum is wrong, and no ledger shows less than left."""

import json
import resource
import signal
import time
from contextlib import closing

import numpy as np
import pytest

from clinmm.privacy.audit import verified
from clinmm_client.decisions import withdraw
from clinmm_server.enrolment import revoke
from clinmm_server.status import cancel, status
from tests.network.deployment import Relay, until

pytestmark = pytest.mark.slow
STEPS = ["count", "advertise", "upload", "evaluate"]
POINTS = [f"{step}:{when}" for step in STEPS for when in ("before", "after")]


def assert_sound(deployment, study):
    assert deployment.end_of(study)["stage"] == "finished"
    notes = {"update": {}, "sum": {}, "received": {}}
    for path in (deployment.folder / "notes").glob("[!t]*"):  # All but the times.
        kind, *key, _ = path.name.split()
        first = notes[kind].setdefault(tuple(key), str(path.readlink()))
        assert first == str(path.readlink()), "one release was made with two values"

    def words(text):
        return np.frombuffer(bytes.fromhex(text), np.uint32)

    for (training, number, survivors), total in notes["sum"].items():
        assert np.array_equal(words(total), sum(words(notes["update"][training, number, site]) for site in survivors))
    results = json.loads((deployment.folder / "run/results.json").read_text())
    assert len(notes["sum"]) >= sum(training["rounds_completed"] for training in results["trainings"]) > 0
    for site, offers in deployment.sites.items():
        ledger = offers.home.ledger
        received = {f"training {training} round {number}" for training, number, who in notes["received"] if who == site}
        assert received <= set(ledger.releases(study))
        assert ledger.spent(study) <= results["privacy"]["spent"][site] <= 8
        assert list(verified(ledger.database))
    return results


@pytest.mark.parametrize("victim", ["server", "c"])
def test_kill_9_at_each_step(deploy, victim):
    deployment = deploy(watched=True)
    deployment.launch("abc", {victim: POINTS[0]})
    study = deployment.submit("training.rounds=12")
    for point in [*POINTS[1:], ""]:
        assert deployment.processes[victim].ended() == -signal.SIGKILL
        deployment.start(victim, point)
    results = assert_sound(deployment, study)
    assert all("histogram" in metrics for metrics in results["held_out"].values())
    # A site that dies before its upload loses its key, and the round. After it, the stored bytes are sent again.
    lost = sum(training["rounds_skipped"] for training in results["trainings"])
    assert lost in ((1, 2, 3) if victim == "c" else (0,))


def test_a_link_that_is_cut_for_longer_than_every_timeout(deploy):
    with closing(Relay()) as link:
        deployment = deploy(watched=True, through=link.to, patience=2)
        deployment.launch("abc")
        study = deployment.submit("training.rounds=60")
        until(lambda: deployment.state(study)["rounds_done"] > 5)
        link.cut.set()
        time.sleep(35)  # Past the silence, the patience, a check-in's deadline, a held pull and gRPC's own 20 s.
        assert {site["state"] for site in status(deployment.home)["sites"].values()} == {"not connected"}
        assert deployment.state(study)["note"].startswith("waiting for")
        link.cut.clear()
        results = assert_sound(deployment, study)
    assert sum(training["rounds_skipped"] for training in results["trainings"]) <= 1


def limit_file_size(process, size):
    """At zero, every write fails as on a full disk."""
    resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_at_a_site_and_then_at_the_coordinator(deploy):
    deployment = deploy(watched=True)
    deployment.launch("abc")
    study, site = deployment.submit("training.rounds=80"), deployment.processes["b"]
    until(lambda: deployment.state(study)["rounds_done"] > 3)
    limit_file_size(site, 0)
    until(lambda: deployment.state(study)["sites"]["b"] == "refused (SITE_FAULT)" and site.said("free disk space"))
    until(lambda: deployment.state(study)["note"] == "waiting for b")
    stalled = deployment.state(study)["rounds_done"]
    limit_file_size(site, resource.RLIM_INFINITY)
    until(lambda: deployment.state(study)["rounds_done"] > stalled + 3)
    limit_file_size(server := deployment.processes["server"], 0)
    assert server.ended() == 1
    assert server.said("free disk space")
    assert not server.said("Traceback")
    deployment.start("server")
    assert_sound(deployment, study)


def test_a_study_goes_on_without_a_site_that_is_away_and_takes_it_back(deploy):
    deployment = deploy(watched=True, patience=1)
    deployment.launch("abcd", {"d": "upload:after"})
    study = deployment.submit("training.rounds=15")
    until(lambda: deployment.state(study)["rounds_done"] == 60)  # Its own evaluation cannot do without it.
    until(lambda: deployment.state(study)["note"] == "waiting for d")
    deployment.start("d")
    results = assert_sound(deployment, study)
    assert [training["rounds_skipped"] for training in results["trainings"]] == [1, 0, 0, 0, 0]
    assert [training["rounds_missed"] for training in results["trainings"]] == [{"d": 14}, {"d": 15}, {"d": 15}, {}, {}]
    assert "d missed 15 rounds" in (deployment.folder / "run/report.html").read_text()


@pytest.mark.parametrize("how", ["withdrew", "was revoked"])
def test_the_rest_go_on_when_a_site_leaves(deploy, how):
    deployment = deploy(watched=True)
    deployment.launch("abcd")
    study, site = deployment.submit("training.rounds=40"), deployment.sites["d"]
    until(lambda: deployment.state(study)["rounds_done"] > 3)
    if how == "withdrew":
        withdraw(site, study)
    else:
        revoke(deployment.home, "d")
        assert deployment.processes["d"].ended() == 77
    released = site.home.ledger.releases(study)
    results = assert_sound(deployment, study)
    assert site.home.ledger.releases(study) == released
    assert (results["sites"]["d"]["left"], results["held_out"]["d"]["auroc"]) == (how, None)
    assert f"d {how} during the study" in (deployment.folder / "run/report.html").read_text()


def test_when_one_of_three_withdraws_the_report_explains_the_folds_that_are_missing(deploy):
    deployment = deploy(watched=True)
    deployment.launch("abc")
    study = deployment.submit("training.rounds=30")
    until(lambda: deployment.state(study)["rounds_done"] > 3)
    withdraw(deployment.sites["c"], study)
    results = assert_sound(deployment, study)
    assert [bool(training["given_up"]) for training in results["trainings"]][1:] == [True, False, False]
    assert "needs 2 of these 2 sites, but c withdrew" in (deployment.folder / "run/report.html").read_text()
    assert (deployment.folder / "run/model").is_dir()


def test_a_study_stops_when_too_few_are_left_and_another_can_be_cancelled(deploy):
    deployment = deploy()
    deployment.launch("abc")
    first, second = (deployment.submit("training.rounds=500", "privacy.epsilon=4", out=out) for out in "xy")
    until(lambda: all(deployment.state(study)["rounds_done"] > 3 for study in (first, second)))
    for site in "ab":
        withdraw(deployment.sites[site], first)
    assert "needs 2 of these 3 sites, but a withdrew; b withdrew" in deployment.end_of(first)["note"]
    assert "These results are partial" in (deployment.folder / "x/report.html").read_text()
    assert not (deployment.folder / "x/model").exists()
    assert deployment.state(second)["stage"] == "running"
    cancel(deployment.home, second[:8])
    ledger = deployment.sites["c"].home.ledger
    until(lambda: ledger.state(second) == "ended" and deployment.processes["server"].said("cancelled"))
    until(lambda: ledger.state(first) == "ended")
    assert 0.6 < deployment.sites["c"].home.account().share_left < 1  # In full, the two would have left 0.6.
    assert not (deployment.folder / "y").exists()


def test_certificates_renew_themselves_and_a_site_joins_with_no_restart(deploy):
    deployment = deploy(certificate_days=50 / 86400)
    deployment.launch("abc")
    first = deployment.sites["a"].home.enrolment.certificate
    time.sleep(55)
    assert deployment.sites["a"].home.enrolment.certificate != first
    deployment.enrol("d")
    deployment.start("d")
    assert deployment.end_of(deployment.submit("training.rounds=5"))["stage"] == "finished"

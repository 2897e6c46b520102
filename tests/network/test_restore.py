"""An IT department's chores: backups, restores, drills and damaged files. One federation goes through them all."""

import json
import shutil
import signal
import subprocess
from contextlib import closing, contextmanager

import pytest

from clinmm.privacy.audit import verified
from clinmm.runtime.service import write_private
from clinmm_client import backup as client_backup
from clinmm_client import home as client_home
from clinmm_client.offers import Offers
from clinmm_client.policy import policy_template
from clinmm_server import backup as server_backup
from clinmm_server import home as server_home
from clinmm_server.status import cancel
from tests.network.deployment import Deployment, run, until
from tests.network.test_faults import assert_sound

pytestmark = pytest.mark.slow
PHASES = [
    "count:before",
    "count:after",
    "advertise:before",
    "advertise:after",
    "upload:before:3",
    "upload:after:3",
    "evaluate:before",
    "evaluate:after",
]


class Rig(Deployment):
    def command(self, name, *arguments, home=None, **options):
        side = "server" if name == "server" else "client"
        return run(f"clinmm-{side}", *arguments, "--home", home or self.folder / name, **options)

    def study(self, rounds, **options):
        """A new study, with the notes and the results of the last one cleared away."""
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        for path in (self.folder / "notes").iterdir():
            path.unlink()
        return self.submit(f"training.rounds={rounds}", **options)

    def back_up(self, name):
        file = self.folder / f"{name}-{len(list(self.folder.glob('*.zip')))}.zip"
        side, homes = (server_backup, server_home) if name == "server" else (client_backup, client_home)
        with closing(homes.Home(self.folder / name, read_only=True)) as home:
            assert not side.backup(home, file)
        return file

    def stop(self, name):
        self.processes[name].popen.terminate()
        assert self.processes[name].ended() == 0

    def has_died(self, name):
        return self.processes[name].ended() == -signal.SIGKILL

    @contextmanager
    def replaced(self, name, *, lost=True):
        """Yield the path of a stopped service's home, which this process has let go of, for the block to fill."""
        (self.home if name == "server" else self.sites[name].home).close()
        if lost:
            shutil.rmtree(self.folder / name)
        yield self.folder / name
        if name == "server":
            self.home = server_home.Home(self.folder / name)
        else:
            self.sites[name] = Offers(client_home.Home(self.folder / name))

    def ledger(self, name):
        return self.sites[name].home.ledger

    def sound_without(self, name, study):
        """The results, of a study in which this site's ledger is no longer the one that released."""
        site = self.sites.pop(name)
        try:
            return assert_sound(self, study)
        finally:
            self.sites[name] = site

    def end(self, study):
        cancel(self.home, study)
        until(lambda: all(self.ledger(name).state(study) not in ("reserved", "approved") for name in self.sites))


@pytest.fixture(scope="module")
def rig(tmp_path_factory, sites):
    with closing(Rig(tmp_path_factory.mktemp("restore"), sites, watched=True)) as made:
        made.launch("abc")
        for name in "abc":
            write_private(made.folder / name / "policy.toml", policy_template().replace("= 10.0", "= 500"))
        yield made


def files_of(home):
    paths = (path for path in home.rglob("*") if path.is_file() and not path.name.endswith("-shm"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def test_the_coordinator_is_restored_after_each_phase_from_a_backup_of_the_phase_before(rig):
    rig.stop("server")
    rig.start("server", PHASES[0])
    study = rig.study(12, approvers="ab")
    earlier = rig.back_up("server")
    rig.approve("c", study)
    for following in [*PHASES[1:], ""]:
        assert rig.has_died("server")
        file, earlier = earlier, rig.back_up("server")
        with rig.replaced("server") as home:
            server_backup.restore(file, home)
        rig.start("server", following)
    results = assert_sound(rig, study)
    assert (rig.folder / "run/model/model.safetensors").exists()
    assert 0 < results["trainings"][0]["rounds_skipped"] < 12
    assert [training["rounds_completed"] for training in results["trainings"][1:3]] == [12, 12]
    assert "restored from a backup" in (rig.folder / "run/report.html").read_text()
    for name in "abc":
        assert results["privacy"]["spent"][name] == pytest.approx(rig.ledger(name).spent(study), abs=1e-6)


def test_a_backup_of_a_running_coordinator_resumes_its_study_and_a_site_frees_the_one_that_it_lacks(rig):
    study = rig.study(40, approvers="ab")
    assert "keep it private" in rig.command("server", "backup", rig.folder / "by the command")
    rig.approve("c", study)
    until(lambda: rig.state(study)["rounds_done"] > 3)
    files = [rig.back_up("server") for _ in range(5)]  # Each must find the checkpoint of its own moment.
    done = rig.state(study)["rounds_done"]
    until(lambda: rig.state(study)["rounds_done"] > done + 5)
    rig.processes["b"].popen.send_signal(signal.SIGSTOP)  # The study waits meanwhile.
    before = rig.sites["a"].home.account().room
    lost = rig.submit(out="lost", approvers="a")
    reserved = before - rig.sites["a"].home.account().room
    assert "Stop it first" in rig.command("server", "restore", files[-1], status=1)
    rig.processes["server"].kill()
    with rig.replaced("server"):
        assert "skip any rounds" in rig.command("server", "restore", files[-1])
    rig.start("server")
    until(lambda: rig.ledger("a").state(lost) == "ended")
    assert 0 < before - rig.sites["a"].home.account().room < reserved / 10  # The count at approval stays spent.
    rig.processes["b"].popen.send_signal(signal.SIGCONT)
    assert sum(training["rounds_skipped"] for training in assert_sound(rig, study)["trainings"]) >= 5
    assert rig.processes["server"].said("lost when the coordinator was restored")


def test_a_damaged_checkpoint_pauses_its_study_alone_until_a_restore_mends_it(rig):
    study = rig.study(30)
    until(lambda: rig.state(study)["rounds_done"] > 3)
    file = rig.back_up("server")
    rig.stop("server")
    for path in (rig.folder / "server").glob("checkpoint-*/*"):
        path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    server = rig.start("server")
    until(lambda: server.said("safetensors is missing or damaged"))
    assert f"Study {study[:8]} is paused" in rig.command("server", "status", status=1)
    other = rig.submit("training.rounds=2", out="other")
    assert rig.end_of(other)["stage"] == "finished"
    for path in (rig.folder / "notes").iterdir():
        path.unlink()
    rig.stop("server")
    with rig.replaced("server", lost=False) as home:
        assert any("is back at round" in note for note in server_backup.restore(file, home))
    rig.start("server")
    assert rig.end_of(study)["stage"] == rig.state(other)["stage"] == "finished"


def test_a_site_is_restored_after_each_phase_and_the_others_reach_a_model(rig):
    """The last two are put back by hand, and so must learn from the coordinator that they are old."""
    cases = [*((phase, False) for phase in PHASES), ("upload:after:3", True), ("evaluate:after", True)]
    rig.stop("c")
    rig.start("c", PHASES[0])
    for (phase, by_hand), (following, _) in zip(cases, [*cases[1:], ("", False)], strict=True):
        study = rig.study(3, approvers="bc")
        file = rig.back_up("c")
        rig.approve("a", study)
        assert rig.has_died("c"), phase
        spent = {row["hash"]: rig.ledger("c").spent(row["hash"]) for row in rig.ledger("c").studies()}
        with rig.replaced("c") as home:
            shutil.unpack_archive(file, home) if by_hand else client_backup.restore(file, home)
        rig.start("c", following)
        results = rig.sound_without("c", study)
        assert (rig.folder / "run/model/model.safetensors").exists()
        assert results["sites"]["c"]["left"] == "was restored from a backup", phase
        ledger = rig.ledger("c")
        assert (list(ledger.releases(study)), ledger.spent(study)) == (["approval"], 8), phase
        assert all(ledger.spent(each) >= epsilon for each, epsilon in spent.items())
        assert list(verified(ledger.database))


def test_a_stopped_site_moves_to_another_machine_and_its_study_goes_on(rig):
    study = rig.study(20)
    until(lambda: rig.ledger("c").count_of_releases(study) > 4)
    rig.stop("c")
    rig.command("c", "backup", file := rig.folder / "moving")
    assert "not a backup of clinmm-server" in rig.command("server", "restore", file, home=rig.folder / "x", status=1)
    with rig.replaced("c"):
        assert "approve it again" in rig.command("c", "restore", file, "--latest")
    rig.approve("c", study)
    rig.start("c")
    assert assert_sound(rig, study)["sites"]["c"]["left"] is None


def test_the_files_that_the_docs_name_are_whole_after_a_stop_and_a_drill_on_them_changes_nothing(rig):
    study = rig.study(200)
    until(lambda: rig.ledger("b").count_of_releases(study) > 3)
    shutil.unpack_archive(rig.back_up("b"), old := rig.folder / "old")
    released = rig.ledger("b").count_of_releases(study)
    until(lambda: rig.ledger("b").count_of_releases(study) > released + 3)
    rig.stop("b")
    rig.stop("server")
    named = {
        "b": ["policy.toml", "opt-out.txt", "ledger.sqlite", "enrolment.json", "signing.key"],
        "server": ["authority.pem", "state.sqlite"],
    }
    for name, files in named.items():
        (rig.folder / f"copy of {name}").mkdir()
        subprocess.run(["cp", *files, rig.folder / f"copy of {name}"], cwd=rig.folder / name, check=True)
    for name, looking, status in (("b", "ledger", 0), ("b", "audit", 0), ("server", "status", 1)):
        own, copied = (
            rig.command(name, looking, "--json", home=rig.folder / home, status=status)
            for home in (name, f"copy of {name}")
        )
        assert own == copied
        assert study in own

    rig.start("server")
    offered = rig.submit(out="offered", approvers="")

    def heard_of_b():
        tables = (("sites", "name"), ("members", "site"), ("charges", "site"))
        return [list(map(tuple, rig.home.database.rows(f"SELECT * FROM {t} WHERE {c} = 'b'"))) for t, c in tables]

    before = files_of(old), heard_of_b()
    assert "old copy" in rig.command("b", "status", home=old, status=1)
    rig.command("b", "check", study[:8], home=old)
    shown = {
        each["hash"]: each for each in json.loads(rig.command("b", "studies", "--json", home=old).split("\n]")[0] + "]")
    }
    assert (shown[offered]["name"], shown[offered]["stance"]) == ("demo", "pending")
    for looking in ("ledger", "audit"):
        rig.command("b", looking, home=old)
    assert (files_of(old), heard_of_b()) == before
    released = rig.ledger("b").count_of_releases(study)
    rig.start("b")
    until(lambda: rig.ledger("b").count_of_releases(study) > released + 3)
    rig.end(study)
    rig.end(offered)


def test_an_emptied_database_is_not_a_new_one(rig):
    for name, file, commands in (
        ("b", "ledger.sqlite", ["ledger", "audit", "run"]),
        ("server", "state.sqlite", ["status", "run"]),
    ):
        shutil.unpack_archive(rig.back_up(name), home := rig.folder / f"emptied {name}")
        (home / file).write_bytes(b"")
        for command in commands:
            assert f"{file} is damaged" in rig.command(name, command, home=home, status=1)
    enrol = ("enrol", rig.invite("d"), "--data", rig.sites["b"].home.enrolment.data)
    assert "is damaged" in rig.command("b", *enrol, home=rig.folder / "emptied b", status=1)


def test_a_policy_that_is_cut_short_holds_the_site_back_and_its_other_files_mend_themselves(rig):
    study, home = rig.study(3, approvers="ab"), rig.folder / "a"
    whole = (home / "policy.toml").read_text()
    rig.stop("a")
    (home / "policy.toml").write_text(whole[: whole.index("# The least number of sites in a sum")])
    for path in (home / "stages.json", home / "studies" / study / "study.json", home / "snapshots/opt-outs-applied"):
        path.write_bytes(b"\xff" * 10)
    rig.start("a")
    rig.approve("c", study)
    until(lambda: rig.state(study)["sites"]["a"] == "refused (POLICY)")
    assert "policy.toml has lost its end" in rig.command("a", "status", status=1)
    assert list(rig.ledger("a").releases(study)) == ["approval"]
    shutil.copy(home / "accepted/policy.toml", home)
    assert_sound(rig, study)
    assert not any(process.said("Traceback") for process in rig.processes.values())


def test_a_study_goes_on_under_a_new_authority_once_the_sites_have_enrolled_again(rig):
    study = rig.study(3, approvers="ab")
    rig.stop("server")
    (rig.folder / "server/authority.pem").unlink()
    assert "authority.pem is missing" in rig.command("server", "invite", "d", "--out", rig.folder / "d", status=1)
    rig.home = server_home.Home.create(rig.home.path, rig.home.address, rig.home.listen)
    rig.start("server")
    for name in "abc":
        rig.enrol(name)
    rig.approve("c", study)
    assert_sound(rig, study)

"""A study whose coordinator and sites are real processes, which enrol and talk over mutual TLS on loopback."""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from clinmm.data.site import Cohort
from clinmm.methods.method import Weights
from clinmm.planning.plan import Plan
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.toml_writer import toml_text
from clinmm.simulate.stages import Report, report_round
from clinmm_client import home as client
from clinmm_client.approval import approve
from clinmm_client.enrol import enrol
from clinmm_client.export import OWN, final_model, keep_own_results, scored_weights
from clinmm_client.offers import Offers
from clinmm_server import home as server
from clinmm_server.enrolment import invite
from clinmm_server.status import status
from clinmm_server.submission import submit

# A researcher's own machine holds every site, so no site has anything to refuse.
_POLICY = {
    "lifetime_epsilon": 100,
    "lifetime_delta": 0.1,
    "require_dp": False,
    "min_sites": 1,
    "min_sites_without_dp": 1,
    "allow_shared_noise": True,
    "min_colluders": 1,
    "allow_drafted": True,
}


class _Processes:
    def __init__(self, seed: int | None) -> None:
        self._seed, self._running = seed, dict[Path, subprocess.Popen[bytes]]()

    def start(self, side: str, home: Path) -> None:
        command = [sys.executable, "-P", "-m", "clinmm.simulate.worker", side, str(home), str(self._seed)]
        with (home / "output.txt").open("wb") as output:
            # In a session of their own, they are spared the terminal's Ctrl-C and stopped in order.
            self._running[home] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            for home, process in self._running.items():
                output = (home / "output.txt").read_text(errors="replace").splitlines()
                if process.poll() is not None or any(" ERROR " in line for line in output):
                    raise ClinmmError("\n".join([f"The process of {home.name} failed. Its last lines:", *output[-8:]]))
            time.sleep(0.2)

    def close(self) -> None:
        for process in self._running.values():
            with process:
                process.kill()
        self._running.clear()


def run_on_loopback(
    plan: Plan, cohorts: Mapping[str, Cohort], folder: Path, seed: int | None, report: Report, start: Path | None = None
) -> dict[str, Weights]:
    """Returns the model that each site scored."""
    report("Enrolling the sites", 0, 0)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        home = stack.enter_context(closing(server.Home.create(scratch / "coordinator", f"127.0.0.1:{_free_port()}")))
        processes = stack.enter_context(closing(_Processes(seed)))
        for site in plan.sites:
            invite(home, site, scratch / "invitations" / site)
        processes.start("server", home.path)
        processes.wait_until(lambda: "Listening" in (home.path / "output.txt").read_text(errors="replace"))
        sites, policy = {}, _POLICY | {"allowed_own_encoders": [plan.study.model.name]}
        for site in plan.sites:
            own = enrol(scratch / "sites" / site, scratch / "invitations" / site, cohorts[site].folder.path, proxy="")
            sites[site] = Offers(stack.enter_context(closing(own)))
            (own.path / client.POLICY).write_text(toml_text(policy), encoding="utf-8")
        study = submit(home, plan.study, scratch / "run", start=start).hash
        for offers in sites.values():
            offers.refresh()
            approve(offers, study, anyway=True)  # The simulation has checked the data exactly.
            processes.start("client", offers.home.path)

        def has_ended() -> bool:
            (state,) = status(home)["studies"]
            report_round(report, plan, state["rounds_done"])
            if state["stage"] == "stopped":
                raise ClinmmError(state["note"])
            return state["stage"] == "finished"

        processes.wait_until(has_ended)
        for offers in sites.values():
            offers.refresh()
            keep_own_results(offers, study, final_model(offers, study) if plan.trainings else None)
        processes.close()
        scored = {site: scored_weights(offers.home, study) for site, offers in sites.items()}
        for site, offers in sites.items():
            offers.home.close()
            (folder / "sites" / site).mkdir(parents=True)
            for path in (offers.home.path / client.LEDGER, *(offers.home.folder(study) / OWN).iterdir()):
                shutil.move(path, folder / "sites" / site)
        for path in (scratch / "run").iterdir():
            shutil.move(path, folder)
    return scored


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]

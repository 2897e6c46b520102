"""Rounds over mutual TLS on loopback, with a real process for the coordinator and for each site.

python benchmarks/network.py [rounds] [sites] [memory]
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil
from measure import clinmm, header, row, run_parts
from peers.hosting import free_port

from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.models.network import Network
from clinmm.study.file import load_study
from clinmm.study.schema import Synthetic
from clinmm_client.approval import approve
from clinmm_client.enrol import enrol
from clinmm_client.offers import Offers
from clinmm_server.enrolment import invite
from clinmm_server.home import Home
from clinmm_server.submission import submit

# The real commands, but for the model: a vector of weights whose gradient takes no time.
STAND_IN = """
import sys, numpy as np
side, weights = sys.argv.pop(1), int(sys.argv.pop(1))
if side == "server":
    from clinmm.methods.dp_sgd.method import Method
    from clinmm_server import coordinator
    Method.model = lambda self, state: state["weights"]
    coordinator.starting_weights = lambda *ignored: np.zeros(weights, np.float32)
else:
    from clinmm.privacy.gate import Gate
    from clinmm.transport.protocol import Summary
    from clinmm_client.participant import Participant
    original, update = Participant.load, np.random.default_rng().normal(0, 1e-3, weights)
    def load(self, *given):
        original(self, *given)
        self.size = len(update)
    def evaluate(self, weights):
        return Summary(releases={name: [0.0] * each.size for name, each in self.plan.evaluations_at(self.site).items()})
    Participant.load, Participant._evaluate, Gate._descend = load, evaluate, lambda *ignored: update
__import__(f"clinmm_{side}.cli", fromlist=["main"]).main()
"""


@contextmanager
def federation(scratch: Path, settings: list[str], stand_in: int = 0) -> Iterator[tuple[Callable[[], int], int]]:
    """Starts a study at three sites. Yields the count of rounds done, and the coordinator's process.

    With `stand_in`, the model is a vector of so many weights.
    """

    def start(side: str, home: Path) -> subprocess.Popen[bytes]:
        real = [str(Path(sys.executable).with_name(f"clinmm-{side}"))]
        command = [sys.executable, "-c", STAND_IN, side, str(stand_in)] if stand_in else real
        process = stack.enter_context(subprocess.Popen([*command, "run", "--home", home], stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
        return process

    with tempfile.TemporaryDirectory(dir=scratch) as name, ExitStack() as stack:
        folder = Path(name)
        write_synthetic_sites(folder / "data", Synthetic(sites=3, patients=100))
        home = Home.create(folder / "server", f"127.0.0.1:{free_port()}")
        server = start("server", home.path)
        while not any(link.status == "LISTEN" for link in psutil.Process(server.pid).net_connections()):
            time.sleep(0.2)
        sites = []
        for site in find_sites(folder / "data"):
            invite(home, site.name, folder / "invitation", overwrite=True)
            sites.append(Offers(enrol(folder / site.name, folder / "invitation", site.path, proxy="")))
            (folder / site.name / "policy.toml").write_text("min_sites = 1")
        study = submit(home, load_study("demo", settings), folder / "run").hash
        for offers in sites:
            offers.refresh()
            approve(offers, study, anyway=True)
            start("client", offers.home.path)

        def done() -> int:
            stage, note, rounds = home.database.rows("SELECT stage, note, done FROM studies LEFT JOIN progress")[0]
            return sys.exit(note) if stage == "stopped" else rounds or 0

        yield done, server.pid


def seconds_a_round(done: Callable[[], int], first: int, last: int) -> list[float]:
    times = []
    for number in range(first, last + 1):
        while done() < number:
            time.sleep(0.002)
        times.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def rounds(scratch: Path) -> None:
    header("Seconds a secure round with a DP step, 3 sites", "weights", "median", "slowest")
    settings = ["model.name=mstgca", "model.size=paper", "training.sampling_rate=0.05", "training.rounds=24"]
    settings.append("training.final_rounds=24")
    with federation(scratch, settings) as (done, _):
        times = seconds_a_round(done, 3 * 24 + 2, 4 * 24 - 1)  # The final training is the one with all three.
    row(f"{len(Network(load_study('demo', settings)).weights()):,}", f"{median(times):.3f}", f"{max(times):.3f}")


def memory(scratch: Path) -> None:
    header("The coordinator's memory, in a secure study of compact K-STAMM", "round", "resident MB")
    with federation(scratch, ["training.rounds=290"]) as (done, server):
        for number in range(100, 1101, 200):
            while done() < number:
                time.sleep(0.1)
            row(number, f"{psutil.Process(server).memory_info().rss / 1e6:.1f}")


def many_sites(scratch: Path) -> None:
    settings = ("synthetic.sites=20", "synthetic.patients=200", "training.rounds=3", "model.name=logistic")
    cost = clinmm("simulate", "--network", "--out", scratch / "run", *(f"--set={setting}" for setting in settings))
    print(f"\n20 sites, 7 trainings of 3 rounds, from enrolment to report: {cost.seconds:.0f} s")


if __name__ == "__main__":
    run_parts(__doc__, {"rounds": rounds, "sites": many_sites, "memory": memory})

"""The real `run` commands, which also write down updates, sums and times, and die by SIGKILL at a chosen step.

python -m tests.network.watched SIDE FOLDER NAME STEP:WHEN[:TIMES] ARGUMENTS...
"""

import os
import sys
import time
from collections import Counter
from pathlib import Path

side, folder, name, die_at = sys.argv[1:5]
reached = Counter()
notes = Path(folder, "notes")
notes.mkdir(exist_ok=True)
sys.argv[1:] = sys.argv[5:]
os.environ["GRPC_VERBOSITY"] = "INFO" if side == "server" else "NONE"


def reach(point):
    reached[point] += 1
    if die_at in (point, f"{point}:{reached[point]}"):
        os.kill(os.getpid(), 9)


def note(file, content):
    """As the target of a link, which can be written under a limit on file size. A long one is cut."""
    (notes / f"{file} {os.urandom(4).hex()}").symlink_to(content[:4000] or "-")


def watch_client():
    from clinmm.privacy.masking import Masks
    from clinmm_client.cli import main
    from clinmm_client.participant import Participant
    from clinmm_client.workload import Workload

    answer, mask, load, current = Participant.answer, Masks.apply, Workload._load, []

    def watched_answer(self, step, weights):
        current[:] = [step]
        reach(f"{step.step}:before")
        start = time.monotonic()
        result = answer(self, step, weights)
        if step.step == "upload":
            note(f"took {name} {self.plan.query_of(step.round).name}", str(time.monotonic() - start))
        reach(f"{step.step}:after")
        return result

    def watched_mask(self, vector, *rest):
        note(f"update {current[0].training} {current[0].round} {name}", vector.tobytes().hex())
        return mask(self, vector, *rest)

    def watched_load(self, *arguments):
        start = time.monotonic()
        participant = load(self, *arguments)
        note(f"took {name} loading", str(time.monotonic() - start))
        return participant

    Participant.answer, Masks.apply, Workload._load = watched_answer, watched_mask, watched_load
    main()


def watch_server():
    from clinmm_server import rounds
    from clinmm_server.cli import main
    from clinmm_server.exchange import Sites

    exchange, add_up, take_sum, totals = Sites.exchange, rounds.modular_sum, rounds.Rounds.sum, []

    def watched_exchange(self, sites, step, weights):
        reach(f"{step.step}:before")
        answers = exchange(self, sites, step, weights)
        for site, (_, vector) in answers.items():
            if vector is not None:
                note(f"received {step.training} {step.round} {site}", vector.tobytes().hex())
        reach(f"{step.step}:after")
        return answers

    def watched_sum(self, number, *rest):
        if summed := take_sum(self, number, *rest):
            note(f"sum {self._index} {number} {''.join(summed.sites)}", totals.pop().tobytes().hex())
        return summed

    rounds.modular_sum = lambda uploads: totals.append(add_up(uploads)) or totals[-1]
    Sites.exchange, rounds.Rounds.sum = watched_exchange, watched_sum
    main()


(watch_server if side == "server" else watch_client)()

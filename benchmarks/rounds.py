"""A round at 3 sites on loopback, with nothing to train: clinmm's, tuned FLARE's, and that of Flower's SecAgg+.

python benchmarks/rounds.py [plain] [secure] [flare] [flower] [--weights N]... [--peers FOLDER]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

from measure import header, row
from network import federation, seconds_a_round
from peers.deployments import on_flare, on_flower
from peers.hosting import DEFAULT_CACHE

SITES = 3
WARM_UP = 2
RATIOS = [("secure", "flower"), ("plain", "flare"), ("secure", "flare")]
TITLES = {
    "plain": "clinmm, plain",
    "secure": "clinmm, secure",
    "flare": "FLARE, tuned, plain",
    "flower": "Flower, SecAgg+",
}


def rounds_for(weights: int) -> int:
    return WARM_UP + (21 if weights <= 2_000_000 else 7)


def ours(secure: bool) -> Callable[[Path, Path, int], list[float]]:
    def timed(scratch: Path, cache: Path, weights: int) -> list[float]:
        rounds = rounds_for(weights)
        settings = [f"aggregation.secure={str(secure).lower()}", "training.strategy=fedavg", "evaluation.folds=2"]
        settings += [f"training.rounds={rounds}", f"training.final_rounds={rounds}"]
        with federation(scratch, settings, weights) as (done, _):
            return seconds_a_round(done, 2 * rounds + WARM_UP, 3 * rounds)  # The final training has all three sites.

    return timed


def checked(result: dict) -> list[float]:
    if abs(result["moved"] - 1) > 0.05:
        sys.exit(f"The peer's model moved {result['moved']:.2f} times as far as its sites' updates say.")
    return [later - earlier for earlier, later in pairwise(result["times"])]


def flare(scratch: Path, cache: Path, weights: int) -> list[float]:
    config = {"weights": weights, "rounds": rounds_for(weights)}
    return checked(on_flare(cache, scratch / "flare", SITES, config))[WARM_UP:]


def flower(scratch: Path, cache: Path, weights: int) -> list[float]:
    """It starts a process for each message, so nothing warms up."""
    return checked(on_flower(cache, scratch / "flower", "flower_secagg", SITES, {"weights": weights, "rounds": 1}))


if __name__ == "__main__":
    parts = {"plain": ours(secure=False), "secure": ours(secure=True), "flare": flare, "flower": flower}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--weights", action="append", type=int)
    parser.add_argument("--peers", type=Path, default=DEFAULT_CACHE, help="where the peers are installed")
    given = parser.parse_args()
    sizes, medians = given.weights or [1_000_000, 12_800_000], {}
    header("Seconds a round", "round", "weights", "rounds timed", "median", "slowest")
    for weights in sizes:
        for part in given.parts:
            with tempfile.TemporaryDirectory() as scratch:
                times = parts[part](Path(scratch), given.peers, weights)
            medians[part, weights] = median(times)
            row(TITLES[part], f"{weights:,}", len(times), f"{median(times):.3f}", f"{max(times):.3f}")
    header("Times faster", "round", "against", *(f"{weights:,} weights" for weights in sizes))
    for own, peer in RATIOS:
        if {own, peer} <= set(given.parts):
            row(TITLES[own], TITLES[peer], *(f"{medians[peer, n] / medians[own, n]:.1f}" for n in sizes))

"""An empirical lower bound on epsilon, from one simulated study with planted canaries (Steinke et al., 2023).

python benchmarks/audit.py [honest] [faulty]

Each canary is a patient with a feature that nobody else has, and joins a site on the toss of a coin. The auditor is a
coordinator who sees that site's uploads unmasked, and guesses each coin from the updates to that feature's weight.
"""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
from measure import header, row, run_parts
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from clinmm.data.store import EVENTS, write_sites
from clinmm.models.network import Network
from clinmm.privacy import clipping
from clinmm.privacy.noise import PrivateOptimizer
from clinmm.simulate import simulate
from clinmm.study.schema import Study
from clinmm_client.participant import Participant

DOUBT = 0.05
GUESSED_SHARES = (0.1, 0.3, 1.0)
"""Of the canaries, the clearest first. They are fixed in advance, and share the doubt."""
_START = datetime(2020, 1, 1)


def _without_noise(optimizer: PrivateOptimizer) -> None:
    for parameter in optimizer.params:
        parameter.grad = parameter.summed_grad.clone()


FAULTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "none": nullcontext,
    "no noise": lambda: patch.object(PrivateOptimizer, "add_noise", _without_noise),
    "no clipping": lambda: patch.object(clipping, "_factor", lambda norms, _: torch.ones_like(norms)),
}


def lower_bound(canaries: int, guesses: int, right: int, delta: float, doubt: float) -> float:
    """The largest epsilon that so many right guesses rule out, by the paper's corollary 5.4."""

    def excess(epsilon: float) -> float:
        chance, fewer = expit(epsilon), np.arange(1, right + 1)
        slack = (binom.pmf(right - fewer, guesses, chance).cumsum() / fewer).max(initial=0)
        return float(binom.sf(right - 1, guesses, chance) + 2 * canaries * delta * slack - doubt)

    return float(brentq(excess, 0, 30)) if excess(0) < 0 else 0.0


def audit(model: str, epsilon: float, fault: str = "none", canaries: int = 1000, seed: int = 0) -> tuple[float, float]:
    """The lower bound, and the share of all the coins that were guessed right."""
    study, coins = _study(model, epsilon, canaries), np.random.default_rng(seed).random(canaries) < 0.5
    uploads, answer = [], Participant.answer

    def watched(participant: Participant, step: Any, weights: Any) -> Any:
        reply, words = answer(participant, step, weights)
        if participant.site == "watched" and words is not None and step.round < study.training.rounds:
            uploads.append(words.view(np.int32)[own].astype(float))
        return reply, words

    own = _weights_of_canaries(study, canaries)
    with tempfile.TemporaryDirectory() as scratch, FAULTS[fault](), patch.object(Participant, "answer", watched):
        sites = Path(scratch, "sites")
        write_sites(sites, [("watched", _events(np.flatnonzero(coins))), ("other", _events([]))], "synthetic", "audit")
        simulate(study, sites, Path(scratch, "run"), seed=seed)
    ranked = coins[np.argsort(sum(upload / (upload.std() or 1) for upload in uploads))]

    def right(each_end: int) -> int:
        return int((~ranked[:each_end]).sum() + ranked[-each_end:].sum())

    ends, doubt = [round(share * canaries / 2) for share in GUESSED_SHARES], DOUBT / len(GUESSED_SHARES)
    bound = max(lower_bound(canaries, 2 * each, right(each), study.privacy.delta, doubt) for each in ends)
    return bound, right(ends[-1]) / canaries


def _study(model: str, epsilon: float, canaries: int) -> Study:
    """With a small clip, every canary's gradient has the whole clip norm. Small steps keep it so."""
    number = {"modality": "static", "range": [0, 9], "centre": 0, "scale": 1}
    features = {f"c{each:05}": {"codes": [f"C{each}"], **number} for each in range(canaries)}
    settings = {
        "name": "audit",
        "task": {"index": "IN", "observe": "1h", "outcome": "BAD", "horizon": "1d", "data_until": "2021-01-01"},
        "features": features,
        "model": {"name": model, "steps": 1},
        "privacy": {"epsilon": epsilon, "clip": 0.01},
        "training": {"server_learning_rate": 1e-4},
        "aggregation": {"secure": False},
        "evaluation": {"characteristics": False},
    }
    return Study.model_validate(settings)


def _weights_of_canaries(study: Study, canaries: int) -> NDArray[np.int64]:
    """The head's last columns read the static features, and its bias follows."""
    return np.arange(-canaries - 1, -1) + len(Network(study).weights())


def _events(canaries: Any) -> pl.DataFrame:
    """The canaries, who all have the outcome, and a hundred other patients, of whom a tenth do."""
    patients = [(int(each), f"C{each}", 4.0, True) for each in canaries]
    patients += [(100_000 + each, "C0", 0.0, each % 10 == 0) for each in range(100)]
    rows = []
    for patient, code, value, has_outcome in patients:
        rows += [(patient, _START, "IN", None), (patient, _START, code, value)]
        rows += [(patient, _START + timedelta(hours=2), "BAD", None)] * has_outcome
    return pl.DataFrame([(*each, None, None) for each in rows], EVENTS, orient="row")


def _table(cases: list[tuple[str, float, str]]) -> None:
    header("Audit", "model", "fault", "claimed epsilon", "coins guessed right", "lower bound")
    for model, epsilon, fault in cases:
        bound, right = audit(model, epsilon, fault)
        row(f"`{model}`", fault, f"{epsilon:g}", f"{right:.1%}", f"{bound:.2f}")


if __name__ == "__main__":
    honest = [(model, epsilon, "none") for model in ("logistic", "kstamm") for epsilon in (1, 3, 8)]
    faulty = [(model, 3.0, fault) for model in ("logistic", "kstamm") for fault in list(FAULTS)[1:]]
    run_parts(__doc__, {"honest": lambda _: _table(honest), "faulty": lambda _: _table(faulty)})

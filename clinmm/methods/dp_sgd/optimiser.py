"""How the coordinator turns summed updates into a model. It sees only released values, so it costs no privacy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clinmm.methods.dp_sgd.config import Config
from clinmm.methods.method import State

MOMENTUM = 0.8
VARIANCE_DECAY = 0.99
TAU = 3e-3
"""Gradients smaller than this are not scaled up, so that a rare feature does not move as fast as a common one."""
AVERAGED_SHARE = 0.4
"""The model is the mean of the weights over this last share of the rounds, which averages noise away."""


class Steps(NamedTuple):
    """How FedAdam moves the weights. Each entry is one number for all of them, or one for each."""

    pace: NDArray[np.float32] | float = 1.0
    """A factor on the step size."""
    tau: NDArray[np.float32] | float = TAU
    threshold: NDArray[np.float32] | float = 0.0
    """The share of a full step by which a weight is pulled to zero."""


_PLAIN = Steps()


class Lasso(NamedTuple):
    """An L1 penalty on some weights."""

    where: NDArray[np.int64]
    strength: NDArray[np.float64] | float
    centre: NDArray[np.float32]
    """What they are pulled to: their starting values."""
    alike: NDArray[np.int64] = np.arange(0)
    """The places in `where` of weights that may all move together with no penalty."""


def take_step(
    state: State, change: NDArray[np.float64], round: int, config: Config, lasso: Lasso, steps: Steps = _PLAIN
) -> None:
    """FedAvg and FedProx add the mean update. FedAdam (Reddi et al., 2021) takes it as a gradient.

    A vector joins the state only when it is first needed, since writing the checkpoint is much of a round's time.
    """

    def vector(name: str) -> NDArray[np.float32]:
        if name not in state:
            state[name] = np.zeros_like(state["weights"])
        return state[name]

    def counted(name: str) -> int:
        state[name] = state.get(name, np.zeros(1, np.int64)) + 1
        return int(state[name][0])

    move = change.astype(np.float32)
    rate = config.learning_rate * (config.local_steps or 1)
    pull = rate * lasso.strength
    if config.strategy == "fedadam":
        mean, variance, taken = vector("mean"), vector("variance"), counted("steps")
        move /= rate
        mean += (1 - MOMENTUM) * (move - mean)
        variance += (1 - VARIANCE_DECAY) * (move * move - variance)
        size = config.server_learning_rate * steps.pace / (np.sqrt(variance / (1 - VARIANCE_DECAY**taken)) + steps.tau)
        move = mean * size / (1 - MOMENTUM**taken)
        pull = lasso.strength * size[lasso.where]
    weights = state["weights"] = np.add(state["weights"], move, out=move)
    if config.strategy == "fedadam" and np.any(steps.threshold):
        shrink = config.server_learning_rate * steps.pace * steps.threshold
        weights -= weights.clip(-shrink, shrink)
    moved = weights[lasso.where] - lasso.centre
    if len(lasso.alike):
        moved[lasso.alike] -= moved[lasso.alike].mean()
    weights[lasso.where] -= moved.clip(-pull, pull)
    if round >= (1 - AVERAGED_SHARE) * config.rounds:
        average = vector("average")
        average += (weights - average) / counted("averaged")

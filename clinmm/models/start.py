"""The weights with which a training begins: random, or those of a saved model. Nothing in them comes from the study."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from clinmm.models.network import Network
from clinmm.models.saved import SavedModel
from clinmm.runtime.errors import ClinmmError
from clinmm.study.features import READING_KEYS
from clinmm.study.schema import Study
from clinmm.study.task import COUNTING_KEYS


def starting_weights(study: Study, rates: Any, seed: int, start: SavedModel | None = None) -> NDArray[np.float32]:
    """Random weights that predict these rates for everyone, but for the parts that `start` gives."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**32)
        network = Network(study)
    nn.init.zeros_(network.head.linear.weight)
    network.head.start_from(rates)
    if start:
        network.encoder.load_state_dict(start.network.encoder.state_dict())
        if _has_same_outputs(study, start.study):
            own = {f"head.{name}": network.head.get_parameter(name) for name in network.head.from_counts}
            network.load_state_dict(start.network.state_dict() | own)
    return network.weights().numpy()


def with_start(study: Study, start: SavedModel | None, sites: Collection[str]) -> Study:
    """The study with the hash of the model that it starts from, which must fit it and be a stranger to its sites."""
    pinned = study.training.start
    if pinned and (start is None or start.hash != pinned):
        raise ClinmmError(
            f"Study {study.name!r} starts from the model with the hash {pinned[:8]}. "
            "Give that model's folder with --start-from, or remove training.start."
        )
    if start is None:
        return study
    if seen := sorted(set(start.seen_at) & set(sites)):
        raise ClinmmError(
            f"The starting model holds data from {', '.join(seen)}, so no fold could hold that site out. "
            "Start from a model of other sites, or of open data."
        )
    if differ := [key for key, own in _shape(study).items() if own != _shape(start.study)[key]]:
        raise ClinmmError(
            f"The starting model and the study differ in {', '.join(differ)}. "
            "Pretrain with the study's own, or change the study to match the model's study.toml."
        )
    return study.model_copy(update={"training": study.training.model_copy(update={"start": start.hash})})


def _shape(study: Study) -> dict[str, Any]:
    """All that gives the encoder's weights their meaning."""
    study = study.of_model()
    model = {f"model.{key}": value for key, value in study.model if key not in ("dropout", "graph")}
    inputs = {key: getattr(study, key) for key in ("notes", "images", "knowledge")}
    inputs["features"] = {name: each.model_dump(exclude=set(READING_KEYS)) for name, each in study.features.items()}
    return model | inputs | {"task.visits": study.task.visit_history}


def _has_same_outputs(study: Study, other: Study) -> bool:
    """Whether the heads mean the same. The outcome may differ: one bad outcome is a fair first guess for another."""
    when = {"labels", "index", "every", "until", "observe", "outcome", "horizon", "discharge", *COUNTING_KEYS}
    return study.task.model_dump(exclude=when) == other.task.model_dump(exclude=when)

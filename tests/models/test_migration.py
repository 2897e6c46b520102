"""Weights of an earlier format open, and keep the hash by which studies and recalibrations name them."""

import hashlib
import json

import numpy as np
import pytest
import safetensors.torch
import torch

from clinmm.models.migration import added_weights, migrated_vector
from clinmm.models.random_inputs import random_network
from clinmm.models.saved import MANIFEST, WEIGHTS, load_model, model_hash, weights_hash, write_model
from clinmm.runtime.errors import ClinmmError
from tests.support import MODELS, study


@pytest.mark.parametrize("model", [name for name in MODELS if name != "logistic"])
def test_a_model_without_the_added_weights_opens_under_its_own_hash(tmp_path, model):
    network = random_network(chosen := study(*MODELS[model]))
    weights, added = network.weights().numpy(), added_weights(network)
    write_model(tmp_path, chosen, weights, {"synthetic": True, "trained_at": ["a"]}, [])
    network.set_weights(torch.tensor(weights * ~added))
    earlier = safetensors.torch.save({name: each.clone() for name, each in network.state_dict().items() if each.any()})
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    manifest["sha256"][WEIGHTS] = hashlib.sha256(earlier).hexdigest()
    (tmp_path / WEIGHTS).write_bytes(earlier)
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ClinmmError, match="cut short or altered"):
        load_model(tmp_path)

    (tmp_path / MANIFEST).write_text(json.dumps(manifest | {"format": 1}))
    saved = load_model(tmp_path)
    assert saved.hash == weights_hash(weights[~added]) != model_hash(network, weights)
    assert np.array_equal(saved.network.weights(), migrated_vector(network, weights[~added]))
    assert migrated_vector(network, weights) is weights

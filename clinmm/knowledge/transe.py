"""TransE (Bordes et al., 2013), trained so that every machine arrives at the same bytes.

Machines round sums differently. In float64, under plain SGD, those differences stay many orders of magnitude below
the step of the 8-bit result. Random numbers come from PCG64's raw stream, which no version of NumPy changes.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch_geometric.nn import TransE

from clinmm.study.pretrained import CONCEPT_WIDTH

_EPOCHS = 7
_LEAST_STEPS = 200
_BATCH = 1024
_MARGIN = 1.0
_LEARNING_RATE = 0.5


def train(triples: NDArray[np.int64], concepts: int, progress: Callable[[int, int], None]) -> NDArray[np.int8]:
    """The embeddings [concepts, CONCEPT_WIDTH] for rows of head, relation and tail. Only their directions matter."""
    # The steps are small. On a busy machine, threads that wait for each other take far longer.
    torch.set_num_threads(1)
    bits = np.random.PCG64(0)

    def random_integers(below: int, *shape: int) -> torch.Tensor:
        return torch.from_numpy((bits.random_raw(shape) % np.uint64(below)).astype(np.int64))

    relations = int(triples[:, 1].max()) + 1
    with torch.random.fork_rng(devices=[]):
        model = TransE(concepts, relations, CONCEPT_WIDTH, _MARGIN, p_norm=2.0, sparse=True).double()
    nodes = model.node_emb.weight.data
    nodes.copy_(F.normalize(random_integers(2001, concepts, CONCEPT_WIDTH).double() - 1000))
    model.rel_emb.weight.data.zero_()
    facts = torch.from_numpy(triples)
    steps = max(_LEAST_STEPS, _EPOCHS * math.ceil(len(facts) / _BATCH))
    size = min(_BATCH, len(facts))
    for step in range(steps):
        head, relation, tail = facts[random_integers(len(facts), size)].T
        other = random_integers(concepts, size)
        replaces_head = torch.arange(size) % 2 == step % 2
        true = model(head, relation, tail)
        false = model(other.where(replaces_head, head), relation, tail.where(replaces_head, other))
        F.relu(_MARGIN - true + false).sum().backward()
        rate = _LEARNING_RATE * (1 - step / steps)
        nodes.add_(model.node_emb.weight.grad, alpha=-rate)
        model.rel_emb.weight.data.add_(model.rel_emb.weight.grad, alpha=-rate / size)
        model.zero_grad()
        progress(step + 1, steps)
    return (127 * nodes / nodes.abs().amax(1, keepdim=True)).round().to(torch.int8).numpy()

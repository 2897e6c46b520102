"""A study on Flower and Opacus, put together as Flower's Opacus example is: a new `PrivacyEngine` for each message.

Each site is held out in turn, and then all train. In place of Ray, a warm process on each core runs the ClientApp.
"""

import json
import math
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import safetensors.torch
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam
from opacus import PrivacyEngine
from peers.stock_opacus import Losses
from torch.utils.data import DataLoader, TensorDataset

from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.study.schema import Study
from clinmm.transport.local_grid import LocalGrid

FIRST_NODE = 100

warnings.simplefilter("ignore")
client, server = ClientApp(), ServerApp()


@cache
def study_in(folder: str) -> Study:
    return Study.model_validate_json(Path(folder, "study.json").read_text())


@cache
def cohort_in(folder: str, site: int) -> tuple[Inputs, torch.Tensor]:
    tensors = safetensors.torch.load_file(Path(folder, f"{site}.safetensors"))
    labels = tensors.pop("labels")
    return Inputs(**tensors), labels


def model_of(message: Message, context: Context) -> Losses:
    folder = context.run_config["folder"]
    model = Losses(Network(study_in(folder)), *cohort_in(folder, context.node_config["partition-id"]))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


@client.train()
def train(message: Message, context: Context) -> Message:
    study, model, engine = study_in(context.run_config["folder"]), model_of(message, context), PrivacyEngine()
    patients = len(model.labels)
    private, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), study.training.learning_rate),
        data_loader=DataLoader(
            TensorDataset(torch.arange(patients)), math.ceil(study.training.sampling_rate * patients)
        ),
        noise_multiplier=context.run_config["sigma"],
        max_grad_norm=study.privacy.clip,
    )
    for _ in range(study.training.local_steps):
        optimizer.zero_grad()
        private(*next(iter(loader))).mean().backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": patients})
    if context.run_config["accounts"]:
        metrics["epsilon"] = float(engine.get_epsilon(study.privacy.delta))
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model = model_of(message, context)
    with torch.no_grad():
        scores = model.network(model.inputs)
    auroc = (scores[model.labels == 1, None] > scores[model.labels == 0]).float().mean().item()
    return Message(RecordDict({"metrics": MetricRecord({"auroc": auroc})}), reply_to=message)


class WithoutOne(FedAdam):
    held_out = None

    def configure_train(self, *given):
        return [each for each in super().configure_train(*given) if each.metadata.dst_node_id != self.held_out]


@server.main()
def main(grid, context):
    config, aurocs = context.run_config, []
    study = study_in(config["folder"])
    for held_out in (*grid.get_node_ids(), None):
        network = Network(study)
        torch.nn.init.zeros_(network.head.linear.weight)
        network.head.start_from(0.1)
        strategy = WithoutOne(fraction_evaluate=0.0, eta=study.training.server_learning_rate)
        strategy.held_out = held_out
        start = ArrayRecord(Losses(network).state_dict())
        arrays = strategy.start(grid, start, study.training.rounds).arrays
        if held_out:
            (reply,) = grid.send_and_receive([Message(RecordDict({"arrays": arrays}), held_out, "evaluate")])
            aurocs.append(reply.content["metrics"]["auroc"])
    Path(config["out"]).write_text(json.dumps(aurocs))


def answer(config: dict, message: Message, context: Context) -> Message:
    site = {"partition-id": context.node_id - FIRST_NODE}
    return client(message, Context(context.run_id, context.node_id, site, RecordDict(), config))


if __name__ == "__main__":
    config = json.loads(sys.argv[1])
    torch.set_num_threads(1)

    def on_a_worker(message: Message, context: Context) -> Message:
        return workers.submit(answer, config, message, context).result()

    grid = LocalGrid({FIRST_NODE + site: on_a_worker for site in range(config["sites"])})
    with grid, ProcessPoolExecutor(min(os.cpu_count(), config["sites"]), get_context("fork")) as workers:
        workers.submit(int).result()  # They are forked before any thread starts.
        server(grid, Context(1, 1, {}, RecordDict(), config))

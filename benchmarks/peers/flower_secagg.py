"""FedAvg under Flower's SecAgg+ with nothing to train, laid out as Flower's example of secure aggregation is."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp

STEP = 1e-3
SITES = 3


class FixedUpdate(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + np.float32(STEP)], 1000, {}


client = ClientApp(client_fn=lambda context: FixedUpdate().to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def main(grid, context):
    config, times, means = context.run_config, [], []

    def after_a_round(number, parameters, _):
        times.append(time.perf_counter())
        means.append(float(parameters[0].mean()))

    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        evaluate_fn=after_a_round,
        initial_parameters=ndarrays_to_parameters([np.zeros(config["weights"], np.float32)]),
    )
    legacy = LegacyContext(context, ServerConfig(num_rounds=config["rounds"]), strategy)
    DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=SITES, reconstruction_threshold=2))(grid, legacy)
    draft = Path(f"{config['out']}.partial")
    draft.write_text(json.dumps({"times": times, "moved": means[-1] / STEP / config["rounds"]}))
    draft.replace(config["out"])

"""FedAvg on FLARE with nothing to train, tuned for the time of a round. As a program, it submits the job."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.fuel.flare_api.flare_api import new_secure_session

STEP = 1e-3
CHECK = 0.005


class FixedUpdate(Executor):
    update = None

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        if self.update is None:
            self.update = np.full_like(from_shareable(shareable).data["weights"], STEP)
        return DXO(DataKind.WEIGHT_DIFF, {"weights": self.update}).to_shareable()


class Rounds(ModelController):
    def __init__(self, out: str, weights: int, rounds: int) -> None:
        super().__init__(persistor_id="", task_check_period=CHECK)
        self.out, self.weights, self.rounds = out, weights, rounds

    def run(self) -> None:
        weights, times, sites = np.zeros(self.weights, np.float32), [time.perf_counter()], self.sample_clients()
        for number in range(self.rounds):
            results = []
            model = FLModel(params={"weights": weights}, current_round=number, total_rounds=self.rounds)
            self.send_model(data=model, targets=sites, callback=results.append)
            while len(results) < len(sites):
                time.sleep(CHECK)
            total = results[0].params["weights"].copy()
            for result in results[1:]:
                total += result.params["weights"]
            total /= len(sites)
            weights = np.add(total, weights, out=total)
            times.append(time.perf_counter())
        draft = Path(f"{self.out}.partial")
        draft.write_text(json.dumps({"times": times, "moved": float(weights.mean() / STEP / self.rounds)}))
        draft.replace(self.out)


if __name__ == "__main__":
    admin, kit, job, sites = sys.argv[1:]
    session = new_secure_session(admin, kit, timeout=120)
    while len(session.get_connected_client_list()) < int(sites):
        time.sleep(0.5)
    session.submit_job(job)
    session.close()

"""Small studies, inputs and federations for tests."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import polars as pl
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clinmm.data.store import EVENTS
from clinmm.evaluation.contributions import contributions
from clinmm.methods.method import method_of
from clinmm.models.network import Network
from clinmm.models.random_inputs import random_inputs_for
from clinmm.models.scoring import among, run
from clinmm.planning.plan import plan_of
from clinmm.privacy.gate import Gate, Round
from clinmm.privacy.ledger import Ledger
from clinmm.privacy.lifetime import Budget
from clinmm.privacy.sampling import Patients
from clinmm.privacy.sums import summed_batches, summed_gradients, summed_rows
from clinmm.runtime.compute import device
from clinmm.study.features import CODED, EMBEDDED, MEASURED
from clinmm.study.file import load_study
from clinmm.study.roster import FrozenStudy, Member, freeze
from clinmm.study.vocabulary import MOST_NEXT
from clinmm.tasks.trajectory.forecast import MOST_MEASUREMENTS
from clinmm.transport.local_grid import LocalGrid
from clinmm_client.app import client_app
from clinmm_client.participant import Participant
from clinmm_server.app import server_app
from clinmm_server.coordinator import Coordinator, Host

MODELS = {
    "logistic": ["model.name=logistic"],
    "kstamm": ["model.name=kstamm"],
    "mstgca-prototypes": ["model.name=mstgca", "model.graph=prototypes"],
    "mstgca-patients": ["model.name=mstgca", "model.graph=patients"],
    "timegraph": ["model.name=timegraph"],
    "dhg4dp": ["model.name=dhg4dp"],
    "mskt": ["model.name=mskt"],
}
_NUMBER = "range = [0, 9], centre = 1, scale = 1"
_FEATURES = [
    *(f'{name}{n} = {{modality = "{name}", codes = ["{name}{n}"], {_NUMBER}}}' for name in MEASURED for n in "12"),
    *(f'{name}{n} = {{modality = "{name}", codes = ["{name}{n}"]}}' for name in (*CODED, "static") for n in "12"),
    *(f'{name} = {{modality = "{name}", codes = ["{name}"]}}' for name in EMBEDDED),
]
EVERY_MODALITY = [
    f"features={{{', '.join(_FEATURES)}}}",
    "notes.encoder=words",
    "images.encoder=thumbnail",
    "knowledge.concepts=5",
]
"""Settings for a study with all eight modalities, and concepts."""
TASKS = {
    "binary": [],
    "multiclass": ["task.kind=multiclass", 'task.classes=["low", "moderate", "high"]'],
    "regression": [
        "task.kind=regression",
        'task.quantity={unit = "d", range = [0.5, 60], centre = 7, scale = 1, log = true}',
    ],
    "multilabel": [
        'task={kind = "multilabel", index = "ICU_ADMISSION", observe = "24h"}',
        'task.phenotypes.groups={kidney = ["ICD10CM/N17*"], sepsis = ["ICD10CM/A41*"], shock = ["ICD10CM/R57*"]}',
    ],
}
TASKS["plan"] = [
    *TASKS["multiclass"],
    'task.plan={actions = ["a", "b", "c", "d", "e"], incompatible = [["a", "b"], ["b", "c", "d"]], length = 4}',
]
REPEATED = ["task.every=4h", "task.until=24h", "task.max_times=3", "task.horizon=8h"]
"""Settings by which a binary task predicts six times in a stay, of which three count."""
TASKS["survival"] = [
    'task={kind = "survival", index = "ICU_ADMISSION", observe = "24h", outcome = "MEDS_DEATH", horizon = "14d"}',
    "task.followed_until=HOSPITAL_DISCHARGE",
]
TASKS["competing"] = [*TASKS["survival"], 'task.competing=["HOSPITAL_DISCHARGE"]']
TASKS["next-visit"] = [
    'task={kind = "next-visit", index = "VISIT", observe = "1d"}',
    'task.visits={codes = ["ICD10CM/I00-I59"], codes_per_visit = 4}',
    "model.steps=5",
]
TASKS["trajectory"] = [
    *EVERY_MODALITY[:3],
    'task={kind = "trajectory", index = "ICU_ADMISSION", observe = "24h", horizon = "48h"}',
    'task.trajectory={feature = "labs1", at = ["12h", "24h", "48h"], rise = 1.5}',
]
QUICK = ["--set", "model.name=logistic", "--set", "training.rounds=5"]
START = datetime(2020, 1, 1)


def study(*settings):
    """The demo, with little enough noise for the tests' small sites."""
    return load_study("demo", ["privacy.epsilon=8", *settings])


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def clinmm(*arguments, cwd=None):
    result = subprocess.run(command("clinmm", *arguments), capture_output=True, text=True, cwd=cwd, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def succeed(*arguments, cwd=None):
    result = clinmm(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def event_table(*rows):
    """From (subject, hours or None, code[, value[, unit[, text]]])."""
    padded = [(*row, None, None, None)[:6] for row in rows]
    timed = [(who, None if hours is None else START + timedelta(hours=hours), *rest) for who, hours, *rest in padded]
    return pl.DataFrame(timed, EVENTS, orient="row")


def random_inputs(of_study, count, seed=0):
    """Inputs and labels. The label follows the first vital sign."""
    random = torch.Generator().manual_seed(seed)
    inputs = random_inputs_for(of_study, count, random)

    def normal(*shape):
        return torch.randn(count, *shape, generator=random)

    labels = (2 * inputs.summaries[:, :1, 0].sum(1) + normal() > 1).float()
    if classes := getattr(of_study.task, "classes", None):
        labels = (labels + 2 * (normal() > 0)) % len(classes)
    if of_study.task.kind == "regression":
        labels = 2 * labels + normal()
    if of_study.task.kind == "survival":
        # Those with the label have the outcome early. A third of the others leave, by each other way in turn.
        times = torch.rand(count, generator=random)
        leaves = normal() > 0.4
        others = 2 * leaves * (normal() > 0) * (of_study.task.causes > 1)
        labels = torch.column_stack([times.where(leaves | (labels > 0), 1), labels.where(labels > 0, others)])
    if phenotypes := of_study.task.hidden_codes:
        labels = (labels[:, None] + normal(len(phenotypes)) > 0.7).float()
    if rules := getattr(of_study.task, "plan", None):
        actions = normal(len(rules.actions)).argsort(1)[:, : rules.length] + 1
        labels = torch.column_stack([labels, actions * (normal(rules.length) > -0.7).cumprod(1)])
    if of_study.task.kind == "trajectory":
        # The first vital sign decides whether the values rise. Each stay has from one to all places filled.
        filled = torch.arange(MOST_MEASUREMENTS) <= normal(1).abs() * 5
        times = torch.rand(count, MOST_MEASUREMENTS, generator=random).sort().values * filled
        values = inputs.summaries[:, 2, 2:3] + labels[:, None] * times + 0.3 * normal(MOST_MEASUREMENTS)
        labels = torch.column_stack([labels, times, values * filled])
    if of_study.task.visit_history:
        # The first vital sign decides how many of the patient's codes come back. Two new ones follow them.
        back = inputs.earlier[:, :3] * (torch.arange(3) < 1 + 2 * labels[:, None])
        drawn = normal(len(of_study.task.visits.vocabulary.names)).argsort(1)[:, :2] + 1
        new = drawn * (drawn[..., None] != inputs.earlier[:, None]).all(-1)
        labels = torch.cat([back, -new, torch.zeros(count, MOST_NEXT - 5), inputs.earlier], 1)
    return inputs, labels


def score(network, inputs, *, alone=False):
    """The head's outputs, as `predict` computes them or, with `alone`, as a release does."""
    return run(network, inputs, None if alone else among(network, inputs)).outputs


def reraise(failure):
    raise failure


class OpenSite:
    """A site's sums before their noise, which the gate gives to nobody."""

    def __init__(self, plan, inputs, labels, weights=None):
        self.plan, self.network = plan, Network(plan.study).to(device())
        self.size = len(self.network.weights())
        self.load(inputs, labels)
        if weights is not None:
            self.network.set_weights(weights)

    def load(self, inputs, labels):
        self.inputs, self.labels, self.patients = inputs, labels, Patients(inputs.patient.numpy())

    def contributions(self, name, weights=None):
        query, own = self.plan.queries[name], (self.network, self.inputs, self.labels)
        if weights is not None:
            self.network.set_weights(torch.tensor(weights))
        if query.rounds:
            method = method_of(self.plan.study, self.plan.queries)
            return method.contributions(query, method.trial_message_of(query, weights), *own)
        return contributions(query, *own)

    def exact(self, name, weights, randomness, count=16.0):
        query, given = self.plan.queries[name], self.contributions(name, weights)
        if query.descent:
            return summed_gradients(query, self.patients, given, count, randomness, reraise).cpu().numpy()
        return summed_rows(query, self.patients, given, query.size or self.size, randomness, reraise)

    def summed_gradient(self, batches, size, randomness):
        query = self.plan.queries["training"]
        size = None if query.buckets else size
        return summed_batches(query, self.contributions("training"), batches, size, randomness, reraise)

    def update(self, weights, count, randomness):
        """With its noise, but with no ledger, fixed point or masks."""
        gate, round = Gate(None, "", self.patients, None, reraise), Round("", None, {}, weights, count, count)
        return gate._descend(self.plan.queries["training"], round, self.contributions("training"), 1, randomness)


@dataclass
class Federation:
    frozen: FrozenStudy
    plan: object
    sites: dict
    ledgers: dict
    scored: dict

    def run(self, wrap=lambda site, app: app, seed=0, host=None, **resumed):
        """Run the real apps. `wrap` may stand between the grid and a site."""
        nodes = {name: node for node, name in enumerate(self.sites, 100)}
        apps = {
            nodes[name]: wrap(
                name, client_app({self.frozen.hash: site}.__getitem__, self.ledgers[name], lambda *fault: None)
            )
            for name, site in self.sites.items()
        }
        coordinator = Coordinator(self.frozen, self.plan, host or Host(), seed=seed, **resumed)
        with LocalGrid(apps) as grid:
            server_app(coordinator, nodes)(grid, grid.context)
        return coordinator


def federation(folder, of_study, sizes=(60, 80, 100, 120), seed=0, validators=""):
    keys = {name: Ed25519PrivateKey.generate() for name in "abcdefgh"[: len(sizes)]}
    roster = [
        Member(
            name=name,
            origin="synthetic",
            signing_key=key.public_key().public_bytes_raw().hex(),
            trains=name not in validators,
        )
        for name, key in keys.items()
    ]
    frozen = freeze(of_study, roster)
    plan = plan_of(frozen)
    folder.mkdir(exist_ok=True)
    result = Federation(frozen, plan, {}, {}, {})
    for number, (name, size) in enumerate(zip(keys, sizes, strict=True)):
        ledger = result.ledgers[name] = Ledger(folder / f"{name}.sqlite")
        cost = Budget(of_study.privacy.epsilon, of_study.privacy.delta) if plan.private else None
        ledger.reserve(frozen.hash, of_study.name, cost, None, plan.reservation_at(name))
        ledger.approve(frozen.hash)
        keep = partial(result.scored.__setitem__, name)
        result.sites[name] = Participant(name, frozen, plan, ledger, keys[name], keep, reraise, seed)
        result.sites[name].load(*random_inputs(of_study, size, number))
        ledger.record(frozen.hash, plan.queries_at(name)["approval"], "approval")
    return result

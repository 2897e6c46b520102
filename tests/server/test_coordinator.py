import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, Error, Message

from clinmm.evaluation.results import Results
from clinmm.methods.dp_sgd.optimiser import MOMENTUM, TAU, VARIANCE_DECAY, Lasso, Optimiser
from clinmm.models.network import Network
from clinmm.models.start import starting_weights
from clinmm.planning.plan import make_plan
from clinmm.privacy.randomness import Randomness
from clinmm.report.statements import cautions
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.protocol import total_patients
from clinmm_client.learner import Learner
from clinmm_server.coordinator import Coordinator, Host
from clinmm_server.progress import Progress
from clinmm_server.results import write_results
from tests.support import federation, random_inputs, study

SMALL = ("model.name=logistic", "training.rounds=4")


def failing(sites, step, *, training=4, rounds=(1,)):
    """These sites fall silent at one step of some rounds."""

    def wrap(name, app):
        def handle(message, context):
            first = json.loads(message.content["body"]["json"])["steps"][0]
            at = first.get("round", {})
            when = at.get("training", training) == training and at.get("round", rounds[0]) in rounds
            if name in sites and first["step"] == step and when:
                return Message(Error(3), reply_to=message)
            return app(message, context)

        return handle

    return wrap


def test_masking_changes_no_bit_of_the_model(tmp_path):
    secure, plain = (
        federation(tmp_path / flag, study(*SMALL, f"aggregation.secure={flag}")).run() for flag in ("true", "false")
    )
    assert np.array_equal(secure.model, plain.model)


def test_fedavg_without_noise_is_gradient_descent_on_the_pooled_patients(tmp_path):
    settings = ("training.strategy=fedavg", "training.local_steps=1", "training.sampling_rate=1", "training.rounds=1")
    chosen = study("model.name=logistic", "privacy.enabled=false", "training.sparsity=0", *settings)
    sites = federation(tmp_path, chosen)
    learners = [site.learner for site in sites.sites.values()]
    network = Network(chosen)
    start = torch.tensor(starting_weights(chosen, torch.cat([each._labels for each in learners]).mean().item(), 0))
    network.set_weights(start)
    loss = torch.cat([network.losses(each._inputs, each._labels) for each in learners]).mean()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(network.parameters()))])
    assert sites.run().model == pytest.approx((start - chosen.training.learning_rate * gradient).numpy(), abs=1e-6)


def test_fedprox_pulls_back_towards_the_starting_model(tmp_path):
    def update(*settings):
        chosen = study("model.name=logistic", "privacy.enabled=false", "training.sampling_rate=1", *settings)
        learner = federation(tmp_path / str(len(list(tmp_path.iterdir()))), chosen).sites["a"].learner
        return learner.update(np.zeros(learner.size, np.float32), 60.0, Randomness())

    first = update("training.strategy=fedavg", "training.local_steps=1")
    free = update("training.strategy=fedavg", "training.local_steps=2")
    pulled = update("training.strategy=fedprox", "training.local_steps=2", "training.proximal=2")
    assert pulled == pytest.approx(free - 0.2 * 2 * first, abs=1e-7)


@pytest.mark.parametrize("strategy", ["fedadam", "fedavg"])
def test_the_lasso_ends_at_the_minimum_of_the_penalised_loss(strategy):
    training = study(f"training.strategy={strategy}", "training.rounds=1500", "training.local_steps=1").training
    best, start = np.array([1.0, 0.05, -0.5, 0.45, 0.05]), np.array([0, 0, 0, 0.5, 0], np.float32)
    ours, lasso = Optimiser.start(start), Lasso(np.arange(4), 0.1, start[:4])
    for number in range(training.rounds):
        ours.step(training.learning_rate * (best - ours.weights), number, training, lasso)
    assert ours.model == pytest.approx([0.9, 0, -0.4, 0.5, 0.05], abs=2e-3)


def test_the_lasso_spares_the_bias_and_the_codes_and_follows_the_plan():
    def lasso(patients, *settings):
        plan = make_plan(study("model.name=logistic", *settings), "abcd")
        return Lasso.of(
            plan.study,
            plan.gradient_noise(plan.trainings[0], patients),
            patients,
            Network(plan.study).weights().numpy(),
        )

    assert lasso(1000).where.tolist() == list(range(9 * 42 + 4))
    weaker = [lasso(1000, "privacy.epsilon=1"), lasso(1000), lasso(1000, "privacy.enabled=false"), lasso(100_000)]
    assert [each.strength for each in weaker] == sorted({each.strength for each in weaker}, reverse=True)


def test_the_plan_knows_the_noise_in_a_mean_gradient():
    plan = make_plan(study("model.name=logistic", "training.rounds=10"), "abc")
    nobody = Learner(plan, *random_inputs(plan.study, 0))
    updates = [nobody.update(np.zeros(nobody.size, np.float32), 100.0, Randomness.seeded(n, "")) for n in range(30)]
    measured = np.mean(updates, 0).std() / plan.study.training.learning_rate
    assert measured == pytest.approx(plan.gradient_noise(plan.trainings[-1], 300), rel=0.1)


def test_fedadam_is_adam_and_the_model_is_the_mean_of_the_last_rounds():
    training, random = study("training.rounds=10").training, np.random.default_rng(0)
    ours, parameter = Optimiser.start(np.zeros(5, np.float32)), torch.zeros(5, dtype=torch.float64)
    adam = torch.optim.Adam([parameter], training.server_learning_rate, (MOMENTUM, VARIANCE_DECAY), TAU)
    path = []
    for number in range(10):
        parameter.grad = torch.tensor(random.normal(size=5))
        adam.step()
        ours.step(-training.learning_rate * parameter.grad.numpy(), number, training)
        path.append(parameter.numpy().copy())
    assert ours.model == pytest.approx(np.mean(path[6:], 0), abs=1e-6)


def test_the_held_out_site_has_no_part_in_the_model_that_it_scores(tmp_path):
    def scored(size):
        sites = federation(tmp_path / str(size), study(*SMALL), (size, 80, 100))
        sites.run()
        return sites.scored["a"], sites.scored["b"]

    (a, b), (other_a, other_b) = scored(40), scored(90)
    assert np.array_equal(a, other_a)
    assert not np.array_equal(b, other_b)


@pytest.mark.parametrize(("step", "in_sum"), [("upload", False), ("confirm", True), ("open", True)])
def test_a_round_recovers_from_a_dropout_with_the_right_sum(tmp_path, step, in_sum):
    secure = federation(tmp_path / "secure", study(*SMALL)).run(failing("b", step))
    plain = federation(tmp_path / "plain", study(*SMALL, "aggregation.secure=false"))
    assert np.array_equal(secure.model, plain.run(failing("" if in_sum else "b", "upload")).model)
    assert (secure.progress.logs[4].completed, secure.progress.logs[4].summed["b"]) == (4, 3 + in_sum)


@pytest.mark.parametrize("step", ["upload", "confirm", "open"])
def test_a_round_that_fails_after_an_upload_is_skipped_charged_and_reported(tmp_path, step):
    sites = federation(tmp_path, study(*SMALL))
    outcome = sites.run(failing("ab", step))
    results = write_results(tmp_path, outcome, seeded=True)
    assert (outcome.progress.logs[4].completed, outcome.progress.logs[4].skipped) == (3, 1)
    assert "The study skipped 1 failed round in the final training." in cautions(Results(**results))
    assert results["privacy"]["spent"]["c"] == sites.ledgers["c"].spent(sites.frozen.hash) <= 8
    assert results["privacy"]["spent"]["a"] >= sites.ledgers["a"].spent(sites.frozen.hash)


@pytest.mark.parametrize(("lost", "is_corrected"), [((5,), True), ((4, 5, 6), False)])
def test_a_lost_round_of_calibration_is_charged_and_the_others_are_used(tmp_path, lost, is_corrected):
    sites = federation(tmp_path, study(*SMALL))
    outcome = sites.run(failing("ab", "upload", rounds=lost))
    results = write_results(tmp_path, outcome, seeded=True)
    assert [step is None for step in outcome.progress.logs[4].calibrations] == [n in lost for n in (4, 5, 6)]
    assert bool(results["trainings"][-1]["calibration"]) == is_corrected
    assert any("calibration failed in the final" in each for each in cautions(Results(**results))) != is_corrected
    assert 7.9 < results["privacy"]["spent"]["c"] == sites.ledgers["c"].spent(sites.frozen.hash) <= 8


def test_a_corrupt_upload_is_never_taken_for_a_sum(tmp_path):
    def wrap(name, app):
        def handle(message, context):
            reply = app(message, context)
            if (
                name == "a"
                and "vector" in reply.content
                and '"training":4,"round":2' in message.content["body"]["json"][:160]
            ):
                old = reply.content["vector"]["vector"]
                junk = np.random.default_rng(0).bytes(len(old.data))
                reply.content["vector"] = ArrayRecord({"vector": Array(old.dtype, old.shape, old.stype, junk)})
            return reply

        return handle

    assert federation(tmp_path, study(*SMALL)).run(wrap).progress.logs[4].skipped == 1


def test_a_study_that_cannot_go_on_stops_and_names_the_sites(tmp_path):
    with pytest.raises(ClinmmError, match="a did not answer; b did not answer"):
        federation(tmp_path, study(*SMALL)).run(failing("ab", "upload", rounds=range(4)))


def test_a_site_that_does_not_evaluate_stays_in_the_report(tmp_path):
    sites = federation(tmp_path, study(*SMALL))
    results = write_results(tmp_path, sites.run(failing("c", "evaluate")), seeded=True)
    assert results["held_out"]["c"]["auroc"] is None
    assert "c did not answer" in (tmp_path / "report.html").read_text()


class Leaving(Host):
    """These sites withdraw once so many rounds of the study are done."""

    def __init__(self, plan, sites, after):
        self.plan, self.sites, self.after, self.left = plan, sites, after, {}

    def save(self, progress, optimiser):
        if progress.rounds_done(self.plan)[0] >= self.after:
            self.left = dict.fromkeys(self.sites, "withdrew")

    def gone(self):
        return self.left

    def gather(self, sites, least, troubled):
        return set(sites) - self.left.keys()


def test_when_one_of_three_withdraws_its_folds_are_given_up_and_the_final_model_is_trained(tmp_path):
    sites = federation(tmp_path, study(*SMALL), (200, 200, 200))
    results = write_results(tmp_path, sites.run(host=Leaving(sites.plan, "c", after=6)), seeded=True)
    assert [training["rounds_completed"] for training in results["trainings"]] == [4, 2, 0, 4]
    assert [bool(metrics["auroc"]) for metrics in results["held_out"].values()] == [True, False, False]
    assert "evaluation" not in sites.ledgers["b"].releases(sites.frozen.hash)
    said = "The fold without b was given up: its training needs 2 of these 2 sites, but c withdrew."
    assert said in (tmp_path / "report.html").read_text()
    assert said in (tmp_path / "model/card.txt").read_text()


@pytest.mark.parametrize("after", [0, 6])
def test_a_study_that_stops_leaves_partial_results_and_no_model(tmp_path, after):
    sites, progress = federation(tmp_path, study(*SMALL), (200, 200, 200)), Progress()
    with pytest.raises(ClinmmError, match="needs 2 of these 3 sites, but b withdrew; c withdrew") as stop:
        sites.run(host=Leaving(sites.plan, "bc", after), progress=progress)
    coordinator = Coordinator(sites.frozen, sites.plan, Host(), progress)
    results = write_results(tmp_path, coordinator, seeded=True, stopped=str(stop.value))
    assert bool(results["held_out"]["a"]["auroc"]) == (after > 0)
    assert results["privacy"]["spent"]["a"] == sites.ledgers["a"].spent(sites.frozen.hash)
    assert "These results are partial" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "model").exists()


def test_beyond_the_folds_sites_are_held_out_in_groups(tmp_path):
    sites = federation(tmp_path, study(*SMALL, "evaluation.folds=3"), [200] * 7)
    results = write_results(tmp_path, sites.run(), seeded=True)
    assert ["".join(training["held_out"]) for training in results["trainings"]] == ["adg", "be", "cf", ""]
    assert np.array_equal(sites.scored["a"], sites.scored["g"])
    assert results["pooled"]["auroc"]["sites"] == 7
    for site, ledger in sites.ledgers.items():
        assert len(ledger.releases(sites.frozen.hash)) == 1 + 3 * (4 + 3) + 2
        assert 7.9 < ledger.spent(sites.frozen.hash) == results["privacy"]["spent"][site] <= 8


def test_a_study_too_large_for_shared_noise_stops_before_any_update(tmp_path):
    sites = federation(tmp_path, study(*SMALL, "privacy.noise=shared"))
    sites.sites["d"].learner.count = lambda randomness: np.array([1e8, 1e7])
    with pytest.raises(ClinmmError, match=r"lost in rounding\. Use privacy\.noise"):
        sites.run()
    assert all(list(ledger.releases(sites.frozen.hash)) == ["count"] for ledger in sites.ledgers.values())


def test_a_secure_round_takes_three_exchanges(tmp_path):
    messages = []
    federation(tmp_path, study(*SMALL)).run(
        lambda name, app: lambda message, context: messages.append(name) or app(message, context)
    )
    assert messages.count("a") == 1 + 4 * (2 + 3 * (4 + 3)) + 1


class Crash(Exception):
    pass


class Keeper(Host):
    """Keeps checkpoints as a real host does, and dies just after one of them."""

    def __init__(self, crash_at):
        self.left, self.arrays = crash_at, None

    def save(self, progress, optimiser):
        self.json = progress.model_dump_json()
        self.arrays = safetensors.numpy.save(optimiser.arrays()) if optimiser else self.arrays
        self.left -= 1
        if self.left == 0:
            raise Crash


def test_a_study_resumes_from_every_checkpoint(tmp_path):
    chosen, counter = study("model.name=logistic", "training.rounds=2"), Keeper(-1)
    whole = federation(tmp_path / "whole", chosen, (50, 60, 70)).run(host=counter)
    for crash_at in range(1, -counter.left):
        sites, host = federation(tmp_path / str(crash_at), chosen, (50, 60, 70)), Keeper(crash_at)
        with pytest.raises(Crash):
            sites.run(host=host)
        progress = Progress.model_validate_json(host.json)
        in_flight, optimiser = (
            progress.in_flight,
            host.arrays and Optimiser.restore(safetensors.numpy.load(host.arrays)),
        )
        resumed = sites.run(progress=progress, optimiser=optimiser)
        assert sum(log.skipped for log in resumed.progress.logs.values()) == in_flight
        assert resumed.progress.summaries.keys() == {"a", "b", "c"}
        lost_calibration = any(None in log.calibrations for log in progress.logs.values())
        assert (
            in_flight
            or lost_calibration
            or (resumed.progress.summaries == whole.progress.summaries and np.array_equal(resumed.model, whole.model))
        )


def test_a_validator_scores_the_final_model_with_its_whole_budget_and_never_trains(tmp_path):
    sites = federation(tmp_path, study(*SMALL), validators="d")
    coordinator = sites.run()
    results = write_results(tmp_path, coordinator, seeded=True)
    assert list(sites.ledgers["d"].releases(sites.frozen.hash)) == ["evaluation", "characteristics"]
    assert np.array_equal(sites.scored["d"], coordinator.model)
    assert 7.9 < results["privacy"]["spent"]["d"] == sites.ledgers["d"].spent(sites.frozen.hash) <= 8
    assert results["held_out"]["d"]["noise"] < results["held_out"]["a"]["noise"] / 2


@pytest.mark.parametrize(("noise", "variances"), [("local", 4), ("shared", 2)])
def test_the_noise_in_a_sum_of_four_empty_sites(tmp_path, noise, variances):
    """Shared among four with one colluder and one dropout, each site adds a half."""
    chosen = study("training.rounds=1", "training.strategy=fedavg", "training.local_steps=1", f"privacy.noise={noise}")
    sites = federation(tmp_path, chosen, (0, 0, 0, 0))
    coordinator = sites.run()
    divisor = sites.plan.divisor(total_patients(coordinator.progress.counts))
    change = (coordinator.model - starting_weights(chosen, 0.5, 0))[:-1] * divisor / chosen.training.learning_rate
    assert change.var() / sites.plan.update.noise**2 == pytest.approx(variances, rel=0.05)
    assert sites.plan.trainings[-1].threshold == 3

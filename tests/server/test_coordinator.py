import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, Error, Message

from clinmm.evaluation.results import Results
from clinmm.methods.dp_sgd.optimiser import MOMENTUM, TAU, VARIANCE_DECAY, Lasso, take_step
from clinmm.methods.method import method_of
from clinmm.models.network import Network
from clinmm.models.start import starting_weights
from clinmm.planning.plan import make_plan
from clinmm.privacy.masking import Masks
from clinmm.privacy.randomness import Randomness
from clinmm.report.statements import cautions
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.protocol import total_stays
from clinmm_server.coordinator import Coordinator, Host
from clinmm_server.progress import Progress
from clinmm_server.results import write_results
from tests.support import TASKS, OpenSite, federation, random_inputs, study

SMALL = ("model.name=logistic", "training.rounds=4")
AFRESH = (*SMALL, "training.final_rounds=99")
"""The final training runs all of its rounds, so that they can be made to fail."""


def failing(sites, step, *, training=4, rounds=(1,)):
    """These sites fall silent at one step of some rounds."""

    def wrap(name, app):
        def handle(message, context):
            at = json.loads(message.content["body"]["json"])["step"]
            when = at.get("training", training) == training and at.get("round", rounds[0]) in rounds
            if name in sites and at["step"] == step and when:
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
    own = list(sites.sites.values())
    network = Network(chosen)
    start = torch.tensor(starting_weights(chosen, torch.cat([each.labels for each in own]).mean().item(), 0))
    network.set_weights(start)
    loss = torch.cat([network.losses(each.inputs, each.labels) for each in own]).mean()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(network.parameters()))])
    assert sites.run().model == pytest.approx((start - chosen.training.learning_rate * gradient).numpy(), abs=1e-6)


def test_fedprox_pulls_back_towards_the_starting_model():
    def update(*settings):
        chosen = study("model.name=logistic", "privacy.enabled=false", "training.sampling_rate=1", *settings)
        site = OpenSite(make_plan(chosen, "ab"), *random_inputs(chosen, 60))
        return site.update(np.zeros(site.size, np.float32), 60.0, Randomness())

    first = update("training.strategy=fedavg", "training.local_steps=1")
    free = update("training.strategy=fedavg", "training.local_steps=2")
    pulled = update("training.strategy=fedprox", "training.local_steps=2", "training.proximal=2")
    assert pulled == pytest.approx(free - 0.2 * 2 * first, abs=1e-7)


@pytest.mark.parametrize("strategy", ["fedadam", "fedavg"])
def test_the_lasso_ends_at_the_minimum_of_the_penalised_loss(strategy):
    training = study(f"training.strategy={strategy}", "training.rounds=1500", "training.local_steps=1").training
    best, start = np.array([1.0, 0.05, -0.5, 0.45, 0.05]), np.array([0, 0, 0, 0.5, 0], np.float32)
    ours, lasso = {"weights": start}, Lasso(np.arange(4), 0.1, start[:4])
    for number in range(training.rounds):
        take_step(ours, training.learning_rate * (best - ours["weights"]), number, training, lasso)
    assert ours["average"] == pytest.approx([0.9, 0, -0.4, 0.5, 0.05], abs=2e-3)


def test_the_plan_knows_the_noise_in_a_mean_gradient():
    plan = make_plan(study("model.name=logistic", "training.rounds=10"), "abc")
    nobody = OpenSite(plan, *random_inputs(plan.study, 0))
    updates = [nobody.update(np.zeros(nobody.size, np.float32), 100.0, Randomness.seeded(n, "")) for n in range(30)]
    measured = np.mean(updates, 0).std() / plan.study.training.learning_rate
    assert measured == pytest.approx(
        method_of(plan.study, plan.queries).gradient_noise(plan.trainings[-1], 300), rel=0.1
    )


def test_fedadam_is_adam_and_the_model_is_the_mean_of_the_last_rounds():
    training, random = study("training.rounds=10").training, np.random.default_rng(0)
    ours, parameter = {"weights": np.zeros(5, np.float32)}, torch.zeros(5, dtype=torch.float64)
    adam = torch.optim.Adam([parameter], training.server_learning_rate, (MOMENTUM, VARIANCE_DECAY), TAU)
    path = []
    for number in range(10):
        parameter.grad = torch.tensor(random.normal(size=5))
        adam.step()
        take_step(
            ours,
            -training.learning_rate * parameter.grad.numpy(),
            number,
            training,
            Lasso(np.arange(0), 0.0, np.zeros(0, np.float32)),
        )
        path.append(parameter.numpy().copy())
    assert ours["average"] == pytest.approx(np.mean(path[6:], 0), abs=1e-6)


@pytest.mark.parametrize("task", ["binary", "multilabel", "next-visit"])
def test_the_held_out_site_has_no_part_in_the_model_that_it_scores(tmp_path, task):
    """Neither through its counts, which set where a training starts, nor through the folds that went before."""

    def scored(size):
        sites = federation(tmp_path / str(size), study(*SMALL, *TASKS[task]), (80, 100, size))
        sites.run()
        return sites.scored["c"], sites.scored["b"]

    (a, b), (other_a, other_b) = scored(40), scored(90)
    assert np.array_equal(a, other_a)
    assert not np.array_equal(b, other_b)


def test_a_reply_that_is_lost_is_asked_for_again_and_the_round_is_whole(tmp_path):
    def lose_once(name, app):
        lost = []

        def handle(message, context):
            reply = app(message, context)
            if name == "b" and '"training":4,"round":1' in message.content["body"]["json"] and not lost:
                return lost.append(reply) or Message(Error(3), reply_to=message)
            return reply

        return handle

    whole, again = (
        federation(tmp_path / "whole", study(*AFRESH)).run(),
        federation(tmp_path, study(*AFRESH)).run(lose_once),
    )
    assert np.array_equal(again.model, whole.model)
    assert again.progress.asked == whole.progress.asked


def test_an_unmasked_sum_does_without_a_site_that_does_not_upload(tmp_path):
    log = federation(tmp_path, study(*AFRESH, "aggregation.secure=false")).run(failing("b", "upload")).progress.logs[4]
    assert (log.completed, log.summed["b"]) == (4, 3)


@pytest.mark.parametrize("private", ["true", "false"])
def test_a_round_that_lacks_an_upload_is_lost_and_the_next_list_leaves_the_site_out(tmp_path, private):
    """Without DP the others would refuse the same weights under a shorter list, so those must have moved on."""
    sites = federation(tmp_path, study(*AFRESH, f"privacy.enabled={private}"))
    log = sites.run(failing("b", "upload")).progress.logs[4]
    assert (log.completed, log.skipped, log.summed) == (3, 1, {"a": 3, "b": 2, "c": 3, "d": 3})


def test_a_site_that_stays_in_touch_and_never_uploads_costs_two_rounds(tmp_path):
    sites = federation(tmp_path, study(*AFRESH, "training.rounds=30"))
    log = sites.run(failing("b", "upload", rounds=range(33))).progress.logs[4]
    assert (log.completed, log.skipped, log.summed["b"]) == (28, 2, 0)


def test_a_fold_that_loses_its_only_round_is_given_up_and_the_study_goes_on(tmp_path):
    sites = federation(tmp_path, study(*AFRESH, "training.rounds=1"))
    progress = sites.run(failing("b", "upload", training=0, rounds=(0,))).progress
    assert progress.unevaluated == {"a": "it lost every round, as b did not answer"}
    assert progress.logs[4].completed == 1


def test_without_dp_folds_whose_counts_give_the_same_start_begin_from_different_weights(tmp_path):
    logs = federation(tmp_path, study(*SMALL, "privacy.enabled=false"), (0, 0, 0, 0)).run().progress.logs.values()
    assert len({log.start for log in logs}) == 1
    assert [log.completed for log in logs] == [4] * 5


@pytest.mark.parametrize(
    ("restart_seconds", "expected"), [(-1, (4, 0, 4)), (1e9, (3, 1, 2))], ids=["waited for", "at once"]
)
def test_a_site_that_restarts_between_rounds(tmp_path, monkeypatch, restart_seconds, expected):
    monkeypatch.setattr("clinmm_server.rounds.RESTART_SECONDS", restart_seconds)
    sites = federation(tmp_path, study(*AFRESH))
    site = sites.sites["b"]

    class Restarting(Host):
        def save(self, progress, state):
            if state and progress.rounds_done(sites.plan)[0] == 17:
                site.gate = replace(
                    site.gate, masks=Masks(site.frozen.hash, "b", site._signing_key, site.frozen.signing_keys)
                )

    log = sites.run(host=Restarting()).progress.logs[4]
    assert (log.completed, log.skipped, log.summed["b"]) == expected


def test_a_round_that_fails_after_an_upload_is_skipped_charged_and_reported(tmp_path):
    sites = federation(tmp_path, study(*AFRESH))
    outcome = sites.run(failing("ab", "upload"))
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
    assert len(outcome.state.get("calibration", ())) == 3 - len(lost)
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

    assert federation(tmp_path, study(*AFRESH)).run(wrap).progress.logs[4].skipped == 1


def test_a_study_that_cannot_go_on_stops_and_names_the_sites(tmp_path):
    with pytest.raises(ClinmmError, match="a did not answer; b did not answer"):
        federation(tmp_path, study(*AFRESH)).run(failing("ab", "upload", rounds=range(4)))


def test_a_site_that_does_not_evaluate_stays_in_the_report(tmp_path):
    sites = federation(tmp_path, study(*SMALL))
    results = write_results(tmp_path, sites.run(failing("c", "evaluate")), seeded=True)
    assert results["held_out"]["c"]["auroc"] is None
    assert "c did not answer" in (tmp_path / "report.html").read_text()


class Leaving(Host):
    """These sites withdraw once so many rounds of the study are done."""

    def __init__(self, plan, sites, after):
        self.plan, self.sites, self.after, self.left = plan, sites, after, {}

    def save(self, progress, state):
        if progress.rounds_done(self.plan)[0] >= self.after:
            self.left = dict.fromkeys(self.sites, "withdrew")

    def gone(self):
        return self.left

    def gather(self, sites, least, troubled):
        return set(sites) - self.left.keys()


def test_when_one_of_three_withdraws_the_folds_that_need_it_are_given_up_and_the_others_make_the_model(tmp_path):
    sites = federation(tmp_path, study(*SMALL), (200, 200, 200))
    results = write_results(tmp_path, sites.run(host=Leaving(sites.plan, "c", after=6)), seeded=True)
    assert [training["rounds_completed"] for training in results["trainings"]] == [4, 2, 4, 0]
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
        assert len(ledger.releases(sites.frozen.hash)) == 2 + 2 * 4 + 3 * 3 + 2
        assert 7.9 < ledger.spent(sites.frozen.hash) == results["privacy"]["spent"][site] <= 8


def test_a_study_too_large_for_shared_noise_stops_before_any_update(tmp_path):
    sites = federation(tmp_path, study(*SMALL, "privacy.noise=shared"))
    sites.sites["d"]._release = lambda query: [1e8, 1e7]
    with pytest.raises(ClinmmError, match=r"lost in rounding\. Use privacy\.noise"):
        sites.run()
    assert all(set(ledger.releases(sites.frozen.hash)) <= {"approval", "count"} for ledger in sites.ledgers.values())


def test_a_secure_round_takes_one_exchange(tmp_path, monkeypatch):
    monkeypatch.setattr("clinmm_server.rounds.RESTART_SECONDS", 1e9)
    messages = []
    federation(tmp_path, study(*SMALL)).run(
        lambda name, app: lambda message, context: messages.append(name) or app(message, context)
    )
    assert messages.count("a") == 2 + 3 * 4 + 4 * (1 + 3) + 1  # Each training begins by asking for keys.


class Crash(Exception):
    pass


class Keeper(Host):
    """Keeps checkpoints as a real host does, and dies just after one of them, or just before a round's."""

    def __init__(self, crash_at):
        self.left, self.arrays, self.is_late = crash_at, None, crash_at % 3 == 0

    def save(self, progress, state):
        if self.left == 1 and state and self.is_late:
            raise Crash
        self.json = progress.model_dump_json()
        self.arrays = safetensors.numpy.save(state) if state else self.arrays
        self.left -= 1
        if self.left == 0:
            raise Crash


@pytest.mark.slow
def test_a_study_resumes_from_every_checkpoint(tmp_path):
    chosen, counter = study("model.name=logistic", "training.rounds=2"), Keeper(-1)
    whole = federation(tmp_path / "whole", chosen, (50, 60, 70)).run(host=counter)
    for crash_at in range(1, -counter.left):
        sites, host = federation(tmp_path / str(crash_at), chosen, (50, 60, 70)), Keeper(crash_at)
        with pytest.raises(Crash):
            sites.run(host=host)
        progress = Progress.model_validate_json(host.json)
        resumed = sites.run(progress=progress, state=host.arrays and safetensors.numpy.load(host.arrays))
        assert (resumed.progress.summaries, resumed.progress.asked) == (whole.progress.summaries, whole.progress.asked)
        assert np.array_equal(resumed.model, whole.model)


def test_a_validator_scores_the_final_model_with_its_whole_budget_and_never_trains(tmp_path):
    sites = federation(tmp_path, study(*SMALL), validators="d")
    coordinator = sites.run()
    results = write_results(tmp_path, coordinator, seeded=True)
    assert list(sites.ledgers["d"].releases(sites.frozen.hash)) == ["approval", "evaluation", "characteristics"]
    assert np.array_equal(sites.scored["d"], coordinator.model)
    assert 7.9 < results["privacy"]["spent"]["d"] == sites.ledgers["d"].spent(sites.frozen.hash) <= 8
    assert results["held_out"]["d"]["noise"] < results["held_out"]["a"]["noise"] / 2


@pytest.mark.parametrize(("noise", "variances"), [("local", 4), ("shared", 4 / 3)])
def test_the_noise_in_a_sum_of_four_empty_sites(tmp_path, noise, variances):
    """Shared among four with one colluder, each site adds a third."""
    settings = ("training.rounds=1", "training.strategy=fedavg", "training.local_steps=1", "evaluation.folds=0")
    chosen = study(*settings, f"privacy.noise={noise}")
    sites = federation(tmp_path, chosen, (0, 0, 0, 0))
    coordinator = sites.run()
    divisor = sites.plan.queries["training"].divisor(total_stays(coordinator.progress.counts))
    change = (coordinator.model - starting_weights(chosen, 0.5, 0))[:-1] * divisor / chosen.training.learning_rate
    assert change.var() / sites.plan.queries["training"].noise ** 2 == pytest.approx(variances, rel=0.05)
    assert sites.plan.trainings[-1].threshold == 3

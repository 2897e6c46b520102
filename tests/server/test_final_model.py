"""The model that a study ships: the mean of its folds' models, or the one training of a study with no folds."""

import numpy as np
import pytest
import torch

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.evaluation.results import Results
from clinmm.models.network import Network
from clinmm.models.saved import load_model
from clinmm.report.statements import cautions
from clinmm.runtime.errors import ClinmmError
from clinmm.study.schema import Synthetic
from clinmm_server.coordinator import Host
from clinmm_server.results import write_results
from tests.server.test_coordinator import SMALL, Leaving, failing
from tests.support import MODELS, TASKS, federation, random_inputs, study


class Starts(Host):
    """Keeps the first weights of each training."""

    def __init__(self):
        self.weights = {}

    def save(self, progress, state):
        if state:
            self.weights.setdefault(progress.training, state["weights"].copy())


def mean_of_folds(sites, coordinator, held_out):
    stays = {site: count.stays for site, count in coordinator.progress.counts.items()}
    sizes = [sum(stays.values()) - stays[site] for site in held_out]
    stretch = coordinator.method.tuning(coordinator.state).stretch
    assert 1 <= stretch < 1.2
    return stretch * np.average([sites.scored[site] for site in held_out], 0, sizes)


def test_unseeded_folds_begin_alike_but_for_the_bias_and_studies_do_not(tmp_path):
    first, second = Starts(), Starts()
    for name, host in (("first", first), ("second", second)):
        federation(tmp_path / name, study("training.rounds=1"), (20, 40)).run(seed=None, host=host)
    assert np.array_equal(first.weights[0][:-2], first.weights[1][:-2])
    assert not np.array_equal(first.weights[0][:-1], second.weights[0][:-1])


@pytest.mark.parametrize("sizes", [(60, 200), (60, 80, 200)])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_final_model_is_the_mean_of_the_folds_by_size_and_is_then_calibrated(tmp_path, task, sizes):
    sites, starts = federation(tmp_path, study(*SMALL, *TASKS[task]), sizes), Starts()
    coordinator = sites.run(host=starts)
    results = write_results(tmp_path, coordinator, seeded=True)
    mean = mean_of_folds(sites, coordinator, sites.plan.sites)
    assert starts.weights[len(sizes)][:-1] == pytest.approx(mean[:-1], abs=1e-6)
    slope = results["trainings"][-1]["calibration"]["slope"] if task == "binary" else 1
    assert coordinator.model[:-1] == pytest.approx(slope * mean[:-1], abs=1e-6)
    assert load_model(tmp_path).trained_at == list(sites.plan.sites)
    assert f"is the mean of the models of {len(sizes)} folds" in (tmp_path / "report.html").read_text()


def losses_of(sites, inputs, labels, seed=0):
    """Return the loss on these patients before training, of the folds on average, and of the final model."""
    network, starts = Network(sites.plan.study), Starts()
    final = sites.run(seed=seed, host=starts).model

    @torch.no_grad()
    def loss(weights):
        network.set_weights(torch.tensor(weights))
        return network.losses(inputs, labels).mean().item()

    return loss(starts.weights[0]), np.mean([loss(fold) for fold in sites.scored.values()]), loss(final)


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospitals")
    write_synthetic_sites(folder, Synthetic(sites=2, patients=3000))
    return find_sites(folder)[0]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_averaging_two_folds_keeps_what_an_encoder_learned(tmp_path, hospital, model):
    """From one seed to the next, the final loss is from 3% below the folds' to 7% above."""
    chosen = study(*MODELS[model], "model.steps=3", "model.direct=false", "training.rounds=25")
    cohort, losses = load_cohort(hospital, chosen).labelled(), []
    for seed in range(4):
        sites = federation(tmp_path / str(seed), chosen, (0, 0), seed)
        for site, rows in zip(sites.sites.values(), (slice(700), slice(700, 1400)), strict=True):
            site.load(cohort.inputs[rows], cohort.labels[rows])
        losses.append(losses_of(sites, cohort.inputs[1400:], cohort.labels[1400:], seed))
    start, folds, final = np.mean(losses, 0)
    assert final < min(0.92 * start, 1.03 * folds)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_mean_of_two_folds_beats_them_on_new_patients_for_every_task(tmp_path, task):
    chosen = study("model.name=logistic", *TASKS[task], "training.rounds=25")
    _, folds, final = losses_of(federation(tmp_path, chosen, (800, 800)), *random_inputs(chosen, 2000, seed=9))
    assert final < folds


def test_a_fold_that_was_given_up_is_left_out_of_the_mean(tmp_path):
    sites, starts = federation(tmp_path, study(*SMALL, "training.rounds=1")), Starts()
    coordinator = sites.run(failing("b", "upload", training=0, rounds=(0,)), host=starts)
    assert starts.weights[4][:-1] == pytest.approx(mean_of_folds(sites, coordinator, "bcd")[:-1], abs=1e-6)


def test_a_site_that_left_before_any_fold_finished_is_not_said_to_have_trained_the_model(tmp_path):
    sites = federation(tmp_path, study(*SMALL), (60, 60, 60))
    write_results(tmp_path, sites.run(host=Leaving(sites.plan, "c", after=2)), seeded=True)
    assert (load_model(tmp_path).trained_at, load_model(tmp_path).seen_at) == (list("ab"), list("abc"))


def test_a_study_whose_folds_were_all_given_up_ships_no_untrained_model(tmp_path):
    def silent(name, app):
        for training in range(3):
            app = failing("ab", "upload", training=training, rounds=(0,))(name, app)
        return app

    with pytest.raises(ClinmmError, match="made from the folds, and each was given up: it lost every round"):
        federation(tmp_path, study(*SMALL, "training.rounds=1"), (30, 30, 30)).run(silent)


def test_final_rounds_go_on_from_the_mean_and_are_charged(tmp_path):
    sites, starts = federation(tmp_path, study(*SMALL, "training.final_rounds=1")), Starts()
    coordinator = sites.run(host=starts)
    results = write_results(tmp_path, coordinator, seeded=True)
    assert starts.weights[4][:-1] == pytest.approx(mean_of_folds(sites, coordinator, "abcd")[:-1], abs=1e-6)
    assert [training["rounds_completed"] for training in results["trainings"]] == [4, 4, 4, 4, 1]
    assert coordinator.progress.rounds_done(sites.plan) == (17, 17)
    assert results["privacy"]["spent"]["a"] == sites.ledgers["a"].spent(sites.frozen.hash)
    assert results["privacy"]["spent"]["a"] == pytest.approx(sites.plan.study.privacy.epsilon, rel=0.01)


@pytest.mark.parametrize("validators", ["", "d"])
def test_with_no_folds_only_validators_give_results_and_every_site_is_described(tmp_path, validators):
    sites = federation(tmp_path, study(*SMALL, "evaluation.folds=0"), (200,) * 4, validators=validators)
    coordinator = sites.run()
    results = write_results(tmp_path, coordinator, seeded=True)
    assert [site for site, found in results["held_out"].items() if found["auroc"]] == list(validators)
    assert "evaluation" not in sites.ledgers["a"].releases(sites.frozen.hash)
    assert results["table_one"]["age"]["sites"].keys() == set("abcd")
    assert results["privacy"]["spent"]["a"] == pytest.approx(sites.plan.study.privacy.epsilon, rel=0.01)
    assert any("no training site was held out" in note for note in cautions(Results(**results)))
    assert "there is no held-out result" in (tmp_path / "report.html").read_text()
    assert load_model(tmp_path).trained_at == list(sites.plan.sites)

"""A coordinator that goes on from an old checkpoint, while its sites are further on."""

import numpy as np
import pytest
import safetensors.numpy

from clinmm.runtime.errors import ClinmmError
from clinmm_server.coordinator import Host
from clinmm_server.progress import Progress
from clinmm_server.results import write_results
from tests.support import federation, study


class Crash(Exception):
    pass


class Losing(Host):
    """Takes a backup at the first save that meets one condition, and dies at the first that meets another."""

    def __init__(self, backs_up, dies):
        self._backs_up, self._dies = backs_up, dies
        self.backup = self._arrays = None

    def save(self, progress, state):
        self._arrays = safetensors.numpy.save(state) if state else self._arrays
        if not self.backup and self._backs_up(progress):
            arrays = self._arrays and safetensors.numpy.load(self._arrays)
            self.backup = {"progress": Progress.model_validate_json(progress.model_dump_json()), "state": arrays}
        if self._dies(progress):
            raise Crash


class Without(Host):
    def gone(self):
        return {"c": "withdrew"}

    def gather(self, sites, least, troubled):
        return set(sites) - {"c"}


def at(training, rounds, *, is_open=False):
    def holds(progress):
        log = progress.logs.get(training)
        return log and log.rounds == rounds and bool(progress.open_round) == is_open

    return holds


def restored(folder, backs_up, dies, *settings, sizes=(50, 60, 70), host=None, **options):
    sites = federation(folder, study("model.name=logistic", "training.rounds=4", *settings), sizes, **options)
    with pytest.raises(Crash):
        sites.run(host=(losing := Losing(backs_up, dies)))
    coordinator = sites.run(host=host, **losing.backup)
    assert np.isfinite(coordinator.model).all()
    return sites, coordinator.progress, write_results(folder, coordinator, seeded=True)


@pytest.mark.parametrize(
    ("backs_up", "dies", "skipped", "scored"),
    [
        (lambda progress: True, at(0, 2), [2, 0, 0], "abc"),
        (at(0, 1, is_open=True), at(0, 2), [0, 0, 0], "abc"),  # The sites still have that round's uploads.
        (at(0, 1, is_open=True), at(0, 3, is_open=True), [2, 0, 0], "abc"),
        (at(0, 7), at(1, 1), [0, 1, 0], "abc"),
        (at(0, 2), at(2, 1), [2, 4, 1], "c"),
    ],
    ids=["from the start", "an open round", "past an open round", "the same model scored", "a whole fold"],
)
def test_the_lost_rounds_are_skipped_and_stay_charged(tmp_path, backs_up, dies, skipped, scored):
    sites, progress, results = restored(tmp_path, backs_up, dies)
    assert [training["rounds_skipped"] for training in results["trainings"]] == [*skipped, 0]
    assert sorted(progress.summaries) == list(scored)
    assert all("restored from a backup" in why for why in progress.unevaluated.values())
    for site, ledger in sites.ledgers.items():
        assert results["privacy"]["spent"][site] == pytest.approx(ledger.spent(sites.frozen.hash), abs=1e-6)


def test_a_validators_scores_of_a_lost_model_are_not_given_to_the_new_one(tmp_path):
    options = {"sizes": (50, 60, 70, 40), "validators": "d"}
    _, progress, results = restored(tmp_path, at(2, 2), lambda progress: "d" in progress.summaries, **options)
    assert sorted(progress.summaries) == ["a", "b"]
    assert results["held_out"]["d"]["auroc"] is None


def test_a_site_that_cannot_say_where_it_is_counts_in_full(tmp_path):
    sites, _, results = restored(tmp_path, at(0, 1), at(1, 2), host=Without())
    assert sites.ledgers["c"].spent(sites.frozen.hash) < results["privacy"]["spent"]["c"]
    assert results["privacy"]["spent"]["c"] == pytest.approx(sites.plan.study.privacy.epsilon, abs=0.02)


def test_without_dp_the_weights_move_on_so_that_other_sites_can_be_asked(tmp_path):
    settings = ("privacy.enabled=false", "aggregation.min_sites=2")
    _, progress, _ = restored(tmp_path, at(4, 1), at(4, 2), *settings, sizes=(50, 60, 70, 40), host=Without())
    assert (progress.logs[4].completed, progress.logs[4].skipped) == (3, 1)


def test_a_study_with_nothing_left_to_go_on_from_says_so(tmp_path):
    with pytest.raises(ClinmmError, match="lost every round, as the coordinator was restored"):
        restored(tmp_path, lambda progress: True, at(2, 5))

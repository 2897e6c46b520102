"""The course of a study: counts, then a training and an evaluation for each fold, then the final model.

It knows no particular task or method. It can start again from any state that it has given its host to save.
"""

from collections import Counter
from collections.abc import Collection

import numpy as np

from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.method import State, Weights, method_of, state_prefix
from clinmm.models.saved import SavedModel, weights_hash
from clinmm.models.start import starting_weights
from clinmm.planning.forecast import hopeless
from clinmm.planning.plan import Plan
from clinmm.privacy.fixed_point import keeps_noise
from clinmm.privacy.query import Query, Training
from clinmm.runtime.codes import Code
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FrozenStudy
from clinmm.study.schema import Study
from clinmm.transport import protocol
from clinmm_server.catch_up import RESTORED, skip_lost_rounds, take_position
from clinmm_server.exchange import Sites
from clinmm_server.progress import Log, Progress
from clinmm_server.rounds import Rounds

NUDGE = 0.01
"""The standard deviation of the change by which weights are moved on, where sites would refuse to see them again."""
MOST_FAILURES_IN_A_ROW = 20
"""A stop is final and refunds no privacy, so a site that is restarted a few times must not cause one."""
_FOLDS = "folds/"
"""In a checkpoint, it begins the names of what the method keeps of the finished folds."""


class StudyStoppedError(ClinmmError):
    pass


class TooFewSitesError(StudyStoppedError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The study {cause}.")
        self.cause = cause


class Host:
    """What surrounds a study. This one has every site at hand, and keeps nothing."""

    def gone(self) -> dict[str, str]:
        """The sites that have left for good, each with the reason."""
        return {}

    def gather(self, sites: Collection[str], least: int | None, troubled: Collection[str]) -> set[str]:
        """Wait for these sites, and return those that are there.

        That is at least `least`, unless too many have gone for good. With None, it is all that have not gone.
        """
        return set(sites)

    def save(self, progress: Progress, state: State | None) -> None:
        """Keep the progress. The method's state is given whenever it has changed."""


class Coordinator:
    def __init__(
        self,
        frozen: FrozenStudy,
        plan: Plan,
        host: Host,
        progress: Progress | None = None,
        state: State | None = None,
        seed: int | None = None,
        start: SavedModel | None = None,
    ) -> None:
        """A study of a saved model starts with that model in `state`. A seed fixes only starting weights."""
        self.frozen, self.plan, self._host, self._seed = frozen, plan, host, seed
        self.progress = progress or Progress()
        self.start = start
        saved = (state or {}).items()
        self.state = {name: value for name, value in saved if not name.startswith(_FOLDS)}
        self._folds = {name.removeprefix(_FOLDS): value for name, value in saved if name.startswith(_FOLDS)}
        self.method = method_of(plan.study, plan.queries)
        self._metrics = metrics_of(plan.study)

    @property
    def model(self) -> Weights:
        """That of the latest training, or the saved one."""
        return self.state["weights"] if self.frozen.model_hash else self.method.model(self.state)

    @property
    def scored(self) -> Weights:
        """The `model`, followed by the comparators that were trained beside it."""
        return self.method.scored(self.state) if self.plan.trainings else self.model

    def run(self, sites: Sites) -> None:
        self._sites, plan, progress = sites, self.plan, self.progress
        progress.unaccounted |= set(plan.everyone) - progress.gone.keys()
        if not progress.counts and not progress.asked_to_evaluate:
            self._gather(plan.everyone, len(plan.everyone))
            self._host.save(progress, None)
        self._count()
        self._check_noise()
        counts = {site: count.counts + count.tallies for site, count in progress.counts.items()}
        if not progress.logs and (reason := hopeless(plan, counts)):
            raise StudyStoppedError(reason)
        while progress.training < len(plan.trainings):
            training = plan.trainings[progress.training]
            self._train(training)
            if given_up := progress.logs[progress.training].given_up:
                progress.unevaluated |= {site: self._absence(site) or given_up for site in training.held_out}
            else:
                self._evaluate(training.held_out)
            progress.training += 1
            progress.open_round = {}
            self._host.save(progress, None)
        self._evaluate(plan.validators if plan.study.evaluation.folds != 0 else plan.everyone)

    def _count(self) -> None:
        def genuine(site: str, count: protocol.SignedCount) -> bool:
            return (
                count.is_genuine(self.frozen, site, len(self._metrics.classes))
                and len(count.tallies) == self._metrics.tallies
            )

        for _ in range(MOST_FAILURES_IN_A_ROW):
            if not (present := self._gather_all(set(self.plan.sites) - self.progress.counts.keys())):
                return
            counts = self._sites.ask(present, protocol.Count(), protocol.SignedCount)
            self.progress.counts |= {site: count for site, count in counts.items() if genuine(site, count)}
            self._host.save(self.progress, None)
        if silent := set(self.plan.sites) - self.progress.counts.keys() - self.progress.gone.keys():
            raise StudyStoppedError(f"The study cannot start: {self._sites.describe(silent)}.")

    def _check_noise(self) -> None:
        """The sites would refuse such a training, but only after earlier ones had spent their privacy."""
        for training in self.plan.trainings:
            stays = protocol.total_stays(self._counts_at(training))
            shared = [(query, training.sharers(query, len(training.sites))) for query in self.plan.queries.values()]
            if stays and not all(keeps_noise(query, training, stays, sharers) for query, sharers in shared):
                raise StudyStoppedError(
                    f"The study cannot start: with {stays:,.0f} patients, each site's part of the shared noise "
                    'would be lost in rounding. Use privacy.noise = "local", or a lower privacy.epsilon.'
                )

    def _train(self, training: Training) -> None:
        progress = self.progress
        counts = self._counts_at(training)
        if progress.training not in progress.logs:
            self._begin(training)
        log = progress.logs[progress.training]
        rounds = Rounds(self._sites, self.frozen, self.plan, progress.training, counts)
        final = self.plan.trainings[-1]
        failures = 0
        while log.rounds < self.plan.rounds:
            query = self.plan.query_of(log.rounds)
            if not (training.rounds_of(query) and self.method.wants(self.state, query)):
                log.rounds += 1
                continue
            progress.gone |= self._host.gone()
            is_kept = self._keeps_folds and len(set(final.sites) - progress.gone.keys()) >= final.threshold
            if training.held_out and progress.gone.keys() >= set(training.held_out) and not is_kept:
                log.given_up = "nobody was left to score it"  # It would spend privacy for nothing.
                return
            try:
                present = self._gather(training.sites, training.threshold) & counts.keys()
            except TooFewSitesError as error:
                if not training.held_out:
                    raise
                log.given_up = f"its training {error.cause}"
                return
            failures = 0 if self._round(rounds, training, present, log) else failures + 1
            if failures == MOST_FAILURES_IN_A_ROW or log.skipped == self.plan.study.training.rounds:
                cause = self._sites.describe(set(self._sites.trouble)) or "the masks did not cancel"
                cause = RESTORED if log.rounds <= progress.reached.get(progress.training, 0) else cause
                if training.held_out and failures < MOST_FAILURES_IN_A_ROW:
                    log.given_up = f"it lost every round, as {cause}"
                    return
                raise StudyStoppedError(f"The study stopped after {failures} failed rounds in a row: {cause}.")
        log.details = self.method.details(self.state)

    def _begin(self, training: Training) -> None:
        progress = self.progress
        if self._keeps_folds and progress.training and not progress.logs[progress.training - 1].given_up:
            self._folds = self.method.add_fold(
                self._folds, self.state, *self._start_of(self.plan.trainings[progress.training - 1])
            )
        weights, stays = self._start_of(training)
        log = Log(start=weights_hash(weights), rounds=training.first_round)
        if not training.first_round:
            self.state = self.method.start(weights, training, stays)
        elif self._folds:
            self.state = self.method.start_from_folds(self._folds, weights, training, stays)
            self._folds = {}
        else:
            self._gather(training.sites, training.threshold)  # Too few sites are the plainer cause.
            causes = "; ".join(dict.fromkeys(str(each.given_up) for each in progress.logs.values()))
            raise StudyStoppedError(f"The final model is made from the folds, and each was given up: {causes}.")
        others = {name: self._start_of(training, own)[0] for name, own in self.plan.study.trained_comparators().items()}
        self.state |= self.method.start_comparators(others, training, stays)
        if any(earlier.start == log.start for earlier in progress.logs.values()):
            self._move_on(training, log)
        progress.logs[progress.training] = log
        self._save_state()

    @property
    def _keeps_folds(self) -> bool:
        """Whether the final model is made from the folds' models."""
        return self.plan.trainings[-1].first_round > 0

    def _counts_at(self, training: Training) -> dict[str, protocol.SignedCount]:
        return {site: self.progress.counts[site] for site in training.sites if site in self.progress.counts}

    def _start_of(self, training: Training, comparator: Study | None = None) -> tuple[Weights, float]:
        """Return a training's first weights and its number of stays. Neither depends on a site that it holds out."""
        counts = self._counts_at(training)
        sums = [count.counts + count.tallies for count in counts.values()]
        total = np.reshape(sums, (-1, len(self._metrics.classes) + self._metrics.tallies)).sum(0)
        seed = self.progress.seed if self._seed is None else self._seed
        start = None if comparator else self.start
        weights = starting_weights(comparator or self.plan.study, self._metrics.rates(total), seed, start)
        return weights, max(1.0, protocol.total_stays(counts))

    def _save_state(self) -> None:
        self._host.save(self.progress, self.state | {_FOLDS + name: value for name, value in self._folds.items()})

    def _round(self, rounds: Rounds, training: Training, present: set[str], log: Log) -> bool:
        """Return whether the round gave a sum. One that was asked for and gave none is lost, and stays charged."""
        progress = self.progress
        if skip_lost_rounds(progress, self.plan, self.frozen.hash):
            self._move_on(training, log)
            self._save_state()
            return False
        query = self.plan.query_of(log.rounds)
        if not progress.open_round:
            if len(listed := rounds.list_of(present)) < training.threshold:
                return False  # Nothing was released, so the round is tried again.
            progress.open_round = listed
            for site in listed:
                progress.asked.setdefault(site, Counter())[query.name] += 1
            self._host.save(progress, None)
        weights = self.method.weights_for(self.state, query)
        summed = rounds.sum(log.rounds, progress.open_round, weights, self._wait_for)
        progress.open_round = {}
        log.count(summed, is_reported=log.rounds < self.plan.study.training.rounds)
        if summed:
            self.method.advance(self.state, summed)
        else:
            self._move_on(training, log, query)
        self._save_state()
        return summed is not None

    def _move_on(self, training: Training, log: Log, query: Query | None = None) -> None:
        """Without DP, a site answers the same weights for one set of sites only. With no query, all models move."""
        if training.masked and not self.plan.private:
            random = np.random.default_rng(
                None if self._seed is None else [self._seed % 2**32, self.progress.training, log.rounds]
            )
            for name in [query.comparator] if query else ["", *self.plan.study.trained_comparators()]:
                weights = self.state[key := f"{state_prefix(name)}weights"]
                self.state[key] = weights + NUDGE * random.standard_normal(len(weights), np.float32)

    def _wait_for(self, sites: set[str]) -> set[str]:
        return self._host.gather(sites, 0, self._sites.trouble)

    def _evaluate(self, sites: Collection[str]) -> None:
        progress = self.progress
        for _ in range(MOST_FAILURES_IN_A_ROW):
            if not (present := self._gather_all(set(sites) - progress.summaries.keys())):
                break
            progress.asked_to_evaluate |= present
            self._host.save(progress, None)
            for site, (answer, _) in self._sites.exchange(present, protocol.Evaluate(), self.scored).items():
                sizes = {name: query.size for name, query in self.plan.evaluations_at(site).items()}
                if isinstance(answer, protocol.Summary) and {k: len(v) for k, v in answer.releases.items()} == sizes:
                    progress.summaries[site] = answer
                elif answer == protocol.Refused(code=Code.ALREADY_RELEASED):
                    progress.unevaluated[site] = f"{site} scored a model that was lost when {RESTORED}"
                    sites = set(sites) - {site}
            self._host.save(progress, None)
        for site in set(sites) - progress.summaries.keys():
            progress.unevaluated[site] = self._absence(site) or self._sites.describe({site})

    def _absence(self, site: str) -> str | None:
        return f"{site} {self.progress.gone[site]}" if site in self.progress.gone else None

    def _gather_all(self, sites: set[str]) -> set[str]:
        """Wait for each of these sites that has not gone for good."""
        return self._gather(sites, None) if sites else set()

    def _gather(self, sites: Collection[str], least: int | None) -> set[str]:
        present = self._host.gather(sites, least, self._sites.trouble)
        self.progress.gone |= self._host.gone()
        if least is not None and len(present) < least:
            left = "; ".join(f"{site} {why}" for site, why in sorted(self.progress.gone.items()) if site in sites)
            raise TooFewSitesError(f"needs {least} of these {len(sites)} sites, but {left}")
        if present:
            self._sites.trouble.clear()
        if unasked := present & self.progress.unaccounted:
            for site, position in self._sites.ask(unasked, protocol.Locate(), protocol.Position).items():
                take_position(self.progress, self.plan, site, position)
        return present

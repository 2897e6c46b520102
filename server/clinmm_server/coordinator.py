"""The course of a study: counts, a training, its calibration and an evaluation for each fold, then the final model.

It can start again from any state that it has given its host to save.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.dp_sgd.calibration import corrected
from clinmm.methods.dp_sgd.optimiser import Lasso, Optimiser
from clinmm.models.saved import SavedModel
from clinmm.models.start import starting_weights
from clinmm.planning.plan import Plan, Training
from clinmm.runtime.errors import ClinmmError
from clinmm.secagg.messages import ProtocolError
from clinmm.study.roster import FrozenStudy
from clinmm.transport import protocol
from clinmm_server.exchange import Sites
from clinmm_server.progress import Log, Progress
from clinmm_server.rounds import Rounds

MOST_FAILURES_IN_A_ROW = 20
"""A stop is final and refunds no privacy, so a site that is restarted a few times must not cause one."""


class StudyStoppedError(ClinmmError):
    pass


class TooFewSitesError(StudyStoppedError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The study {cause}. Submit it again without.")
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

    def save(self, progress: Progress, optimiser: Optimiser | None) -> None:
        """Keep the progress. The optimiser is given whenever it has changed."""


class Coordinator:
    def __init__(
        self,
        frozen: FrozenStudy,
        plan: Plan,
        host: Host,
        progress: Progress | None = None,
        optimiser: Optimiser | None = None,
        seed: int | None = None,
        start: SavedModel | None = None,
    ) -> None:
        """A study of a saved model starts with that model in `optimiser`. A seed fixes only starting weights."""
        self.frozen, self.plan, self._host, self._seed = frozen, plan, host, seed
        self.progress, self._optimiser, self.start = progress or Progress(), optimiser, start

    @property
    def model(self) -> NDArray[np.float32]:
        """That of the latest training, with its calibration so far."""
        assert self._optimiser
        logs = self.progress.logs
        return corrected(self.plan.study, self._optimiser.model, logs[max(logs)].calibrations if logs else ())

    def run(self, sites: Sites) -> None:
        self._sites, plan, progress = sites, self.plan, self.progress
        if not progress.counts and not progress.asked_to_evaluate:
            self._gather(plan.everyone, len(plan.everyone))
            self._host.save(progress, None)
        self._count()
        self._check_noise()
        while progress.training < len(plan.trainings):
            training = plan.trainings[progress.training]
            self._train(training)
            if given_up := progress.logs[progress.training].given_up:
                progress.unevaluated |= {site: self._absence(site) or given_up for site in training.held_out}
            else:
                self._evaluate(training.held_out)
            progress.training += 1
            self._host.save(progress, None)
        self._evaluate(plan.validators)

    def _count(self) -> None:
        def genuine(site: str, count: protocol.SignedCount) -> bool:
            try:
                count.verify(self.frozen, site)
            except ProtocolError:
                return False
            return len(count.tallies) == metrics_of(self.plan.study).tallies

        for _ in range(MOST_FAILURES_IN_A_ROW):
            if not (present := self._gather_all(set(self.plan.sites) - self.progress.counts.keys())):
                return
            (answers,) = self._sites.ask(dict.fromkeys(present, protocol.Count()))
            counts = answers.of(protocol.SignedCount)
            self.progress.counts |= {site: count for site, count in counts.items() if genuine(site, count)}
            self._host.save(self.progress, None)
        if silent := set(self.plan.sites) - self.progress.counts.keys() - self.progress.gone.keys():
            raise StudyStoppedError(f"The study cannot start: {self._sites.describe(silent)}.")

    def _check_noise(self) -> None:
        """The sites would refuse such a training, but only after earlier ones had spent their privacy."""
        counts = self.progress.counts
        for training in self.plan.trainings:
            patients = protocol.total_patients({site: counts[site] for site in training.sites if site in counts})
            if patients and not self.plan.keeps_noise(training, patients):
                raise StudyStoppedError(
                    f"The study cannot start: with {patients:,.0f} patients, each site's part of the shared noise "
                    'would be lost in rounding. Use privacy.noise = "local", or a lower privacy.epsilon.'
                )

    def _train(self, training: Training) -> None:
        study, progress = self.plan.study, self.progress
        counts = {site: progress.counts[site] for site in training.sites if site in progress.counts}
        kind, sums = metrics_of(study), [count.counts + count.tallies for count in counts.values()]
        total = np.reshape(sums, (-1, len(kind.classes) + kind.tallies)).sum(0)
        start = starting_weights(study, kind.rates(total), self._seed, self.start)
        if progress.training not in progress.logs:
            progress.logs[progress.training] = Log()
            self._optimiser = Optimiser.start(start)
            self._host.save(progress, self._optimiser)
        log, optimiser, failures = progress.logs[progress.training], self._optimiser, 0
        assert optimiser
        log.skipped, progress.in_flight = log.skipped + progress.in_flight, False
        patients = max(1.0, protocol.total_patients(counts))
        rounds, lasso = None, Lasso.of(study, self.plan.gradient_noise(training, patients), patients, start)
        while log.rounds + len(log.calibrations) < study.training.rounds + self.plan.calibration_rounds:
            progress.gone |= self._host.gone()
            if training.held_out and progress.gone.keys() >= set(training.held_out):
                log.given_up = "nobody was left to score it"  # It would spend privacy for nothing.
                return
            try:
                present = self._gather(training.sites, training.threshold) & counts.keys()
            except TooFewSitesError as error:
                if not training.held_out:
                    raise
                log.given_up = f"its training {error.cause}"
                return
            rounds = rounds or Rounds(self._sites, self.frozen, self.plan, progress.training, counts)
            if self.plan.is_calibration(log.rounds):
                went_well = self._calibrate(rounds, present, log)
            else:
                went_well = self._round(rounds, present, log, optimiser, lasso)
            failures = 0 if went_well else failures + 1
            if failures == MOST_FAILURES_IN_A_ROW or log.skipped == study.training.rounds:
                cause = self._sites.describe(set(self._sites.trouble)) or "the masks did not cancel"
                raise StudyStoppedError(f"The study stopped after {failures} failed rounds in a row: {cause}.")

    def _round(self, rounds: Rounds, present: set[str], log: Log, optimiser: Optimiser, lasso: Lasso) -> bool:
        number = log.rounds
        if not (uploads := rounds.prepare(number, present)):
            return False  # Nothing was released, so the round is tried again.
        log.asked |= {site: log.asked.get(site, 0) + 1 for site in uploads}
        self.progress.in_flight = True
        self._host.save(self.progress, None)
        if summed := rounds.sum(uploads, optimiser.weights):
            optimiser.step(summed.values, number, self.plan.study.training, lasso)
            log.completed, log.saturated = log.completed + 1, log.saturated + summed.saturated
            log.summed |= {site: log.summed.get(site, 0) + 1 for site in summed.survivors}
        else:
            log.skipped += 1
        self.progress.in_flight = False
        self._host.save(self.progress, optimiser if summed else None)
        return summed is not None

    def _calibrate(self, rounds: Rounds, present: set[str], log: Log) -> bool:
        if not (uploads := rounds.prepare(log.rounds + len(log.calibrations), present)):
            return False
        log.asked_to_calibrate |= {site: log.asked_to_calibrate.get(site, 0) + 1 for site in uploads}
        log.calibrations.append(None)  # After a crash, the round is lost.
        self._host.save(self.progress, None)
        summed = rounds.sum(uploads, self.model)
        if summed and not summed.saturated:
            log.calibrations[-1] = summed.values.tolist(), self.plan.calibration.noise * len(summed.survivors) ** 0.5
            self._host.save(self.progress, None)
        return summed is not None

    def _evaluate(self, sites: Collection[str]) -> None:
        progress = self.progress
        for _ in range(MOST_FAILURES_IN_A_ROW):
            if not (present := self._gather_all(set(sites) - progress.summaries.keys())):
                break
            progress.asked_to_evaluate |= present
            self._host.save(progress, None)
            (answers,) = self._sites.ask(dict.fromkeys(present, protocol.Evaluate()), weights=self.model)
            summaries = answers.of(protocol.Summary)
            progress.summaries |= {site: summary for site, summary in summaries.items() if summary.fits(self.frozen)}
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
        return present

"""The one frozen object that ties sampling, clipping, noise, steps and accounting together.

Every party derives it from the study and the names of the sites. None of it depends on patients, and none
of it travels in a message.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.releases import Name, evaluation_releases
from clinmm.methods.dp_sgd import CALIBRATION_BOUNDS, CALIBRATION_ROUNDS, CALIBRATION_SHARE
from clinmm.privacy.accounting import ERROR, Mechanism, epsilon_of, fit_precision, sigma_for
from clinmm.privacy.fixed_point import FixedPoint
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FORMAT, FrozenStudy
from clinmm.study.schema import MOST_SITES, Study

COUNT_SHARE = 0.01
TALLIES_SHARE = 0.07
"""On top of that, where the count has tallies. There are thousands, and the largest noise must stay below the real."""
MOST_STEPS = 200_000
LEAST_NOISE_UNITS = 100
_EXACT = Mechanism(0.0, 1.0)


@dataclass(frozen=True)
class Training:
    """One model: a fold that leaves some sites out, or the final model."""

    held_out: tuple[str, ...]
    sites: tuple[str, ...]
    threshold: int
    """The least number of sites in a sum, and of shares that open a secret."""
    masked: bool
    noise_sharers: int
    """Each site adds one part in this many of the noise's variance: the honest sites that every sum must hold."""


@dataclass(frozen=True)
class Plan:
    study: Study
    sites: tuple[str, ...]
    trainings: tuple[Training, ...]
    count: Mechanism
    update: Mechanism
    """One round of one training."""
    evaluations: Mapping[Name, Mechanism]
    """What a site releases when it is held out."""
    validators: tuple[str, ...] = ()
    """Sites that only score the final model."""
    validations: Mapping[Name, Mechanism] = field(default_factory=dict)
    """The same releases at a validator, where they take the whole budget."""
    calibration: Mechanism = _EXACT
    """One of the `calibration_rounds` that end each training."""

    @property
    def everyone(self) -> tuple[str, ...]:
        return self.sites + self.validators

    def evaluations_at(self, site: str) -> Mapping[Name, Mechanism]:
        return self.validations if site in self.validators else self.evaluations

    @property
    def private(self) -> bool:
        return self.study.privacy.enabled

    @property
    def bucketed(self) -> bool:
        return self.private and self.study.model.graph == "patients"

    @cached_property
    def calibration_rounds(self) -> int:
        return CALIBRATION_ROUNDS if self.private and metrics_of(self.study).calibration_intercepts else 0

    def is_calibration(self, round: int) -> bool:
        """The rounds of calibration are numbered on from those of its training."""
        return round >= self.study.training.rounds

    @property
    def trainings_per_site(self) -> int:
        return max(0, len(self.trainings) - 1)

    @property
    def rounds_per_site(self) -> int:
        return self.trainings_per_site * self.study.training.rounds

    def mechanisms(self) -> dict[str, Mechanism]:
        """All that a training site releases in the whole study, under the names of `shares`."""
        calibrations = self.trainings_per_site * self.calibration_rounds
        return {
            "count": self.count,
            "training": replace(self.update, steps=self.rounds_per_site * self.update.steps),
            **({"calibration": replace(self.calibration, steps=calibrations)} if calibrations else {}),
            **{str(name): mechanism for name, mechanism in self.evaluations.items()},
        }

    def spent(self, rounds: int, calibrations: int, evaluations: int) -> float:
        """The epsilon of the count, and of this many releases of each other kind."""
        mechanisms = [
            self.count,
            replace(self.update, steps=rounds * self.update.steps),
            replace(self.calibration, steps=calibrations),
            *(replace(mechanism, steps=evaluations) for mechanism in self.evaluations.values()),
        ]
        return epsilon_of(mechanisms, self.study.privacy.delta)

    def divisor(self, patients: float) -> float:
        """What a step's summed gradient is divided by, given a released count of stays."""
        expected = self.update.sampling_rate * patients
        return min(expected, self.study.privacy.buckets) if self.bucketed else expected

    def gradient_noise(self, training: Training, patients: float) -> float:
        """The standard deviation of the noise in a gradient's entry, averaged over a whole training."""
        sites = len(training.sites)
        draws = sites * training.noise_sharers * self.study.training.rounds * self.update.steps
        return float(self.update.noise / self.divisor(patients / sites) / draws**0.5)

    def fixed_point(self, training: Training, patients: float) -> FixedPoint:
        """A scale that no entry of a site's weighted update reaches, given the training's released count."""
        per_step = 8 * self.study.gradient_clip + 9 * self.update.noise / self.divisor(patients)
        return FixedPoint(self.study.training.learning_rate * self.update.steps * per_step, len(training.sites))

    def calibration_fixed_point(self, training: Training, patients: float) -> FixedPoint:
        """The same for a site's sums in a round of calibration."""
        return FixedPoint(8 * max(CALIBRATION_BOUNDS) * patients + 9 * self.calibration.noise, len(training.sites))

    def keeps_noise(self, training: Training, patients: float) -> bool:
        """Whether a site's part of a shared noise outlasts rounding. Local noise is whole before it is rounded."""
        whole = self.study.training.learning_rate * self.update.noise / self.divisor(patients)
        code = self.fixed_point(training, patients)
        units = whole / training.noise_sharers**0.5 * code.limit / code.bound
        return training.noise_sharers == 1 or units >= LEAST_NOISE_UNITS


def plan_of(frozen: FrozenStudy) -> Plan:
    if frozen.format != FORMAT:
        raise ClinmmError(
            f"Study {frozen.study.name!r} was submitted to an earlier version of clinmm, which shared its budget out "
            "in another way. It cannot go on, and what it spent stays spent. Submit it again."
        )
    study = frozen.study
    plan = Plan(study, (), (), _EXACT, _EXACT, {}) if frozen.model_hash else make_plan(study, frozen.sites)
    if not frozen.validators:
        return plan
    whole = sum(release.share for release in evaluation_releases(study).values())

    def at(precision: float | None) -> dict[Name, Mechanism]:
        return _evaluations(study, precision and precision / whole)

    fitted = _fitted(study, lambda precision: list(at(precision).values())) if plan.private else None
    return replace(plan, validators=frozen.validators, validations=at(fitted))


def make_plan(study: Study, sites: Sequence[str]) -> Plan:
    """The plan for these training sites."""
    if not 2 <= len(sites) <= MOST_SITES:
        raise ClinmmError(
            f"A study needs from 2 to {MOST_SITES} training sites, so that one can be held out, but there "
            f"{'is 1' if len(sites) == 1 else f'are {len(sites)}'}. Give it more sites, or fewer."
        )
    names = tuple(sorted(sites))
    trainings = trainings_of(study, names)
    privacy, rate, local_steps = study.privacy, study.training.sampling_rate, study.training.local_steps or 1
    # One patient changes one bucket's clipped gradient into another, at most two clip norms away.
    update = Mechanism(0.0, study.gradient_clip * (2 if study.model.graph == "patients" else 1), rate, local_steps)
    plan = Plan(study, names, trainings, _EXACT, update, _evaluations(study, None))
    if not privacy.enabled:
        return plan
    steps = plan.rounds_per_site * local_steps
    if steps > MOST_STEPS:
        raise ClinmmError(
            f"Each site would take {steps:,} private steps, past the limit of {MOST_STEPS:,}. "
            "Lower training.rounds or training.local_steps."
        )

    parts, cap = shares(study), study.task.max_stays
    count_bound = cap * (2**0.5 if metrics_of(study).tallies else 1.0)
    calibrations = plan.trainings_per_site * CALIBRATION_ROUNDS

    def at(precision: float) -> Plan:
        calibration_sigma = sigma_for(CALIBRATION_SHARE * precision, steps=calibrations)
        return replace(
            plan,
            count=Mechanism(sigma_for(parts["count"] * precision), count_bound),
            update=replace(update, sigma=sigma_for(parts["training"] * precision, rate, steps)),
            calibration=Mechanism(calibration_sigma, cap * math.hypot(*CALIBRATION_BOUNDS)),
            evaluations=_evaluations(study, precision),
        )

    return at(_fitted(study, lambda precision: list(at(precision).mechanisms().values())))


def shares(study: Study) -> dict[str, float]:
    """Each release's part of a training site's budget, by noise precision."""
    evaluations = {str(name): release.share for name, release in evaluation_releases(study).items()}
    kind = metrics_of(study)
    count = COUNT_SHARE + TALLIES_SHARE * bool(kind.tallies)
    others = (
        {"calibration": CALIBRATION_SHARE} if study.privacy.enabled and kind.calibration_intercepts else {}
    ) | evaluations
    if (training := 1 - count - sum(others.values())) < COUNT_SHARE:
        raise ClinmmError(
            f"Study {study.name!r}: its other releases leave none of the budget for training. "
            "Lower privacy.evaluation_share, or turn evaluation.subgroups off."
        )
    return {"count": count, "training": training, **others}


def _evaluations(study: Study, precision: float | None) -> dict[Name, Mechanism]:
    return {
        name: Mechanism(0.0 if precision is None else sigma_for(release.share * precision), release.sensitivity)
        for name, release in evaluation_releases(study).items()
    }


def _fitted(study: Study, mechanisms_at: Callable[[float], Sequence[Mechanism]]) -> float:
    privacy = study.privacy
    if (precision := fit_precision(mechanisms_at, privacy.epsilon, privacy.delta)) is None:
        remedy = (
            f"The accountant is exact only to {2 * ERROR}, so raise privacy.epsilon to {10 * ERROR} or more."
            if privacy.epsilon < 10 * ERROR
            else "Raise privacy.delta or training.sampling_rate, or choose a privacy.epsilon between 1 and 20."
        )
        raise ClinmmError(
            f"Study {study.name!r}: a total epsilon of {privacy.epsilon:g} at delta {privacy.delta:g} "
            f"cannot be met. {remedy}"
        )
    return precision


def trainings_of(study: Study, sites: tuple[str, ...]) -> tuple[Training, ...]:
    """Each site is in every fold but one, so the number of folds bounds its time and its training steps."""
    folds = min(len(sites), study.evaluation.folds)
    groups = [sites[first::folds] for first in range(folds)]
    return tuple(_training(study, held_out, sites) for held_out in (*groups, ())) if sites else ()


def _training(study: Study, held_out: tuple[str, ...], sites: tuple[str, ...]) -> Training:
    members = tuple(site for site in sites if site not in held_out)
    count, colluders = len(members), study.aggregation.colluders
    masked = study.aggregation.secure and count > 1
    if masked and colluders > count - 2:
        raise ClinmmError(
            f"Study {study.name!r}: aggregation.colluders is {colluders}, but a training has only {count} sites. "
            f"Two must be honest for a sum to hide either, so lower it to {count - 2}."
        )
    # Without DP, either site of a sum of two would learn the other's exact update.
    least = max(study.aggregation.min_sites, 2 if study.privacy.enabled else 3)
    shared = masked and study.privacy.enabled and study.privacy.noise == "shared"
    colluders = max(colluders, shared)
    threshold = min(count, max((count + colluders) // 2 + 1, least))
    return Training(held_out, members, threshold, masked, max(1, threshold - colluders) if shared else 1)

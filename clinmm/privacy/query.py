"""The public description of what a site may release. Nothing here depends on a patient."""

from dataclasses import dataclass, replace

from clinmm.privacy.accounting import Mechanism


@dataclass(frozen=True)
class Descent:
    """Gradient steps that a site takes on its own noised sums, so that it uploads only their total change."""

    learning_rate: float
    steps: int = 1
    pull: float = 0.0
    """FedProx's pull towards the weights that the round began with."""
    buckets: int = 0
    """If patients read each other: they are dealt into so many buckets, and each bucket is clipped as one."""


@dataclass(frozen=True)
class Query:
    """A sum of one bounded vector for each patient, to which the gate adds Gaussian noise.

    Guarantee: adding or removing one patient moves the sum by at most `mechanism.sensitivity`, provided that each
    patient's vector is computed from their own stays and from public values alone.
    """

    name: str
    text: str
    """What it releases, in words for the person who approves it."""
    size: int | None
    """The length of the sum. None means one number for each of the model's weights."""
    bound: float
    """The norm to which the gate clips all that one patient adds."""
    share: float
    """Its part of the study's budget, by noise precision."""
    stays: int = 1
    """The most stays of one patient that count. They are drawn at random."""
    sampling_rate: float = 1.0
    rounds: int = 0
    """Its rounds in each training, where it is masked and summed over sites. With none, it is released once, as is."""
    descent: Descent | None = None
    """Given where the vectors are gradients."""
    shareable: bool = False
    """Whether shared noise applies to it though it has no descent."""
    final_only: bool = False
    """Folds go without it."""
    comparator: str = ""
    """The comparator that it trains, if any. Such a one is trained afresh in every training."""
    runs: int = 1
    """How often a site may release it in the whole study. The plan sets this and sigma."""
    sigma: float = 0.0
    """The noise's standard deviation over the sensitivity. Zero means a study without differential privacy."""

    @property
    def buckets(self) -> int:
        return self.descent.buckets if self.descent else 0

    @property
    def mechanism(self) -> Mechanism:
        """One release, as the accountant sees it. A patient can change a bucket's vector into its opposite."""
        sensitivity = self.bound * (2 if self.buckets else 1)
        return Mechanism(self.sigma, sensitivity, self.sampling_rate, self.descent.steps if self.descent else 1)

    def repeated(self, runs: int | None = None) -> Mechanism:
        """Return so many releases together, or else all that the study allows."""
        return replace(self.mechanism, steps=self.mechanism.steps * (self.runs if runs is None else runs))

    @property
    def noise(self) -> float:
        """The standard deviation of the noise on each entry of one sum."""
        return self.mechanism.noise

    def divisor(self, stays: float) -> float:
        """Return what turns a summed gradient into a mean, given a released count of stays."""
        expected = self.sampling_rate * stays
        return min(expected, self.buckets) if self.buckets else expected


@dataclass(frozen=True)
class Training:
    """The sites whose uploads are summed for one model: a fold that leaves some sites out, or the final model."""

    held_out: tuple[str, ...]
    sites: tuple[str, ...]
    threshold: int
    """The least number of sites in a sum."""
    masked: bool
    noise_sharers: int
    """Under shared noise, the sites less the study's colluders. Otherwise 1."""
    first_round: int = 0
    """Above zero, it goes on from the folds' models, which stand for so many rounds of descent."""

    def rounds_of(self, query: Query) -> int:
        """Return how often each of its sites releases this query."""
        if query.final_only and self.held_out:
            return 0
        return query.rounds - (self.first_round if query.descent and not query.comparator else 0)

    def sharers(self, query: Query, listed: int) -> int:
        """Return the n for which a site adds 1 / n of the noise's variance, in a round of so many sites.

        Parts of the noise add up only under masks, and only where an upload is linear in one noised sum.
        """
        is_linear = query.descent.steps == 1 and not query.buckets if query.descent else query.shareable
        return max(1, self.noise_sharers - (len(self.sites) - listed)) if self.masked and is_linear else 1

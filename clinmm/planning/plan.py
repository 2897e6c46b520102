"""The plan: a study's trainings, and its queries with the noise that makes them cost the study's epsilon.

Every party derives it from the study and the names of the sites. None of it depends on patients, and none
of it travels in a message.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from clinmm.evaluation.queries import COUNT_SHARE, WITHOUT_MODEL, count_query, evaluation_queries
from clinmm.methods.comparator_queries import comparator_queries
from clinmm.planning.approval import approval_query
from clinmm.planning.trainings import trainings_of
from clinmm.privacy.accounting import ERROR, epsilon_of, fit_precision, sigma_for
from clinmm.privacy.ledger import APPROVAL
from clinmm.privacy.query import Query, Training
from clinmm.runtime.errors import ClinmmError
from clinmm.study.registry import METHODS
from clinmm.study.roster import FORMAT, FrozenStudy
from clinmm.study.schema import MOST_SITES, Study

MOST_STEPS = 200_000
Queries = Mapping[str, Query]


@dataclass(frozen=True)
class Plan:
    study: Study
    sites: tuple[str, ...]
    trainings: tuple[Training, ...]
    queries: Queries
    """All that a training site releases in the whole study."""
    validators: tuple[str, ...] = ()
    """Sites that only score the final model."""
    validations: Queries = field(default_factory=dict)
    """All that a validator releases. Its evaluation takes all of the budget that approval leaves."""

    @property
    def everyone(self) -> tuple[str, ...]:
        return self.sites + self.validators

    @property
    def private(self) -> bool:
        return self.study.privacy.enabled

    @property
    def rounds(self) -> int:
        """The rounds of one training, over all of the method's queries."""
        return sum(query.rounds for query in self.queries.values())

    def query_of(self, round: int) -> Query:
        for query in self.queries.values():
            if (round := round - query.rounds) < 0:
                return query
        raise IndexError(round)

    def queries_at(self, site: str) -> Queries:
        return self.validations if site in self.validators else self.queries

    def reservation_at(self, site: str) -> list[Query | Training]:
        """Return what a site's ledger must allow: its queries, and the trainings that it joins."""
        return [*self.queries_at(site).values(), *(each for each in self.trainings if site in each.sites)]

    def evaluations_at(self, site: str) -> Queries:
        """Return the queries that a site answers when it scores a model."""
        once = {name: query for name, query in self.queries_at(site).items() if not query.rounds}
        return {name: query for name, query in once.items() if name not in ("count", APPROVAL)}

    def spent(self, site: str, runs: Mapping[str, int]) -> float:
        """Return the epsilon of so many releases of each query, at a site that has approved."""
        runs = {APPROVAL: 1, **runs}
        mechanisms = [query.repeated(runs.get(name, 0)) for name, query in self.queries_at(site).items()]
        return epsilon_of(mechanisms, self.study.privacy.delta)


def plan_of(frozen: FrozenStudy) -> Plan:
    if frozen.format != FORMAT:
        raise ClinmmError(
            f"Study {frozen.study.name!r} was submitted to an earlier version of clinmm, which shared its budget out "
            "in another way. It cannot go on, and what it spent stays spent. Submit it again."
        )
    study = frozen.study
    plan = Plan(study, (), (), {}) if frozen.model_hash else make_plan(study, frozen.sites)
    if not frozen.validators:
        if study.evaluation.folds == 0 and plan.trainings and study.trained_comparators():
            raise ClinmmError(
                f"Study {study.name!r}: with evaluation.folds = 0 and no site that validates, nobody would score the "
                "comparators that it trains. Remove them, or hold sites out."
            )
        return plan
    return replace(plan, validators=frozen.validators, validations=_with_noise(study, validation_queries(study)))


def make_plan(study: Study, sites: Sequence[str]) -> Plan:
    """Return the plan for these training sites."""
    if not 2 <= len(sites) <= MOST_SITES:
        remedy = (
            "Give it more sites." if len(sites) < 2 else "Import the data with --pool-below, which joins small sites."
        )
        raise ClinmmError(
            f"A study needs from 2 to {MOST_SITES} training sites, but there "
            f"{'is 1' if len(sites) == 1 else f'are {len(sites)}'}. {remedy}"
        )
    names = tuple(sorted(sites))
    trainings = trainings_of(study, names)
    joined = [training for training in trainings if names[0] in training.sites]  # Every site joins as many rounds.
    return Plan(study, names, trainings, _with_noise(study, training_queries(study, joined)))


def training_queries(study: Study, joined: Sequence[Training]) -> list[Query]:
    """Return, with no noise yet, the queries of a site that joins these trainings."""
    count = count_query(study)
    is_scored = study.evaluation.folds != 0 or not study.has_model
    evaluations = [query for query in evaluation_queries(study) if is_scored or query.name in WITHOUT_MODEL]
    approval = approval_query(study)
    rest = 1 - count.share - approval.share - sum(query.share for query in evaluations)
    trained = sum(bool(each.model) for each in study.comparators.values())
    own: list[Query] = METHODS.part(study.training.method, "queries")(study.of_model(), rest / (1 + trained))
    own += comparator_queries(study, rest * trained / (1 + trained))
    if not own:
        scale = 1 + rest / sum(query.share for query in evaluations)
        evaluations = [replace(query, share=query.share * scale) for query in evaluations]
    elif own[0].share < COUNT_SHARE:
        raise ClinmmError(
            f"Study {study.name!r}: its other releases leave none of the budget for training. "
            "Lower privacy.evaluation_share, or turn evaluation.subgroups off."
        )
    runs = [replace(query, runs=sum(training.rounds_of(query) for training in joined)) for query in own]
    told = [replace(query, text=f"up to {query.runs:,} {query.text}") for query in runs]
    return [count, *told, *evaluations, approval]


def validation_queries(study: Study) -> list[Query]:
    """Return, with no noise yet, the queries of a site that only scores the final model."""
    evaluations = evaluation_queries(study)
    approval = approval_query(study)
    scale = (1 - approval.share) / sum(query.share for query in evaluations)
    return [*(replace(query, share=query.share * scale) for query in evaluations), approval]


def _with_noise(study: Study, queries: list[Query]) -> Queries:
    """Share the budget out by noise precision, and scale it until the accountant puts the total just under epsilon."""
    privacy = study.privacy
    if not privacy.enabled:
        return {query.name: query for query in queries}
    if (steps := max(query.repeated().steps for query in queries)) > MOST_STEPS:
        raise ClinmmError(
            f"Each site would take {steps:,} private steps, past the limit of {MOST_STEPS:,}. "
            "Lower training.rounds or training.local_steps."
        )

    def at(precision: float) -> list[Query]:
        return [
            replace(query, sigma=sigma_for(query.share * precision, query.sampling_rate, query.repeated().steps))
            for query in queries
        ]

    precision = fit_precision(lambda each: [query.repeated() for query in at(each)], privacy.epsilon, privacy.delta)
    if precision is None:
        remedy = (
            f"The accountant is exact only to {2 * ERROR}, so raise privacy.epsilon to {5 * ERROR} or more."
            if privacy.epsilon < 5 * ERROR
            else "Raise privacy.delta or training.sampling_rate, or choose a privacy.epsilon between 1 and 20."
        )
        raise ClinmmError(
            f"Study {study.name!r}: a total epsilon of {privacy.epsilon:g} at delta {privacy.delta:g} "
            f"cannot be met. {remedy}"
        )
    return {query.name: query for query in at(precision)}

"""Approving a study, withdrawing from one, and telling a person what either would mean."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clinmm.evaluation.metrics import describe_task
from clinmm.planning.plan import plan_of, training_queries, validation_queries
from clinmm.planning.trainings import colluders_of, trainings_of
from clinmm.privacy.accounting import quick_epsilon_of
from clinmm.privacy.query import Training
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FORMAT, FrozenStudy
from clinmm.study.schema import Study
from clinmm.transport.control import ACTIVE, stance_text
from clinmm_client.budget import outlook_text, reserve
from clinmm_client.enrol import one_site
from clinmm_client.home import Home
from clinmm_client.offers import Offers, cost_of, require_package

if TYPE_CHECKING:
    from clinmm.data.site import Cohort


def approve(offers: Offers, study: str) -> "Cohort":
    """Check the policy, the budget and the data, and then reserve the study's whole cost."""
    from clinmm.data.site import outcome_problem

    home, study = offers.home, study.strip().lower()
    if len(study) != 64:
        raise ClinmmError(
            "Approve a study by its whole hash of 64 characters, after comparing it with the other sites."
        )
    if offers.stages().get(study) not in ACTIVE:
        raise ClinmmError(f"No study with the hash {study} is on offer. `clinmm-client studies` lists those that are.")
    try:
        frozen = offers.require_allowed(study)
        cohort = own_cohort(home, frozen).labelled()
        if problem := outcome_problem(cohort, frozen.study):
            raise ClinmmError(problem)
        reserve(offers, study, cohort.stays["subject_id"])
        home.ledger.approve(study)
    except RefusalError as refusal:
        home.ledger.note("refused", study=study, code=refusal.code.name)
        raise
    return cohort


def withdraw(offers: Offers, study: str) -> None:
    """From when this returns, nothing more is released, whether or not the coordinator has heard."""
    try:
        name = offers.study(study).study.name
    except RefusalError:
        name = ""
    offers.home.ledger.end(study, name, "withdrawn")


def own_cohort(home: Home, frozen: FrozenStudy) -> "Cohort":
    """The site's stays for a study, without the patients who have opted out. An own encoder is tested first."""
    from clinmm.data.site import load_cohort
    from clinmm.models.self_test import require_self_test

    require_package(home, frozen)
    require_self_test(frozen.study)
    return load_cohort(one_site(Path(home.enrolment.data)), frozen.study, home.opt_outs)


def describe(offers: Offers, study: str) -> dict[str, Any]:
    """A study in plain words. All of it is derived here, from the text whose hash is shown."""
    home, stage, state = offers.home, offers.stages()[study], offers.home.ledger.state(study)
    stance = stance_text(offers.stance(study)) if stage in ACTIVE else state or "never approved"
    found: dict[str, Any] = {"id": study[:8], "hash": study, "stage": stage, "stance": stance, "objection": None}
    try:
        frozen = offers.study(study)
        leaves = _what_leaves(frozen, home.site)
    except ClinmmError as refusal:
        return found | {"name": "", "objection": str(refusal)}
    try:
        if stage in ACTIVE:
            offers.require_allowed(study)
    except RefusalError as refusal:
        found["objection"] = str(refusal)
    cost = cost_of(frozen)
    return found | {
        "name": frozen.study.name,
        "task": describe_task(frozen.study),
        "package": frozen.study.model.package,
        "reads": _what_is_read(frozen.study),
        "patient_ids": about_ids(home),
        "leaves": leaves,
        "sites": {member.name: "trains" if member.trains else "validates" for member in frozen.roster},
        "cost": cost and vars(cost),
        "left": vars(home.account(without=study).left),
        "outlook": outlook_text(home, cost, without=study),
    }


def about_ids(home: Home) -> str:
    """Where this site's patient ids came from, or why its data cannot say."""
    try:
        return one_site(Path(home.enrolment.data)).about_ids()
    except ClinmmError as problem:
        return str(problem)


def _what_is_read(study: Study) -> dict[str, list[str]]:
    read = {name: feature.codes for name, feature in study.features.items()}
    if visits := study.task.visit_history:
        name = "the codes of every visit"
        read[name] = [*read.get(name, ()), *visits.codes]
    if study.knowledge:
        name = f"concepts (from {' '.join(study.knowledge.codes) or 'no further codes'})"
        read[name] = [*read.get(name, ()), *study.knowledge.codes]
    return read


def _what_leaves(frozen: FrozenStudy, site: str) -> list[str]:
    if frozen.format != FORMAT:
        return ["An earlier version of clinmm planned this study. `clinmm-client audit` lists what it released."]
    study = frozen.study
    joined = [training for training in trainings_of(study, frozen.sites) if site in training.sites]
    noise = "with noise" if study.privacy.enabled else "EXACT, WITH NO NOISE"
    least = min((training.threshold if training.masked else 0 for training in joined), default=0)
    hidden = (
        f"masked so that the coordinator alone sees only sums of at least {least} sites"
        if least
        else "SOME OR ALL UNMASKED"
    )
    lines = [
        f"{query.text.capitalize()}, {noise}, {hidden}." if query.rounds else f"Once, {noise}: {query.text}."
        for query in (training_queries(study, joined) if joined else validation_queries(study))
    ]
    if (cap := study.task.max_stays) > 1:
        lines.append(f"Counts and results take up to {cap} stays of each patient, and any noise covers them all.")
    if least and not study.privacy.enabled:
        lines.append("With no noise, the masks hide nothing from a dishonest coordinator.")
    if any(training.noise_sharers > 1 for training in joined):
        lines.append(_shared_noise_text(frozen, joined))
    if joined and not study.evaluation.folds:
        return [*lines, "No site is held out, so no scores leave this one."]
    if joined:
        return [*lines, "Any scores are of the model that the coordinator sends as never having seen this site."]
    model = (
        f"the saved model {frozen.model_hash}" if frozen.model_hash else "the model that the coordinator sends as final"
    )
    return [*lines, f"Any scores are those of {model}."]


def _shared_noise_text(frozen: FrozenStudy, joined: list[Training]) -> str:
    """If every other site colludes, only this site's own part of the noise is left."""
    mechanisms = []
    for query in plan_of(frozen).queries.values():
        sharers = max(training.sharers(query, len(training.sites)) for training in joined)
        mechanisms.append(replace(query.repeated(), sigma=query.sigma / sharers**0.5))
    return (
        f"The sites share the noise on the updates. The stated epsilon holds if at most "
        f"{colluders_of(frozen.study, len(frozen.sites))} of the others collude with the coordinator. "
        f"If all do, epsilon is at most {math.ceil(quick_epsilon_of(mechanisms, frozen.study.privacy.delta)):,}."
    )

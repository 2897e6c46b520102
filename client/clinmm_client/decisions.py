"""Telling a person what a study would mean, withdrawing from one, and the cohort of one that was approved."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clinmm.evaluation.metrics import describe_task
from clinmm.planning.plan import plan_of, training_queries, validation_queries
from clinmm.planning.trainings import colluders_of, trainings_of
from clinmm.privacy.accounting import quick_epsilon_of
from clinmm.privacy.ledger import APPROVAL, is_subtracted
from clinmm.privacy.lifetime import Budget
from clinmm.privacy.query import Training
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FORMAT, FrozenStudy
from clinmm.study.schema import Study
from clinmm.study.words import duration_in_words
from clinmm.transport.control import ACTIVE, stance_text
from clinmm_client import snapshot
from clinmm_client.budget import outlook_text
from clinmm_client.enrol import one_site
from clinmm_client.home import Home
from clinmm_client.offers import Offers, cost_of, require_package

if TYPE_CHECKING:
    from clinmm.data.site import Cohort


def withdraw(offers: Offers, study: str) -> None:
    """From when this returns, nothing more is released, whether or not the coordinator has heard."""
    try:
        name = offers.study(study).study.name
    except RefusalError:
        name = ""
    offers.home.ledger.end(study, name, "withdrawn")
    snapshot.delete(offers.home, study)


def own_cohort(home: Home, frozen: FrozenStudy) -> "Cohort":
    """The stays that were approved, without the patients who have opted out. An own encoder is tested first."""
    from clinmm.models.self_test import require_self_test

    require_package(home, frozen)
    require_self_test(frozen.study)
    return snapshot.load(home, frozen)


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
            found["objection"] = lapse_of(offers, frozen)
            if state == "approved":
                found["approved_data"] = {key: snapshot.about(home, study)[key] for key in ("time", "digest")}
    except RefusalError as refusal:
        found["objection"] = str(refusal)
    cost = cost_of(frozen)
    return found | {
        "name": frozen.study.name,
        "about": frozen.study.about.stated(),
        "approve_by": frozen.deadline_text,
        "task": describe_task(frozen.study),
        "task_in_words": describe_task(frozen.study, in_words=True),
        "cohort": _who_is_in(frozen.study),
        "package": frozen.study.model.package,
        "reads": _what_is_read(frozen.study),
        "patient_ids": about_ids(home),
        "leaves": leaves,
        "sites": {member.name: "trains" if member.trains else "validates" for member in frozen.roster},
        "cost": cost and vars(cost),
        "price": _price(home, study, cost),
        "left": vars(home.account(without=study).left),
        "outlook": outlook_text(home, cost, without=study),
    }


def lapse_of(offers: Offers, frozen: FrozenStudy) -> str | None:
    """Return why it is too late for a first approval, if it is."""
    if frozen.is_overdue and offers.home.ledger.state(frozen.hash) in (None, "reserved"):
        return f"The study was to be approved by {frozen.deadline_text}. Ask the coordinator to offer it again."
    return None


def about_ids(home: Home) -> str:
    """Where this site's patient ids came from, or why its data cannot say."""
    try:
        return one_site(Path(home.enrolment.data)).about_ids()
    except ClinmmError as problem:
        return str(problem)


def _who_is_in(study: Study) -> list[str]:
    task = study.task
    if task.labels:
        who = f"Every patient in this site's label files for {task.labels}, at the times that those give."
    elif task.kind == "none":
        who = f"Every patient with a stay that began with {task.index}, unless it had ended after {task.observe}."
    elif task.every:
        who = (
            f"Every patient with a stay that began with {task.index}, every {task.every} for up to {task.until}, until "
            "discharge, death or the outcome. A stay is left out if its end is unknown."
        )
    elif task.visit_history:
        who = f"Every patient with a visit that ended in {task.index} and has one of the study's codes."
    else:
        who = (
            f"Every patient with a stay that began with {task.index}. A stay is left out if it had ended in "
            f"{'discharge, ' * (task.horizon == 'discharge')}death or the outcome {duration_in_words(task.observe)} "
            "later, or if its outcome is unknown."
        )
    counted = ["A patient who is left out still counts in the flow, and so spends privacy."] * bool(study.flow_reasons)
    approved = "The data count as they are at approval. Patients on the opt-out list are left out, then or later."
    return [who, *study.cohort.sentences(study.features), *counted, approved]


def _price(home: Home, study: str, cost: Budget | None) -> str:
    if cost is None:
        return "UNBOUNDED, since it has no differential privacy."
    price = f"Epsilon {cost.epsilon:g} and delta {cost.delta:g}."
    row = home.ledger.study(study)
    state = row["state"] if row else None
    if is_subtracted(row) if row else home.account().cost_within(cost) is cost:
        return f"{price} It needs about the whole lifetime budget, so NONE OF IT COMES BACK once `approve` has run."
    when = {
        None: "Approval sets all of it aside, and what the study does not use comes back when it ends.",
        "reserved": "It is set aside, though the study is not yet approved. A withdrawal frees nearly all of it.",
        "approved": "It is set aside, and what the study does not use comes back when it ends.",
    }
    return f"{price} {when.get(state, '')}".strip()


def _what_is_read(study: Study) -> dict[str, list[str]]:
    read = {name: feature.codes for name, feature in study.features.items()}
    if visits := study.task.visit_history:
        name = "the codes of every visit"
        read[name] = [*read.get(name, ()), *visits.codes]
    if codes := study.cohort.codes:
        name = "the codes of the cohort's rules"
        read[name] = [*read.get(name, ()), *codes]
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
        f"{query.text[0].upper()}{query.text[1:]}, {noise}, {hidden}."
        if query.rounds
        else f"Once, {noise}: {query.text}."
        for query in (training_queries(study, joined) if site in frozen.sites else validation_queries(study))
        if query.name != APPROVAL
    ]
    lines += [f"The comparator {name} is {each.in_words()}." for name, each in study.comparators.items()]
    if study.task.most_rows > 1:
        lines.append(f"Counts and results take {study.task.rows_text} of each patient, and any noise covers them all.")
    if least and not study.privacy.enabled:
        lines.append("With no noise, the masks hide nothing from a dishonest coordinator.")
    if any(training.noise_sharers > 1 for training in joined):
        lines.append(_shared_noise_text(frozen, joined))
    if not study.has_model:
        return [*lines, "No model is trained or scored."]
    if joined and study.evaluation.folds == 0:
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

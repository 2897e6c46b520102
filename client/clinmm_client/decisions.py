"""Approving a study, withdrawing from one, and telling a person what either would mean."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.evaluation.releases import evaluation_releases
from clinmm.methods.dp_sgd import CALIBRATION_ROUNDS, CALIBRATION_TEXT
from clinmm.planning.plan import plan_of, shares, trainings_of
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FrozenStudy
from clinmm.study.schema import Study
from clinmm.transport.control import ACTIVE, stance_text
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
        plan_of(frozen)
        cohort = own_cohort(home, frozen).labelled()
        if problem := outcome_problem(cohort, frozen.study):
            raise ClinmmError(problem)
        home.ledger.reserve(study, frozen.study.name, cost_of(frozen), home.policy.lifetime)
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
    cost, left = cost_of(frozen), home.ledger.left(home.policy.lifetime, without=study)
    return found | {
        "name": frozen.study.name,
        "task": describe_task(frozen.study.model_dump()),
        "package": frozen.study.model.package,
        "reads": _what_is_read(frozen.study),
        "patient_ids": about_ids(home),
        "leaves": leaves,
        "sites": {member.name: "trains" if member.trains else "validates" for member in frozen.roster},
        "cost": cost and vars(cost),
        "left": vars(left),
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
    study = frozen.study
    noise = "with noise" if study.privacy.enabled else "EXACT, WITH NO NOISE"
    summaries = [f"Once, {noise}: {release.text}." for release in evaluation_releases(study).values()]
    if (cap := study.task.max_stays) > 1:
        summaries.append(f"Counts and results take up to {cap} stays of each patient, and any noise covers them all.")
    if site not in frozen.sites:
        model = f"the saved model {frozen.model_hash}" if frozen.model_hash else "the final model"
        return [*summaries, f"Any scores are those of {model}."]
    joined = [training for training in trainings_of(study, frozen.sites) if site in training.sites]
    masking = "masked so that the coordinator sees only sums of at least {} sites"
    hidden = (
        masking.format(min(t.threshold for t in joined)) if all(t.masked for t in joined) else "SOME OR ALL UNMASKED"
    )
    calibrates = frozen.format > 1 and "calibration" in shares(study)
    shared = " that the sites share" * any(training.noise_sharers > 1 for training in joined)
    return [
        f"Once, {noise}: {metrics_of(study).count_text}.",
        f"Up to {len(joined) * study.training.rounds:,} updates of the model's weights, {noise}{shared}, {hidden}.",
        *[f"{CALIBRATION_ROUNDS} times after each training, {noise}, {hidden}: {CALIBRATION_TEXT}."] * calibrates,
        *summaries,
        "Any scores are those of a model that never saw this site.",
    ]

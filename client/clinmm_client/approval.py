"""Approving a study on the site's data as they are now.

Whether a study is approved is seen by the coordinator. So it rests on public grounds, on one noised count and on a
person's word, and never on an exact finding.
"""

import getpass
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from clinmm.check import check_for_approval
from clinmm.check.count import approval_rows, doubts
from clinmm.data.site import Cohort
from clinmm.models.self_test import require_self_test
from clinmm.planning.plan import plan_of
from clinmm.privacy.deadline import Clock, Deadlines
from clinmm.privacy.gate import Gate
from clinmm.privacy.ledger import APPROVAL
from clinmm.privacy.masking import Masks
from clinmm.privacy.sampling import Patients
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FrozenStudy
from clinmm.transport.control import ACTIVE
from clinmm_client import snapshot
from clinmm_client.budget import reserve
from clinmm_client.decisions import lapse_of
from clinmm_client.enrol import one_site
from clinmm_client.home import Home
from clinmm_client.offers import Offers
from clinmm_client.policy_log import note_policy

MOST_CHARACTERS = 200
"""Of an approver's name, and of a reference."""
_DEADLINES, _LEAST_SECONDS = "approval-deadline.json", 0.125
_DRAWN_BEFORE = "The count that judges the data is drawn only once, so it cannot speak for them as they are now."


@dataclass(frozen=True)
class Review:
    """What approval found. All of it stays at the site."""

    notes: list[str]
    """Sentences on the cohort, and on the data that the study runs on."""
    doubts: list[str] = field(default_factory=list)
    """Why the study needs, or needed, a person's word."""
    check: dict[str, Any] | None = None
    """The exact report, as `clinmm check --json` gives it. None if the data were not read."""


class DoubtError(ClinmmError):
    """The study is reserved and not approved. It waits for `anyway`, or for a withdrawal."""

    def __init__(self, review: Review) -> None:
        remedy = (
            "Mend the data or mapping.toml until `clinmm-client check` passes, and then approve with --anyway, which "
            "also accepts the data as they are. Or withdraw: `clinmm-client studies` says what that frees."
        )
        super().__init__("\n".join(["Not approved yet.", *review.doubts, remedy]))
        self.review = review


def approve(offers: Offers, study: str, *, anyway: bool = False, by: str | None = None, reference: str = "") -> Review:
    """Reserve a study's cost, judge the data, and let the study run on a snapshot of them.

    Without `anyway` it raises `DoubtError` if the count shows a fault in many patients, or was drawn before. A study
    that has started keeps its snapshot. `by` and `reference` go into the audit log.
    """
    home, study = offers.home, study.strip().lower()
    who = {"by": _account_name() if by is None else by.strip(), "reference": reference.strip()}
    if not who["by"] or max(map(len, who.values())) > MOST_CHARACTERS:
        raise ClinmmError(f"--by needs a name. It and --reference may have at most {MOST_CHARACTERS} characters.")
    if len(study) != 64:
        raise ClinmmError(
            "Approve a study by its whole hash of 64 characters, after comparing it with the other sites."
        )
    if offers.stages().get(study) not in ACTIVE:
        raise ClinmmError(f"No study with the hash {study} is on offer. `clinmm-client studies` lists those that are.")
    try:
        frozen = offers.require_allowed(study)
        if lapsed := lapse_of(offers, frozen):
            raise ClinmmError(lapsed)
        note_policy(home)
        return _standing(offers, study, anyway) or _approve(offers, frozen, anyway, who)
    except RefusalError as refusal:
        home.ledger.note("refused", study=study, code=refusal.code.name)
        raise


def _standing(offers: Offers, study: str, anyway: bool) -> Review | None:
    """Return how an earlier approval stands, unless there is none, or it is to be replaced."""
    if offers.stance(study) != "approved":
        return None
    has_started = offers.home.ledger.count_of_releases(study) > 1
    if anyway and not has_started:
        return None
    when = snapshot.about(offers.home, study)["time"]
    notes = [f"It was approved before, and runs on the data as they were at {when}."]
    return Review(notes + ["To put the data as they are now in their place, add --anyway."] * (not has_started))


def _approve(offers: Offers, frozen: FrozenStudy, anyway: bool, who: dict[str, str]) -> Review:
    """The coordinator can tell when a study is reserved and when it is approved, so each follows a deadline."""
    home, study = offers.home, frozen.hash
    query = plan_of(frozen).queries_at(home.site)[APPROVAL]
    require_self_test(frozen.study)
    deadlines = Deadlines(home.folder(study) / _DEADLINES, lambda work, seconds: None, Clock())
    with deadlines.held("reading", _LEAST_SECONDS):
        folder = one_site(Path(home.enrolment.data))
        digest = folder.digest()
        validates = home.site in frozen.validators
        cohort, faults, report = check_for_approval(frozen.study, folder, home.opt_outs, validates=validates)
        if folder.digest() != digest:
            raise ClinmmError(f"{folder.path} changed while it was read. Approve again when the import has finished.")
        patients = cohort.patients

    charged = reserve(offers, study, patients)
    home.ledger.record(study, query, APPROVAL)
    with ExitStack() as kept:
        with deadlines.held("judging", _LEAST_SECONDS):
            if charged is not None:
                cohort = cohort.without(np.setdiff1d(patients, charged).tolist(), "cannot afford the study")
            cohort = cohort.without_repeats(faults)
            was_drawn = home.ledger.value(study, APPROVAL) is not None
            sums = _count(home, frozen, cohort, faults)
            found = doubts(frozen.study, sums, query.noise) + [_DRAWN_BEFORE] * was_drawn
            review = Review([cohort.labelled().summary(), folder.about_ids()], found, report)
            if found and not anyway:
                home.ledger.note("doubted", study=study, data_sha256=digest, **who)
                raise DoubtError(review)
            kept.enter_context(snapshot.taking(home, study, cohort, digest))
        home.ledger.approve(study, data_sha256=digest, anyway=bool(found), **who)
    return review


def _count(home: Home, frozen: FrozenStudy, cohort: Cohort, faults: pl.DataFrame) -> list[float]:
    """Return the approval query's noised sum. The gate draws it once, and gives the same ever after."""
    patients, rows = approval_rows(frozen.study, cohort, faults)
    masks = Masks(frozen.hash, home.site, home.signing_key, frozen.signing_keys)
    gate = Gate(home.ledger, frozen.hash, Patients(patients.to_numpy()), masks, on_failure=lambda failure: None)
    return gate.release(plan_of(frozen).queries_at(home.site)[APPROVAL], rows.__getitem__)


def _account_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"

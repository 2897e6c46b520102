"""What the console's buttons do. Each calls the function behind a command, and says how that went."""

from collections import deque
from pathlib import Path

from clinmm.check import check_for_approval
from clinmm.models.self_test import require_self_test
from clinmm.privacy.audit import verified
from clinmm.report.page import REPORT
from clinmm_client import approval
from clinmm_client.console.jobs import Outcome
from clinmm_client.enrol import one_site
from clinmm_client.export import keep_reports
from clinmm_client.offers import Offers


def refresh(offers: Offers) -> Outcome:
    if trouble := offers.refresh():
        return Outcome("The coordinator could not be asked", "bad", [trouble])
    return Outcome("The coordinator answered")


def verify(offers: Offers) -> Outcome:
    (last,) = deque(verified(offers.home.ledger.database), 1)
    notes = [f"Its last hash is {last['hash']}. Keep that elsewhere, and a log that is rewritten later will show."]
    return Outcome(f"The chain of {last['number']:,} entries is whole, and matches the ledger", notes=notes)


def check(offers: Offers, study: str) -> Outcome:
    """Unlike the command, it drafts no mapping, which is not a steward's to judge."""
    home = offers.home
    frozen = offers.require_allowed(study)
    require_self_test(frozen.study)
    folder, validates = one_site(Path(home.enrolment.data)), home.site in frozen.validators
    cohort, _, report = check_for_approval(frozen.study, folder, home.opt_outs, validates=validates)
    notes = [cohort.labelled().summary()]
    if report["passed"]:
        return Outcome("The data suit this study", "good", notes, report)
    return Outcome("The data have errors", "bad", notes, report)


def approve(offers: Offers, study: str, *, anyway: bool, by: str, reference: str) -> Outcome:
    offers.refresh()
    try:
        review = approval.approve(offers, study, anyway=anyway, by=by, reference=reference)
    except approval.DoubtError as error:
        return Outcome("Not approved yet", "waiting", [*error.review.doubts, *error.review.notes], error.review.check)
    return Outcome("Approved", "good", [*review.notes, *_tell_coordinator(offers)], review.check)


def tell_of_withdrawal(offers: Offers) -> Outcome:
    return Outcome("Nothing more will leave this site for this study", notes=_tell_coordinator(offers))


def make_reports(offers: Offers, study: str) -> Outcome:
    notes = keep_reports(offers, study)
    if any(offers.home.folder(study).glob(f"*/{REPORT}")):
        return Outcome("The reports are ready", "waiting" if notes else "good", notes)
    return Outcome("There is no report", "waiting", notes)


def _tell_coordinator(offers: Offers) -> list[str]:
    """Return a note if that failed."""
    return ["The coordinator could not be told yet. It will be when the client next connects."] * bool(offers.refresh())

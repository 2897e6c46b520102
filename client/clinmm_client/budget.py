"""Reserving a study's cost, and saying what is left of the site's lifetime budget."""

from pathlib import Path
from sqlite3 import Row
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clinmm.privacy.ledger import OPEN, Ids, is_subtracted
from clinmm.privacy.lifetime import Account, Budget
from clinmm.runtime.codes import Code, RefusalError
from clinmm.study.schema import Privacy
from clinmm_client.home import POLICY, Home
from clinmm_client.offers import Offers, cost_of

USUAL_STUDY = Budget(Privacy().epsilon, Privacy().delta)


def reserve(offers: Offers, study: str, patients: ArrayLike) -> Ids | None:
    """Set a study's cost aside, given the `subject_id` of everyone whose records it could touch.

    Where each patient has an account, return those who could afford it. The study may touch nobody else.
    """
    from clinmm.planning.plan import plan_of

    home, frozen = offers.home, offers.study(study)
    policy = home.policy
    cohort = (np.unique(np.asarray(patients, np.int64)), _former_ids(home)) if policy.patient_accounts else None
    plan = plan_of(frozen).reservation_at(home.site)
    home.ledger.reserve(study, frozen.study.name, cost_of(frozen), policy.lifetime, plan, cohort)
    if (charged := home.ledger.patients(study)) is None or cohort is None:
        return charged
    # A record that was merged into a patient's since they were charged brings its own spending.
    return charged[home.ledger.room_of(charged, cohort[1], home.account()) >= -1e-9]


def _former_ids(home: Home) -> Ids:
    """Return each patient who had another id, beside that id. Refuses ids that cannot outlast an import."""
    from clinmm_client.enrol import one_site

    site = one_site(Path(home.enrolment.data))
    if not site.has_lasting_ids():
        raise RefusalError(
            Code.POLICY,
            f"{home.path / POLICY} gives each patient an account, but the ids in {site.path} are row numbers, or the "
            "import did not record where they came from. Import the data again, a table with --subject. "
            "Or turn patient_accounts off.",
        )
    return site.merged_ids()


def outlook(account: Account, cost: Budget | None = None) -> dict[str, Any]:
    """Return what is left, and about how many more studies of this cost that pays for."""
    cost = cost or USUAL_STUDY
    more = {"epsilon": cost.epsilon, "delta": cost.delta, "studies": account.studies_left(cost)}
    return {
        "lifetime": vars(account.lifetime),
        "left": vars(account.left),
        "share_left": account.share_left,
        "more": more,
    }


def outlook_text(home: Home, cost: Budget | None = None, without: str = "") -> str:
    found = outlook(home.account(without), cost)
    lifetime, more = found["lifetime"], found["more"]
    whose = "a new patient's" if home.policy.patient_accounts else "the site's"
    studies = {0: "no more studies", 1: "1 more study"}.get(more["studies"], f"about {more['studies']:,} more studies")
    return (
        f"{found['share_left']:.0%} of {whose} lifetime budget (epsilon {lifetime['epsilon']:g}, delta "
        f"{lifetime['delta']:g}) is left. That pays for {studies} at epsilon {more['epsilon']:g}, or for one at up to "
        f"{found['left']['epsilon']:g}."
    )


def ledger(home: Home) -> dict[str, Any]:
    """Return the ledger as `clinmm-client ledger` shows it."""
    studies = [ledger_line(home, row) for row in home.ledger.studies()]
    return outlook(home.account()) | {"text": outlook_text(home), "studies": studies}


def ledger_line(home: Home, row: Row) -> dict[str, Any]:
    """Return what one of the ledger's studies has cost."""
    spent, patients = home.ledger.spent(row["hash"]), home.ledger.patients(row["hash"])
    is_in_full = row["state"] in OPEN or (row["charged"] and is_subtracted(row))
    return {
        "id": row["hash"][:8],
        **{key: row[key] for key in ("hash", "name", "state", "delta")},
        "releases": home.ledger.count_of_releases(row["hash"]),
        "counted": row["epsilon"] if is_in_full else spent,
        "spent": spent,
        "patients": None if patients is None else len(patients),
    }

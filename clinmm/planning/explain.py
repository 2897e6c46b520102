"""A plan as plain data, for people to read before they run or approve it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from clinmm.data.store import SiteFolder
from clinmm.planning.forecast import USUAL_AUROC, forecast
from clinmm.planning.plan import Plan
from clinmm.planning.sizes import given_sizes, size_at
from clinmm.privacy.accounting import epsilon_of
from clinmm.runtime.errors import ClinmmError


def explain(plan: Plan) -> dict[str, Any]:
    study = plan.study
    return {
        "study": study.name,
        "sites": list(plan.sites),
        "model": study.model.name,
        "rounds": study.training.rounds if plan.trainings else 0,
        "local_steps": plan.query_of(0).mechanism.steps if plan.trainings else 0,
        "trainings": [asdict(each) | {"rounds": each.rounds_of(plan.query_of(0))} for each in plan.trainings],
        "privacy": _privacy(plan) if plan.private else None,
    }


def forecast_of(
    plan: Plan,
    folders: Sequence[SiteFolder],
    patients: Sequence[int],
    rate: float | None = None,
    auroc: float = USUAL_AUROC,
) -> dict[str, Any] | None:
    """Return the forecast for sites with so many `patients`, or else for those in `folders`. With neither, None."""
    study = plan.study
    if not 0.55 <= auroc <= 0.99:
        raise ClinmmError(f"--auroc {auroc:g} should be from 0.55 to 0.99.")
    if not study.has_model:
        return None
    if patients:
        return forecast(study, given_sizes(study, plan.sites, patients, rate), auroc)
    if rate is not None:
        raise ClinmmError("--rate goes with the sites' sizes. Add --patients, or leave it out.")
    return forecast(study, {each.name: size_at(study, each) for each in folders}, auroc) if folders else None


def _privacy(plan: Plan) -> dict[str, Any]:
    privacy = plan.study.privacy
    mechanisms = {name: query.repeated() for name, query in plan.queries.items()}
    releases = {
        name: {
            **asdict(mechanism),
            "share": plan.queries[name].share,
            "epsilon_alone": epsilon_of([mechanism], privacy.delta),
        }
        for name, mechanism in mechanisms.items()
    }
    total = epsilon_of(mechanisms.values(), privacy.delta)
    return {"epsilon": privacy.epsilon, "delta": privacy.delta, "total": total, "releases": releases}

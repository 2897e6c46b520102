"""A plan as plain data, for people to read before they run or approve it."""

from dataclasses import asdict
from typing import Any

from clinmm.models.network import Network
from clinmm.planning.plan import Plan
from clinmm.privacy.accounting import epsilon_of


def explain(plan: Plan) -> dict[str, Any]:
    study = plan.study
    return {
        "study": study.name,
        "sites": list(plan.sites),
        "model": study.model.name,
        "weights": len(Network(study).weights()),
        "rounds": study.training.rounds,
        "local_steps": plan.query_of(0).mechanism.steps,
        "trainings": [asdict(each) | {"rounds": each.rounds_of(plan.query_of(0))} for each in plan.trainings],
        "privacy": _privacy(plan) if plan.private else None,
    }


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

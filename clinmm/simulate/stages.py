"""Telling the user how far a simulation has got."""

from collections.abc import Callable

from clinmm.planning.plan import Plan, training_queries
from clinmm.study.schema import Study

Report = Callable[[str, int, int], None]
"""Is told the stage in words, the work done, and the work in all. Before training, the work in all is zero."""
AMPLE_STEP = 2500
"""Patients. A larger step costs time in proportion, and gains little."""


def advice_on_time(study: Study, patients: int) -> str | None:
    """Only a simulation can give it: a real study's plan is fixed before any site has released a count."""
    query = training_queries(study, ())[1]
    rate = query.sampling_rate
    if not query.descent or rate * patients <= 2 * AMPLE_STEP:
        return None
    quicker = max(1e-4, float(f"{AMPLE_STEP / patients:.1g}"))
    return (
        f"Each step takes about {rate * patients:,.0f} patients. With --set training.sampling_rate={quicker:g}, "
        f"training would be about {rate / quicker:.0f} times as fast, with somewhat more noise."
    )


def report_round(report: Report, plan: Plan, rounds_done: int) -> None:
    if rounds_done:
        rounds = plan.study.training.rounds
        index, within = divmod(rounds_done - 1, rounds)
        current = plan.trainings[index]
        done = rounds * sum(len(past.sites) for past in plan.trainings[:index]) + (within + 1) * len(current.sites)
        stage = f"Holding out {', '.join(current.held_out)}" if current.held_out else "Training the final model"
        report(stage, done, sum((rounds - each.first_round) * len(each.sites) for each in plan.trainings))

"""How a coordinator that was restored from a backup catches up with its sites, which answer each round only once.

It cannot tell a restore from a restart, so it asks every site for its position in every run.
"""

from collections import Counter

from clinmm.planning.plan import Plan
from clinmm.runtime.service import log
from clinmm.transport.protocol import Position
from clinmm_server.progress import Progress

RESTORED = "the coordinator was restored from a backup"


def take_position(progress: Progress, plan: Plan, site: str, position: Position) -> None:
    """Charge a site for all that it says it has released, and note which rounds can no longer be asked for."""
    progress.unaccounted.discard(site)
    for index, training in enumerate(plan.trainings):
        if site in training.sites and (reached := min(position.reached.get(index, 0), plan.rounds)):
            progress.reached[index] = max(reached, progress.reached.get(index, 0))
    queries = plan.queries_at(site).values()
    rounds = Counter({each.name: min(position.runs.get(each.name, 0), each.runs) for each in queries if each.rounds})
    progress.asked[site] = progress.asked.get(site, Counter()) | rounds
    if position.runs.keys() & plan.evaluations_at(site).keys():
        progress.asked_to_evaluate.add(site)


def skip_lost_rounds(progress: Progress, plan: Plan, study: str) -> bool:
    """Count as lost the rounds of this training that sites have answered, and return whether there were any.

    An open round is not lost if it was their last, since they will send the same bytes again.
    """
    own = progress.logs[progress.training]
    reached = progress.reached.get(progress.training, 0)
    if reached <= own.rounds + bool(progress.open_round):
        return False
    log.warning("Study %s: skips %d rounds, which were lost when %s", study[:8], reached - own.rounds, RESTORED)
    while own.rounds < reached:
        own.count(None, is_reported=own.rounds < plan.study.training.rounds)
    progress.open_round = {}
    return True

"""The approved studies of a running client, with their data and models kept loaded."""

import time
from functools import partial

import safetensors.numpy

from clinmm.methods.method import Weights
from clinmm.planning.plan import plan_of
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import log, write_private
from clinmm_client.decisions import own_cohort
from clinmm_client.export import SCORED
from clinmm_client.offers import Offers
from clinmm_client.participant import Participant

_RETRY_SECONDS = 5.0


class Workload:
    def __init__(self, offers: Offers, seed: int | None) -> None:
        self._offers, self._home, self._seed = offers, offers.home, seed
        self._loaded: dict[str, tuple[Participant, frozenset[int]]] = {}
        self._faults: dict[str, float] = {}
        self.served: set[str] = set()
        """The studies that `participant` has let through since this was last cleared."""

    def participant(self, study: str) -> Participant:
        """Raises `RefusalError` unless, at this moment, the study is approved and the policy allows it."""
        home = self._home
        if home.ledger.state(study) != "approved":
            raise RefusalError(Code.NOT_APPROVED)
        self.served.add(study)
        frozen, opt_outs = self._offers.require_allowed(study), home.opt_outs
        participant, left_out = self._loaded.get(study, (None, None))
        if participant is None or left_out is not opt_outs:
            plan, cohort = plan_of(frozen), own_cohort(home, frozen).labelled()
            keep, on_failure = partial(self._keep_scored, study), partial(_on_failure, study, plan.private)
            participant = participant or Participant(
                home.site, frozen, plan, home.ledger, home.signing_key, keep, on_failure, self._seed
            )
            participant.load(cohort.inputs, cohort.labels)
            self._loaded[study] = participant, opt_outs
        return participant

    def on_fault(self, study: str, fault: Exception) -> None:
        explained = isinstance(fault, ClinmmError | OSError)
        log.error("Study %s: %s", study[:8], fault, exc_info=None if explained else fault)
        self._faults[study] = time.monotonic()

    def faulty(self) -> frozenset[str]:
        """The studies that this site cannot serve, so that the coordinator waits instead of asking in vain."""
        for study, when in list(self._faults.items()):
            if time.monotonic() > when + _RETRY_SECONDS:
                try:
                    if study not in self._loaded and self._home.ledger.state(study) == "approved":
                        own_cohort(self._home, self._offers.study(study))
                    self._home.ledger.note("recovered", study=study)
                    del self._faults[study]
                except (ClinmmError, OSError):
                    self._faults[study] = time.monotonic()
        return frozenset(self._faults)

    def tidy(self) -> None:
        for study in list(self._loaded):
            if self._home.ledger.state(study) != "approved":
                del self._loaded[study]

    def _keep_scored(self, study: str, weights: Weights) -> None:
        write_private(self._home.folder(study) / SCORED, safetensors.numpy.save({"weights": weights}))


def _on_failure(study: str, is_private: bool, failure: Exception) -> None:
    """Under DP the reply must not show that a patient's contribution failed, so only the site's log does."""
    if not is_private:
        raise failure
    log.error("Study %s: one patient's contribution failed, and counted as zero: %r", study[:8], failure)

"""The approved studies of a running client, with their data and models kept loaded.

Under DP, all work on patients ends at a public deadline: each of the gate's sums, and the loading of a cohort too,
since the coordinator sees how long a site is away after an approval, a restart or an opt-out. One piece of work runs
at a time, so that none shows in the time of another.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from threading import RLock

import safetensors.numpy

from clinmm.data.tensors import with_measurements_up_to
from clinmm.methods.method import Weights
from clinmm.models.inputs import Inputs, Layout
from clinmm.planning.plan import plan_of
from clinmm.privacy.deadline import Clock, Deadlines
from clinmm.privacy.query import Query
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError, file_problem
from clinmm.runtime.service import log, write_private
from clinmm.study.roster import FrozenStudy
from clinmm_client import snapshot
from clinmm_client.decisions import own_cohort
from clinmm_client.export import SCORED
from clinmm_client.offers import Offers
from clinmm_client.participant import Participant
from clinmm_client.rehearsal import deadline_of, wait_for_device

LOADING_SECONDS = 4.0
"""No public value says how many records a site has, so a large one is ready after some doublings of this."""
_RETRY_SECONDS = 5.0
_DEADLINES = "deadlines.json"


class Workload:
    def __init__(self, offers: Offers, seed: int | None, clock: Clock | None) -> None:
        """A simulation gives no clock, and keeps no deadline."""
        self._offers = offers
        self._home = offers.home
        self._seed = seed
        self._clock = clock
        self._loaded: dict[str, tuple[Participant, object]] = {}
        self._faults: dict[str, float] = {}
        self._tenths: dict[str, int] = {}
        self.busy = RLock()
        """Hold it while a participant answers."""
        self.served: set[str] = set()
        """The studies that `participant` has let through since this was last cleared."""

    def participant(self, study: str) -> Participant:
        """Raises `RefusalError` unless, at this moment, the study is approved and the policy allows it."""
        participant = self._ready(study)
        self.served.add(study)
        return participant

    def prepare(self) -> None:
        """Load each approved study before it is asked for, try again after a fault, and let go of those that ended."""
        approved = [row["hash"] for row in self._home.ledger.studies() if row["state"] == "approved"]
        for study in (self._loaded.copy().keys() | self.faulty()) - set(approved):
            self._loaded.pop(study, None)
            self._faults.pop(study, None)
        for study in approved:
            failed = self._faults.get(study)
            if failed is None and study in self._loaded and self._is_current(study):
                continue
            if failed is not None and time.monotonic() < failed + _RETRY_SECONDS:
                continue
            try:
                self._ready(study)
                if failed is not None:
                    self._home.ledger.note("recovered", study=study)
                    del self._faults[study]
            except RefusalError:
                pass  # The next check-in says why.
            except Exception as fault:
                self.on_fault(study, fault)

    def log_progress(self) -> None:
        """Log each tenth of a study's releases."""
        for study, (participant, _) in self._loaded.copy().items():
            made = self._home.ledger.count_of_releases(study)
            planned = sum(query.runs for query in participant.plan.queries_at(self._home.site).values())
            tenths = 10 * made // planned
            if tenths > self._tenths.get(study, 0):
                self._tenths[study] = tenths
                log.info("Study %s: %d of up to %d releases made", study[:8], made, planned)

    def on_fault(self, study: str, fault: Exception) -> None:
        if study not in self._faults:
            explained = isinstance(fault, ClinmmError | OSError)
            text = file_problem(fault) if isinstance(fault, OSError) else fault
            log.error("Study %s: %s", study[:8], text, exc_info=None if explained else fault)
        self._faults[study] = time.monotonic()

    def faulty(self) -> frozenset[str]:
        """The studies that this site cannot serve, so that the coordinator waits instead of asking in vain."""
        return frozenset(self._faults.copy())

    def _is_current(self, study: str) -> bool:
        try:
            return self._loaded[study][1] == self._basis(study)
        except (ClinmmError, OSError):
            return False

    def _basis(self, study: str) -> object:
        """What a study's cohort follows from. Raises `RefusalError` if the study must be approved again."""
        return self._home.opt_outs, snapshot.about(self._home, study)["version"]

    def _ready(self, study: str) -> Participant:
        home = self._home
        with self.busy:
            if home.ledger.state(study) != "approved":
                raise RefusalError(Code.NOT_APPROVED)
            frozen = self._offers.require_allowed(study)
            basis = self._basis(study)
            participant, loaded_on = self._loaded.get(study, (None, None))
            if participant is None or loaded_on != basis:
                participant = self._load(frozen, participant)
                self._loaded[study] = participant, basis
            return participant

    def _load(self, frozen: FrozenStudy, participant: Participant | None) -> Participant:
        home = self._home
        study = frozen.hash
        plan = plan_of(frozen)
        clock = self._clock if plan.private else None
        deadlines = clock and Deadlines(home.folder(study) / _DEADLINES, partial(self._on_late, study), clock)
        keep = partial(self._keep_scored, study)
        on_failure = partial(_on_failure, study, plan.private)
        participant = participant or Participant(
            home.site, frozen, plan, home.ledger, home.signing_key, keep, on_failure, self._seed
        )
        with deadlines.held("loading", LOADING_SECONDS) if deadlines else nullcontext():
            cohort = own_cohort(home, frozen).labelled()
            participant.load(
                _capped(frozen, cohort.inputs) if deadlines else cohort.inputs, cohort.labels, cohort.steps
            )
            del cohort  # Freeing it takes time too.
            if clock and deadlines:
                participant.gate = replace(participant.gate, deadline=_SumDeadline(participant, deadlines, clock))
        log.info("Study %s: ready", study[:8])
        return participant

    def _on_late(self, study: str, work: str, seconds: float) -> None:
        log.warning("Study %s: the deadline for %s was missed, and has doubled to %.3g s", study[:8], work, seconds)
        self._home.ledger.note("late", study=study, work=work)

    def _keep_scored(self, study: str, weights: Weights) -> None:
        write_private(self._home.folder(study) / SCORED, safetensors.numpy.save({"weights": weights}))


class _SumDeadline:
    """The gate's `deadline`. Each query is timed when it is first asked for, since by then the count is known."""

    def __init__(self, participant: Participant, deadlines: Deadlines, clock: Clock) -> None:
        self._participant = participant
        self._deadlines = deadlines
        self._clock = clock
        self._seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, query: Query) -> Iterator[None]:
        if query.name not in self._seconds:
            site = self._participant
            counts = site.gate.ledger.value(site.frozen.hash, "count")
            seconds = deadline_of(query, site.plan, site.network, site.labels.shape[1:], counts, self._clock)
            self._seconds[query.name] = seconds
            log.info("Study %s: the deadline for %s starts from %.3g s", site.frozen.hash[:8], query.name, seconds)
        with self._deadlines.held(query.name, self._seconds[query.name]):
            yield
            wait_for_device()


def _capped(frozen: FrozenStudy, inputs: Inputs) -> Inputs:
    """Return the inputs with no stay that is more work than the deadlines allow for."""
    most = Layout.of(frozen.study).measurements_in_deadline
    if over := int((inputs.measurement_counts > most).sum()):
        log.warning("Study %s: stays with over %d measurements are thinned to that: %d", frozen.hash[:8], most, over)
    return with_measurements_up_to(inputs, most)


def _on_failure(study: str, is_private: bool, failure: Exception) -> None:
    """Under DP the reply must not show that a patient's contribution failed, so only the site's log does."""
    if not is_private:
        raise failure
    log.error("Study %s: one patient's contribution failed, and counted as zero: %r", study[:8], failure)

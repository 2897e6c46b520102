"""`clinmm-client run`: one warm process that checks in, and answers the requests of approved studies."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from random import SystemRandom
from threading import Thread

from flwr.app import Message

from clinmm.privacy.deadline import Clock
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import log, running
from clinmm.transport.connection import Connection
from clinmm.transport.control import ACTIVE, Stage
from clinmm.transport.fleet_node import FleetNode
from clinmm.transport.monitoring import monitored
from clinmm.transport.proxy import proxy_for
from clinmm_client import snapshot
from clinmm_client.app import client_app
from clinmm_client.export import keep_outputs
from clinmm_client.health import Health
from clinmm_client.home import Home
from clinmm_client.metrics import is_healthy, metrics
from clinmm_client.offers import Offers
from clinmm_client.policy_log import note_policy
from clinmm_client.workload import Workload

_LONGEST_PAUSE = 30.0
_LEAST_HEARTBEAT = 0.5
_MODEL_RETRY = 600.0
_STUCK_SECONDS = 120.0


class RevokedError(ClinmmError):
    """Its exit status tells a service manager not to start the client again."""

    exit_status = 77


def serve(
    home: Home,
    seed: int | None = None,
    *,
    simulated: bool = False,
    metrics_address: str | None = None,
    idle_if_revoked: bool = False,
) -> None:
    """Run until interrupted or shut out. Only a simulation's own clients are given a seed, and keep no deadlines."""
    home.ledger.database.check()
    proxy_for(home.enrolment.address, home.enrolment.proxy)
    client = _Client(home, seed, None if simulated else Clock())
    watched = (client.offers, client.health)
    monitoring = monitored(metrics_address, partial(metrics, *watched), partial(is_healthy, *watched))
    with running(home.path, "client.log"), monitoring:
        log.info("Site %s is dialling %s", home.site, home.enrolment.address)
        for work in (client.answer_requests, client.prepare_studies, client.keep_models, client.keep_house):
            Thread(target=client.guarded, args=(work,), daemon=True).start()
        try:
            client.keep_in_touch(idle_if_revoked)
        finally:
            with suppress(ClinmmError, OSError), closing(home.enrolment.connect()) as connection:
                client.offers.check_in(connection, running=False, timeout=2)


class _Client:
    def __init__(self, home: Home, seed: int | None, clock: Clock | None) -> None:
        self.home, self.offers = home, Offers(home)
        self.health = Health(home)
        self._workload = Workload(self.offers, seed, clock)
        self._app = client_app(self._workload.participant, home.ledger, self._workload.on_fault, home.signing_key)
        self._node: FleetNode | None = None
        self._stages: dict[str, Stage] = {}
        self._wake: SimpleQueue[BaseException | None] = SimpleQueue()

    def keep_in_touch(self, idle_if_revoked: bool) -> None:
        """Check in at the coordinator's pace. After any failure start a new connection, which ends hung calls.

        A busy process checks in a little later than one that waits for its deadline. Pauses of random length hide that.
        """
        connection: Connection | None = None
        pause = heartbeat = 1.0
        trouble, dialled = "", self.home.enrolment
        is_revoked = False
        self.health.report("The client has not yet reached the coordinator.", (), _STUCK_SECONDS)
        while True:
            try:
                if is_revoked and dialled == self.home.enrolment:
                    raise ClinmmError(trouble)
                is_revoked = False
                if connection is None:
                    dialled = self.home.enrolment
                    connection = dialled.connect()
                faulty, busy = self._workload.faulty(), self._workload.busy
                news = self.offers.check_in(connection, True, faulty, max(5, 4 * heartbeat), busy)
                if not self._node or (self._node.connection, self._node.node) != (connection, news.node):
                    self._node = FleetNode(connection, news.node)
                    log.info("Connected")
                heartbeat, trouble = news.heartbeat, ""
                pause = SystemRandom().uniform(0.5, 1) * max(heartbeat, _LEAST_HEARTBEAT)
                self._log_stages(news.studies)
                self._stages = news.studies
            except (ClinmmError, OSError) as error:
                code = error.code if isinstance(error, RefusalError) else None
                is_revoked = is_revoked or code == Code.REVOKED
                if code == Code.VERSION:
                    raise
                if is_revoked and not idle_if_revoked:
                    raise RevokedError(str(error)) from None
                if str(error) != trouble:
                    log.warning("%s %s", trouble := str(error), "Idle until then." if is_revoked else "Trying again.")
                pause = min(1.5 * pause, _LONGEST_PAUSE, 6 * heartbeat)
            if connection and (trouble or dialled != self.home.enrolment):
                self._node = None
                connection.close()
                connection, pause = None, pause if trouble else SystemRandom().uniform(0.5, 1)
            self.health.report(trouble, self._workload.faulty(), _STUCK_SECONDS + 5 * heartbeat)
            with suppress(Empty):
                if fault := self._wake.get(timeout=pause):
                    raise fault

    def _log_stages(self, stages: dict[str, Stage]) -> None:
        for study, before in self._stages.items():
            if stages.get(study, before) != before:
                log.info("Study %s: %s at the coordinator", study[:8], stages[study])

    def guarded(self, work: Callable[[], None]) -> None:
        """A fault in a thread ends the process."""
        try:
            work()
        except BaseException as fault:
            self._wake.put(fault)

    def prepare_studies(self) -> None:
        while True:
            with suppress(ClinmmError):  # A ledger that cannot be read fails each check-in, which says so.
                self._workload.prepare()
                self._workload.log_progress()
            time.sleep(0.5)

    def keep_models(self) -> None:
        """Fetch the models and results of ended studies. A slow or failed download holds up nothing else."""
        retry_at: dict[str, float] = {}
        while True:
            time.sleep(1)
            for study, stage in self._stages.items():
                if stage not in ACTIVE and (node := self._node) and time.monotonic() > retry_at.get(study, 0):
                    try:
                        if self.home.ledger.state(study) == "ended":
                            keep_outputs(self.offers, node.connection, study)
                    except (ClinmmError, OSError, ValueError) as error:
                        log.warning("Study %s: its model and results could not be fetched. %s", study[:8], error)
                        retry_at[study] = time.monotonic() + _MODEL_RETRY

    def keep_house(self) -> None:
        """Log each change of policy, and delete the patient data that may no longer be kept."""
        noted, trouble = None, ""
        while True:
            try:
                if (policy := self.home.policy) is not noted:
                    note_policy(self.home)
                    noted = policy
                snapshot.tidy(self.offers)
                trouble = ""
            except (ClinmmError, OSError) as error:
                if str(error) != trouble:
                    log.warning("%s", trouble := str(error))
            time.sleep(1)

    def answer_requests(self) -> None:
        reply: Message | None = None
        while True:
            reply = self._step(reply)

    def _step(self, reply: Message | None) -> Message | None:
        """Deliver a reply, or else fetch a request and make one. A reply is kept until it is delivered or withdrawn."""
        if (node := self._node) is None:
            time.sleep(0.05)
            return reply
        try:
            if reply is None:
                request = node.pull()
                self._workload.served.clear()
                with self._workload.busy:
                    return request and self._app(request, node.context)
            withdrawn = any(self.home.ledger.state(study) != "approved" for study in self._workload.served)
            # Under another node id, the coordinator has restarted since it asked.
            if not withdrawn and reply.metadata.src_node_id == node.node:
                node.push(reply)
            return None
        except RefusalError as refusal:
            log.warning("%s", refusal)
            with suppress(ClinmmError):
                self.home.ledger.note("message refused", code=refusal.code.name)
            reply = None
        except ClinmmError:
            pass
        time.sleep(0.5)
        self._wake.put(None)
        return reply

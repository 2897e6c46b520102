"""`clinmm-server run`: the port, and a thread for each study that has not ended."""

import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread

from cryptography import x509

from clinmm.runtime.database import StorageError
from clinmm.runtime.service import log, running
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.listener import Listener, failed_handshakes_logged
from clinmm.transport.monitoring import monitored
from clinmm.transport.tls import split_address
from clinmm_server.authority import is_due
from clinmm_server.control_service import ControlService
from clinmm_server.home import Home
from clinmm_server.metrics import metrics
from clinmm_server.runner import run_study

_STUCK_SECONDS = 60


def serve(
    home: Home,
    listen: str | None = None,
    silence: float = 30,
    patience: float = 600,
    seed: int | None = None,
    metrics_address: str | None = None,
) -> None:
    """Run until interrupted, or until the state can no longer be stored. Only a simulation passes a seed."""
    listen = listen or home.listen
    split_address(listen)
    faults: SimpleQueue[BaseException] = SimpleQueue()

    def on_fault(fault: Exception) -> None:
        if isinstance(fault, StorageError):
            faults.put(fault)
        else:
            log.error("A call failed", exc_info=fault)

    def work(study: str) -> None:
        try:
            run_study(home, grid, study, patience, seed)
        except Exception as fault:
            faults.put(fault)

    def open_port() -> tuple[Listener, x509.Certificate]:
        """The coordinator's own key never touches the disk: each run makes one, and replaces it when it is due."""
        own = home.authority.credentials("coordinator", split_address(home.address)[0], home.certificate_life)
        listener = Listener(listen, own, grid, desk.site_of, desk.calls, on_fault)
        return listener, x509.load_pem_x509_certificate(own.certificate.encode())

    # A site's absence must not fail the health check, or a load balancer would shut the other sites out too.
    last_pass = -float("inf")
    monitoring = monitored(
        metrics_address, partial(metrics, home), lambda: time.monotonic() < last_pass + _STUCK_SECONDS
    )
    with running(home.path, "server.log"), failed_handshakes_logged(), monitoring:
        home.database.check()
        home.database.change("UPDATE sites SET connected = 0")
        grid, started = FleetGrid(silence), set()
        desk = ControlService(home, grid, silence)
        listener, certificate = open_port()
        log.info("Listening on %s, for sites that dial %s", listen, home.address)
        try:
            while True:
                for (study,) in home.database.rows("SELECT hash FROM studies WHERE stage IN ('waiting', 'running')"):
                    if study not in started:
                        started.add(study)
                        Thread(target=work, args=(study,), daemon=True).start()
                _note_silent_sites(home, grid)
                if is_due(certificate):
                    listener.stop()  # The sites dial again, and their messages wait in the grid.
                    listener, certificate = open_port()
                    log.info("Renewed the coordinator's certificate")
                last_pass = time.monotonic()
                with suppress(Empty):
                    raise faults.get(timeout=0.25)
        finally:
            listener.stop()


def _note_silent_sites(home: Home, grid: FleetGrid) -> None:
    connected = home.database.rows("SELECT name, last_seen FROM sites WHERE connected")
    online = grid.get_node_ids()
    for site, seen in connected:
        if grid.node_of(site) not in online:
            log.warning("Lost contact with %s", site)
            home.database.change("UPDATE sites SET connected = 0 WHERE name = ? AND last_seen = ?", site, seen)

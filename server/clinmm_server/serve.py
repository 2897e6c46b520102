"""`clinmm-server run`: the port, and a thread for each study that has not ended."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

from cryptography import x509

from clinmm.runtime.database import StorageError
from clinmm.runtime.service import log, running
from clinmm.transport.fleet_grid import FleetGrid
from clinmm.transport.listener import Listener, failed_handshakes_logged
from clinmm.transport.tls import Credentials, split_address
from clinmm_server.authority import is_due
from clinmm_server.control_service import ControlService
from clinmm_server.home import Home
from clinmm_server.runner import run_study


def serve(
    home: Home, listen: str | None = None, silence: float = 30, patience: float = 600, seed: int | None = None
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

    with running(home.path, "server.log"), failed_handshakes_logged():
        home.database.change("UPDATE sites SET connected = 0")
        grid, started = FleetGrid(silence), set()
        desk = ControlService(home, grid, silence)
        listener = Listener(listen, _renewing_credentials(home), grid, desk.site_of, desk.calls, on_fault)
        log.info("Listening on %s, for sites that dial %s", listen, home.address)
        try:
            while True:
                for (study,) in home.database.rows("SELECT hash FROM studies WHERE stage IN ('waiting', 'running')"):
                    if study not in started:
                        started.add(study)
                        Thread(target=work, args=(study,), daemon=True).start()
                _note_silent_sites(home, grid)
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


def _renewing_credentials(home: Home) -> Callable[[], Credentials]:
    """The coordinator's own key never touches the disk: each run makes one, and replaces it when it is due."""
    current: Credentials | None = None

    def credentials() -> Credentials:
        nonlocal current
        if current is None or is_due(x509.load_pem_x509_certificate(current.certificate.encode())):
            current = home.authority.credentials("coordinator", split_address(home.address)[0], home.certificate_life)
        return current

    return credentials

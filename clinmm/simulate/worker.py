"""A process of `clinmm simulate --network`: the real server or client, and the only way to give either a seed."""

import os
import sys
from pathlib import Path
from threading import Thread

from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import run_service


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(side: str, home: Path, seed: int | None) -> None:
    Thread(target=_end_with_the_parent, daemon=True).start()
    if side == "server":
        with importing():
            from clinmm_server import home as server_home
            from clinmm_server import serve as server

        server.serve(server_home.Home(home), silence=120, patience=float("inf"), seed=seed)
    else:
        with importing():
            from clinmm_client import home as client_home
            from clinmm_client import serve as client

        client.serve(client_home.Home(home), seed, simulated=True)


if __name__ == "__main__":
    run_service(lambda: main(sys.argv[1], Path(sys.argv[2]), None if sys.argv[3] == "None" else int(sys.argv[3])))

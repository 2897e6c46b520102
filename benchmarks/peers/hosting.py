"""The peers' environments and processes. Each is installed once, at pinned versions, and listens on loopback alone."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from platformdirs import user_cache_path

HERE = Path(__file__).resolve().parent
DEFAULT_CACHE = user_cache_path("clinmm") / "peers"
PINS = {
    "flare": ["nvflare==2.9.0", "numpy==2.4.6"],
    "flower": ["flwr==1.42.0", "opacus==1.6.0", "torch==2.13.0", "numpy==2.4.6", "safetensors==0.8.0"],
}
SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "no_proxy": "*",
    "PYTHONDONTWRITEBYTECODE": "",
}
PATIENCE = 600


def installed(cache: Path, peer: str) -> Path:
    """The folder of the peer's commands."""
    folder, pins = cache.resolve() / peer, " ".join(PINS[peer])
    if not (note := folder / "pins.txt").exists() or note.read_text() != pins:
        print(f"Installing {pins} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *PINS[peer]], check=True)
        note.write_text(pins)
    return folder / "bin"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Processes:
    """A peer's commands, with a scratch folder as their home and their log in it."""

    def __init__(self, commands: Path, home: Path, settings: Mapping[str, str]) -> None:
        self._commands, self._home, self._log = commands, home, home / "output.txt"
        self._environment = os.environ | SETTINGS | {"HOME": str(home), **settings}
        self._environment["PATH"] = f"{commands}{os.pathsep}{os.environ['PATH']}"
        self._started: list[psutil.Popen] = []

    def start(self, command: str, *arguments: object) -> psutil.Popen:
        with self._log.open("ab") as log:
            line = [self._commands / command, *map(str, arguments)]
            self._started.append(psutil.Popen(line, cwd=self._home, env=self._environment, stdout=log, stderr=log))
        return self._started[-1]

    def run(self, command: str, *arguments: object) -> None:
        process = self.start(command, *arguments)
        self.wait_until(lambda: process.poll() == 0)

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if any(process.poll() for process in self._started) or time.monotonic() > deadline:
                sys.exit(f"The peer failed. Its last words:\n{self._log.read_text(errors='replace')[-4000:]}")
            time.sleep(0.1)

    def listening(self) -> set[int]:
        addresses = []
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                addresses += [link.laddr for link in process.net_connections() if link.status == "LISTEN"]
        if exposed := [each for each in addresses if not ipaddress.ip_address(each.ip).is_loopback]:
            sys.exit(f"The peer listens beyond loopback, on {exposed}.")
        return {address.port for address in addresses}

    def close(self) -> None:
        for process in (family := self._family()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=3)

    def _family(self) -> list[psutil.Process]:
        running = [process for process in self._started if process.poll() is None]
        return running + [child for process in running for child in process.children(recursive=True)]


@contextmanager
def processes(cache: Path, peer: str, home: Path, **settings: str) -> Iterator[Processes]:
    home.mkdir()
    started = Processes(installed(cache, peer), home, settings)
    try:
        yield started
        started.listening()
    finally:
        started.close()

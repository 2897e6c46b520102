"""A coordinator and sites as real processes on loopback."""

import select
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from threading import Event, Thread

from clinmm_client.approval import approve
from clinmm_client.enrol import enrol
from clinmm_client.offers import Offers
from clinmm_server.enrolment import invite
from clinmm_server.home import Home
from clinmm_server.status import status
from clinmm_server.submission import submit
from tests.support import command, study

ROOT = Path(__file__).parents[2]
SITES = {"a": "synthetic-cardiac", "b": "synthetic-general", "c": "synthetic-teaching", "d": "synthetic-rural"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def run(name, *arguments, status=0, **options):
    result = subprocess.run(command(name, *arguments), capture_output=True, text=True, check=False, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


class Process:
    """Its output goes through a pipe, so that it is still heard when it can write no file."""

    def __init__(self, arguments):
        self.popen = subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.lines = []
        self._reader = Thread(target=lambda: [self.lines.append(line) for line in self.popen.stdout], daemon=True)
        self._reader.start()

    def said(self, text):
        return any(text in line for line in self.lines)

    def ended(self):
        code = self.popen.wait(120)
        self._reader.join()
        return code

    def kill(self):
        self.popen.kill()
        self.ended()


class Deployment:
    """With `watched`, the processes also write down what they send and sum, and can be told where to die."""

    def __init__(self, folder, data, *, silence=3, patience=600, watched=False, through=None, certificate_days=365):
        self.folder, self.data, self.watched, self.port = folder, data, watched, free_port()
        self.options = ["--silence", silence, "--patience", patience]
        public = through(self.port) if through else self.port
        self.home = Home.create(folder / "server", f"localhost:{public}", f"127.0.0.1:{self.port}", certificate_days)
        self.processes, self.sites = {}, {}

    def close(self):
        for name, process in self.processes.items():
            process.kill()
            print(f"--- {name}\n" + "".join(process.lines[-30:]))

    def start(self, name, die_at="", options=()):
        side = "server" if name == "server" else "client"
        arguments = ["run", "--home", self.folder / name, *(self.options if name == "server" else []), *options]
        watcher = [sys.executable, "-m", "tests.network.watched", side, str(self.folder), name, die_at]
        full = [*watcher, *map(str, arguments)] if self.watched else command(f"clinmm-{side}", *arguments)
        process = self.processes[name] = Process(full)
        if name == "server":
            until(lambda: process.said("Listening") or process.popen.poll() is not None)
        return process

    def invite(self, name, **options):
        invite(self.home, name, self.folder / f"{name}.invitation", overwrite=True, **options)
        return self.folder / f"{name}.invitation"

    def enrol(self, name, proxy=""):
        home = enrol(self.folder / name, self.invite(name), self.data / SITES[name[0]], proxy)
        self.sites[name] = Offers(home)
        return self.sites[name]

    def launch(self, names, die_at=None):
        self.start("server", (die_at or {}).get("server", ""))
        for name in names:
            self.enrol(name)
            self.start(name, (die_at or {}).get(name, ""))

    def submit(self, *settings, out="run", sites=(), validators=(), approvers=None):
        frozen = submit(self.home, study("model.name=logistic", *settings), self.folder / out, sites, validators)
        for name in frozen.sites + frozen.validators if approvers is None else approvers:
            self.approve(name, frozen.hash)
        return frozen.hash

    def approve(self, name, study_hash):
        assert self.sites[name].refresh() is None
        approve(self.sites[name], study_hash, anyway=True)

    def state(self, study_hash):
        return next(each for each in status(self.home)["studies"] if each["hash"] == study_hash)

    def end_of(self, study_hash):
        return until(lambda: (state := self.state(study_hash))["stage"] not in ("waiting", "running") and state, 300)


class Relay:
    """Passes bytes to one loopback port, as a plain link or as an HTTP proxy. While cut, it swallows them."""

    def __init__(self, *, proxy=False):
        self.cut, self.requests, self._proxy = Event(), [], proxy
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def to(self, target):
        def accept():
            with suppress(OSError):
                while True:
                    Thread(target=self._serve, args=(self._listener.accept()[0], target), daemon=True).start()

        Thread(target=accept, daemon=True).start()
        return self.port

    def _serve(self, near, target):
        with suppress(OSError), closing(near), closing(socket.create_connection(("127.0.0.1", target))) as far:
            if self._proxy:
                self.requests.append(near.recv(4096).decode())
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            severed = False
            while True:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(1 << 16)
                    severed = severed or self.cut.is_set()  # As a firewall does that has forgotten the connection.
                    if not data:
                        return severed and time.sleep(600)
                    if not severed:
                        (far if source is near else near).sendall(data)

    def close(self):
        self._listener.close()

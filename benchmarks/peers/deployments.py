"""Flower and FLARE as their documentation deploys them: a server process, and one for each site."""

import json
import shutil
from pathlib import Path
from typing import Any

from peers.hosting import HERE, free_port, processes

from clinmm.runtime.toml_writer import toml_text

POLL = 0.05
"""Seconds between a FLARE client's requests for a task."""
_FLARE_ADMIN = "lead@example.org"


def on_flower(cache: Path, home: Path, module: str, sites: int, config: dict[str, Any]) -> Any:
    """Run an app of this folder on a SuperLink and SuperNodes. Returns what its ServerApp wrote to `out`."""
    out, app, port = home / "out.json", home / "app", free_port()
    with processes(cache, "flower", home, FLWR_HOME=str(home), PYTHONPATH="") as flower:
        app.mkdir()
        shutil.copy(HERE / f"{module}.py", app)
        components = {"serverapp": f"{module}:server", "clientapp": f"{module}:client"}
        described = {"publisher": "clinmm", "components": components, "config": {"out": str(out), **config}}
        project = {"project": {"name": "peer", "version": "1.0.0"}, "tool": {"flwr": {"app": described}}}
        (app / "pyproject.toml").write_text(toml_text(project))
        link = {"default": "here", "here": {"address": f"127.0.0.1:{port}", "insecure": True}}
        (home / "config.toml").write_text(toml_text({"superlink": link}))
        flower.start("flower-superlink", "--insecure", "--port", port, "--disable-runtime-dependency-installation")
        flower.wait_until(lambda: port in flower.listening())
        ports = [free_port() for _ in range(sites)]
        for site, own in enumerate(ports):
            options = "--superlink", f"127.0.0.1:{port}", "--port", own, "--node-config", f"partition-id={site}"
            flower.start("flower-supernode", "--insecure", *options)
        flower.wait_until(lambda: flower.listening() >= set(ports))
        flower.run("flwr", "run", app, "here")
        flower.wait_until(out.exists)
    return json.loads(out.read_text())


def on_flare(cache: Path, home: Path, sites: int, config: dict[str, Any]) -> Any:
    """Provision a project with mutual TLS, and run the job of `flare_round`. Returns what it wrote to `out`."""
    out, port, names = home / "out.json", free_port(), [f"site-{number}" for number in range(sites)]
    with processes(cache, "flare", home, PYTHONPATH="") as flare:
        (home / "project.yml").write_text(json.dumps(_flare_project(port, names)))
        flare.run("nvflare", "provision", "-p", "project.yml", "-w", "kits")
        kits = home / "kits" / "peer" / "prod_00"

        def start(side: str, name: str) -> None:
            settings = "secure_train=true", "org=peer", "config_folder=config", f"uid={name}"
            module = f"nvflare.private.fed.app.{side}.{side}_train"
            flare.start("python", "-m", module, "-m", kits / name, "-s", f"fed_{side}.json", "--set", *settings)

        start("server", "localhost")
        flare.wait_until(lambda: port in flare.listening())
        for name in names:
            start("client", name)
        _write_flare_job(home / "job", sites, {"out": str(out), **config})
        flare.run("python", HERE / "flare_round.py", _FLARE_ADMIN, kits / _FLARE_ADMIN, home / "job", sites)
        flare.wait_until(out.exists)
    return json.loads(out.read_text())


def _flare_project(port: int, sites: list[str]) -> dict[str, Any]:
    participants = [
        {"name": "localhost", "type": "server", "fed_learn_port": port},
        {"name": _FLARE_ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": name, "type": "client"} for name in sites),
    ]
    builders = ["workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder"]
    return {
        "api_version": 3,
        "name": "peer",
        "description": "Rounds on loopback",
        "participants": [each | {"org": "peer"} for each in participants],
        "builders": [{"path": f"nvflare.lighter.impl.{name}"} for name in (*builders, "signature.SignatureBuilder")],
    }


def _write_flare_job(job: Path, sites: int, config: dict[str, Any]) -> None:
    workflow = {"id": "rounds", "path": "flare_round.Rounds", "args": config}
    executor = {"tasks": ["train"], "executor": {"path": "flare_round.FixedUpdate", "args": {}}}
    server = {"server": {"task_request_interval": POLL}, "workflows": [workflow]}
    client = {"default_task_fetch_interval": POLL, "executors": [executor]}
    files = {
        "meta.json": {"name": "rounds", "min_clients": sites, "deploy_map": {"app": ["@ALL"]}, "resource_spec": {}},
        "app/config/config_fed_server.json": {"format_version": 2, "components": [], **server},
        "app/config/config_fed_client.json": {"format_version": 2, "components": [], **client},
    }
    for folder in ("config", "custom"):
        (job / "app" / folder).mkdir(parents=True)
    for name, content in files.items():
        (job / name).write_text(json.dumps(content))
    shutil.copy(HERE / "flare_round.py", job / "app" / "custom")

"""`clinmm simulate demo` against the same trainings on Flower and Opacus.

python benchmarks/whole_study.py [example] [lean] [--set KEY=VALUE]... [--peers FOLDER]
"""

import argparse
import json
import resource
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors.torch
from measure import clinmm, header, row
from peers.hosting import DEFAULT_CACHE, HERE, processes

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.planning.plan import make_plan
from clinmm.report.site import METRICS
from clinmm.runtime.files import read_json
from clinmm.study.file import load_study
from clinmm.study.schema import Study

PARTS = {"example": "As Flower's example", "lean": "Without its epsilon at each message"}


def prepared(study: Study, sites: Path, folder: Path) -> dict[str, Any]:
    """The peer is handed its tensors and its noise ready made."""
    folder.mkdir()
    (folder / "study.json").write_text(study.model_dump_json())
    for number, site in enumerate(found := find_sites(sites)):
        cohort = load_cohort(site, study).labelled()
        tensors = {field.name: getattr(cohort.inputs, field.name).contiguous() for field in fields(cohort.inputs)}
        safetensors.torch.save_file(tensors | {"labels": cohort.labels}, folder / f"{number}.safetensors")
    sigma = make_plan(study, [site.name for site in found]).queries["training"].sigma
    return {"folder": str(folder), "sites": len(found), "sigma": sigma}


def ours(sites: Path, out: Path, settings: list[str]) -> tuple[float, float, float]:
    """The seconds of the whole command, its processor seconds, and the exact held-out AUROC."""
    cost = clinmm("simulate", "demo", "--data", sites, "--out", out, *(f"--set={each}" for each in settings))
    aurocs = [read_json(path)["auroc"]["estimate"] for path in out.glob(f"sites/*/{METRICS}")]
    return cost.seconds, cost.processor_seconds, fmean(aurocs)


def theirs(cache: Path, home: Path, config: dict[str, Any]) -> tuple[float, float, float]:
    with processes(cache, "flower", home, PYTHONPATH=f"{HERE.parent}:{HERE.parent.parent}") as flower:
        out = home / "out.json"
        start = time.perf_counter()
        used = _processor_seconds()
        flower.run("python", "-P", HERE / "flower_study.py", json.dumps(config | {"out": str(out)}))
        return time.perf_counter() - start, _processor_seconds() - used, fmean(json.loads(out.read_text()))


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--peers", type=Path, default=DEFAULT_CACHE, help="where the peers are installed")
    given = parser.parse_args()
    given.set.append("training.final_rounds=10000")  # The peer trains its final model afresh.
    study = load_study("demo", given.set)
    columns = ("seconds", "clinmm's", "times faster", "CPU seconds", "clinmm's", "held-out AUROC", "clinmm's")
    header("A whole study", "Flower and Opacus", *columns)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_synthetic_sites(scratch / "sites", study.synthetic)
        config = prepared(study, scratch / "sites", scratch / "tensors")
        own, own_used, own_auroc = ours(scratch / "sites", scratch / "run", given.set)
        for part in given.parts:
            seconds, used, auroc = theirs(given.peers, scratch / part, config | {"accounts": part == "example"})
            times = (f"{each:.1f}" for each in (seconds, own, seconds / own, used, own_used))
            row(PARTS[part], *times, f"{auroc:.2f}", f"{own_auroc:.2f}")

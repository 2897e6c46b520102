"""Accuracy at a small epsilon, as the mean of three seeds. No default was chosen with these results in view.

python benchmarks/small_budget.py [shipped] [held_out] [gusto] [--checkout FOLDER]

With --checkout, that copy of the source does the importing and the training, so that two versions can be compared.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from measure import header, real_data, row, run
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.models.saved import load_model
from clinmm.site_results import scored_cohort

SEEDS = 3


@dataclass(frozen=True)
class Version:
    checkout: Path
    scratch: Path

    def clinmm(self, *arguments: object) -> None:
        path = os.pathsep.join(str(self.checkout / part) for part in ("", "server", "client"))
        run("env", f"PYTHONPATH={path}", sys.executable, "-P", "-m", "clinmm", *arguments)

    def runs(self, study: object, sites: Path, *settings: str) -> Iterator[Path]:
        """Yield the folder of a run for each seed."""
        out = self.scratch / "run"
        options = [part for setting in settings for part in ("--set", setting)]
        for seed in range(SEEDS):
            self.clinmm("simulate", study, "--data", sites, "--out", out, "--overwrite", "--seed", seed, *options)
            yield out

    def physionet2012(self, sets: str) -> Path:
        others = [pattern for name in set("ab") - set(sets) for pattern in (f"*-{name}", f"*-{name}.txt")]
        export = self.scratch / f"export-{sets}"
        shutil.copytree(real_data() / "physionet2012", export, ignore=shutil.ignore_patterns(*others))
        self.clinmm("import", "physionet2012", export, "--out", self.scratch / sets)
        return self.scratch / sets


def spread(values: list[float], digits: int = 4) -> str:
    return f"{fmean(values):.{digits}f} ({min(values):.{digits - 1}f} to {max(values):.{digits - 1}f})"


def mean_exact_auroc(folder: Path) -> float:
    return fmean(json.loads(path.read_text())["auroc"]["estimate"] for path in folder.glob("sites/*/metrics.json"))


def shipped(version: Version) -> None:
    set_a = version.physionet2012("a")
    set_b = find_sites(version.physionet2012("b"))
    header("PhysioNet 2012: trained on set A, shipped model on set B", "epsilon", "AUROC", "O:E ratio", "slope")
    cohorts = []
    for epsilon in (1, 3, 8):
        found = []
        for folder in version.runs("icu-mortality", set_a, f"privacy.epsilon={epsilon}"):
            model = load_model(folder)
            cohorts = cohorts or [load_cohort(site, model.study) for site in set_b]
            parts = [scored_cohort(model.network, cohort) for cohort in cohorts]
            died = np.concatenate([part.labels for part in parts])
            log_odds = np.concatenate([part.outputs for part in parts])
            slope = LogisticRegression(C=np.inf).fit(log_odds[:, None], died).coef_[0, 0]
            found.append((roc_auc_score(died, log_odds), died.sum() / expit(log_odds).sum(), slope))
        row(epsilon, *map(spread, map(list, zip(*found, strict=True)), (4, 3, 3)))


def held_out(version: Version) -> None:
    sites = version.physionet2012("ab")
    header("PhysioNet 2012: both sets, each unit held out", "epsilon", "mean exact AUROC")
    for epsilon in (1, 3):
        runs = version.runs("icu-mortality", sites, f"privacy.epsilon={epsilon}")
        row(epsilon, spread(list(map(mean_exact_auroc, runs))))


def gusto(version: Version) -> None:
    sites = version.scratch / "gusto"
    study = version.scratch / "gusto.toml"
    left_out = [part for column in ("grpl", "grps", "tpa") for part in ("--exclude", column)]
    options = ["--site-by", "regl", "--label", "day30", "--one-row-per-patient", *left_out]
    version.clinmm("import", "table", real_data() / "gusto" / "gusto.csv", "--out", sites, *options)
    version.clinmm("new", "--from", sites, "--out", study)
    header("GUSTO-I: a drafted study of 16 regions", "--set", "mean exact AUROC", "regions pooled")
    for settings in (["privacy.enabled=false"], ["privacy.epsilon=1"], ["privacy.epsilon=1", "privacy.noise=shared"]):
        aurocs = []
        pooled = []
        for folder in version.runs(study, sites, *settings):
            aurocs.append(mean_exact_auroc(folder))
            pooled.append((json.loads((folder / "results.json").read_text())["pooled"]["auroc"] or {}).get("sites", 0))
        row(" ".join(settings), spread(aurocs), ", ".join(map(str, pooled)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shipped, held_out, gusto)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.parts:
            parts[name](Version(given.checkout.resolve(), Path(scratch)))

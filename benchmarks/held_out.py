"""Exact AUROC at held-out sites, with the time and memory of each command.

python benchmarks/held_out.py [icu] [private] [paper] [variants] [start] [sepsis] [unseen]
"""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import polars as pl
from measure import clinmm, header, real_data, row, run_parts
from sklearn.metrics import roc_auc_score

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.models.saved import load_model
from clinmm.site_results import scored_cohort

NO_DP, LOGISTIC = "privacy.enabled=false", "model.name=logistic"
EPSILON_1 = "privacy.epsilon=1"
MODELS = (LOGISTIC, "model.name=kstamm", "model.name=mstgca")


def table(study: str, sites: Path, cases: list[list[str]], seeds: int = 1, more: Sequence[object] = ()) -> None:
    names, run = sorted(path.name for path in sites.iterdir()), sites.parent / "run"
    header(f"{study} on {sites.name}", "--set", *names, "mean (range over seeds)", "seconds", "peak MB")
    for settings in cases:
        aurocs, costs = [], []
        for seed in range(seeds):
            options = [*more, *(part for setting in settings for part in ("--set", setting))]
            costs.append(
                clinmm("simulate", study, "--data", sites, "--out", run, "--overwrite", "--seed", seed, *options)
            )
            metrics = [json.loads((run / "sites" / name / "metrics.json").read_text()) for name in names]
            aurocs.append([site["auroc"]["estimate"] for site in metrics])
        means = [fmean(run) for run in aurocs]
        row(
            " ".join(settings),
            *(f"{fmean(site):.3f}" for site in zip(*aurocs, strict=True)),
            f"{fmean(means):.4f}" + (f" ({min(means):.3f} to {max(means):.3f})" if seeds > 1 else ""),
            f"{max(cost.seconds for cost in costs):.0f}",
            f"{max(cost.megabytes for cost in costs):.0f}",
        )


def imported(name: str, scratch: Path) -> Path:
    if not (scratch / name).exists():
        clinmm("import", name, real_data() / name, "--out", scratch / name)
    return scratch / name


def one_set(name: str, scratch: Path) -> Path:
    """Return the sites of set a or b of PhysioNet 2012."""
    if not (sites := scratch / f"set-{name}").exists():
        other = "b" if name == "a" else "a"
        ignored = shutil.ignore_patterns(f"*-{other}", f"*-{other}.txt")
        shutil.copytree(real_data() / "physionet2012", scratch / name, ignore=ignored)
        clinmm("import", "physionet2012", scratch / name, "--out", sites)
    return sites


def icu(scratch: Path) -> None:
    table("icu-mortality", imported("physionet2012", scratch), [[model, NO_DP] for model in MODELS], seeds=3)


def private(scratch: Path) -> None:
    cases = [[model, f"privacy.epsilon={epsilon}"] for epsilon in (3, 8) for model in MODELS]
    table("icu-mortality", imported("physionet2012", scratch), cases, seeds=3)


def paper(scratch: Path) -> None:
    """One training on set A, scored on set B, since five of the `paper` size would take half an hour."""
    run = scratch / "run"
    header("Trained on set A without DP", "--set", "mean AUROC of the units of set B", "seconds", "peak MB")
    for settings in ([LOGISTIC], *([model, "model.size=paper"] for model in MODELS[1:])):
        options = [f"--set={setting}" for setting in (*settings, NO_DP, "evaluation.folds=0")]
        data = ["--data", one_set("a", scratch)]
        cost = clinmm("simulate", "icu-mortality", *data, "--out", run, "--overwrite", "--seed", 0, *options)
        model = load_model(run)
        units = [load_cohort(site, model.study) for site in find_sites(one_set("b", scratch))]
        aurocs = [
            roc_auc_score(unit.labels, unit.outputs) for unit in map(partial(scored_cohort, model.network), units)
        ]
        row(" ".join(settings), f"{fmean(aurocs):.4f}", f"{cost.seconds:.0f}", f"{cost.megabytes:.0f}")


def variants(scratch: Path) -> None:
    changes = [[], ["privacy.noise=shared"], ["training.sparsity=0"], ["training.strategy=fedavg"]]
    table("icu-mortality", imported("physionet2012", scratch), [[LOGISTIC, EPSILON_1, *each] for each in changes], 3)


def start(scratch: Path) -> None:
    """Hospital A of the 2019 data may share patients with the 2012 data, so only hospital B is used."""
    model, open_data = scratch / "pretrained", imported("physionet2019", scratch) / "hospital-b"
    clinmm("pretrain", "sepsis", open_data, "--out", model, "--seed", 0, "--set", LOGISTIC, "--set", "model.steps=12")
    table("icu-mortality", imported("physionet2012", scratch), [[LOGISTIC, EPSILON_1]], 3, ["--start-from", model])


def sepsis(scratch: Path) -> None:
    table("sepsis", imported("physionet2019", scratch), [[model, NO_DP] for model in MODELS], seeds=3)


def unseen(scratch: Path) -> None:
    """Only the patients that played no part in choosing the defaults: set B, and the odd numbers of 2019."""
    table("icu-mortality", one_set("b", scratch), [[model, NO_DP] for model in MODELS])
    shutil.copytree(imported("physionet2019", scratch), scratch / "odd")
    for shard in (scratch / "odd").glob("*/data/**/*.parquet"):
        pl.read_parquet(shard).filter(pl.col("subject_id") % 2 == 1).write_parquet(shard)
    table("sepsis", scratch / "odd", [[NO_DP]])


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (icu, private, paper, variants, start, sepsis, unseen)})

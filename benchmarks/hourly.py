"""`sepsis-hourly` without DP: the exact AUROC at each held-out hospital, beside boosted trees on the same rows.

python benchmarks/hourly.py [MODEL ...] [--seeds 3] [--even] [--sites FOLDER] [--set KEY=VALUE]

Choose settings with --even, which leaves the odd-numbered patients out altogether. The column `measured` leaves out
the windows with no measurement, since a record that starts late cannot have the outcome before it starts.
"""

import argparse
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from held_out import imported
from measure import header, row
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from clinmm.data.site import Cohort, load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.evaluation.scoring import scored
from clinmm.models.network import Network
from clinmm.simulate.alternatives import Alternative, held_out_models
from clinmm.site_results.paired import paired_differences
from clinmm.study.file import load_study
from clinmm.study.schema import Study

MODELS = ("logistic", "mstgca", "kstamm", "boosting")
Cohorts = Mapping[str, Cohort]


def by_network(study: Study, cohorts: Cohorts, seed: int) -> dict[str, Scored]:
    network = Network(study)
    found = {}
    for site, weights in held_out_models(Alternative("", study), cohorts, seed, lambda done: None).items():
        network.set_weights(torch.tensor(weights))
        found[site] = scored(network, cohorts[site].inputs, cohorts[site].labels, alone=True)
    return found


def by_boosting(cohorts: Cohorts) -> dict[str, Scored]:
    def features(cohort: Cohort) -> np.ndarray:
        inputs = cohort.inputs
        summaries = inputs.summaries.where(inputs.seen.any(1)[..., None], torch.nan)
        return torch.cat([summaries.flatten(1), inputs.static.where(inputs.known, torch.nan)], 1).numpy()

    found = {}
    for (site, held_out), other in zip(cohorts.items(), reversed(list(cohorts.values())), strict=True):
        own = features(other)
        recorded = ~np.isnan(own).all(0)
        trees = HistGradientBoostingClassifier(
            learning_rate=0.05, max_leaf_nodes=15, min_samples_leaf=100, early_stopping=False, random_state=0
        )
        trees.fit(own[:, recorded], other.labels.numpy())
        found[site] = Scored(trees.decision_function(features(held_out)[:, recorded]), held_out.labels.long().numpy())
    return found


def table(sites: Path, models: list[str], seeds: int, settings: list[str], only_even: bool) -> None:
    settings = ["privacy.enabled=false", *settings]
    study = load_study("sepsis-hourly", settings)
    metrics = metrics_of(study)
    cohorts = {folder.name: load_cohort(folder, study).labelled() for folder in find_sites(sites)}
    if only_even:
        cohorts = {site: each.without([n for n in each.patients if n % 2], "are odd") for site, each in cohorts.items()}
    patients = {site: cohort.inputs.patient.numpy() for site, cohort in cohorts.items()}

    def auroc(found: Scored) -> float:
        ours = metrics.statistics(found)["auroc"].value
        assert abs(ours - roc_auc_score(found.labels, found.outputs)) < 1e-9
        return ours

    columns = ("AUROC (range over seeds)", "less the first model's (95% interval)", "even", "odd", "measured")
    header("sepsis-hourly", "model", "held out", *columns, "O:E", "CPU seconds")
    first: list[dict[str, Scored]] = []
    for model in models:
        start = time.process_time()
        if model == "boosting":
            runs = [by_boosting(cohorts)]
        else:
            own = load_study("sepsis-hourly", [*settings, f"model.name={model}"])
            runs = [by_network(own, cohorts, seed) for seed in range(seeds)]
        seconds = (time.process_time() - start) / len(runs)
        first = first or runs
        for site, ids in patients.items():
            found = [run[site] for run in runs]
            aurocs = list(map(auroc, found))
            pairs = zip(found * (len(first) // len(found)), first, strict=False)
            gains = [paired_differences(metrics, one, base[site], ids)["auroc"] for one, base in pairs]
            gain, low, high = (fmean(getattr(one, key) for one in gains) for key in ("estimate", "low", "high"))
            parts = [ids % 2 == 0, ids % 2 == 1, cohorts[site].inputs.seen.flatten(1).any(1).numpy()]
            row(
                model,
                site,
                f"{fmean(aurocs):.3f} ({min(aurocs):.3f} to {max(aurocs):.3f})",
                f"{gain:+.3f} ({low:+.3f} to {high:+.3f})" if runs is not first else "",
                *(f"{fmean(auroc(one[part]) for one in found):.3f}" if part.any() else "" for part in parts),
                f"{fmean(metrics.statistics(one)['oe_ratio'].value for one in found):.2f}",
                f"{seconds:.0f}",
            )
    print("", *(f"{site}: {cohort.summary()}" for site, cohort in cohorts.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--even", action="store_true")
    parser.add_argument("--sites", type=Path, help="the 2019 data, if they are already imported")
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sites = options.sites or imported("physionet2019", Path(scratch))
        table(sites, options.models, options.seeds, options.settings, options.even)


if __name__ == "__main__":
    main()

"""Each paper's ablation table: the main measure at held-out sites with one part switched off, and its paired change.

python benchmarks/ablation.py [--seeds N] [--set KEY=VALUE]... [TABLE]...

As in the papers, there is no DP and no direct path. `--set` can put either back.
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path
from statistics import fmean

import torch
from held_out import imported
from measure import header, row

from clinmm.data.site import Cohort, load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.models.network import Network
from clinmm.simulate.alternatives import Alternative, held_out_models
from clinmm.site_results import scored_cohort
from clinmm.site_results.paired import mean_over_sites, paired_differences
from clinmm.statistics.estimates import Estimate
from clinmm.study.file import load_study
from clinmm.study.schema import Study

AS_IN_THE_PAPERS = ["privacy.enabled=false", "model.direct=false", "evaluation.folds=2"]
ATTENTION = {"Without cross-modal attention": "cross_modal", "Without temporal attention": "temporal_attention"}
KSTAMM = {"Without knowledge": "knowledge", **ATTENTION}
MSTGCA = {"Without graph convolution": "graph", "Without graph updates": "dynamic_graph", **ATTENTION}
RECORDS = "scales,codes,medication,static"
TABLES = {
    "kstamm-synthetic": ("pneumonia", [], KSTAMM | {"Records only": "notes,images,knowledge"}),
    "mstgca-synthetic": (
        "rehabilitation",
        [],
        MSTGCA
        | {
            "Vitals and labs only": f"{RECORDS},notes,images",
            "Those and notes": f"{RECORDS},images",
            "Those, notes and images": RECORDS,
        },
    ),
    "kstamm-physionet": ("icu-mortality", ["knowledge.concepts=24"], KSTAMM),
    "mstgca-physionet": ("icu-mortality", ["model.name=mstgca"], MSTGCA | {"Vitals and labs only": "codes,static"}),
}


def held_out_scores(study: Study, cohorts: dict[str, Cohort], seed: int) -> dict[str, Scored]:
    labelled = {site: cohort.labelled() for site, cohort in cohorts.items()}
    network, scores = Network(study), {}
    for site, weights in held_out_models(Alternative("", study), labelled, seed, lambda done: None).items():
        network.set_weights(torch.tensor(weights))
        scores[site] = scored_cohort(network, cohorts[site])
    return scores


def over_seeds(estimates: list[Estimate], form: str) -> str:
    """The seeds share their patients, so the mean's interval is taken to be no narrower than one seed's."""
    middle, low, high = (
        format(fmean(getattr(each, end) for each in estimates), form) for end in ("estimate", "low", "high")
    )
    return f"{middle} ({low} to {high})"


def table(name: str, settings: list[str], seeds: int, scratch: Path) -> None:
    source, own_settings, parts = TABLES[name]

    def study_without(without: str) -> Study:
        return load_study(source, [*AS_IN_THE_PAPERS, *own_settings, *settings, f"model.without=[{without}]"])

    whole = study_without("")
    if whole.synthetic:
        write_synthetic_sites(sites := scratch / name, whole.synthetic)
    else:
        sites = imported("physionet2012", scratch)

    @cache
    def cohorts_without(inputs: str) -> dict[str, Cohort]:
        return {folder.name: load_cohort(folder, study_without(inputs)) for folder in find_sites(sites)}

    kind, full = metrics_of(whole), list[dict[str, Scored]]()
    key, patients = kind.headline.key, {s: c.labelled().inputs.patient.numpy() for s, c in cohorts_without("").items()}
    header(name, "model", f"{kind.headline.title} (95% interval)", "change (95% interval)", "change by seed")
    for title, without in {"Whole": "", **parts}.items():
        cohorts = cohorts_without("" if without in MSTGCA.values() else without)
        runs = [held_out_scores(study_without(without), cohorts, seed) for seed in range(seeds)]
        full = full or runs
        levels = [mean_over_sites([kind.exact(run[site], patients[site])[key] for site in run]) for run in runs]
        changes = [
            mean_over_sites([paired_differences(kind, run[site], base[site], patients[site])[key] for site in run])
            for run, base in zip(runs, full, strict=True)
        ]
        by_seed = ", ".join(f"{change.estimate:+.3f}" for change in changes)
        row(title, over_seeds(levels, ".3f"), *((over_seeds(changes, "+.3f"), by_seed) if without else ("", "")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.tables:
            table(name, options.settings, options.seeds, Path(scratch))


if __name__ == "__main__":
    main()

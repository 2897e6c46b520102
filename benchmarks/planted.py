"""Can an encoder learn what it claims to? Labels are planted in real inputs, learned on set A and scored on set B.

python benchmarks/planted.py [--seeds N] [LABEL]...

There is no DP, and every setting is the default. Each label is also learned without the part that it should need.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import polars as pl
import torch
import torch.nn.functional as F
from ablation import over_seeds
from held_out import one_set
from measure import header, row

from clinmm.data.site import Cohort, load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import Scored, metrics_of
from clinmm.models.inputs import Inputs
from clinmm.models.network import Network
from clinmm.planning.plan import make_plan
from clinmm.simulate.in_process import train_one
from clinmm.site_results import scored_cohort
from clinmm.site_results.paired import mean_over_sites, paired_differences
from clinmm.study.features import MEASURED, names
from clinmm.study.file import load_study
from clinmm.study.schema import Study

WARDS = 12
FEATURES = load_study("icu-mortality").features
HEART_RATE, UREA, TEMPERATURE = map(names(FEATURES, *MEASURED).index, ("heart_rate", "urea_nitrogen", "temperature"))
AGE = names(FEATURES, "static").index("age")
Planted = Callable[[Inputs, int], tuple[Inputs, torch.Tensor]]
"""From a site's inputs and its number, to the inputs that the model gets and their labels."""


def top_fifth(score: Callable[[Inputs], torch.Tensor]) -> Planted:
    return lambda inputs, site: (inputs, score(inputs) > score(inputs).quantile(0.8))


def fall(inputs: Inputs) -> torch.Tensor:
    """Heart rate in steps 3 to 5, less that in steps 6 to 8."""
    return inputs.values[:, 3:6, HEART_RATE].mean(1) - inputs.values[:, 6:9, HEART_RATE].mean(1)


def outbreak(inputs: Inputs, site: int) -> tuple[Inputs, torch.Tensor]:
    """A quarter of a site's wards have an outbreak, which raises temperatures by one scale. Sites differ in which."""
    ward = torch.randint(WARDS, (len(inputs),), generator=torch.Generator().manual_seed(site))
    label = (ward + site) % 4 == 0 if site < 4 else (ward + site) % WARDS < WARDS // 4
    inputs = replace(inputs, **{name: getattr(inputs, name).clone() for name in ("values", "summaries", "codes")})
    inputs.values[label, :, TEMPERATURE] += 1
    inputs.summaries[label, TEMPERATURE, :5] += 1
    inputs.codes[..., -WARDS:] = F.one_hot(ward, WARDS)[:, None]
    return inputs, label


LABELS: dict[str, tuple[Planted, dict[str, str | None]]] = {
    "time": (top_fifth(fall), {"kstamm": "temporal_attention", "mstgca": "temporal_attention", "timegraph": None}),
    "modalities": (top_fifth(lambda x: x.summaries[:, UREA, 0] * x.static[:, AGE]), {"kstamm": None, "mstgca": None}),
    "time-and-modalities": (
        top_fifth(lambda x: fall(x) * x.static[:, AGE].sign()),
        {"kstamm": "cross_modal", "mstgca": "cross_modal"},
    ),
    "patients": (outbreak, {"mstgca": "graph"}),
}
"""Each with the encoders that claim the skill, and the part to switch off."""


def study_for(label: str, model: str, without: str | None = None) -> Study:
    settings = ["privacy.enabled=false", f"model.name={model}", f"model.without=[{without or ''}]"]
    study = load_study("icu-mortality", settings)
    if label != "patients":
        return study
    ward = {"modality": "medication", "codes": ["WARD"]}
    wards = {f"ward_{number:02}": FEATURES["copd"].model_copy(update=ward) for number in range(WARDS)}
    return study.model_copy(update={"features": study.features | wards})


def planted_sites(label: str, study: Study, folder: Path, first: int) -> dict[str, Cohort]:
    cohorts = {}
    for number, site in enumerate(find_sites(folder), first):
        cohort = load_cohort(site, study).labelled()
        inputs, labels = LABELS[label][0](cohort.inputs, number)
        stays = cohort.stays.with_columns(label=pl.Series(labels.numpy()).cast(cohort.stays["label"].dtype))
        cohorts[site.name] = replace(cohort, inputs=inputs, stays=stays)
    return cohorts


def scores(study: Study, trained: dict[str, Cohort], scored: dict[str, Cohort], seed: int) -> dict[str, Scored]:
    plan, network = make_plan(study, list(trained)), Network(study)
    sites = {site: [cohort] for site, cohort in trained.items()}
    network.set_weights(torch.tensor(train_one(plan, len(plan.trainings) - 1, sites, seed, None, lambda done: None)))
    return {site: scored_cohort(network, cohort) for site, cohort in scored.items()}


def table(label: str, seeds: int, scratch: Path) -> None:
    @cache
    def sites(reads_measurements: bool) -> list[dict[str, Cohort]]:
        study = study_for(label, "timegraph" if reads_measurements else "logistic")
        return [planted_sites(label, study, one_set(name, scratch), first) for name, first in (("a", 0), ("b", 4))]

    header(label, "model", "mean AUROC of the units, by seed", "without", "change (95% interval)")
    for model, part in ({"logistic": None} | LABELS[label][1]).items():
        trained, scored = sites(model == "timegraph")
        kind = metrics_of(study := study_for(label, model))
        patients = {site: cohort.inputs.patient.numpy() for site, cohort in scored.items()}
        levels, changes = [], []
        for seed in range(seeds):
            whole = scores(study, trained, scored, seed)
            levels.append(mean_over_sites([kind.exact(whole[site], patients[site])["auroc"] for site in whole]))
            if part:
                less = scores(study_for(label, model, part), trained, scored, seed)
                by_site = [paired_differences(kind, less[s], whole[s], patients[s])["auroc"] for s in whole]
                changes.append(mean_over_sites(by_site))
        by_seed = ", ".join(f"{level.estimate:.3f}" for level in levels)
        row(model, by_seed, part or "", over_seeds(changes, "+.3f") if part else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", default=list(LABELS), help=", ".join(LABELS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for label in options.labels:
            table(label, options.seeds, Path(scratch))


if __name__ == "__main__":
    main()

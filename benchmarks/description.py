"""What a description of GUSTO costs, whether it agrees with Polars, and how often Table 1's intervals hold the truth.

python benchmarks/description.py [cost] [exact] [coverage]
"""

import json
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import polars as pl
import torch
from measure import clinmm, header, real_data, row, run_parts

from clinmm.evaluation.table_one import QUANTILES, describe
from clinmm.evaluation.table_one_sums import TableOneLayout
from clinmm.models.random_inputs import random_inputs_for
from clinmm.planning.plan import make_plan
from clinmm.statistics.distributions import standardised_difference
from clinmm.study.file import load_study
from clinmm.study.roster import numbered_sites

REPLICATES, POPULATION, AT_A_SITE = 1000, 200_000, 1500
GROUPS = ("overall", "site", "outcome")
FEATURES = (
    'features={age = {modality = "static", codes = ["age"], range = [0, 120], centre = 60, scale = 15}, '
    'creatinine = {modality = "static", codes = ["cr"], range = [0.1, 20], centre = 1, scale = 0.4, log = true}, '
    'diabetes = {modality = "static", codes = ["DX/diabetes"]}}'
)


def gusto(scratch: Path, copies: int) -> tuple[pl.DataFrame, list[object]]:
    """Return the table, and the arguments that simulate a description of it."""
    table = pl.read_csv(real_data() / "gusto" / "gusto.csv").drop("grpl", "grps")
    table = pl.concat([table] * copies)
    sites, study = scratch / f"sites-{copies}", scratch / f"study-{copies}.toml"
    if not sites.exists():
        table.write_csv(source := scratch / "gusto.csv")
        options = "--site-by", "regl", "--label", "day30", "--one-row-per-patient"
        clinmm("import", "table", source, *options, "--out", sites)
        clinmm("new", "--from", sites, "--out", study)
    run = "--out", scratch / "run", "--overwrite"
    return table, ["simulate", study, "--data", sites, "--set", "model.name=none", *run]


def cost(scratch: Path) -> None:
    header("A description of GUSTO at epsilon 3", "Patients", "Seconds", "Megabytes")
    for copies in (1, 10):
        table, command = gusto(scratch, copies)
        found = clinmm(*command)
        row(f"{len(table):,}", f"{found.seconds:.1f}", f"{found.megabytes:.0f}")


def exact(scratch: Path) -> None:
    header("GUSTO without DP: the largest error over all groups", "Feature", "Mean", "SD", "Quartiles")
    table, command = gusto(scratch, 1)
    clinmm(*command, "--set", "privacy.enabled=false")
    found = json.loads((scratch / "run" / "results.json").read_text())["table_one"]
    for name, own in found.items():
        if own["is_number"]:
            groups = [
                (own["overall"], table),
                *((one, table.filter(regl=int(site))) for site, one in own["sites"].items()),
            ]
            groups += [(one, table.filter(day30=died)) for died, one in enumerate(own["outcomes"].values())]
            errors = [
                [
                    abs(one["mean"]["estimate"] - part[name].mean()),
                    abs(one["sd"]["estimate"] - part[name].std()),
                    max(abs(one[key]["estimate"] - part[name].quantile(q, "linear")) for key, q in QUANTILES.items()),
                ]
                for one, part in groups
            ]
            row(name, *(f"{error:.2g}" for error in np.max(errors, 0)))


def coverage(scratch: Path) -> None:
    """Patients are drawn from a large population, whose own figures are the truth."""
    random, study = np.random.default_rng(0), load_study("demo", [FEATURES, "model.name=none"])
    layout = TableOneLayout(study)
    died = 1 * (random.random(POPULATION) < 0.25)
    columns = {
        "age": random.normal(62 + 5 * died, 12).clip(0, 120),
        "creatinine": np.exp(random.normal(0.05 + 0.1 * died, 0.35)),
        "diabetes": 1.0 * (random.random(POPULATION) < 0.2 + 0.1 * died),
    }
    known = random.random((POPULATION, 3)) > [0.05, 0.2, 0]
    values = torch.tensor(np.column_stack([*columns.values()]), dtype=torch.float32)
    inputs = random_inputs_for(study, POPULATION, torch.Generator())
    rows = layout.contributions(replace(inputs, static=values, readings=values, known=torch.tensor(known)), died)

    def truths(name: str, inside: np.ndarray) -> dict[str, float]:
        has = known[:, list(columns).index(name)]
        own = columns[name][inside & has]
        found = {"mean": own.mean(), "sd": own.std(), "missing": 1 - has[inside].mean()}
        return found | {key: np.quantile(own, level) for key, level in QUANTILES.items()}

    truth = {(name, group): truths(name, died >= (group == "outcome")) for name in columns for group in GROUPS}
    for name in columns:
        one, other = truth[name, "outcome"], truths(name, died == 0)
        one["difference"] = (one["mean"] - other["mean"]) / np.sqrt((one["sd"] ** 2 + other["sd"] ** 2) / 2)

    title = f"Coverage at epsilon 3, in {REPLICATES:,} studies with {AT_A_SITE:,} patients a site"
    header(title, "Sites", "Model", "Figure", *GROUPS, "Swamped")
    for sites in (4, 16):
        plans = {
            name: make_plan(load_study("demo", [FEATURES, f"model.name={name}"]), numbered_sites(sites))
            for name in ("none", "logistic")
        }
        hits, swamped = defaultdict(list), defaultdict(list)
        for _ in range(REPLICATES):
            sums = [rows[random.integers(POPULATION, size=AT_A_SITE)].sum(0) for _ in range(sites)]
            for model, plan in plans.items():
                noise = plan.queries["characteristics"].noise
                blocks = [layout.blocks(random.normal(own, noise), noise) for own in sums]
                lived, dead = (reduce(add, own) for own in zip(*blocks, strict=True))
                for group, own in zip(GROUPS, (lived + dead, reduce(add, blocks[0]), dead), strict=True):
                    for name in columns:
                        found, moments = describe(layout, name, own)
                        if (
                            group == "outcome"
                            and moments
                            and (rest := describe(layout, name, lived, quantiles=False)[1])
                        ):
                            found["difference"] = standardised_difference(moments, rest)
                        for key, value in truth[name, group].items():
                            if figure := found.get(key):
                                kind = model, "quartiles" if key in QUANTILES else f"{name} {key}"
                                hits[*kind, group].append(figure.low <= value <= figure.high)
                                swamped[kind].append(figure.swamped)
        for kind in sorted(swamped):
            shares = (f"{np.mean(found):.1%}" if (found := hits[*kind, group]) else "" for group in GROUPS)
            row(sites, *kind, *shares, f"{np.mean(swamped[kind]):.0%}")


if __name__ == "__main__":
    run_parts(__doc__, {"cost": cost, "exact": exact, "coverage": coverage})

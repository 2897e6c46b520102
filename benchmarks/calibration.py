"""Whether a drafted study, with nothing edited and the default privacy, gives calibrated risks for every stay.

python benchmarks/calibration.py [diabetes] [gusto]
"""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import polars as pl
from measure import clinmm, header, real_data, row, run_parts
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from clinmm.data.store import find_sites

SEEDS = 3
MEASURES = {"oe_ratio": "O:E", "calibration_slope": "slope", "auroc": "AUROC"}


def drafted_study(scratch: Path, table: Path, options: Sequence[str]) -> Path:
    """Prints, for each seed, the mean of the sites' exact figures beside the shared report's pooled one."""
    sites, study, run = scratch / table.stem, scratch / f"{table.stem}.toml", scratch / "run"
    clinmm("import", "table", table, "--out", sites, *options)
    clinmm("new", "--from", sites, "--out", study)
    header(table.name, "seed", *(f"{way} {name}" for name in MEASURES.values() for way in ("exact", "shared")), "s")
    for seed in range(SEEDS):
        cost = clinmm("simulate", study, "--data", sites, "--out", run, "--overwrite", "--seed", seed)
        exact = [json.loads(path.read_text()) for path in run.glob("sites/*/metrics.json")]
        pooled = json.loads((run / "results.json").read_text())["pooled"]
        pairs = [(fmean(site[key]["estimate"] for site in exact), pooled[key]["estimate"]) for key in MEASURES]
        row(seed, *(f"{value:.3f}" for pair in pairs for value in pair), f"{cost.seconds:.0f}")
    return sites


def diabetes(scratch: Path) -> None:
    path = real_data() / "uci-diabetes-130" / "dataset_diabetes" / "diabetic_data.csv"
    options = ["--subject", "patient_nbr", "--time", "encounter_id", "--label", "readmitted", "--positive", "<30"]
    sites = drafted_study(scratch, path, [*options, "--deal", "5"])

    table = pl.read_csv(path, infer_schema=False)
    numbers = [name for name in table.columns if name.startswith(("num", "time_in"))]
    words = table.drop(*numbers, "encounter_id", "patient_nbr", "readmitted")
    levels = OneHotEncoder(min_frequency=100, sparse_output=False, dtype=np.float32).fit_transform(words.to_numpy())
    features = np.hstack([StandardScaler().fit_transform(table.select(numbers).cast(pl.Float32).to_numpy()), levels])
    outcome, patient = (table["readmitted"] == "<30").to_numpy(), table["patient_nbr"].cast(pl.Int64).to_numpy()
    held_out = [np.isin(patient, pl.concat(site.shards())["subject_id"].unique()) for site in find_sites(sites)]
    header("scikit-learn on the same folds, pooled and without privacy", "C", "AUROC")
    for strength in (1, 0.05):
        model = LogisticRegression(C=strength, max_iter=1000)
        scores = [model.fit(features[~own], outcome[~own]).decision_function(features[own]) for own in held_out]
        row(strength, f"{fmean(map(roc_auc_score, (outcome[own] for own in held_out), scores)):.3f}")


def gusto(scratch: Path) -> None:
    left_out = [part for column in ("grpl", "grps", "tpa") for part in ("--exclude", column)]
    options = ["--site-by", "regl", "--label", "day30", "--one-row-per-patient", *left_out]
    drafted_study(scratch, real_data() / "gusto" / "gusto.csv", options)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (diabetes, gusto)})

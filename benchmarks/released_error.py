"""How far the released AUROC and O:E lie from scikit-learn's exact figures: one training, and many draws of the noise.

python benchmarks/released_error.py [physionet] [gusto] [diabetes]
"""

from pathlib import Path

import numpy as np
from measure import clinmm, header, real_data, row, run_parts
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.scoring import scored
from clinmm.models.saved import load_model
from clinmm.planning.plan import make_plan

DRAWS = 200
EPSILONS = (1, 3)


def table(title: str, sites: Path, run: Path) -> None:
    """Score the run's final model at each site, on each patient's first stay, and release that again and again."""
    network = load_model(run / "model").network
    study = network.study.model_copy(update={"task": network.study.task.model_copy(update={"max_stays": 1})})
    metrics = metrics_of(study)
    random = np.random.default_rng(0)
    plans = (study.model_copy(update={"privacy": study.privacy.model_copy(update={"epsilon": e})}) for e in EPSILONS)
    noises = [make_plan(each, "abcd").queries["evaluation"].noise for each in plans]
    columns = ("exact", "mean shift", "noise", "withheld")
    header(title, "site", "events", "epsilon", *(f"{name}: {each}" for name in ("AUROC", "O:E") for each in columns))
    for folder in find_sites(sites):
        cohort = load_cohort(folder, study).labelled()
        first = np.unique(cohort.inputs.patient.numpy(), return_index=True)[1]
        found = scored(network, cohort.inputs, cohort.labels, alone=True)[first]
        exact = {
            "auroc": roc_auc_score(found.labels, found.outputs),
            "oe_ratio": found.labels.sum() / expit(found.outputs).sum(),
        }
        summary = metrics.contributions(found).sum(0)
        for epsilon, noise in zip(EPSILONS, noises, strict=True):
            with threadpool_limits(1):
                released = [metrics.released(random.normal(summary, noise), noise) for _ in range(DRAWS)]
            cells = []
            for key, value in exact.items():
                errors = np.array([each[key].estimate - value for each in released if each[key]])
                withheld = f"{1 - len(errors) / DRAWS:.0%}"
                cells += [f"{value:.3f}", f"{errors.mean():+.4f}", f"{errors.std():.4f}", withheld]
            row(folder.name, found.labels.sum(), epsilon, *cells)


def of_table(scratch: Path, path: Path, *options: str) -> None:
    sites, study, run = (scratch / f"{path.stem}{end}" for end in ("", ".toml", "-run"))
    clinmm("import", "table", path, "--out", sites, *options)
    clinmm("new", "--from", sites, "--out", study)
    clinmm("simulate", study, "--data", sites, "--out", run, "--seed", 0, "--set", "evaluation.folds=2")
    table(path.name, sites, run)


def physionet(scratch: Path) -> None:
    sites, run = scratch / "physionet", scratch / "physionet-run"
    clinmm("import", "physionet2012", real_data() / "physionet2012", "--out", sites)
    clinmm("simulate", "icu-mortality", "--data", sites, "--out", run, "--seed", 0, "--set", "model.name=logistic")
    table("PhysioNet 2012", sites, run)


def gusto(scratch: Path) -> None:
    left_out = [part for column in ("grpl", "grps", "tpa") for part in ("--exclude", column)]
    options = ["--site-by", "regl", "--label", "day30", "--one-row-per-patient", *left_out]
    of_table(scratch, real_data() / "gusto" / "gusto.csv", *options)


def diabetes(scratch: Path) -> None:
    path = real_data() / "uci-diabetes-130" / "dataset_diabetes" / "diabetic_data.csv"
    roles = ["--subject", "patient_nbr", "--time", "encounter_id", "--label", "readmitted", "--positive", "<30"]
    of_table(scratch, path, *roles, "--deal", "5")


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (physionet, gusto, diabetes)})

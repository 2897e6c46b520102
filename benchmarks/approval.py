"""How often `clinmm-client approve` asks for --anyway: on real data as they are, and with faults put in.

python benchmarks/approval.py STUDY SITES
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from clinmm.check import check_for_approval
from clinmm.check.count import approval_rows, doubts
from clinmm.data.store import find_sites
from clinmm.planning.approval import fault_names
from clinmm.planning.plan import make_plan
from clinmm.study.file import load_study

EPSILONS = (1, 3, 8)
DRAWS = 1000


def main(name: str, sites: Path) -> None:
    study, random = load_study(name), np.random.default_rng(0)
    plans = [make_plan(load_study(name, [f"privacy.epsilon={epsilon}"]), "abcd") for epsilon in EPSILONS]
    noises = [plan.queries["approval"].noise for plan in plans]
    numeric = next(each for each in fault_names(study) if each.startswith("feature "))
    print(f"Percent asked at epsilon {EPSILONS}, whose noise is {np.round(noises, 1)}")
    for folder in find_sites(sites):
        cohort, faults, _ = check_for_approval(study, folder, ())
        patients, rows = approval_rows(study, cohort, faults)
        everyone = pl.concat([faults, patients.to_frame().with_columns(fault=pl.lit(numeric))])
        without_outcome = rows[rows[:, 1] == 0]
        sums = {
            "as it is": rows.sum(0),
            "one feature wrong": approval_rows(study, cohort, everyone)[1].sum(0),
            "no outcomes": without_outcome.sum(0),
            "empty": 0 * rows.sum(0),
        }
        asked = {
            case: [
                sum(bool(doubts(study, random.normal(exact, noise), noise)) for _ in range(DRAWS)) * 100 / DRAWS
                for noise in noises
            ]
            for case, exact in sums.items()
        }
        commonest = faults.join(patients.to_frame(), "subject_id", "semi")["fault"].value_counts(sort=True).rows()[:3]
        print(folder.name, f"{len(patients):,} patients", asked, f"commonest faults: {commonest}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

"""Recall of the next encounter's diagnoses in the diabetes table, beside the baseline; and the built-in study's cost.

python benchmarks/next_visit.py [diabetes] [synthetic] [graphs]
"""

import json
import time
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
from measure import clinmm, header, real_data, row, run_parts

from clinmm.report.statements import estimate_text
from clinmm.site_results.paired import mean_over_sites
from clinmm.statistics.estimates import Estimate
from clinmm.tasks.next_visit.record_graphs import record_graphs

STUDY = Path(__file__).with_name("diabetes.toml")
NO_DP = "privacy.enabled=false"
EPSILON_8 = ("--set", "privacy.epsilon=8")
COLUMNS = "encounter_id patient_nbr gender age time_in_hospital num_procedures num_medications number_diagnoses"
COLUMNS += " number_inpatient insulin metformin diag_1 diag_2 diag_3"
KEYS = [f"{part}recall_at_{rank}" for part in ("", "new_", "recurring_") for rank in (10, 20)]


def diabetes_sites(scratch: Path, *, for_settings: bool = False) -> Path:
    """Settings were chosen on the patients whose number divides by four. The figures are of all the others."""
    table = pl.read_csv(real_data() / "uci-diabetes-130/dataset_diabetes/diabetic_data.csv", infer_schema=False)
    table = table.filter((pl.col("patient_nbr").cast(int) % 4 == 0) == for_settings).select(COLUMNS.split())
    table.with_columns(pl.col("age").str.extract(r"(\d+)").cast(int) + 5).write_csv(scratch / "encounters.csv")
    sites, roles = scratch / "sites", ("--subject", "patient_nbr", "--time", "encounter_id")
    clinmm("import", "table", scratch / "encounters.csv", *roles, "--deal", 3, "--out", sites)
    for site in sites.glob("[!.]*"):
        (site / "mapping.toml").write_text("".join(f'diag_{number} = "ICD9CM"\n' for number in (1, 2, 3)))
    return sites


def table(title: str, study: object, cases: dict[str, list[object]], scratch: Path) -> None:
    header(title, "", *(key.replace("_", " ") for key in KEYS), "gain at 10", "seconds", "peak MB")
    for name, options in cases.items():
        cost = clinmm("simulate", study, "--out", scratch / "run", "--overwrite", "--seed", 0, *options)
        sites = [json.loads(path.read_text()) for path in sorted(scratch.glob("run/sites/*/metrics.json"))]

        def mean(key: str, sites: list[dict[str, dict[str, float]]] = sites) -> Estimate:
            found = mean_over_sites([Estimate(**site[key]) for site in sites])
            assert found
            return found

        gain, costs = estimate_text(mean("gain_at_10"), signed=True), (f"{cost.seconds:.0f}", f"{cost.megabytes:.0f}")
        row(name, *(f"{mean(key).estimate:.3f}" for key in KEYS), gain, *costs)
        row("its baseline", *(f"{mean(f'baseline_{key}').estimate:.3f}" for key in KEYS), "", "", "")
    print(f"\n{sum(site['stays'] for site in sites):,} visits of {sum(site['patients'] for site in sites):,} patients")


def diabetes(scratch: Path) -> None:
    data: list[object] = ["--data", diabetes_sites(scratch)]
    table("Diabetes", STUDY, {"DP off": [*data, "--set", NO_DP], "epsilon 8": [*data, *EPSILON_8]}, scratch)


def synthetic(scratch: Path) -> None:
    cases: dict[str, list[object]] = {
        "DP off": ["--set", NO_DP],
        "epsilon 8": [*EPSILON_8],
        "--network": [*EPSILON_8, "--network"],
    }
    table("next-visit (synthetic)", "next-visit", cases, scratch)


def graphs(scratch: Path) -> None:
    header("Graph measures, with 10 of 2,000 codes for each patient", "patients", "seconds", "MB")
    for patients in (10_000, 100_000, 1_000_000):
        codes = np.random.default_rng(0).zipf(1.2, (patients, 10)) % 2000
        patient, code = np.divmod(np.unique(np.arange(patients)[:, None] * 2000 + codes), 2000)
        tracemalloc.start()
        start = time.perf_counter()
        record_graphs(patient, code, list(map(str, range(2000))), [number // 10 for number in range(2000)])
        row(f"{patients:,}", f"{time.perf_counter() - start:.1f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}")
        tracemalloc.stop()


if __name__ == "__main__":
    run_parts(__doc__, {"diabetes": diabetes, "synthetic": synthetic, "graphs": graphs})

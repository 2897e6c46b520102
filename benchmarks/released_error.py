"""How far the released AUROC lies from the exact one on PhysioNet 2012: one training, and many draws of the noise.

python benchmarks/released_error.py [--draws N] [--run RUN] [--set KEY=VALUE]...
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from measure import clinmm, header, real_data, row
from threadpoolctl import threadpool_limits

from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.settings import StudySettings
from clinmm.privacy.randomness import Randomness

SEED = 0


def table(run: Path, draws: int) -> None:
    results = json.loads((run / "results.json").read_text())
    kind, random = metrics_of(StudySettings(**results["study"])), np.random.default_rng(0)
    header(
        f"Released against exact AUROC ({results['study']['model']['name']}, {draws:,} draws)",
        *("unit", "deaths", "exact AUROC", "its standard error", "median error", "95th percentile", "mean shift"),
    )
    for site, released in results["held_out"].items():
        exact, noise = json.loads((run / "sites" / site / "metrics.json").read_text()), released["noise"]
        # A seeded run's noise can be replayed and taken out. With one stay a patient, sampling took 12 bytes of each.
        stream = Randomness.seeded(SEED, f"{site}/evaluation")
        stream.bytes(12 * exact["patients"])
        replayed = np.ravel(released["histogram"]) - noise * stream.normal(kind.cells)
        counts = replayed.round()
        assert np.allclose(replayed, counts, atol=0.04), "the run must have the benchmark's seed"
        found = [kind.released(counts + random.normal(0, noise, kind.cells), noise)["auroc"] for _ in range(draws)]
        errors = np.array([one.estimate for one in found]) - exact["auroc"]["estimate"]
        figures = exact["auroc"]["se"], *np.percentile(abs(errors), [50, 95]), errors.mean()
        row(site, exact["events"], f"{exact['auroc']['estimate']:.3f}", *(f"{figure:.4f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--run", type=Path, help=f"an earlier run of icu-mortality with --seed {SEED}")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        sites, run = Path(scratch, "sites"), options.run or Path(scratch, "run")
        if not options.run:
            clinmm("import", "physionet2012", real_data() / "physionet2012", "--out", sites)
            settings = [part for setting in options.set for part in ("--set", setting)]
            clinmm("simulate", "icu-mortality", "--data", sites, "--out", run, "--seed", SEED, *settings)
        table(run, options.draws)


if __name__ == "__main__":
    main()

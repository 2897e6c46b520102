"""Length of stay on PhysioNet 2012 against the median, and phenotypes on the eICU demo, with DP and without.

python benchmarks/tasks.py [stay] [stay-dp] [phenotypes] [phenotypes-dp]
"""

import json
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from measure import clinmm, header, real_data, row, run_parts

from clinmm.report.statements import estimate_text
from clinmm.site_results.paired import mean_over_sites
from clinmm.statistics.estimates import Estimate

STUDIES = {
    "stay": ("length-of-stay", "physionet2012", "physionet2012", [], ["mae", "median_mae", "mae_saved"]),
    "phenotypes": ("phenotypes", "eicu", "eicu-demo", ["--site-by", "region"], ["macro_auroc", "macro_auprc"]),
}


def part(name: str, private: bool, scratch: Path) -> None:
    study, form, source, options, keys = STUDIES[name]
    sites, run = scratch / source, scratch / "run"
    if not sites.exists():
        clinmm("import", form, real_data() / source, "--out", sites, *options)
    settings = ["--set", "model.name=timegraph", "--set", f"privacy.enabled={private}", "--set", "privacy.epsilon=8"]
    cost = clinmm("simulate", study, "--data", sites, "--out", run, "--overwrite", "--seed", 0, *settings)
    released = json.loads((run / "results.json").read_text())["held_out"]
    exact = {site: json.loads((run / "sites" / site / "metrics.json").read_text()) for site in released}

    def line(title: str, stored: list[dict[str, float] | None]) -> None:
        estimates = [Estimate(**one) if one else None for one in stored]
        row(title, *map(estimate_text, estimates), estimate_text(mean_over_sites(estimates)))

    title = f"{study}, {'epsilon 8' if private else 'no DP'}: {cost.seconds:.0f} s, {cost.megabytes:.0f} MB"
    header(title, "", *exact, "mean")
    row("stays", *(site["stays"] for site in exact.values()), "")
    for key in keys:
        line(key, [site[key] for site in exact.values()])
        line(f"{key}, as released", [site[key] for site in released.values()])
    line(f"{keys[0]} of the site's own model", [site["joining"]["alone"][keys[0]] for site in exact.values()])
    for phenotype in next(iter(exact.values())).get("having", ()):
        found = [one and one["estimate"] for site in exact.values() for one in [site[f"auroc_of_{phenotype}"]]]
        known = [value for value in found if value]
        row(phenotype, *(f"{value:.3f}" if value else "" for value in found), f"{fmean(known):.3f}" if known else "")
    if "counted" in next(iter(exact.values())):
        counts = (f"{len(exact[site]['counted'])}, {len(released[site]['counted'])}" for site in exact)
        row("phenotypes counted: exact, as released", *counts, "")


if __name__ == "__main__":
    cases = product(STUDIES, (False, True))
    run_parts(__doc__, {name + "-dp" * dp: partial(part, name, dp) for name, dp in cases})

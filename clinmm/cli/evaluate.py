"""`clinmm evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from clinmm.cli.arguments import Model, Sites
from clinmm.cli.flows import show_flows
from clinmm.report.statements import SYNTHETIC, count_text, estimate_text, point_text
from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import Overwrite, print_table, say


def evaluate(
    model: Model,
    sites: Sites,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to make.")],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Give task.data_until or task.followed_until for these data."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Compute a saved model's exact metrics on local data."""
    with importing():
        from clinmm import predict
        from clinmm.site_results import METRICS

    _show_evaluation(predict.evaluate(model, sites, out, settings=settings or (), overwrite=overwrite))
    say(f"Metrics: {out / METRICS}")


def _show_evaluation(stored: Mapping[str, Any]) -> None:
    from clinmm.evaluation.exact import SavedModelResults
    from clinmm.evaluation.metrics import metrics_of

    results = SavedModelResults(**stored)
    headline, *others = (measure for measure in metrics_of(results.study).measures if not measure.where)
    rows = [
        [
            site,
            count_text(found.stays),
            estimate_text(found[headline]),
            *(point_text(found[measure], measure.digits) for measure in others),
        ]
        for site, found in results.sites.items()
    ]
    unit = f"{results.study.task.row_name.capitalize()}s"
    print_table(["Site", unit, f"{headline.title} (95% interval)", *(measure.title for measure in others)], rows)
    say("\nThese figures are exact, and so not private.")
    show_flows(stored["sites"])
    if seen := [site for site, found in results.sites.items() if found.trained_here]:
        say(f"The model trained at {', '.join(seen)}. On the same patients, its figures there flatter it.")
    if results.synthetic:
        say(SYNTHETIC)

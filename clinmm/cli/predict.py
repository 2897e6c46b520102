"""`clinmm predict`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from clinmm.cli.arguments import Model
from clinmm.cli.flows import show_flows
from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import Overwrite, say
from clinmm.study.words import counted, listed

_MOST_NAMES = 10
_NOT_LISTED = "They are new, or were too rare for the study. If one means a known level, map it in mapping.toml."


def predict(
    model: Model,
    sites: Annotated[Path, typer.Argument(help="A folder of sites, one site, or a table with a row for each patient.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The file to write.")],
    recalibration: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Correct the risks for one site, as its own report fitted.")
    ] = None,
    passes: Annotated[int, typer.Option(min=0, metavar="N", help="Passes of dropout, for the uncertainty.")] = 50,
    trajectories: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the risk at each time step too.")
    ] = None,
    explain: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a page for each stay, the highest risk first.")
    ] = None,
    patient: Annotated[list[str] | None, typer.Option(metavar="ID", help="Explain this patient. May repeat.")] = None,
    pages: Annotated[int, typer.Option(min=1, max=20_000, metavar="N", help="The most stays to explain.")] = 200,
    overwrite: Overwrite = False,
) -> None:
    """Write a saved model's risk, uncertainty and plan for each stay, or for each row of a table."""
    with importing():
        from clinmm.predict import predict

    table, flows = predict(
        model,
        sites,
        out,
        recalibration=recalibration,
        passes=passes,
        trajectories=trajectories,
        explain=explain,
        patients=patient or (),
        pages=pages,
        overwrite=overwrite,
    )
    show_flows(flows)
    say(f"Wrote {len(table):,} {'synthetic ' if 'note' in table.columns else ''}predictions to {out}.")
    if warned := table["warning"].count():
        say(f"Warning: in {warned:,} of them the model lacked something. The column `warning` says what.")
        _show_problems(flows)
    if trajectories:
        say(f"Wrote the predictions at each step to {trajectories}. Only the last step was trained and validated.")
    if explain and not patient and len(table) > pages:
        chosen = f"the {pages:,} stays with the highest {table.columns[2]}"
        say(f"Explained {chosen} in {explain}. Use --pages or --patient for others.")
    elif explain:
        say(f"Wrote the explanations to {explain}.")


def _show_problems(by_site: Mapping[str, Any]) -> None:
    for key, title, remedy in (
        ("stays_with_unseen", "Unseen categories", _NOT_LISTED),
        ("stays_with_impossible", "Impossible values", "They count as missing. Check their units and codes."),
    ):
        counts = sum((Counter(flow[key]) for flow in by_site.values()), Counter[str]())
        if named := [f"{name:.80} ({counted(stays, 'stay')})" for name, stays in counts.most_common()]:
            say(f"  {title}: {listed(named, _MOST_NAMES)}. {remedy}")
    if empty := sum(flow["empty_stays"] for flow in by_site.values()):
        say(f"  Empty rows: {counted(empty, 'stay')} with none of the model's inputs, and so a blank record's result.")

"""`clinmm predict`."""

from pathlib import Path
from typing import Annotated

import typer

from clinmm.commands.arguments import Model, Sites
from clinmm.commands.flows import show_flows
from clinmm.terminal import Overwrite, say


def predict(
    model: Model,
    sites: Sites,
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
    """Write a saved model's risk, uncertainty and plan for each stay."""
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
    if trajectories:
        say(f"Wrote the predictions at each step to {trajectories}.")
    if explain and not patient and len(table) > pages:
        chosen = f"the {pages:,} stays with the highest {table.columns[2]}"
        say(f"Explained {chosen} in {explain}. Use --pages or --patient for others.")
    elif explain:
        say(f"Wrote the explanations to {explain}.")

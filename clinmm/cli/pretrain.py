"""`clinmm pretrain`."""

from pathlib import Path
from typing import Annotated

import typer

from clinmm.cli.arguments import Sites, StudyName
from clinmm.runtime.terminal import Overwrite, Settings, progress_bar, say


def pretrain(
    study: StudyName,
    sites: Sites,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The folder for the model.")],
    settings: Settings = None,
    seed: Annotated[int | None, typer.Option(help="Make the training repeatable.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train on open data with no privacy, for a study to start from."""
    from clinmm.study.file import load_study

    loaded = load_study(study, settings or ())
    with progress_bar() as progress:
        progress("Starting", 0, 0)
        from clinmm.simulate import pretraining

        pretraining.pretrain(loaded, sites, out, seed=seed, overwrite=overwrite, progress=progress)
    say(f"Model: {out}\n{pretraining.NO_PRIVACY}\nGive it to `simulate` or `submit` with --start-from.")

"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="A study file, or a built-in study such as demo.")]
Model = Annotated[Path, typer.Argument(help="The model folder of a run.")]
Sites = Annotated[Path, typer.Argument(help="A folder with one MEDS folder per site, or one such folder.")]
Data = Annotated[Path | None, typer.Option(metavar="SITES", help="A folder with one MEDS folder per site.")]

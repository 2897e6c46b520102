"""`clinmm report`."""

from pathlib import Path
from typing import Annotated

import typer

from clinmm.runtime.terminal import plain, say


def report(run: Annotated[Path, typer.Argument(help="The folder of a run, or of a site's export.")]) -> None:
    """Make a run's reports, figures and tables again from its stored results."""
    from clinmm.report.rebuild import rebuild_reports

    for path in rebuild_reports(run):
        say(plain(f"Report: {path}"))

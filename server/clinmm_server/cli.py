"""The `clinmm-server` command."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import (
    AsJson,
    MetricsAddress,
    Overwrite,
    Port,
    Settings,
    StartFrom,
    command_line,
    end_with,
    print_table,
    run_command,
    run_service,
    say,
    show_link,
)

if TYPE_CHECKING:
    from clinmm.study.roster import FrozenStudy
    from clinmm_server.home import Home

_HOME = "CLINMM_SERVER_HOME"
app = command_line("Coordinate studies across hospitals.", home_variable=_HOME)
HomePath = Annotated[Path, typer.Option("--home", metavar="DIR", envvar=_HOME, help="The coordinator's state.")]
DEFAULT_HOME = Path("~/.clinmm/server")
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if not where sites dial.")]
StudyId = Annotated[str, typer.Argument(metavar="ID", help="From `clinmm-server status`.")]
ApproveBy = Annotated[
    str | None, typer.Option(metavar="DATE", help="The offer lapses after this day, or at this time.")
]


def _open(home: Path, *, read_only: bool = False) -> "Home":
    from clinmm_server.home import Home

    return Home(home.expanduser(), read_only=read_only)


@app.command()
def init(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="What the sites dial.")],
    listen: Listen = None,
    certificate_days: Annotated[float, typer.Option(min=1e-5, max=3650, help="Renewed at half of this.")] = 365,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Make the coordinator's home and its certificate authority."""
    from clinmm_server.home import Home

    made = Home.create(home.expanduser(), address, listen, certificate_days)
    say(f"Made {made.path}. Back it up: it holds the key that every site will trust.")
    say("Next, start `clinmm-server run`, and `clinmm-server invite` each site.")


@app.command()
def invite(
    name: Annotated[str, typer.Argument(help="The site's name in studies and reports.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The invitation to write.")],
    days: Annotated[float, typer.Option(min=0, max=365, help="Until it expires.")] = 7,
    overwrite: Overwrite = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Write a one-time invitation for a site."""
    from clinmm_server import enrolment

    invitation = enrolment.invite(_open(home), name, out, days, overwrite=overwrite)
    say(f"Wrote {out}, good until {invitation.expires}. Whoever uses it first becomes {name}, so send it privately.")


@app.command()
def revoke(name: str, home: HomePath = DEFAULT_HOME) -> None:
    """Shut a site out at once. Its studies go on without it where they can."""
    from clinmm_server import enrolment

    enrolment.revoke(_open(home), name)
    say(f"Revoked {name}.")


@app.command()
def run(
    listen: Listen = None,
    silence: Annotated[
        float, typer.Option(min=0.5, max=3600, help="Seconds after which a silent site is offline.")
    ] = 30,
    patience: Annotated[float, typer.Option(min=0, help="Seconds to wait for a site that a round can spare.")] = 600,
    metrics: MetricsAddress = None,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Serve the sites and run the studies, resuming any that were under way."""
    opened = _open(home)
    os.environ["GRPC_VERBOSITY"] = "INFO"  # See failed_handshakes_logged.
    with importing():
        from clinmm_server.serve import serve

    run_service(lambda: serve(opened, listen, silence, patience, metrics_address=metrics))


@app.command()
def submit(
    study: Annotated[str, typer.Argument(help="A study file, a built-in study, or a saved model to validate.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for the results.")],
    sites: Annotated[str, typer.Option(metavar="A,B,C", help="Those that train. By default, all others.")] = "",
    validate: Annotated[str, typer.Option(metavar="D,E", help="Those that only score the final model.")] = "",
    settings: Settings = None,
    start_from: StartFrom = None,
    approve_by: ApproveBy = None,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Offer a study to the sites. It starts when all have approved."""
    opened = _open(home)
    from clinmm_server.submission import deadline, submit_file

    due = deadline(approve_by) if approve_by else None
    _show_offer(submit_file(opened, study, out, _names(sites), _names(validate), settings or (), start_from, due))


@app.command()
def resubmit(
    study: StudyId,
    without: Annotated[str, typer.Option(metavar="A,B", help="More sites to leave out.")] = "",
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="By default, the same folder.")] = None,
    approve_by: ApproveBy = None,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Offer a study again, to the sites that have not declined it."""
    opened = _open(home)
    from clinmm_server.submission import deadline, resubmit

    _show_offer(resubmit(opened, study, _names(without), out, deadline(approve_by) if approve_by else None))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _show_offer(frozen: "FrozenStudy") -> None:
    if missing := [f"about.{key}" for key, text in frozen.study.about if not text]:
        say(f"The sites will see that the study does not state {', '.join(missing)}.")
    say(f"Submitted {frozen.study.name} as {frozen.hash[:8]}, to {', '.join(frozen.sites + frozen.validators)}.")
    due = f", by {frozen.deadline_text}" if frozen.approve_by else ""
    say(f"It starts when each has approved it{due}, in `clinmm-client console` or with:")
    say(f"  clinmm-client approve {frozen.hash}")


@app.command()
def cancel(study: StudyId, home: HomePath = DEFAULT_HOME) -> None:
    """End a study. What the sites have released stays spent."""
    from clinmm_server import status

    say(f"Cancelled {status.cancel(_open(home), study)}.")


@app.command()
def status(as_json: AsJson = False, home: HomePath = DEFAULT_HOME) -> None:
    """Show each site, and each study's approvals and progress. Exit with 1 if something is wrong."""
    from clinmm_server import status

    found = status.status(_open(home, read_only=True))
    if as_json:
        say(json.dumps(found, indent=2))
        raise typer.Exit(bool(found["problems"]))
    say(f"The coordinator at {found['address']} is {'running' if found['running'] else 'not running'}.\n")
    rows = [
        [name, site["state"], site["last_seen"] or "never", site["version"] or ""]
        for name, site in found["sites"].items()
    ]
    print_table(["Site", "State", "Last seen", "Version"], rows)
    for study in found["studies"]:
        rounds = f", round {study['rounds_done']} of {study['rounds']}" if study["rounds"] else ""
        say(f"\n{study['id']}  {study['name']}: {study['stage']}{rounds}{': ' * bool(study['note'])}{study['note']}")
        say("\n".join(f"  {site}: {stance}" for site, stance in study["sites"].items()))
    end_with(found["problems"])


@app.command()
def console(port: Port = 0, home: HomePath = DEFAULT_HOME) -> None:
    """Show the sites, approvals, progress and reports in a browser."""
    with importing():
        from clinmm_server.console import CoordinatorConsole

    run_service(lambda: CoordinatorConsole(home.expanduser()).serve(port, show_link))


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(help="The backup to write.")],
    overwrite: Overwrite = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Write the home to one file, even while the server runs."""
    opened = _open(home, read_only=True)
    from clinmm_server.backup import backup

    for warning in backup(opened, file, overwrite=overwrite):
        say(warning, error=True)
    say(f"Wrote {file}. It holds the key that every site trusts, so keep it private.")


@app.command()
def restore(file: Annotated[Path, typer.Argument(help="From `backup`.")], home: HomePath = DEFAULT_HOME) -> None:
    """Fill a new home from a backup, or mend a damaged one. Stop the server first."""
    from clinmm_server.backup import restore

    say("\n".join(restore(file, home.expanduser())))


def main() -> None:
    run_command(app)

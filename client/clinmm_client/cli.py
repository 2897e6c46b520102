"""The `clinmm-client` command."""

import json
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clinmm.cli.check import Accept, Unmapped, show_check
from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import (
    AsJson,
    MetricsAddress,
    Overwrite,
    Port,
    command_line,
    end_with,
    plain,
    run_command,
    run_service,
    say,
    show_link,
)
from clinmm_client import display

if TYPE_CHECKING:
    from clinmm_client.home import Home
    from clinmm_client.offers import Offers

_HOME = "CLINMM_CLIENT_HOME"
app = command_line("Take part in studies from inside a hospital.", home_variable=_HOME)
HomePath = Annotated[
    Path, typer.Option("--home", metavar="DIR", envvar=_HOME, help="The site's keys, policy and ledger.")
]
DEFAULT_HOME = Path("~/.clinmm/client")
StudyId = Annotated[str, typer.Argument(metavar="ID", help="From `clinmm-client studies`.")]


def _open(home: Path, *, read_only: bool = False) -> "Home":
    from clinmm_client.home import Home

    return Home(home.expanduser(), read_only=read_only)


def _offers(home: Path, *, read_only: bool = False) -> "Offers":
    from clinmm_client.offers import Offers

    offers = Offers(_open(home, read_only=read_only))
    if trouble := offers.look() if read_only else offers.refresh():
        say(f"{trouble} Going by what was last heard.", error=True)
    return offers


@app.command()
def enrol(
    file: Annotated[Path, typer.Argument(help="The coordinator's invitation.")],
    data: Annotated[Path, typer.Option(metavar="SITE", help="This site's MEDS folder.")],
    proxy: Annotated[str | None, typer.Option(metavar="URL", help="By default, HTTPS_PROXY. '' means none.")] = None,
    carry_over: Annotated[
        bool | None, typer.Option(help="Whether to count the studies that this site joined under a lost key.")
    ] = None,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Make this site's keys, and trade an invitation for a certificate."""
    from clinmm_client.enrol import enrol

    made = enrol(home.expanduser(), file, data, proxy, carry_over)
    say(f"Enrolled as {made.site}. Nothing derived from patients leaves until you approve a study.")
    say(f"Read policy.toml and opt-out.txt in {made.path}, and then start `clinmm-client run`.")


@app.command()
def run(
    metrics: MetricsAddress = None,
    idle_if_revoked: Annotated[
        bool, typer.Option("--idle-if-revoked", help="Wait to be enrolled again, instead of exiting with status 77.")
    ] = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Stay connected, and take part in the studies that this site has approved."""
    opened = _open(home)
    with importing():
        from clinmm_client.serve import serve

    run_service(lambda: serve(opened, metrics_address=metrics, idle_if_revoked=idle_if_revoked))


@app.command()
def status(as_json: AsJson = False, home: HomePath = DEFAULT_HOME) -> None:
    """Show the connection, the budget and the open studies. Exit with 1 if something is wrong."""
    from clinmm_client.status import status

    found = status(_open(home, read_only=True))
    if as_json:
        say(json.dumps(found, indent=2))
        raise typer.Exit(bool(found["problems"]))
    say(
        f"Site {found['site']}: the client is {'running' if found['running'] else 'not running'}. Data: {found['data']}"
    )
    if not found["trouble"]:
        say(f"The coordinator at {found['coordinator']} answers.")
    say(f"The certificate is good until {found['certificate_expires'][:10]}. Epsilon left: {found['epsilon_left']:g}.")
    say("\n".join(f"Study {study}: {stance}" for study, stance in found["studies"].items()) or "No study is open.")
    end_with(found["problems"])


@app.command()
def studies(as_json: AsJson = False, home: HomePath = DEFAULT_HOME) -> None:
    """Show what each study reads, what would leave, who takes part, its hash and its cost."""
    from clinmm_client.decisions import describe

    offers = _offers(home, read_only=True)
    described = [describe(offers, study) for study in offers.stages()]
    if as_json:
        return say(json.dumps(described, indent=2))
    for study in described:
        display.show_study(study)
    if not described:
        say("No study has been offered to this site.")


@app.command()
def check(
    study: Annotated[str | None, typer.Argument(metavar="[ID]", help="By default, every study on offer.")] = None,
    accept: Accept = False,
    unmapped: Unmapped = False,
    as_json: AsJson = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Test the connection, this machine and the data."""
    from clinmm_client.check import StudyFinding, check

    findings = check(_open(home, read_only=True), study, accept=accept)
    words = {True: "ok", False: "FAILED", None: "skipped"}
    lines = (f"{words[finding.passed]:<8}{finding.check:<16}{finding.text}" for finding in findings)
    say(json.dumps([vars(finding) for finding in findings], indent=2) if as_json else "\n".join(lines))
    for finding in findings:
        if isinstance(finding, StudyFinding) and not as_json:
            say()
            show_check(finding.report, unmapped)
    if any(finding.passed is False for finding in findings):
        raise typer.Exit(1)


@app.command()
def approve(
    study: Annotated[str, typer.Argument(metavar="HASH")],
    anyway: Annotated[bool, typer.Option("--anyway", help="Approve the data as they are, despite doubts.")] = False,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Who approves. By default, this account.")] = None,
    reference: Annotated[str, typer.Option(metavar="TEXT", help="Such as a committee's number for it.")] = "",
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Reserve a study's cost, and let it run on the data as they are now."""
    from clinmm_client.budget import outlook_text
    from clinmm_client.offers import cost_of

    offers = _offers(home)
    from clinmm_client.approval import DoubtError, approve

    try:
        display.show_review(approve(offers, study, anyway=anyway, by=by, reference=reference))
    except DoubtError as error:
        display.show_review(error.review)
        raise
    offers.refresh()
    say(f"Approved. {outlook_text(offers.home, cost_of(offers.study(offers.find(study.strip()))))}")


@app.command()
def withdraw(study: StudyId, home: HomePath = DEFAULT_HOME) -> None:
    """Leave or decline a study, at once and for good."""
    from clinmm_client.decisions import withdraw
    from clinmm_client.offers import Offers

    offers = Offers(_open(home))
    if not any(known.startswith(study.lower()) for known in offers.stages()):
        offers.refresh()
    withdraw(offers, offers.find(study))
    say("Withdrawn. Nothing more will be released for this study.")
    if offers.refresh():
        say("The coordinator could not be told yet. It will be when the client next connects.")


@app.command()
def ledger(as_json: AsJson = False, home: HomePath = DEFAULT_HOME) -> None:
    """Show the privacy reserved, spent and left."""
    from clinmm_client.budget import ledger

    found = ledger(_open(home, read_only=True))
    if as_json:
        return say(json.dumps(found, indent=2))
    display.show_ledger(found)


@app.command()
def audit(
    last: Annotated[int, typer.Option(min=0, help="How many entries to show. --json shows all.")] = 20,
    as_json: AsJson = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Verify the log of every request and release, and show its end."""
    from clinmm.privacy.audit import verified

    entries = verified(_open(home, read_only=True).ledger.database)
    if as_json:
        return say(json.dumps(list(entries), indent=1))
    tail = deque(entries, max(last, 1))
    for entry in tail if last else ():
        display.show_entry(entry)
    say(f"The chain of {tail[-1]['number']:,} entries is whole and matches the ledger. Last hash: {tail[-1]['hash']}")


@app.command()
def export(
    study: StudyId,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to make.")],
    overwrite: Overwrite = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Write what an ended study left: this site's own report, the shared one, and any model."""
    offers = _offers(home)
    from clinmm_client.export import export

    for note in export(offers, offers.find(study), out, overwrite=overwrite):
        say(plain(note))
    if (out / "report.html").exists():
        say(f"Report: {out / 'report.html'} (exact, so it stays at this site)")
    if (out / "shared").exists():
        say(f"Shared: {out / 'shared/report.html'}")
    say(f"Model:  {out / 'model' if (out / 'model').exists() else 'none, since the study ended early'}")


@app.command()
def console(port: Port = 0, home: HomePath = DEFAULT_HOME) -> None:
    """Let a data steward read, approve and follow studies in a browser."""
    _open(home, read_only=True).close()
    with importing():
        from clinmm_client.console import SiteConsole

    run_service(lambda: SiteConsole(home.expanduser()).serve(port, show_link))


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(help="The backup to write.")],
    overwrite: Overwrite = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Write the home to one file, even while the client runs. No patient's record goes in."""
    from clinmm_client.backup import backup

    backup(_open(home, read_only=True), file, overwrite=overwrite)
    say(f"Wrote {file}. It holds this site's keys and its opt-out list, so keep it private.")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(help="From `backup`.")],
    latest: Annotated[
        bool, typer.Option("--latest", help="Declare that no client has run since the backup, so open studies go on.")
    ] = False,
    home: HomePath = DEFAULT_HOME,
) -> None:
    """Fill a new home from a backup, or mend a damaged one. Each open study then counts in full, and is left."""
    from clinmm_client.backup import restore

    say("\n".join(restore(file, home.expanduser(), is_latest=latest)))


def main() -> None:
    run_command(app)

"""`clinmm check`."""

import json
import shutil
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from clinmm.cli.arguments import StudyName
from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import AsJson, Settings, print_table, say

_SITES_PER_TABLE = 6
_UNMAPPED_SHOWN = 6
_Report = Mapping[str, Any]
Accept = Annotated[bool, typer.Option("--accept", help="First accept the suggestions that are left in mapping.toml.")]
Unmapped = Annotated[bool, typer.Option("--unmapped", help="List every unmapped code, and not only the commonest.")]


def check(
    study: StudyName,
    data: Annotated[Path, typer.Option(metavar="SITES", help="One MEDS folder, or a folder with one per site.")],
    settings: Settings = None,
    accept: Accept = False,
    unmapped: Unmapped = False,
    as_json: AsJson = False,
) -> None:
    """Show what a study would use at each site, and what is wrong. Draft each site's mapping.toml."""
    with importing():
        from clinmm.data.store import find_sites
        from clinmm.study.file import load_study

        loaded, folders = load_study(study, settings or ()), find_sites(data)
        from clinmm.check import check_sites

    report = check_sites(loaded, folders, accept=accept)
    if as_json:
        say(json.dumps(report, indent=2))
    else:
        show_check(report, unmapped)
    if not report["passed"]:
        raise typer.Exit(1)


def show_check(report: _Report, all_unmapped: bool) -> None:
    """Print a check's report, a few sites to a table."""
    say(f"Study {report['study']}. These figures are exact, so keep them on site.")
    names = list(report["sites"])
    for start in range(0, len(names), _SITES_PER_TABLE):
        sites = {name: report["sites"][name] for name in names[start : start + _SITES_PER_TABLE]}
        _show_flow(sites)
        _show_features(sites)
        for name, site in sites.items():
            _show_codes(name, site, None if all_unmapped else _UNMAPPED_SHOWN)
    show_findings(report)
    verdict = "The study can run." if report["passed"] else "Fix each error before the study runs."
    say(f"\n{count_findings(report)}. {verdict}")


def _show_flow(sites: Mapping[str, _Report]) -> None:
    def row(title: str, figure: Callable[[_Report], float | None], form: str = ",") -> list[str]:
        return [title, *("" if (found := figure(site)) is None else format(found, form) for site in sites.values())]

    reasons = dict.fromkeys(reason for site in sites.values() for reason in site["flow"]["excluded"])
    unit = f"{next(iter(sites.values()))['row_name'].capitalize()}s"
    rows = [
        row("Events", lambda site: site["events"]),
        row("  exact duplicates", lambda site: site["duplicates"]["events"]),
        row("Patients", lambda site: site["patients"]),
        row(unit, lambda site: site["flow"]["stays_found"]),
        *([f"  {why}", *(f"{-site['flow']['excluded'].get(why, 0):,}" for site in sites.values())] for why in reasons),
        row(f"{unit} in the cohort", lambda site: site["flow"]["stays"]),
        row("  of patients", lambda site: site["flow"]["patients"]),
    ]
    flows = [site["flow"] for site in sites.values()]
    if classes := flows[0]["classes"]:
        rows += [[f"  of class {name}", *(f"{flow['classes'][name]:,}" for flow in flows)] for name in classes]
    elif flows[0]["outcomes"] is not None:
        rows.append(row("  with the outcome", lambda site: site["flow"]["outcomes"]))
        rows.append(row("  outcome rate", lambda site: site["flow"]["outcome_rate"], ".1%"))
    else:
        titles = dict.fromkeys(title for flow in flows for title in flow["counts"])
        rows += [[f"  {title}", *(f"{flow['counts'].get(title, 0):,}" for flow in flows)] for title in titles]
    say()
    print_table(["Patient flow", *sites], rows)


def _show_features(sites: Mapping[str, _Report]) -> None:
    by_name = {
        name: [site["features"][name] for site in sites.values()] for name in next(iter(sites.values()))["features"]
    }
    recorded = {name: found for name, found in by_name.items() if any(each["events"] for each in found)}
    if recorded:
        say()
        rows = [
            [f"{name} ({unit})" if (unit := found[0]["unit"]) else name, *map(_cell, found)]
            for name, found in recorded.items()
        ]
        print_table(["Feature", *sites], rows)
        say("Each cell has the share of stays with the feature, and its median.")
    if absent := [name for name in by_name if name not in recorded]:
        _paragraph(f"Not found: {', '.join(absent)}.")


def _cell(found: _Report) -> str:
    coverage = found["coverage"]
    share = "no stays" if coverage is None else "<1%" if 0 < coverage < 0.01 else f"{coverage:.0%}"
    middle = f"{found['quantiles']['median']:g}" if found["quantiles"] else ""
    return f"{share} {middle:>6}" if found["events"] else f"- {'':>6}"


def _show_codes(name: str, site: _Report, most: int | None) -> None:
    say(f"\n{name}")
    features, unmapped = site["features"], site["unmapped"]
    if accepted := site["mapping"]["accepted"]:
        _paragraph(f"Suggestions accepted in {site['mapping']['path']}: {accepted:,}.", "  ")
    outside = sorted(((each["implausible"], name) for name, each in features.items()), reverse=True)
    lists = {
        "Implausible values in the cohort, treated as missing": [
            f"{name} {count:,}" for count, name in outside if count
        ],
        "Files that cannot be read": [
            f"{name} {each['unreadable']:,}" for name, each in features.items() if each["unreadable"]
        ],
        "Converted": [
            f"{name} from {' and '.join(each['converted'])}" for name, each in features.items() if each["converted"]
        ],
        "Recorded with no unit, and read in the study's": [name for name, each in features.items() if each["assumed"]],
    }
    for title, items in lists.items():
        if items:
            _paragraph(f"{title}: {', '.join(items)}.", "  ")
    if not unmapped:
        return say("  The study reads every code.")
    shown, events = unmapped[:most], sum(each["events"] for each in unmapped)
    more = ". --unmapped lists all; the commonest are" if len(shown) < len(unmapped) else ""
    say(f"  Unmapped codes: {len(unmapped):,}, with {events:,} events{more}:")
    for each in shown:
        say(f"    {each['code']}  ({each['about']})")


def show_findings(report: _Report) -> None:
    """Print the findings. Errors come last, where they stay on the screen."""
    for finding in report["findings"]:
        say(f"\n{finding['level'].capitalize()} at {finding['site']}: {finding['topic']}")
        for text in filter(None, (finding["text"], finding["remedy"])):
            _paragraph(text, "  ", hanging="")
        if finding["line"]:
            say(textwrap.indent(finding["line"], "    "))


def count_findings(report: _Report) -> str:
    levels = [finding["level"] for finding in report["findings"]]
    counts = [f"{n} {level}{'s' * (n > 1)}" for level in ("error", "warning") if (n := levels.count(level))]
    return " and ".join(counts) or "No problems"


def _paragraph(text: str, indent: str = "", hanging: str = "  ") -> None:
    width = min(shutil.get_terminal_size((120, 0)).columns, 120)
    say(
        textwrap.fill(
            text,
            width,
            initial_indent=indent,
            subsequent_indent=indent + hanging,
            break_long_words=False,
            break_on_hyphens=False,
        )
    )

"""What the `clinmm-client` command prints."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clinmm.cli.check import count_findings, show_findings
from clinmm.runtime.terminal import plain, print_table, say

if TYPE_CHECKING:
    from clinmm_client.approval import Review


def show_study(study: Mapping[str, Any]) -> None:
    say(plain(f"{study['id']}  {study['name']}: {study['stage']} at the coordinator, and {study['stance']} here"))
    _field("Hash", [study["hash"]])
    if "task" in study:
        _field("Stated", [f"{title}: {' '.join(text.split())}" for title, text in study["about"].items()])
        if study["approve_by"]:
            _field("Deadline", [f"Approve it by {study['approve_by']}."])
        _field("Aim", [study["task"]])
        if study["package"]:
            _field("Runs", [f"CODE THAT IS NOT CLINMM'S: the encoder from this site's own copy of {study['package']}."])
        _field("Reads", [f"The codes of these features, up to the prediction time: {', '.join(study['reads'])}."])
        _field("Patients", [*study["cohort"], study["patient_ids"]])
        _field("Leaves", [*study["leaves"], "No record, identifier or text."])
        _field("Sites", [", ".join(f"{site} ({role})" for site, role in study["sites"].items())])
        _field("Cost", [study["price"], f"Before this study, {study['outlook']}"])
    if data := study.get("approved_data"):
        _field("Data", [f"As approved at {data['time']}, with the digest {data['digest']}."])
    if study["objection"]:
        _field("Refused", [study["objection"]])
    elif study["stance"] == "pending":
        _field("Next", ["Compare the hash with the other sites directly, and give it to `clinmm-client approve`."])
    say()


def show_review(review: "Review") -> None:
    if review.check:
        show_findings(review.check)
        say(f"\n{count_findings(review.check)} in the data. Such findings are exact, so keep them on site.")
    for note in review.notes:
        say(plain(note))


def _field(title: str, paragraphs: Sequence[str]) -> None:
    """Indented throughout, so that the coordinator's text cannot pass for a line of ours."""
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(plain(paragraph), 100)]
    for number, line in enumerate(lines):
        say(f"  {title * (number == 0):<9}{line}")


def show_ledger(ledger: Mapping[str, Any]) -> None:
    def epsilon(value: float | None) -> str:
        return "no DP" if value is None else f"{value:.2f}"

    rows = [
        [
            study["id"],
            study["name"],
            study["state"],
            f"{study['releases']:,}",
            *map(epsilon, (study["counted"], study["spent"])),
            "the site" if study["patients"] is None else f"{study['patients']:,} patients",
        ]
        for study in ledger["studies"]
    ]
    print_table(["ID", "Study", "State", "Releases", "Epsilon counted", "Of which spent", "Charged to"], rows)
    say(f"\n{ledger['text']}")


def show_entry(entry: Mapping[str, Any]) -> None:
    details = {key: value for key, value in entry.items() if key not in ("number", "time", "event", "hash")}
    text = " ".join(f"{key}={str(value)[:8] if len(str(value)) == 64 else value}" for key, value in details.items())
    say(plain(f"{entry['number']:>6}  {entry['time']}  {entry['event']}  {text}"))

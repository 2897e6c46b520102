"""What the `clinmm-client` command prints."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from clinmm.runtime.terminal import plain, print_table, say


def show_study(study: Mapping[str, Any]) -> None:
    say(plain(f"{study['id']}  {study['name']}: {study['stage']} at the coordinator, and {study['stance']} here"))
    _field("Hash", [study["hash"]])
    if "task" in study:
        cost = study["cost"]
        _field("Aim", [study["task"]])
        if study["package"]:
            _field("Runs", [f"CODE THAT IS NOT CLINMM'S: the encoder from this site's own copy of {study['package']}."])
        _field("Reads", [f"The codes of these features, up to the prediction time: {', '.join(study['reads'])}."])
        _field("Patients", [study["patient_ids"]])
        _field("Leaves", [*study["leaves"], "No record, identifier or text."])
        _field("Sites", [", ".join(f"{site} ({role})" for site, role in study["sites"].items())])
        price = f"Epsilon {cost['epsilon']:g} and delta {cost['delta']:g}" if cost else "UNBOUNDED, since it has no DP"
        _field("Cost", [f"{price}. Before this study, {study['outlook']}"])
    if study["objection"]:
        _field("Refused", [study["objection"]])
    elif study["stance"] == "pending":
        _field("Next", ["Compare the hash with the other sites directly, and give it to `clinmm-client approve`."])
    say()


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

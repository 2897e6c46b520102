"""Printing the stays and values that each site's cohort left out."""

from collections.abc import Mapping
from typing import Any

from clinmm.runtime.errors import CHECK_HINT, MOST_PROBLEMS_SHOWN
from clinmm.runtime.terminal import say


def show_flows(by_site: Mapping[str, Any]) -> None:
    for site, flow in by_site.items():
        if flow["excluded"]:
            say(f"Stays left out at {site}: {'; '.join(f'{n:,} {why}' for why, n in flow['excluded'].items())}.")
    if impossible := sum(sum(flow["impossible_values"].values()) for flow in by_site.values()):
        say(f"{impossible:,} values were outside their feature's range or unreadable, and count as missing.")
    warnings = [f"Warning for {site}: {text}" for site, flow in by_site.items() for text in flow["warnings"]]
    if warnings:
        say("\n".join([*warnings[:MOST_PROBLEMS_SHOWN], CHECK_HINT]))

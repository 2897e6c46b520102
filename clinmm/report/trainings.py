"""Which sites really went into a model, from a study's results. The plan of a training says only who was to."""

from collections.abc import Mapping
from typing import Any


def summed_sites(training: Mapping[str, Any]) -> list[str]:
    """The sites whose update was in at least one of a training's completed rounds."""
    return [site for site in training["sites"] if training["rounds_completed"] > training["rounds_missed"].get(site, 0)]


def counted_sites(results: Mapping[str, Any]) -> list[str]:
    """The sites whose released counts set where the final training began. They include all of its `summed_sites`."""
    return [site for site in results["trainings"][-1]["sites"] if results["sites"][site]["classes"] is not None]

"""A study's final model on disk, with the card that says where it was trained and how it did."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.models.saved import STUDY, SavedModel, write_model
from clinmm.report.statements import DISCLAIMER, cautions, estimate_text, privacy_statement
from clinmm.report.trainings import counted_sites, summed_sites
from clinmm.study.schema import Study


def save_model(
    folder: Path, study: Study, weights: NDArray[np.float32], results: dict[str, Any], start: SavedModel | None = None
) -> None:
    """A model has seen whatever its `start` had."""
    sites = {
        "trained_at": [*summed_sites(results["trainings"][-1]), *(start.trained_at if start else ())],
        "seen_at": [*counted_sites(results), *(start.seen_at if start else ())],
    }
    facts = {key: results[key] for key in ("clinmm", "synthetic", "seeded", "privacy")}
    folder.mkdir()
    write_model(folder, study, weights, facts | sites, _card(results, start))


def _card(results: dict[str, Any], start: SavedModel | None) -> list[str]:
    study, headline = results["study"], metrics_of(results["study"]).headline
    held_out = [f"  {site}: {estimate_text(metrics[headline.key])}" for site, metrics in results["held_out"].items()]
    trained = summed_sites(results["trainings"][-1])
    where = f"Trained at: {', '.join(trained)}."
    if only_counted := [site for site in counted_sites(results) if site not in trained]:
        where += f" No update came from {', '.join(only_counted)}, whose counts alone helped to set its start."
    if start:
        where += f" It began from a model that was trained at {', '.join(start.trained_at)}."
    return [
        describe_task(study),
        f"{where} Its features are listed in {STUDY}.",
        "\n".join([f"{headline.title} (95% interval) at each site, from a training without that site:", *held_out]),
        privacy_statement(results),
        *cautions(results),
        DISCLAIMER,
    ]

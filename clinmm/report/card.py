"""A study's final model on disk, with the card that says where it was trained and how it did."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.evaluation.results import Results
from clinmm.models.equation import EQUATION, equation
from clinmm.models.saved import STUDY, SavedModel, load_model, write_model
from clinmm.report.page import Table, csv_of
from clinmm.report.statements import DISCLAIMER, cautions, estimate_text, privacy_statement
from clinmm.study.schema import Study


def save_model(
    folder: Path, study: Study, weights: NDArray[np.float32], results: Results, start: SavedModel | None = None
) -> None:
    """Write the model and its card. It counts as having seen every site that its `start` had."""
    sites = {
        "trained_at": [*results.trained_sites, *(start.trained_at if start else ())],
        "seen_at": [*results.counted_sites, *(start.seen_at if start else ())],
    }
    facts = results.model_dump(include={"clinmm", "synthetic", "seeded", "privacy"})
    folder.mkdir()
    write_model(folder, study, weights, facts | sites, _card(results, start))
    write_equation(folder)


def write_equation(folder: Path) -> None:
    """Write a saved model's equation beside it, if it has one."""
    if rows := equation(load_model(folder).network):
        (folder / EQUATION).write_bytes(csv_of(Table("", "", list(map(str, rows[0])), rows[1:])))


def _card(results: Results, start: SavedModel | None) -> list[str]:
    headline = metrics_of(results.study).headline
    held_out = [f"  {site}: {estimate_text(result[headline])}" for site, result in results.held_out.items()]
    trained = results.trained_sites
    where = f"Trained at: {', '.join(trained)}."
    if only_counted := [site for site in results.counted_sites if site not in trained]:
        where += f" No update came from {', '.join(only_counted)}, whose counts alone helped to set its start."
    if start:
        where += f" It began from a model that was trained at {', '.join(start.trained_at)}."
    return [
        describe_task(results.study, in_words=True),
        f"{where} Its features are listed in {STUDY}.",
        "\n".join([f"{headline.title} (95% interval) at each site, from a training without that site:", *held_out]),
        privacy_statement(results),
        *cautions(results),
        DISCLAIMER,
    ]

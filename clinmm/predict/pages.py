"""Explanations as one HTML file, with a page for each stay. It holds patients, and so stays at the site."""

from collections.abc import Sequence

from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.predict.explanation import Explanation
from clinmm.predict.predictor import Predictor
from clinmm.report.page import render


def explanation_pages(predictor: Predictor, found: Sequence[Explanation], stays: int, *, synthetic: bool) -> str:
    """Return the HTML. `stays` is how many there were to choose from."""
    columns = list(found[0].prediction) if found else []
    return render(
        __package__,
        "explanations.html",
        {"minute": "{:%Y-%m-%d %H:%M}".format},
        study=predictor.study,
        task=describe_task(predictor.study),
        kind=metrics_of(predictor.study),
        columns=columns,
        chances=[name.removeprefix("probability_") for name in columns if name.startswith("probability_")],
        times=[name.removeprefix("forecast_") for name in columns if name.startswith("forecast_")],
        recalibrated=predictor.recalibration is not None,
        explanations=found,
        stays=stays,
        synthetic=synthetic,
    )

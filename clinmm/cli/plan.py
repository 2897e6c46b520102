"""`clinmm plan`."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clinmm.cli.arguments import Data, StudyName
from clinmm.report.statements import count_text
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import AsJson, Settings, print_table, say

if TYPE_CHECKING:
    from clinmm.study.schema import Study


def plan(
    study: StudyName,
    data: Data = None,
    sites: Annotated[int | None, typer.Option(metavar="N", min=0, max=10_000, help="The number of sites.")] = None,
    patients: Annotated[
        str | None, typer.Option(metavar="N[,N...]", help="The patients expected at every site, or at each in turn.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="The share of them expected to have the outcome.")] = None,
    auroc: Annotated[float, typer.Option(help="The AUROC expected of the model.")] = 0.8,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show a study's trainings, steps and noise, where its epsilon goes, and how wide its intervals will be."""
    with importing():
        from clinmm.study.file import load_study

        loaded = load_study(study, settings or ())
    sizes = _whole_numbers(patients) if patients is not None else []
    if sites is None and data is None and len(sizes) > 1:
        sites = len(sizes)
    if sites is None and data is None and loaded.synthetic:
        sites = loaded.synthetic.sites
    if (data is None) == (sites is None):
        raise ClinmmError("A plan depends on the sites. Give either --data SITES or --sites N.")
    with importing():  # The accountant is imported on its first use.
        from clinmm.planning.weights import count_weights
        from clinmm.runtime.background import in_background

        weights = in_background(lambda: count_weights(loaded))
        from clinmm.data.store import find_sites
        from clinmm.planning.explain import explain, forecast_of
        from clinmm.planning.plan import make_plan
        from clinmm.study.roster import numbered_sites

        folders = find_sites(data) if data else []
        planned = make_plan(loaded, [folder.name for folder in folders] or numbered_sites(sites or 0))
    explained = explain(planned)
    explained |= {"forecast": forecast_of(planned, folders, sizes, rate, auroc), "weights": weights()}
    if as_json:
        say(json.dumps(explained, indent=2))
        return
    _show_plan(explained)
    if explained["forecast"]:
        _show_forecast(explained["forecast"], loaded, is_exact=not sizes)
    elif not loaded.has_model:
        _show_margins(explained)
    elif not (folders or sizes):
        say("\nTo see how wide its intervals will be, add --patients N --rate R, or --data SITES.")


def _whole_numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    # 1,200 would otherwise pass for two sites.
    if not all(re.fullmatch("[1-9][0-9]{1,9}", part) for part in parts):
        raise ClinmmError(
            f"--patients {text[:50]!r} should be whole numbers from 10 up, with a comma between two sites and none "
            "inside a number, as in 1200,800,450."
        )
    return [int(part) for part in parts]


def _show_forecast(forecast: Mapping[str, Any], study: "Study", *, is_exact: bool) -> None:
    from clinmm.evaluation.metrics import metrics_of

    say(f"\nThe widths of the 95% intervals, for {forecast['assumes']}. A dash means no estimate.")
    if study.evaluation.folds == 0:
        say("With no folds only validators give results, so these are for validators of such sizes.")
    widths = {(each["measure"], each["site"], each["epsilon"]): each["width"] for each in forecast["widths"]}
    epsilons = list(dict.fromkeys(epsilon for _, _, epsilon in widths))
    stays = forecast["stays"] | {None: sum(forecast["stays"].values())}
    for measure in metrics_of(study).brief:
        say()
        print_table(
            [
                f"{measure.label} at epsilon",
                f"{study.task.row_name.capitalize()}s",
                *(f"{each:g}" if each else "No noise" for each in epsilons),
            ],
            [
                [
                    site or "Pooled",
                    count_text(count),
                    *(f"{w:.{measure.digits}f}" if (w := widths[measure.key, site, e]) else "-" for e in epsilons),
                ]
                for site, count in stays.items()
            ],
        )
    say("\nThe pooled widths are for sites that are alike, and real differences widen them.")
    if enough := forecast["enough"]:
        say(f"Epsilon {enough:g} is the smallest of these that will do: there, {forecast['rule']}.")
        say("The model itself learns more at a higher one.")
    else:
        say(f"None of these epsilons will do. The sites need more patients, until {forecast['rule']}.")
    if is_exact:
        say("These figures come from the sites' exact counts, so they are not private.")


def _show_margins(plan: Mapping[str, Any]) -> None:
    if privacy := plan["privacy"]:
        flow, table = (
            1.96 * privacy["releases"][name]["sigma"] * privacy["releases"][name]["sensitivity"]
            for name in ("flow", "characteristics")
        )
        say(
            f"\nAt each site, the noise will move a count of the flow by up to about {flow:.0f} patients, and one of "
            f"Table 1 by {table:.0f} in each group of the outcome. Fewer features make the second smaller."
        )


def _show_plan(plan: Mapping[str, Any]) -> None:
    if plan["trainings"]:
        _show_trainings(plan)
    else:
        say(f"Study {plan['study']}: {len(plan['sites'])} sites, and no model. It only describes the patients.")
    _show_privacy(plan)


def _show_trainings(plan: Mapping[str, Any]) -> None:
    say(f"Study {plan['study']}: {len(plan['sites'])} sites, {plan['model']} with {plan['weights']:,} weights.\n")
    print_table(
        ["Training", "Sites", "Rounds", "Steps", "Secure sum"],
        [
            [
                f"without {', '.join(training['held_out'])}" if training["held_out"] else "final model",
                str(len(training["sites"])),
                str(training["rounds"]),
                str(training["rounds"] * plan["local_steps"]),
                f"needs {training['threshold']} sites" if training["masked"] else "none",
            ]
            for training in plan["trainings"]
        ],
    )
    if plan["trainings"][-1]["first_round"]:
        say("\nThe final model starts as the mean of the folds' models.")
    elif len(plan["trainings"]) == 1:
        say("\nNo site is held out, so only sites that validate would give a result.")


def _show_privacy(plan: Mapping[str, Any]) -> None:
    if (privacy := plan["privacy"]) is None:
        say("\nDifferential privacy is off: nothing is noised.")
        return
    say()
    print_table(
        ["Each site releases", "Steps", "Sampling", "Sensitivity", "Sigma", "Share", "Epsilon alone"],
        [
            [
                name,
                count_text(release["steps"]),
                *(f"{release[key]:.4g}" for key in ("sampling_rate", "sensitivity", "sigma")),
                f"{release['share']:.0%}",
                f"{release['epsilon_alone']:.2f}",
            ]
            for name, release in privacy["releases"].items()
        ],
    )
    say(
        f"\nTogether they cost each site epsilon {privacy['total']:.2f} of {privacy['epsilon']:g}, at delta "
        f"{privacy['delta']:g}. That is less than the sum of the parts, because they are accounted together."
    )

"""`clinmm plan`."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from clinmm.cli.arguments import Data, StudyName
from clinmm.report.statements import count_text
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.terminal import AsJson, Settings, print_table, say


def plan(
    study: StudyName,
    data: Data = None,
    sites: Annotated[int | None, typer.Option(metavar="N", min=0, max=10_000, help="The number of sites.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show a study's trainings, steps and noise, and where its epsilon goes."""
    from clinmm.study.file import load_study

    loaded = load_study(study, settings or ())
    if sites is None and data is None and loaded.synthetic:
        sites = loaded.synthetic.sites
    if (data is None) == (sites is None):
        raise ClinmmError("A plan depends on the sites. Give either --data SITES or --sites N.")
    from clinmm.data.store import find_sites
    from clinmm.planning.explain import explain
    from clinmm.planning.plan import make_plan
    from clinmm.study.roster import numbered_sites

    names = [folder.name for folder in find_sites(data)] if data else numbered_sites(sites or 0)
    explained = explain(make_plan(loaded, names))
    if as_json:
        say(json.dumps(explained, indent=2))
    else:
        _show_plan(explained)


def _show_plan(plan: Mapping[str, Any]) -> None:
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

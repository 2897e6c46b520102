"""`clinmm simulate`."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from clinmm.cli.arguments import Data, StudyName
from clinmm.cli.flows import show_flows
from clinmm.report.statements import cautions, count_text, estimate_text, point_text, privacy_statement
from clinmm.runtime.memory import importing
from clinmm.runtime.terminal import Overwrite, Settings, StartFrom, print_table, progress_bar, say

if TYPE_CHECKING:
    from clinmm.evaluation.performance import Pooled
    from clinmm.evaluation.results import Results
    from clinmm.simulate import Run


def simulate(
    study: StudyName = "demo",
    data: Data = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="By default, a new folder under runs/.")] = None,
    settings: Settings = None,
    seed: Annotated[int | None, typer.Option(help="Make the run repeatable. A seeded run protects nobody.")] = None,
    network: Annotated[bool, typer.Option("--network", help="Use real server and client processes.")] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also report what privacy cost. That report is not private.")
    ] = False,
    start_from: StartFrom = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a study, holding out each site in turn."""
    with importing():
        from clinmm.study.file import load_study

        loaded = load_study(study, settings or ())
    with progress_bar() as progress:
        progress("Starting", 0, 0)
        with importing():
            from clinmm import simulate

        run = simulate.simulate(
            loaded,
            data,
            out,
            seed=seed,
            network=network,
            compare=compare,
            start_from=start_from,
            overwrite=overwrite,
            progress=progress,
            advise=lambda advice: say(advice, error=True),
        )
    _show_run(run)
    if run.comparison:
        from clinmm.evaluation.exact import Comparison
        from clinmm.report.comparison import NOT_PRIVATE, comparison_findings

        where = f"Comparison, which is not private: {run.folder / NOT_PRIVATE / 'report.html'}"
        say("\n".join(["", *comparison_findings(Comparison(**run.comparison)), where]))
    say(f"\nReport: {run.folder / 'report.html'}" + f"\nModel:  {run.folder / 'model'}" * loaded.has_model)


def _show_run(run: "Run") -> None:
    from clinmm.evaluation.results import Results
    from clinmm.report.coefficients import coefficient_findings
    from clinmm.report.comparators import comparator_findings
    from clinmm.report.findings import findings

    results = Results(**run.results)
    say(f"\nStudy {results.study.name}{' (synthetic data)' if results.synthetic else ''}\n")
    if results.study.evaluation.folds != 0:
        _show_held_out(results, run)
    elif results.study.has_model:
        say("No site was held out. Each site's own report has exact figures for the final model, which trained there.")
    show_flows(run.exact)
    found = [*coefficient_findings(results), findings(results)[0], *comparator_findings(results)]
    say("\n".join(["", *found, privacy_statement(results), *cautions(results)]))


def _show_held_out(results: "Results", run: "Run") -> None:
    from clinmm.evaluation.metrics import metrics_of
    from clinmm.evaluation.performance import Performance, estimates_of

    metrics = metrics_of(results.study)
    headline = metrics.headline
    others = metrics.brief[1:]

    def cells(found: "Performance | Pooled") -> list[str]:
        return [estimate_text(found[headline]), *(point_text(found[measure], measure.digits) for measure in others)]

    own = estimates_of(headline, {site: Performance(**found) for site, found in run.exact.items()})
    rows = [
        [site, count_text(found.patients), *cells(found), point_text(own.get(site))]
        for site, found in results.held_out.items()
    ]
    if results.pooled[headline]:
        rows.append(["pooled", "", *cells(results.pooled), ""])
    if own:
        rows.append(["mean", *[""] * (len(others) + 2), f"{fmean(one.estimate for one in own.values()):.3f}"])
    header = ["Held-out site", "Patients", f"{headline.title} (95% interval)", *(m.title for m in others), "Exact"]
    print_table(header, rows)
    say(f"\nThe exact {headline.title} would stay at each site. The other columns are what the sites released.")

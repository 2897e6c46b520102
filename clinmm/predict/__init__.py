"""Using a saved model on local data: predictions and explanations for each stay, and exact metrics."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl

from clinmm.data.site import Cohort, label_problem, load_cohort
from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import describe_task, metrics_of
from clinmm.models.saved import load_model
from clinmm.predict.explanation import Contribution, Explanation
from clinmm.predict.predictor import PASSES, Predictor
from clinmm.report.page import FORMULA, render
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import new_file, new_folder, write_json
from clinmm.site_results import METRICS, scored_cohort, site_metrics

__all__ = ["Contribution", "Explanation", "Predictor", "evaluate", "predict"]
PAGES = 200
_FOLLOW_UP = ("task.data_until", "task.followed_until")


def predict(
    model: str | Path,
    sites: str | Path,
    out: str | Path,
    *,
    recalibration: str | Path | None = None,
    passes: int = PASSES,
    trajectories: str | Path | None = None,
    explain: str | Path | None = None,
    patients: Sequence[str] = (),
    pages: int = PAGES,
    overwrite: bool = False,
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Write a row for each stay in the study's cohort, outcome known or not. Return them, and each site's flow.

    `sites` may instead be a table's file, which gets a row for each of its own.
    `explain` gets so many `pages`, for the stays with the highest risk among those of the `patients`, or of all.
    """
    paths = [path for path in (out, trajectories, explain) if path]
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise ClinmmError("Give --out, --trajectories and --explain a different file each.")
    if patients and not explain:
        raise ClinmmError("--patient chooses whom to explain. Add --explain FILE.html.")
    with ExitStack() as stack:
        drafts = {path: stack.enter_context(new_file(Path(path), overwrite=overwrite)) for path in paths}
        predictor = Predictor(model, recalibration)
        if Path(sites).is_file():
            if trajectories or explain:
                raise ClinmmError("--explain and --trajectories need a site. Import the table, or leave them out.")
            from clinmm.predict.table_file import predict_file  # It brings in every importer.

            return write_csv([predict_file(predictor, Path(sites), passes)], drafts[out]), {}
        if explain:
            predictor.check_explains()
        if trajectories:
            predictor.check_follows()
        tables, by_step, flows, cohorts = [], [], {}, []
        for cohort, table, flow in predictor.score_sites(find_sites(Path(sites)), passes):
            tables.append(table)
            flows[cohort.folder.name] = flow
            if trajectories:
                marks = [pl.lit(table[name][0]).alias(name) for name in ("site", "note") if name in table]
                by_step.append(predictor.trajectories(cohort).with_columns(marks))
            if explain:
                cohorts.append(cohort)
        table = write_csv(tables, drafts[out])
        if trajectories:
            write_csv(by_step, drafts[trajectories])
        if explain:
            chosen = _ranked(table, predictor.main_column, patients)
            if predictor.study.task.every and not patients:  # Otherwise a few patients would take every page.
                chosen = chosen.unique(["site", "subject_id"], keep="first", maintain_order=True)
            found = _explanations(predictor, cohorts, tables, chosen.head(pages))
            page = _explanation_pages(predictor, found, len(table), synthetic="note" in table)
            drafts[explain].write_text(page, "utf-8")
    return table, flows


def write_csv(tables: Sequence[pl.DataFrame], path: Path) -> pl.DataFrame:
    """Write the tables as one, with no cell that a spreadsheet would run as a formula, and return it."""
    table = pl.concat(tables, how="vertical_relaxed")
    cells = pl.col(pl.String)
    safe = cells.str.replace(FORMULA, "'$1")
    safe = pl.when(cells.str.contains(r"^-[0-9]+$")).then(cells).otherwise(safe)
    text = table.with_columns(pl.col(pl.List(pl.String)).list.join(" > ")).with_columns(safe)
    text.write_csv(path, float_precision=6, datetime_format="%Y-%m-%dT%H:%M:%S%.f")
    return table


def _ranked(table: pl.DataFrame, by: str, patients: Sequence[str]) -> pl.DataFrame:
    """Return the `site` and the `row` there of each stay that may be explained, the highest first."""
    table = table.select("site", by, pl.col("subject_id").cast(pl.String), row=pl.int_range(pl.len()).over("site"))
    if unknown := sorted(set(patients) - set(table["subject_id"])):
        raise ClinmmError(f"No stay of patient {unknown[0]!r} is in the cohort. Give a subject_id of the predictions.")
    wanted = table.filter(pl.col("subject_id").is_in(patients)) if patients else table
    return wanted.sort(by, descending=True, maintain_order=True)


def _explanations(
    predictor: Predictor, cohorts: Sequence[Cohort], tables: Sequence[pl.DataFrame], chosen: pl.DataFrame
) -> list[Explanation]:
    """Explain the chosen stays, the highest risk first. `tables` has each cohort's predictions."""
    found = []
    for cohort, table in zip(cohorts, tables, strict=True):
        rows = chosen.filter(site=cohort.folder.name)["row"].to_list()
        found += predictor.explanations(cohort, rows, predictions=table.drop("site", "note", "warning", strict=False))
    return sorted(found, key=lambda each: -each.prediction[predictor.main_column])


def _explanation_pages(predictor: Predictor, found: Sequence[Explanation], stays: int, *, synthetic: bool) -> str:
    """Return one HTML file with a page for each stay. `stays` is how many there were to choose from."""
    columns = list(found[0].prediction) if found else []
    return render(
        __package__,
        "explanations.html",
        {"minute": "{:%Y-%m-%d %H:%M}".format},
        study=predictor.study,
        task=describe_task(predictor.study, in_words=True),
        kind=metrics_of(predictor.study),
        columns=columns,
        chances=[name.removeprefix("probability_") for name in columns if name.startswith("probability_")],
        times=[name.removeprefix("forecast_") for name in columns if name.startswith("forecast_")],
        recalibrated=predictor.recalibration is not None,
        explanations=found,
        stays=stays,
        synthetic=synthetic,
    )


def evaluate(
    model: str | Path, sites: str | Path, out: str | Path, *, settings: Sequence[str] = (), overwrite: bool = False
) -> dict[str, Any]:
    """Write the exact metrics at each site. They are not private. `settings` may say how far these data reach."""
    if any(setting.partition("=")[0].strip() not in _FOLLOW_UP for setting in settings):
        raise ClinmmError(f"A saved model's study is fixed. --set can change only {' and '.join(_FOLLOW_UP)}.")
    with new_folder(Path(out), overwrite=overwrite, is_ours=_is_evaluation) as draft:
        saved = load_model(Path(model), settings)
        folders = find_sites(Path(sites))
        by_site, problems = {}, []
        for folder in folders:
            cohort = load_cohort(folder, saved.study)
            if problem := label_problem(cohort.labelled(), saved.study):
                is_unfollowed = cohort.lost and saved.study.task.needs_follow_up
                problems.append(problem + " For a saved model, use --set task.data_until=..." * bool(is_unfollowed))
                continue
            by_site[folder.name] = {
                **site_metrics(saved.study, scored_cohort(saved.network, cohort), cohort.labelled()),
                "trained_here": folder.name in saved.trained_at,
            }
        raise_problems(problems)
        synthetic = saved.synthetic or any(folder.origin == "synthetic" for folder in folders)
        results = {
            "study": saved.study.settings(),
            "private": False,
            "synthetic": synthetic,
            "sites": by_site,
        }
        write_json(draft / METRICS, results)
    return results


def _is_evaluation(folder: Path) -> bool:
    return [path.name for path in folder.glob("[!.]*")] == [METRICS]

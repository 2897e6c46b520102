"""Using a saved model on local data: predictions and explanations for each stay, and exact metrics."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl

from clinmm.data.site import Cohort, input_problem, label_problem, load_cohort
from clinmm.data.store import find_sites
from clinmm.models.saved import load_model
from clinmm.predict.explanation import Contribution, Explanation
from clinmm.predict.input_problems import InputWatcher, problem_counts, warnings_by_stay
from clinmm.predict.pages import explanation_pages
from clinmm.predict.predictor import PASSES, Predictor
from clinmm.report.page import FORMULA
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import new_file, new_folder, write_json
from clinmm.site_results import METRICS, scored_cohort, site_metrics

__all__ = ["Contribution", "Explanation", "Predictor", "evaluate", "predict"]
PAGES = 200
_FOLLOW_UP = ("task.data_until", "task.followed_until")


def predict(
    model: Path,
    sites: Path,
    out: Path,
    *,
    recalibration: Path | None = None,
    passes: int = PASSES,
    trajectories: Path | None = None,
    explain: Path | None = None,
    patients: Sequence[str] = (),
    pages: int = PAGES,
    overwrite: bool = False,
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Write a row for each stay in the study's cohort, outcome known or not. Returns them, and each site's flow.

    `explain` gets so many `pages`, for the stays with the highest risk among those of the `patients`, or of all.
    """
    paths = [path for path in (out, trajectories, explain) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ClinmmError("Give --out, --trajectories and --explain a different file each.")
    if patients and not explain:
        raise ClinmmError("--patient chooses whom to explain. Add --explain FILE.html.")
    with ExitStack() as stack:
        drafts = {path: stack.enter_context(new_file(path, overwrite=overwrite)) for path in paths}
        predictor, folders = Predictor(model, recalibration), find_sites(sites)
        if trajectories or explain:
            predictor.check_explains()
        if predictor.recalibration and len(folders) > 1:
            raise ClinmmError(
                f"{recalibration} fits {predictor.recalibration.site} alone. Give that site's folder, and not {sites}."
            )
        synthetic = predictor.model.synthetic or any(folder.origin == "synthetic" for folder in folders)
        tables, by_step, flows, problems, cohorts = [], [], {}, [], []
        for folder in folders:
            cohort = load_cohort(folder, predictor.study, mapper=InputWatcher(folder.path, predictor.study))
            if problem := input_problem(cohort, predictor.study):
                problems.append(problem)
                continue
            marks = {"site": pl.lit(folder.name)} | ({"note": pl.lit("synthetic")} if synthetic else {})
            unusable = predictor.problems(cohort)
            warning = warnings_by_stay(unusable, len(cohort.stays))
            tables.append(predictor.predictions(cohort, passes).with_columns(**marks, warning=warning))
            if trajectories:
                by_step.append(predictor.trajectories(cohort).with_columns(**marks))
            if explain:
                cohorts.append(cohort)
            flows[folder.name] = cohort.flow | problem_counts(unusable)
        raise_problems(problems)
        table = _write_csv(tables, drafts[out])
        if trajectories:
            _write_csv(by_step, drafts[trajectories])
        if explain:
            found = _explanations(predictor, cohorts, _chosen(table, predictor.main_column, patients, pages), passes)
            drafts[explain].write_text(explanation_pages(predictor, found, len(table), synthetic=synthetic), "utf-8")
    return table, flows


def _write_csv(tables: Sequence[pl.DataFrame], path: Path) -> pl.DataFrame:
    table, cells = pl.concat(tables, how="vertical_relaxed"), pl.col(pl.String)
    safe = cells.str.replace(FORMULA, "'$1")
    safe = pl.when(cells.str.contains(r"^-[0-9]+$")).then(cells).otherwise(safe)
    text = table.with_columns(pl.col(pl.List(pl.String)).list.join(" > ")).with_columns(safe)
    text.write_csv(path, float_precision=6, datetime_format="%Y-%m-%dT%H:%M:%S%.f")
    return table


def _chosen(table: pl.DataFrame, by: str, patients: Sequence[str], most: int) -> pl.DataFrame:
    """The `site` and the `row` there of each stay to explain."""
    table = table.select("site", by, pl.col("subject_id").cast(pl.String), row=pl.int_range(pl.len()).over("site"))
    if unknown := sorted(set(patients) - set(table["subject_id"])):
        raise ClinmmError(f"No stay of patient {unknown[0]!r} is in the cohort. Give a subject_id of the predictions.")
    wanted = table.filter(pl.col("subject_id").is_in(patients)) if patients else table
    return wanted.sort(by, descending=True, maintain_order=True).head(most)


def _explanations(
    predictor: Predictor, cohorts: Sequence[Cohort], chosen: pl.DataFrame, passes: int
) -> list[Explanation]:
    found = []
    for cohort in cohorts:
        if rows := chosen.filter(site=cohort.folder.name)["row"].to_list():
            found += predictor.explanations(cohort, rows, passes)
    return sorted(found, key=lambda each: -each.prediction[predictor.main_column])


def evaluate(
    model: Path, sites: Path, out: Path, *, settings: Sequence[str] = (), overwrite: bool = False
) -> dict[str, Any]:
    """Write the exact metrics at each site. They are not private. `settings` may say how far these data reach."""
    if any(setting.partition("=")[0].strip() not in _FOLLOW_UP for setting in settings):
        raise ClinmmError(f"A saved model's study is fixed. --set can change only {' and '.join(_FOLLOW_UP)}.")
    with new_folder(out, overwrite=overwrite, is_ours=_is_evaluation) as draft:
        saved, by_site, problems = load_model(model, settings), {}, []
        folders = find_sites(sites)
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

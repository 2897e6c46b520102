"""A whole study on one machine, with the ServerApp and ClientApps of a real deployment."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import scipy.linalg  # noqa: F401  It has a BLAS of its own, which must be loaded before it can be limited.
from threadpoolctl import threadpool_limits

from clinmm.data.store import SiteFolder, find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.models.saved import load_model
from clinmm.models.self_test import require_self_test
from clinmm.models.start import with_start
from clinmm.planning.plan import make_plan
from clinmm.predict.held_out import write_held_out
from clinmm.predict.table_layout import TableLayout
from clinmm.pretrained.store import with_encoders
from clinmm.report.comparison import COMPARISON, NOT_PRIVATE
from clinmm.report.page import REPORT_FILES
from clinmm.report.shared import RESULTS, RESULTS_FORMAT
from clinmm.report.site import METRICS
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder, read_json
from clinmm.simulate.alternatives import write_comparison
from clinmm.simulate.cohorts import checked_cohorts
from clinmm.simulate.in_process import run_in_process
from clinmm.simulate.on_loopback import run_on_loopback
from clinmm.simulate.stages import Report, advice_on_time
from clinmm.study.file import load_study
from clinmm.study.schema import Study

SYNTHETIC_DATA = "synthetic-data"


@dataclass(frozen=True)
class Run:
    folder: Path
    results: dict[str, Any]
    """What the coordinator learns, as in results.json."""
    exact: dict[str, dict[str, Any]]
    """By site, the exact metrics of the model that never saw it. With no folds, they are the final model's."""
    comparison: dict[str, Any] | None
    """What privacy cost, if that was asked for."""


def simulate(
    study: Study | str | Path,
    data: str | Path | None = None,
    out: str | Path | None = None,
    *,
    seed: int | None = None,
    network: bool = False,
    compare: bool = False,
    start_from: str | Path | None = None,
    overwrite: bool = False,
    progress: Report = lambda stage, done, total: None,
    advise: Callable[[str], None] = lambda advice: None,
) -> Run:
    """Hold each site out in turn, and make a model of all. `out` appears only when the study has finished.

    `study` may be a file, or the name of a built-in study. `clinmm.Study.simulate` describes the other arguments.
    With `network`, the coordinator and each site are processes of their own, which enrol and talk on loopback.
    With `compare`, the folds are also trained without privacy, for a separate report that is not private.
    """
    study = study if isinstance(study, Study) else load_study(study)
    data = Path(data) if data else None
    out = Path(out) if out else _fresh_folder()
    start_from = Path(start_from) if start_from else None
    if data and data.resolve().is_relative_to(out.resolve()):
        raise ClinmmError(f"{data} lies inside {out}, which the run would replace. Choose another --out.")
    if (compare or start_from) and not study.has_model:
        raise ClinmmError("This study has no model. Leave out --compare and --start-from.")
    if compare and study.evaluation.folds == 0:
        raise ClinmmError(
            "A comparison needs held-out sites. Leave --compare out, or set evaluation.folds to 2 or more."
        )
    # The sites already fill the cores. BLAS's own threads would only spin beside them, and double the time.
    with threadpool_limits(1, "blas"), new_folder(out, overwrite=overwrite, is_ours=is_run) as draft:
        study = with_encoders(study)
        require_self_test(study)
        progress("Reading the sites", 0, 0)
        folders = _folders(study, data, draft)
        names, start = [folder.name for folder in folders], load_model(start_from) if start_from else None
        plan = make_plan(with_start(study, start, names), names)
        cohorts = checked_cohorts(folders, study)
        patients = sum(each.stays.drop_nulls("label")["subject_id"].n_unique() for each in cohorts.values())
        if advice := advice_on_time(study, patients):
            advise(advice)
        if network:
            scored = run_on_loopback(plan, cohorts, draft, seed, progress, start_from)
        else:
            scored = run_in_process(plan, cohorts, draft, seed, progress, start)
        results = read_json(draft / RESULTS, RESULTS_FORMAT)
        if plan.trainings and (layout := TableLayout.of_sites(folders, study.of_model())):
            layout.write(draft / "model")
        write_held_out(draft / "sites", plan.study, cohorts, scored)
        if compare:
            write_comparison(draft / NOT_PRIVATE, results, plan, cohorts, scored, seed, progress, start)
    exact = {site: read_json(out / "sites" / site / METRICS) for site in plan.sites}
    return Run(out, results, exact, read_json(out / NOT_PRIVATE / COMPARISON) if compare else None)


def _folders(study: Study, data: Path | None, draft: Path) -> list[SiteFolder]:
    if data:
        return find_sites(data)
    if study.synthetic is None:
        raise ClinmmError(f"Study {study.name!r} needs site data. Add --data SITES, a folder from `clinmm import`.")
    write_synthetic_sites(draft / SYNTHETIC_DATA, study.synthetic)
    return find_sites(draft / SYNTHETIC_DATA)


def is_run(folder: Path) -> bool:
    """Return whether the folder holds a run and nothing else."""
    ours = {RESULTS, *REPORT_FILES, "model", "sites", NOT_PRIVATE, SYNTHETIC_DATA}
    return (folder / RESULTS).is_file() and {path.name for path in folder.glob("[!.]*")} <= ours


def _fresh_folder() -> Path:
    return Path("runs", f"{datetime.now():%Y-%m-%d-%H%M%S}-{secrets.token_hex(2)}")

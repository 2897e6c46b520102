"""Training on open data, on one machine and with no privacy, to give a private study a better start."""

from importlib.metadata import version
from pathlib import Path

from clinmm.data.store import find_sites
from clinmm.evaluation.metrics import describe_task
from clinmm.models.saved import FILES, SavedModel, load_model, write_model
from clinmm.models.start import with_start
from clinmm.planning.plan import make_plan
from clinmm.pretrained.store import with_encoders
from clinmm.report.statements import DISCLAIMER, SYNTHETIC
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder
from clinmm.simulate.cohorts import checked_cohorts
from clinmm.simulate.in_process import train_one
from clinmm.simulate.stages import Report
from clinmm.study.schema import Study

NO_PRIVACY = "It was trained with no privacy, and can reveal individual patients. Share it only if its data are open."


def pretrain(
    study: Study,
    data: Path,
    out: Path,
    *,
    seed: int | None = None,
    overwrite: bool = False,
    progress: Report = lambda stage, done, total: None,
) -> SavedModel:
    """Train the study's model on the pooled patients of one site or several, and save it. Nothing is held out."""
    if study.model.method:
        raise ClinmmError(f"A {study.model.name} model starts from no other, so it is not pretrained. Use `simulate`.")
    with new_folder(out, overwrite=overwrite, is_ours=_is_model) as draft:
        exact = study.privacy.model_copy(update={"enabled": False})
        study = with_start(with_encoders(study.of_model()), None, ()).model_copy(update={"privacy": exact})
        progress("Reading the sites", 0, 0)
        cohorts = checked_cohorts(find_sites(data), study)
        plan = make_plan(study, ("one", "other"))
        pooled = {"one": list(cohorts.values())}
        weights = train_one(plan, 0, pooled, seed, None, lambda done: progress("Training", done, study.training.rounds))
        synthetic = any(cohort.folder.origin == "synthetic" for cohort in cohorts.values())
        facts = {"clinmm": version("clinmm"), "synthetic": synthetic, "seeded": seed is not None, "privacy": None}
        card = [describe_task(study), f"Pretrained at {', '.join(cohorts)}, and not validated."]
        card += [NO_PRIVACY, *[SYNTHETIC] * synthetic, DISCLAIMER]
        write_model(draft, study, weights, facts | {"trained_at": list(cohorts)}, card)
    return load_model(out)


def _is_model(folder: Path) -> bool:
    return {path.name for path in folder.glob("[!.]*")} == set(FILES)

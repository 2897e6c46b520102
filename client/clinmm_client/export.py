"""What a site takes from a study that has ended: its own exact report, the shared results, and any final model."""

import shutil
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

from clinmm.data.site import load_cohort
from clinmm.evaluation.results import Results
from clinmm.methods.method import Weights
from clinmm.models.migration import migrated_vector
from clinmm.models.network import Network
from clinmm.models.saved import FILES, STUDY, SavedModel, load_model, model_from_files
from clinmm.report.card import write_equation
from clinmm.report.rebuild import rebuild_reports
from clinmm.report.shared import RESULTS
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder
from clinmm.runtime.service import log, write_private
from clinmm.site_results import METRICS, SITE_FILES, write_site_results
from clinmm.study.file import parse_study
from clinmm.study.roster import FrozenStudy
from clinmm.study.task import COUNTING_KEYS
from clinmm.transport import control
from clinmm.transport.connection import Connection
from clinmm_client import snapshot
from clinmm_client.decisions import own_cohort
from clinmm_client.enrol import one_site
from clinmm_client.home import Home
from clinmm_client.offers import Offers, require_package

SCORED = "scored.safetensors"
"""The model that this site scored: one that never saw it."""
MODEL = "model"
OWN = "results"
SHARED = "shared"
"""Those three are the folders, in a study's own, of its final model, the site's results, and the shared ones."""
_NO_MODEL = "no-model"
"""Marks a study that ended early, once the coordinator has been asked what it left."""


def scored_weights(home: Home, study: str) -> Weights:
    path = home.folder(study) / SCORED
    try:
        return safetensors.numpy.load(path.read_bytes())["weights"]
    except (safetensors.SafetensorError, KeyError):
        raise ClinmmError(
            f"{path} is damaged. Restore the home from a backup, or delete the file to do without its report."
        ) from None


def keep_outputs(offers: Offers, connection: Connection, study: str) -> None:
    """Fetch an ended study's model and shared results once, so that the site needs no coordinator for them later."""
    folder = offers.home.folder(study)
    if not ((folder / MODEL).exists() or ((folder / _NO_MODEL).exists() and not _has_model(offers, study))):
        _fetch_outputs(offers, connection, study)
        log.info("Study %s has ended. `clinmm-client export` gives what it left", study[:8])


def _has_model(offers: Offers, study: str) -> bool:
    frozen = offers.study(study)
    return bool(frozen.model_hash) or (frozen.study.has_model and offers.stages().get(study) == "finished")


def _fetch_outputs(offers: Offers, connection: Connection, study: str) -> None:
    folder = offers.home.folder(study)
    require_package(offers.home, frozen := offers.study(study))
    files = connection.call("Model", control.Fetch(hash=study), control.ModelFiles, timeout=600).files
    if RESULTS in files:
        write_private(folder / RESULTS, files[RESULTS])
    if not _has_model(offers, study):
        return write_private(folder / _NO_MODEL, "")
    if not _is_model_of(frozen, files):
        raise ClinmmError(f"The coordinator's model is not that of study {study[:8]}. Ask the coordinator why.")
    with new_folder(folder / MODEL, overwrite=True, is_ours=lambda folder: True) as draft:
        for name in FILES:
            (draft / name).write_bytes(files[name])
        write_equation(draft)


def _is_model_of(frozen: FrozenStudy, files: dict[str, bytes]) -> bool:
    """The study is compared first, so that no network is built but the approved one."""
    if not files.keys() >= set(FILES):
        return False
    own_keys = {"name": True, "about": True, "privacy": True, "task": set(COUNTING_KEYS)}
    free: dict[str, Any] = own_keys if frozen.model_hash else {}
    sent = parse_study(files[STUDY].decode(errors="replace"), "The coordinator's model")
    if sent.as_saved().model_dump(exclude=free) != frozen.study.of_model().as_saved().model_dump(exclude=free):
        return False
    saved = model_from_files(files)
    return frozen.model_hash in (None, saved.hash)


def export(offers: Offers, study: str, out: Path, *, overwrite: bool = False) -> list[str]:
    """Write what an ended study left: the site's exact results, shared/ and model/. Returns any notes on them."""
    kept = offers.home.folder(study)
    with new_folder(out, overwrite=overwrite, is_ours=_is_export) as draft:
        notes = keep_reports(offers, study)
        for name, target in ((OWN, draft), (SHARED, draft / SHARED), (MODEL, draft / MODEL)):
            if (kept / name).exists():
                shutil.copytree(kept / name, target, dirs_exist_ok=True)
        if not any(draft.iterdir()):
            raise ClinmmError(" ".join([f"Study {study[:8]} left nothing to write.", *notes]))
    return notes


def keep_reports(offers: Offers, study: str) -> list[str]:
    """Make an ended study's two reports once, in the home. Returns notes on them, and on any that cannot be made."""
    state = offers.home.ledger.state(study)
    if (stage := offers.stages().get(study)) in control.ACTIVE and state != "withdrawn":
        raise ClinmmError(f"Study {study[:8]} is still {stage}. `clinmm-client studies` shows how it stands.")
    if state != "ended":
        raise ClinmmError(f"This site did not see study {study[:8]} through. Ask the coordinator for its results.")
    final = final_model(offers, study) if _has_model(offers, study) else None
    notes = []
    try:
        notes += keep_own_results(offers, study, final)
    except ClinmmError as problem:
        notes.append(f"This site's own results cannot be made. {problem}")
    try:
        _keep_shared_results(offers, study)
    except ClinmmError as problem:
        notes.append(f"The shared report cannot be made. {problem}")
    return notes


def final_model(offers: Offers, study: str) -> SavedModel:
    """Return the model that the site keeps, which is fetched if it is missing or damaged."""
    require_package(offers.home, offers.study(study))
    folder = offers.home.folder(study) / MODEL
    with suppress(ClinmmError):
        return load_model(folder)
    with closing(offers.home.enrolment.connect()) as connection:
        _fetch_outputs(offers, connection, study)
    return load_model(folder)


def keep_own_results(offers: Offers, study: str, final: SavedModel | None) -> list[str]:
    """Make the site's own results once, and then delete the snapshot, which nothing else needs."""
    home = offers.home
    folder = home.folder(study)
    frozen = offers.study(study)
    notes = []
    if not (final or (folder / SCORED).exists()):
        raise ClinmmError("The study ended before this site had scored a model.")
    if not (folder / OWN).exists():
        try:
            cohort = own_cohort(home, frozen)
        except RefusalError as refusal:
            if refusal.code != Code.APPROVE_AGAIN:
                raise
            cohort = load_cohort(one_site(Path(home.enrolment.data)), frozen.study, home.opt_outs)
            notes.append("The approved data are no longer kept, so the results are of the data as they are now.")
        unseen = None
        if (folder / SCORED).exists():
            unseen = Network(frozen.study.as_saved())
            unseen.set_weights(torch.tensor(migrated_vector(unseen, scored_weights(home, study))))
        with new_folder(folder / OWN, overwrite=True, is_ours=lambda folder: True) as draft:
            write_site_results(draft, home.site, frozen, cohort, unseen, final)
    snapshot.delete(home, study)
    return notes


def _keep_shared_results(offers: Offers, study: str) -> None:
    """The report is made here from the figures, so that no page of the coordinator's is opened in a hospital."""
    folder = offers.home.folder(study)
    if (folder / SHARED).exists():
        return
    if not _are_results_of(study, folder / RESULTS):
        with closing(offers.home.enrolment.connect()) as connection:
            _fetch_outputs(offers, connection, study)
    if not _are_results_of(study, folder / RESULTS):
        raise ClinmmError("The coordinator has kept no results of this study that this clinmm can read.")
    with new_folder(folder / SHARED, is_ours=lambda folder: False) as draft:
        shutil.copyfile(folder / RESULTS, draft / RESULTS)
        rebuild_reports(draft)


def _are_results_of(study: str, path: Path) -> bool:
    try:
        return Results.read(path).study.hash == study
    except ClinmmError:
        return False


def _is_export(folder: Path) -> bool:
    names = {path.name for path in folder.glob("[!.]*")}
    return bool(names & {MODEL, SHARED, METRICS}) and names <= {MODEL, SHARED, *SITE_FILES}

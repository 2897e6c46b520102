"""What a site takes from a finished study: the final model, and its own exact report."""

import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

from clinmm.data.site import load_cohort
from clinmm.methods.method import Weights
from clinmm.models.network import Network
from clinmm.models.saved import FILES, STUDY, load_model, model_from_files
from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder
from clinmm.runtime.service import log
from clinmm.site_results import SITE_FILES, write_site_results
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
RESULTS = "results"
"""The folder of the site's own results, once they were exported."""


def scored_weights(home: Home, study: str) -> Weights:
    return safetensors.numpy.load((home.folder(study) / SCORED).read_bytes())["weights"]


def keep_model(offers: Offers, connection: Connection, study: str) -> Path:
    """Fetch the final model once, so that the site does not need the coordinator for it later."""
    require_package(offers.home, frozen := offers.study(study))
    if not (folder := offers.home.folder(study) / "model").exists():
        files = connection.call("Model", control.Fetch(hash=study), control.ModelFiles, timeout=600).files
        if not _is_model_of(frozen, files):
            raise ClinmmError(f"The coordinator's model is not that of study {study[:8]}. Ask the coordinator why.")
        with new_folder(folder, overwrite=True, is_ours=lambda folder: True) as draft:
            for name in FILES:
                (draft / name).write_bytes(files[name])
        log.info("Study %s has finished. `clinmm-client export` gives its model and this site's report", study[:8])
    return folder


def _is_model_of(frozen: FrozenStudy, files: dict[str, bytes]) -> bool:
    """The study is compared first, so that no network is built but the approved one."""
    if not files.keys() >= set(FILES):
        return False
    own_keys = {"name": True, "about": True, "privacy": True, "task": set(COUNTING_KEYS)}
    free: dict[str, Any] = own_keys if frozen.model_hash else {}
    sent = parse_study(files[STUDY].decode(errors="replace"), "The coordinator's model")
    if sent.as_saved().model_dump(exclude=free) != frozen.study.as_saved().model_dump(exclude=free):
        return False
    saved = model_from_files(files)
    return frozen.model_hash in (None, saved.hash)


def export(offers: Offers, study: str, out: Path, *, overwrite: bool = False) -> list[str]:
    """Write model/, and the site's own results, which are exact and not private. Returns any notes on them."""
    home, frozen, stage = offers.home, offers.study(study), offers.stages().get(study, "no longer offered")
    if stage != "finished":
        raise ClinmmError(
            f"Study {study[:8]} is {stage}, so it has no final model. `clinmm-client studies` shows how it stands."
        )
    if home.ledger.state(study) != "ended":
        raise ClinmmError(f"This site did not see study {study[:8]} through. Ask the coordinator for its model.")
    with (
        new_folder(out, overwrite=overwrite, is_ours=_is_export) as draft,
        closing(home.enrolment.connect()) as connection,
    ):
        kept = keep_model(offers, connection, study)
        (draft / "model").mkdir()
        for name in FILES:
            (draft / "model" / name).write_bytes((kept / name).read_bytes())
        try:
            notes = _keep_results(home, frozen, kept)
        except ClinmmError as problem:
            return [f"This site's own results cannot be made. {problem}"]
        shutil.copytree(home.folder(study) / RESULTS, draft, dirs_exist_ok=True)
        return notes


def _keep_results(home: Home, frozen: FrozenStudy, model: Path) -> list[str]:
    """Make the site's own results once, and then delete the snapshot, which nothing else needs."""
    folder, notes = home.folder(frozen.hash), []
    if not (folder / RESULTS).exists():
        try:
            cohort = own_cohort(home, frozen)
        except RefusalError as refusal:
            if refusal.code != Code.APPROVE_AGAIN:
                raise
            cohort = load_cohort(one_site(Path(home.enrolment.data)), frozen.study, home.opt_outs)
            notes.append("The approved data are no longer kept, so the results are of the data as they are now.")
        unseen = None
        if (folder / SCORED).exists():
            unseen = Network(load_model(model).study)
            unseen.set_weights(torch.tensor(scored_weights(home, frozen.hash)))
        with new_folder(folder / RESULTS, overwrite=True, is_ours=lambda folder: True) as draft:
            write_site_results(draft, home.site, frozen, cohort, unseen, load_model(model))
    snapshot.delete(home, frozen.hash)
    return notes


def _is_export(folder: Path) -> bool:
    return {"model"} <= {path.name for path in folder.glob("[!.]*")} <= {"model", *SITE_FILES}

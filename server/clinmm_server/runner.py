"""One study on a real coordinator, from wherever it had got to until its results are written."""

from pathlib import Path

from clinmm.models.saved import model_files, model_from_files
from clinmm.planning.plan import plan_of
from clinmm.report.page import REPORT
from clinmm.report.shared import RESULTS
from clinmm.runtime.database import StorageError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import check_new_folder, new_folder
from clinmm.runtime.service import log
from clinmm.study.roster import FrozenStudy
from clinmm.transport.fleet_grid import FleetGrid
from clinmm_server.app import server_app
from clinmm_server.checkpoints import Checkpoints, DamagedStudyError
from clinmm_server.coordinator import Coordinator, StudyStoppedError, TooFewSitesError
from clinmm_server.home import PAUSED, Home
from clinmm_server.network_host import CancelledError, NetworkHost
from clinmm_server.results import write_results
from clinmm_server.submission import report_of, start_of, store_files, stored_files


def run_study(home: Home, grid: FleetGrid, study: str, patience: float, seed: int | None) -> None:
    """A fault of storage is raised, and leaves the study to be resumed. Any other stops this study alone."""
    try:
        stage, note = "finished", f"results in {_run(home, grid, study, patience, seed)}"
    except CancelledError:
        stage, note = "cancelled", ""
    except DamagedStudyError as error:
        home.database.change("UPDATE studies SET note = ? WHERE hash = ?", f"{PAUSED}{error}", study)
        log.error("Study %s is %s%s", study[:8], PAUSED, error)
        return
    except (StorageError, OSError):
        raise
    except TooFewSitesError as error:
        stage, note = "stopped", f"{error} To offer it to the rest, run `clinmm-server resubmit {study[:8]}`."
    except ClinmmError as error:
        stage, note = "stopped", str(error)
    except Exception:
        log.exception("Study %s failed", study[:8])
        stage, note = "stopped", "A fault in clinmm. Please report it, with the end of server.log."
    ending = "UPDATE studies SET stage = ?, note = ? WHERE hash = ? AND stage != 'cancelled'"
    home.database.change(ending, stage, note, study)
    if stage == "finished":  # Any other may be offered again.
        home.database.change("DELETE FROM model_files WHERE study = ?", start_of(study))
    Checkpoints(home.path, study).delete()
    log.info("Study %s %s. %s", study[:8], stage, note)


def _run(home: Home, grid: FleetGrid, study: str, patience: float, seed: int | None) -> Path:
    row = home.study(study)
    frozen = FrozenStudy.parse(row["frozen"])
    plan = plan_of(frozen)
    host = NetworkHost(home, grid, frozen, plan, patience)
    progress, state = host.load()
    if saved := model_from_files(stored_files(home, study)) if frozen.model_hash else None:
        state = {"weights": saved.network.weights().numpy()}
    log.info("Study %s (%s) %s", study[:8], frozen.study.name, "resumes" if progress else "waits for approval")
    has_start = plan.trainings and frozen.study.training.start
    start = model_from_files(stored_files(home, start_of(study))) if has_start else None
    coordinator = Coordinator(frozen, plan, host, progress, state, seed, start)
    stopped = None
    try:
        nodes = {site: grid.node_of(site) for site in plan.everyone}
        server_app(coordinator, nodes, host.charges.__setitem__)(grid, grid.context)
    except StudyStoppedError as error:
        if not coordinator.progress.counts:
            raise
        stopped = str(error)

    def write(out: Path) -> Path:
        with new_folder(out, overwrite=True, is_ours=lambda folder: folder.is_relative_to(home.path)) as draft:
            write_results(draft, coordinator, seeded=seed is not None, saved=saved, stopped=stopped)
            model = {} if stopped or not plan.trainings else model_files(draft / "model")
            with home.database.transaction():
                store_files(home, study, model | {RESULTS: (draft / RESULTS).read_bytes()})
                store_files(home, report_of(study), {REPORT: (draft / REPORT).read_bytes()})
        return out

    try:
        check_new_folder(Path(row["out"]))
        out = write(Path(row["out"]))
    except (ClinmmError, OSError):  # The privacy has been spent, so the results must land somewhere.
        out = write(home.path / "results" / study[:8])
    if stopped:
        raise StudyStoppedError(f"{stopped} Its partial results are in {out}.")
    return out

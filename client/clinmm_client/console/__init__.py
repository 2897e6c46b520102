"""`clinmm-client console`: the data steward's pages. A page only reads the home, and only a form changes it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinmm.console.pages import Console, number_in, paged, report_page
from clinmm.privacy.ledger import OPEN
from clinmm.report.page import REPORT
from clinmm.runtime.codes import RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import is_running
from clinmm.transport.control import ACTIVE, stance_text
from clinmm_client import budget
from clinmm_client.approval import MOST_CHARACTERS
from clinmm_client.console import actions, audit_log
from clinmm_client.console.jobs import Jobs
from clinmm_client.decisions import describe, withdraw
from clinmm_client.export import OWN, SHARED
from clinmm_client.home import Home
from clinmm_client.offers import Offers

_REPORTS = {"own": OWN, "shared": SHARED}


class SiteConsole(Console):
    def __init__(self, home: Path) -> None:
        self._home = home
        self.jobs = Jobs(home)
        routes = [
            Route("/", self._studies),
            Route("/ledger", self._ledger),
            Route("/audit", self._audit),
            Route("/studies/{hash}", self._study),
            Route("/studies/{hash}/reports/{which}", self._report),
            Route("/refresh", self._refresh, methods=["POST"]),
            Route("/audit/verify", self._verify, methods=["POST"]),
            Route("/studies/{hash}/{action}", self._act, methods=["POST"]),
        ]
        with self._looking() as offers:
            super().__init__(__package__, f"Site {offers.home.site}", routes)

    @contextmanager
    def _looking(self) -> Iterator[Offers]:
        with closing(Home(self._home, read_only=True)) as home:
            yield Offers(home)

    def _studies(self, request: Request) -> Response:
        with self._looking() as offers:
            home = offers.home
            stages = offers.stages()
            decided = [row["hash"] for row in reversed(home.ledger.studies()) if row["hash"] in stages]
            newest_first = list(dict.fromkeys([*decided, *stages]))
            current = [
                study for study in newest_first if stages[study] in ACTIVE and home.ledger.state(study) in (None, *OPEN)
            ]
            earlier = paged(request, [study for study in newest_first if study not in current])
            return self.page(
                "studies.html",
                current=sorted((_in_brief(offers, study, stages[study]) for study in current), key=_is_approved),
                earlier=[_in_brief(offers, study, stages[study]) for study in earlier.items],
                page=earlier,
                budget=_budget(home),
                is_running=is_running(home.path),
                job=self.jobs.latest("refresh"),
            )

    def _study(self, request: Request) -> Response:
        with self._looking() as offers:
            home = offers.home
            study = _named(request, offers)
            job = self.jobs.latest(study)  # First, so that the page is never older than a job that it shows as done.
            return self.page(
                "study.html",
                job=job,
                study=describe(offers, study),
                state=home.ledger.state(study),
                approval=audit_log.approval_of(home.ledger, study),
                reports=[name for name, folder in _REPORTS.items() if (home.folder(study) / folder / REPORT).exists()],
                is_running=is_running(home.path),
                most_characters=MOST_CHARACTERS,
            )

    def _report(self, request: Request) -> Response:
        with self._looking() as offers:
            folder = offers.home.folder(_named(request, offers))
        which = _REPORTS.get(request.path_params["which"])
        if not (which and (folder / which / REPORT).exists()):
            raise HTTPException(404, "There is no such report. The study's page makes those that it has.")
        return report_page((folder / which / REPORT).read_bytes())

    def _ledger(self, request: Request) -> Response:
        with self._looking() as offers:
            home = offers.home
            page = paged(request, home.ledger.studies()[::-1])
            studies = [budget.ledger_line(home, row) for row in page.items]
            return self.page("ledger.html", studies=studies, page=page, budget=_budget(home), known=offers.stages())

    def _audit(self, request: Request) -> Response:
        everything = "everything" in request.query_params
        with self._looking() as offers:
            entries, older = audit_log.newest(offers.home.ledger, number_in(request, "before"), everything=everything)
            values = {"entries": entries, "older": older, "everything": everything, "known": offers.stages()}
        return self.page("audit.html", 200, **values, job=self.jobs.latest("verify"))

    def _refresh(self, request: Request) -> Response:
        self.jobs.start("refresh", "Asking the coordinator", actions.refresh)
        return self.redirect("/")

    def _verify(self, request: Request) -> Response:
        self.jobs.start("verify", "Verifying the log", actions.verify)
        return self.redirect("/audit")

    def _act(self, request: Request) -> Response:
        with self._looking() as offers:
            study = _named(request, offers)
        form: dict[str, str] = request.state.form
        match request.path_params["action"]:
            case "check":
                self.jobs.start(study, "Checking the data", partial(actions.check, study=study))
            case "reports":
                self.jobs.start(study, "Making the reports", partial(actions.make_reports, study=study))
            case "approve" if "compared" in form:
                by = form.get("by", "")
                reference = form.get("reference", "")
                approve = partial(actions.approve, study=study, anyway="anyway" in form, by=by, reference=reference)
                self.jobs.start(study, "Reading the data, to approve the study on them", approve)
            case "withdraw" if "sure" in form:
                with closing(Home(self._home)) as home:  # It waits for no job.
                    withdraw(Offers(home), study)
                self.jobs.start(study, "Telling the coordinator", actions.tell_of_withdrawal, after_others=True)
            case "approve" | "withdraw":
                raise HTTPException(400, "Nothing was done. Go back, and tick the box to confirm.")
            case _:
                raise HTTPException(404)
        return self.redirect(f"/studies/{study}")


def _named(request: Request, offers: Offers) -> str:
    study: str = request.path_params["hash"]
    if study not in offers.stages():
        raise HTTPException(404, "No such study has been offered to this site.")
    return study


def _in_brief(offers: Offers, study: str, stage: str) -> dict[str, Any]:
    """Return what a list shows of a study. It is far quicker than `describe`."""
    stance = stance_text(offers.stance(study)) if stage in ACTIVE else offers.home.ledger.state(study)
    found = {"hash": study, "stage": stage, "stance": stance, "name": "", "purpose": None, "approve_by": None}
    with suppress(RefusalError):
        frozen = offers.study(study)
        found |= {"name": frozen.study.name, "purpose": frozen.study.about.purpose, "approve_by": frozen.deadline_text}
    return found


def _is_approved(study: dict[str, Any]) -> bool:
    return study["stance"] == "approved"


def _budget(home: Home) -> dict[str, Any]:
    """Return what is left, or why that cannot be said. A broken policy must not hide the studies."""
    try:
        return {"share": home.account().share_left, "text": budget.outlook_text(home)}
    except ClinmmError as error:
        return {"share": None, "text": str(error)}

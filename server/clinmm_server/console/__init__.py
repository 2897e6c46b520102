"""`clinmm-server console`: the sites, their approvals, each study's progress, and the reports. It only reads."""

from contextlib import closing, suppress
from pathlib import Path
from sqlite3 import Row

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinmm.console.pages import Console, paged, report_page
from clinmm.evaluation.metrics import describe_task
from clinmm.report.page import REPORT
from clinmm.runtime.errors import ClinmmError
from clinmm.study.roster import FrozenStudy
from clinmm.transport.control import ACTIVE
from clinmm_server.home import Home
from clinmm_server.status import status
from clinmm_server.submission import report_of, stored_files


class CoordinatorConsole(Console):
    def __init__(self, home: Path) -> None:
        self._home = home
        routes = [
            Route("/", self._overview),
            Route("/studies/{hash}", self._study),
            Route("/studies/{hash}/report", self._report),
        ]
        with self._looking() as opened:
            super().__init__(__package__, f"Coordinator at {opened.address}", routes)

    def _looking(self) -> closing[Home]:
        return closing(Home(self._home, read_only=True))

    def _overview(self, request: Request) -> Response:
        with self._looking() as home:
            found = status(home)
        studies = found["studies"][::-1]
        current = [study for study in studies if study["stage"] in ACTIVE]
        earlier = paged(request, [study for study in studies if study["stage"] not in ACTIVE])
        return self.page("overview.html", found=found, current=current, page=earlier)

    def _study(self, request: Request) -> Response:
        with self._looking() as home:
            row = home.study(request.path_params["hash"])
            found = status(home)
            has_report = _stored_report(home, row) is not None
        frozen = None
        with suppress(ValueError, ClinmmError):  # Its note says why it cannot be read.
            frozen = FrozenStudy.parse(row["frozen"])
        return self.page(
            "study.html",
            found=found,
            study=next(study for study in found["studies"] if study["hash"] == row["hash"]),
            frozen=frozen,
            task=frozen and describe_task(frozen.study, in_words=True),
            has_report=has_report,
        )

    def _report(self, request: Request) -> Response:
        with self._looking() as home:
            if (report := _stored_report(home, home.study(request.path_params["hash"]))) is None:
                raise HTTPException(404, "This study has no report.")
        return report_page(report)


def _stored_report(home: Home, study: Row) -> bytes | None:
    """An earlier clinmm kept a report only in the run's folder, which may since hold another run."""
    if report := stored_files(home, report_of(study["hash"])).get(REPORT):
        return report
    with suppress(OSError):
        if study["hash"].encode() in (report := Path(study["out"], REPORT).read_bytes()):
            return report
    return None

"""A console as a web application, whose pages are made on the server from templates."""

import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

import jinja2
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from clinmm.console.guard import POLICY, Guard
from clinmm.runtime.errors import ClinmmError, file_problem

Item = TypeVar("Item")
PAGE_LENGTH = 20
_REPORT_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'none'; frame-ancestors 'none'"
)
_MISLEADING = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes, and the marks that would turn the text around them backwards."""


class Console:
    """`app` serves the routes behind a guard. `package` holds the templates, and `title` heads every page."""

    def __init__(self, package: str, title: str, routes: Sequence[Route]) -> None:
        self.guard = Guard()
        self._templates = jinja2.Environment(
            loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__package__)]),
            autoescape=True,
            finalize=_harmless,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals |= {"root": self.guard.root, "owner": title}
        self._templates.filters["local_time"] = _local_time
        files = Mount("/static", StaticFiles(packages=[(__package__, "static")]))
        pages = Starlette(
            routes=[Mount(self.guard.root, routes=[*routes, files])],
            exception_handlers=dict.fromkeys((ClinmmError, OSError, HTTPException), self._problem),
        )
        self.app = BaseHTTPMiddleware(pages, self.guard)

    def page(self, template: str, status: int = 200, **values: object) -> Response:
        return HTMLResponse(self._templates.get_template(template).render(values), status)

    def redirect(self, path: str) -> Response:
        """Answer a form with the page to look at next, so that reloading it sends nothing again."""
        return RedirectResponse(self.guard.root + path, 303)

    def serve(self, port: int, announce: Callable[[str], object]) -> None:
        """Listen on loopback until interrupted. `announce` is given the link. Port 0 is any that is free."""
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise ClinmmError(f"Cannot listen on port {port}: {error.strerror}. Give another --port.") from None
        with listener:
            announce(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={self.guard.token}")
            config = uvicorn.Config(
                self.app,
                ws="none",
                lifespan="off",
                log_level="error",
                access_log=False,  # It would hold the token.
                proxy_headers=False,
                timeout_graceful_shutdown=2,
            )
            uvicorn.Server(config).run([listener])

    def _problem(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return self.page("problem.html", error.status_code, problem=error.detail)
        return self.page("problem.html", 409, problem=problem_text(error))


def problem_text(error: Exception) -> str:
    return file_problem(error) if isinstance(error, OSError) else str(error)


def report_page(html: bytes) -> Response:
    """Serve a stored report, which may run no script and send no form."""
    return HTMLResponse(html, headers={POLICY: _REPORT_POLICY})


@dataclass(frozen=True)
class Paged(Generic[Item]):
    """One page of a long list."""

    items: Sequence[Item]
    number: int
    count: int
    """Of pages."""


def paged(request: Request, items: Sequence[Item]) -> Paged[Item]:
    """Return the page of the items that the request asks for, or else the nearest."""
    count = max(1, -(-len(items) // PAGE_LENGTH))
    number = min(number_in(request, "page") or 1, count)
    return Paged(items[(number - 1) * PAGE_LENGTH : number * PAGE_LENGTH], number, count)


def number_in(request: Request, name: str) -> int | None:
    text = request.query_params.get(name, "")
    return int(text) if re.fullmatch("[0-9]{1,15}", text) else None


def _harmless(value: object) -> object:
    """What a macro has already made into HTML is a subclass of str, and stays as it is."""
    return _MISLEADING.sub("\ufffd", value) if type(value) is str else value


def _local_time(text: str) -> str:
    try:
        return f"{datetime.fromisoformat(text).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    except (TypeError, ValueError):
        return text

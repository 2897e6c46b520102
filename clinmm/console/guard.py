"""Who may use a console: only a browser on this machine that has opened its link, and only from its own pages."""

import re
import secrets
from urllib.parse import parse_qsl

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

MOST_FORM_BYTES = 10_000
POLICY = "Content-Security-Policy"
_HEADERS = {
    POLICY: "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With none at all, a browser would hide the origin of our own forms.
    "X-Content-Type-Options": "nosniff",
}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
"""Any port will do, since a tunnel may end on another."""


class Guard:
    """Trades the link's token for a cookie, and refuses every request without that. Both last until the process ends.

    A browser sends a cookie to every port of its host. So the pages lie under a random `root`, and the cookie is for
    that path alone. The address of a page, which may be printed or copied, opens nothing by itself.
    """

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(32)
        self._session = secrets.token_urlsafe(32)
        self._name = secrets.token_hex(16)
        self.root = f"/{self._name}"

    async def __call__(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = await self._own_answer(request) or await call_next(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    async def _own_answer(self, request: Request) -> Response | None:
        """Return None for a request that may go on. Its form is then in `request.state.form`."""
        host = request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):  # Another site's name can be made to point at this machine.
            return PlainTextResponse("The console answers only at 127.0.0.1 or localhost.", 421)
        if request.method == "GET" and _matches(request.query_params.get("token"), self.token):
            response = RedirectResponse(f"{self.root}/", 303)
            response.set_cookie(self._name, self._session, path=self.root, httponly=True, samesite="lax")
            return response
        if not _matches(request.cookies.get(self._name), self._session):
            return PlainTextResponse(
                "Open the link that the console printed. It has a new one each time it starts.", 403
            )
        if request.method in ("GET", "HEAD"):
            return None
        if request.headers.get("origin") != f"http://{host}":
            return PlainTextResponse("The console takes forms only from its own pages.", 403)
        length = request.headers.get("content-length", "")
        if not (length.isdecimal() and int(length) <= MOST_FORM_BYTES):
            return PlainTextResponse(f"A form may hold at most {MOST_FORM_BYTES:,} bytes.", 413)
        request.state.form = dict(parse_qsl((await request.body()).decode(errors="replace")))
        return None


def _matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(errors="replace"), secret.encode())

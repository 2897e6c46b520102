"""Who may enter a console, and that what its pages show stays text."""

import socket

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from clinmm.console.guard import MOST_FORM_BYTES
from clinmm.console.pages import Console
from clinmm.runtime.errors import ClinmmError

ORIGIN = "http://127.0.0.1:8000"


def fail(request):
    raise ClinmmError(request.query_params["text"])


@pytest.fixture
def console():
    routes = [
        Route("/", lambda request: JSONResponse("inside")),
        Route("/fail", fail),
        Route("/form", lambda request: JSONResponse(request.state.form), methods=["POST"]),
    ]
    return Console("clinmm_server.console", "here", routes)


@pytest.fixture
def stranger(console):
    return TestClient(console.app, base_url=ORIGIN)


@pytest.fixture
def steward(console):
    client = TestClient(console.app, base_url=ORIGIN)
    assert client.get(f"/?token={console.guard.token}").json() == "inside"
    return client


def test_nothing_opens_without_the_token_and_no_refusal_gives_the_path_away(console, stranger):
    root, token = console.guard.root, console.guard.token
    paths = ["/", "/?token=", f"/?token={token[:-1]}", "/?token=é", root, f"{root}/", f"{root}/static/console.css"]
    answers = [stranger.get(path) for path in paths]
    answers.append(stranger.post(f"{root}/form?token={token}", data={"a": "b"}, headers={"origin": ORIGIN}))
    answers.append(stranger.get(f"{root}/", headers={"cookie": f"{root[1:]}={token}"}))
    for answer in answers:
        assert answer.status_code == 403
        assert root[1:] not in f"{answer.text}{answer.headers}"


def test_the_token_leaves_the_address_and_the_cookie_is_for_a_path_that_no_other_port_knows(console, stranger):
    answer = stranger.get(f"/?token={console.guard.token}", follow_redirects=False)
    assert answer.headers["location"] == f"{console.guard.root}/"
    assert {"HttpOnly", f"Path={console.guard.root}"} <= set(answer.headers["set-cookie"].split("; "))
    assert console.guard.token not in str(answer.headers)
    assert "cookie" not in stranger.build_request("GET", "http://127.0.0.1:9000/").headers


@pytest.mark.parametrize("host", ["rebound.example:8000", "127.0.0.1.example", "localhost:8000@example", ""])
def test_another_name_for_this_machine_is_refused_even_with_the_token(console, steward, host):
    for path in (f"/?token={console.guard.token}", f"{console.guard.root}/"):
        assert steward.get(path, headers={"host": host}).status_code == 421


@pytest.mark.parametrize("origin", [None, "null", "http://127.0.0.1:9000", "http://127.0.0.1", "http://site.example"])
def test_a_form_from_any_other_origin_is_refused(console, steward, origin):
    headers = {"origin": origin} if origin else {}
    assert steward.post(f"{console.guard.root}/form", data={"a": "b"}, headers=headers).status_code == 403


def test_a_form_of_its_own_is_read_up_to_a_limit(console, steward):
    def post(**content):
        return steward.post(f"{console.guard.root}/form", headers={"origin": ORIGIN}, **content)

    assert post(data={"by": "Zoë & co"}).json() == {"by": "Zoë & co"}
    assert post(data={"by": "x" * MOST_FORM_BYTES}).status_code == 413
    assert post(content=iter([b"by=x"])).status_code == 413


def test_text_stays_text_and_a_page_may_load_nothing_from_outside(console, steward):
    answer = steward.get(f"{console.guard.root}/fail", params={"text": "<script>\u202e{{ 1 }}"})
    assert "&lt;script&gt;\ufffd{{ 1 }}" in answer.text
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(
        answer.headers["content-security-policy"].split("; ")
    )
    assert answer.headers["cache-control"] == "no-store"


def test_a_port_that_is_taken_is_explained(console):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ClinmmError, match="another --port"):
        console.serve(taken.getsockname()[1], print)

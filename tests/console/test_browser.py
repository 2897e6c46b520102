"""Chromium takes a study from offer to report, through both consoles of real processes.

It leaves a picture of each page, wide and narrow, and the printed offer, in the test's temporary folder.
"""

import os
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

from clinmm_client.approval import approve
from tests.network.deployment import Process, run, until
from tests.support import command

pytestmark = pytest.mark.slow
WAIT = 180_000
LOOPBACK_ONLY = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
PURPOSE = "To learn whether the first two days of intensive care predict death in hospital <script>alert(1)</script>."
SETTINGS = [
    "model.name=logistic",
    "training.rounds=12",
    "privacy.epsilon=8",
    f"about.purpose={PURPOSE}",
    "about.investigator=The consortium's lead statistician",
    "about.ethics=REC 2030/17",
]


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=WAIT)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY).new_context()
        context.set_default_timeout(WAIT)
        yield context


@pytest.fixture
def other_port():
    """Another service on this machine. It notes the cookies that it is sent."""
    cookies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers.get("cookie"))
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", cookies
        server.shutdown()


def test_from_an_offer_to_the_reports(deploy, browser, other_port, tmp_path):
    deployment = deploy(silence=10)
    addresses, complaints = [], []
    browser.on("request", lambda request: addresses.append(request.url))

    def server(*arguments):
        return run("clinmm-server", *arguments, "--home", tmp_path / "server", cwd=tmp_path)

    def console(name):
        side = "server" if name == "server" else "client"
        process = Process(command(f"clinmm-{side}", "console", "--home", tmp_path / name))
        deployment.processes[f"console of {name}"] = process
        page = browser.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: complaints.append(dialog.message))
        page.goto(until(lambda: re.search(r"http://\S+", "".join(process.lines)))[0])
        return page

    def picture(page, name):
        for width in (360, 1100):
            page.set_viewport_size({"width": width, "height": 700})
            page.screenshot(path=tmp_path / f"{name}-{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, name

    def press(page, name, role="button"):
        page.get_by_role(role, name=name, exact=True).first.click()

    def sees(page, text):
        expect(page.locator("main")).to_contain_text(text)

    deployment.launch("abc")
    deployment.enrol("d")
    settings = [part for setting in SETTINGS for part in ("--set", setting)]
    server("submit", "demo", "--out", "run", "--approve-by", "2199-01-31", *settings)
    coordinator, refuser, steward = map(console, ("server", "d", "a"))
    sees(coordinator, "d: pending")

    press(refuser, "Look for new offers")
    press(refuser, "demo", "link")
    refuser.get_by_text("Decline this study").click()
    refuser.get_by_label("at once and for good").check()
    press(refuser, "Decline")
    sees(refuser, "Nothing more will leave")
    sees(coordinator, "Stopped")
    press(coordinator, "demo", "link")
    sees(coordinator, "d withdrew")
    picture(coordinator, "declined")
    study = server(*re.search(r"`clinmm-server (.+)`", coordinator.inner_text("main"))[1].split()).split()[-1]
    press(coordinator, "Overview", "link")

    press(steward, "Look for new offers")
    sees(steward, "The coordinator answered")
    picture(steward, "studies")
    press(steward, "demo", "link")
    for text in (PURPOSE, "REC 2030/17", "2199-01-31", "a, b, c", "Epsilon 8", study):
        sees(steward, text)
    picture(steward, "offer")
    expect(steward.get_by_role("button", name="Print for signature")).to_be_visible()
    steward.emulate_media(media="print")
    expect(steward.get_by_text("Signature", exact=True)).to_be_visible()
    expect(steward.get_by_label("Your name")).to_be_hidden()
    steward.pdf(path=tmp_path / "offer.pdf", format="A4", display_header_footer=True)
    steward.emulate_media(media="screen")

    elsewhere, cookies = other_port
    outsider = browser.new_page()
    outsider.goto(elsewhere)
    outsider.set_content(f'<form method="post" action="{steward.url}/withdraw"><button name="sure" value="on">Go')
    press(outsider, "Go")
    expect(outsider.locator("body")).to_contain_text("only from its own pages")
    assert set(cookies) == {None}

    press(steward, "Check the data")
    sees(steward, "Findings in the data")
    picture(steward, "checked")
    steward.get_by_label("Your name").fill("The data steward")
    steward.get_by_label("Your reference").fill("IG-42")
    steward.get_by_label("I have compared the hash").check()
    press(steward, "Approve")
    for text in ("Approved by", "Findings in the data"):
        sees(steward, text)
    picture(steward, "approved")
    sees(coordinator, "a: approved")
    for name in "bc":
        deployment.sites[name].refresh()
        approve(deployment.sites[name], study, anyway=True)
    sees(coordinator, re.compile(r"Round [1-9]\d* of"))
    picture(coordinator, "running")

    sees(coordinator, "Finished")
    press(coordinator, "demo", "link")
    picture(coordinator, "finished")
    press(coordinator, "Read the report", "link")
    expect(coordinator.locator("body")).to_contain_text(PURPOSE)
    shared = coordinator.inner_text("body")
    assert coordinator.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")

    until(lambda: deployment.sites["a"].stages()[study] == "finished")
    steward.reload()
    press(steward, "Make the reports")
    sees(steward, "The reports are ready")
    picture(steward, "ended")
    press(steward, "The shared report", "link")
    expect(steward.locator("body")).to_contain_text(study)
    assert steward.inner_text("body") == shared
    steward.go_back()
    press(steward, "This site's own report", "link")
    expect(steward.locator("body")).to_contain_text("Was it worth joining?")
    picture(steward, "report")
    steward.go_back()
    press(steward, "Ledger", "link")
    sees(steward, "ended")
    picture(steward, "ledger")
    press(steward, "Audit log", "link")
    press(steward, "Verify the whole log")
    for text in ("is whole", "The data steward", "IG-42"):
        sees(steward, text)
    picture(steward, "audit")

    assert complaints == []
    assert all(address.startswith(("http://127.0.0.1:", "data:")) for address in addresses)
    process = deployment.processes["console of a"]
    process.popen.terminate()
    assert process.ended() == 0
    assert not any(each.said("Traceback") for each in deployment.processes.values())

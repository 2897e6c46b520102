"""The pages of both consoles, over the homes of a real coordinator and its sites."""

import re
from contextlib import closing
from datetime import UTC, datetime
from html import unescape

import pytest
from starlette.testclient import TestClient

from clinmm.console.pages import PAGE_LENGTH
from clinmm.privacy import audit
from clinmm_client.console import SiteConsole, audit_log
from clinmm_server.console import CoordinatorConsole
from clinmm_server.submission import submit
from tests.network.deployment import Deployment, until
from tests.support import study

ORIGIN = "http://localhost:8000"
MARKUP = "<img src=x onerror=alert(1)>"
SIGNED = {"by": MARKUP, "reference": "R-7", "compared": "on"}


class Visitor:
    def __init__(self, console):
        self.root = console.guard.root
        self.client = TestClient(console.app, base_url=ORIGIN, headers={"origin": ORIGIN})
        self.client.get(f"/?token={console.guard.token}")

    def read(self, path, status=200):
        """Return a page's words, once it is known that no text became markup."""
        answer = self.client.get(self.root + path)
        assert answer.status_code == status, answer.text
        assert "<img" not in answer.text
        return " ".join(unescape(re.sub("<[^>]*>", " ", answer.text)).split())

    def send(self, path, **form):
        """Return the page that follows a form, when its job is done."""
        answer = self.client.post(self.root + path, data=form)
        assert answer.status_code == 200, answer.text
        until(lambda: "data-live" not in self.client.get(answer.url).text)
        return self.read(answer.url.path.removeprefix(self.root))


@pytest.fixture(scope="module")
def rig(tmp_path_factory, sites):
    with closing(Deployment(tmp_path_factory.mktemp("console"), sites)) as made:
        made.start("server")
        for name in "abc":
            made.enrol(name)
        yield made


def offer(rig, out, *settings, **options):
    about = (f"{key}={MARKUP}" for key in ("name", "about.purpose", "about.investigator"))
    chosen = study("model.name=logistic", "privacy.epsilon=2", *about, *settings)
    frozen = submit(rig.home, chosen, rig.folder / out, **options)
    assert [site.refresh() for site in rig.sites.values()] == [None] * 3
    return frozen.hash


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".sqlite-shm"}


def test_a_steward_reads_without_changing_anything_and_then_approves(rig, monkeypatch):
    monkeypatch.setattr("clinmm_client.approval.doubts", lambda *noised: [])
    offered, site = offer(rig, "read"), rig.sites["a"]
    here = f"/studies/{offered}"
    before = contents(site.home.path)
    steward = Visitor(SiteConsole(site.home.path))
    assert f"{MARKUP} {offered[:8]} Needs your decision {MARKUP}" in steward.read("/")
    page = steward.read(here)
    assert f"Purpose {MARKUP} Investigator {MARKUP} Ethics reference Not stated" in page
    assert all(part in page for part in ("Epsilon 2", "100% of the site's", "Sites that train a, b, c", "lactate"))
    assert "approved no study" in steward.read("/ledger")
    assert "offered" in steward.read("/audit")
    for missing in ("/studies/..", f"/studies/{'0' * 64}", f"{here}/reports/own", f"{here}/reports/study.json"):
        steward.read(missing.replace("..", "%2e%2e"), 404)
    steward.read(f"{here}/approve", 405)
    assert "Findings in the data" in steward.send(f"{here}/check")
    assert steward.client.post(f"{steward.root}{here}/approve", data={"by": "me"}).status_code == 400
    assert contents(site.home.path) == before

    page = steward.send(f"{here}/approve", **SIGNED)
    assert f"Approved by {MARKUP} Reference R-7" in page
    assert "Findings in the data" in page
    assert site.stance(offered) == rig.state(offered)["sites"]["a"] == "approved"
    assert f"{offered[:8]} approved 1 2.00" in steward.read("/ledger")
    assert f"by {MARKUP}" in steward.read("/audit")
    site.home.ledger.note("policy", changed={"lifetime_epsilon": [10, 20]}, policy={"require_dp": True})
    assert "changed lifetime epsilon 10 → 20 policy require dp yes" in steward.read("/audit")
    assert "is whole" in steward.send("/audit/verify")

    coordinator = Visitor(CoordinatorConsole(rig.home.path))
    assert "a: approved b: pending" in coordinator.read("/")
    assert f"Purpose {MARKUP}" in coordinator.read(here)
    coordinator.read(f"{here}/report", 404)

    assert "Declined or left" in steward.send(f"{here}/withdraw", sure="on")
    assert "a withdrew" in rig.end_of(offered)["note"]


def test_doubts_about_the_data_need_the_stewards_word(rig, monkeypatch):
    monkeypatch.setattr("clinmm_client.approval.doubts", lambda *noised: ["The cohort is empty."])
    offered, site = offer(rig, "doubted", "task.index=NO_SUCH_EVENT"), rig.sites["b"]
    steward = Visitor(SiteConsole(site.home.path))
    assert "Approve anyway" not in steward.read(f"/studies/{offered}")
    page = steward.send(f"/studies/{offered}/approve", **SIGNED)
    assert all(part in page for part in ("Not approved yet", "is empty", "Error", "NO_SUCH_EVENT", "Approve anyway"))
    assert site.stance(offered) == "pending"
    assert "despite doubts" in steward.send(f"/studies/{offered}/approve", **SIGNED, anyway="on")
    assert site.stance(offered) == "approved"


def test_a_site_that_only_validates_is_told_if_it_is_too_small(rig):
    offered = offer(rig, "validates", "evaluation.folds=0", "privacy.epsilon=0.05", validators=["c"])
    pages = {name: Visitor(SiteConsole(rig.sites[name].home.path)).send(f"/studies/{offered}/check") for name in "ac"}
    assert ["too small for epsilon" in page for page in pages.values()] == [False, True]


def test_an_offer_cannot_be_approved_after_its_deadline(rig):
    offered = offer(rig, "late", approve_by=datetime(2199, 1, 1, tzinfo=UTC))
    steward = Visitor(SiteConsole(rig.sites["c"].home.path))
    assert "Decide by 219" in steward.read(f"/studies/{offered}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clinmm.study.roster.FrozenStudy.is_overdue", True)
        page = steward.send(f"/studies/{offered}/approve", **SIGNED)
    assert "was to be approved by 219" in page
    assert "Your name" not in page
    assert rig.sites["c"].home.ledger.state(offered) is None


def test_a_broken_policy_is_named_and_hides_no_study(rig):
    offered, policy = offer(rig, "policy"), rig.sites["c"].home.path / "policy.toml"
    steward = Visitor(SiteConsole(policy.parent))
    whole = policy.read_text()
    policy.write_text("min_site = 3")
    try:
        assert all(part in steward.read("/") for part in ("policy.toml", offered[:8], "Cannot run here"))
        assert "policy.toml" in steward.read(f"/studies/{offered}", 409)
    finally:
        policy.write_text(whole)


def test_long_lists_come_a_page_at_a_time_and_leave_nothing_out(rig):
    ledger = rig.sites["c"].home.ledger
    with ledger.database.transaction():
        for number in range(3 * audit_log.PAGE_LENGTH):
            audit.append(ledger.database, "request" if number % 2 else "checked", text='"event": "request"')
    for everything in (False, True):
        found, before = audit_log.newest(ledger, None, everything=everything)
        while before:
            entries, before = audit_log.newest(ledger, before, everything=everything)
            found += entries
        every = audit.verified(ledger.database)
        expected = [entry["number"] for entry in every if everything or entry["event"] != "request"]
        assert [entry["number"] for entry in found] == expected[::-1]

    for number in range(2 * PAGE_LENGTH):
        insert = "INSERT INTO studies (hash, name, frozen, out, stage) VALUES (?, ?, '', '', 'stopped')"
        rig.home.database.change(insert, f"{number:064x}", f"old-{number}")
    coordinator = Visitor(CoordinatorConsole(rig.home.path))
    pages = [re.findall(r"old-(\d+)", coordinator.read(f"/?page={number}")) for number in ("x", 2)]
    assert list(map(int, pages[0] + pages[1])) == list(reversed(range(2 * PAGE_LENGTH)))
    assert "old-3 Stopped" in coordinator.read(f"/studies/{3:064x}")

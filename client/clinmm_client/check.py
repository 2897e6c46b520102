"""`clinmm-client check`: all that the site needs in order to take part, with a remedy for each failure."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from clinmm.runtime.codes import Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.transport.control import ACTIVE
from clinmm.transport.tls import Credentials
from clinmm_client.budget import outlook_text
from clinmm_client.connectivity import Finding, trace
from clinmm_client.enrol import one_site
from clinmm_client.home import Home
from clinmm_client.offers import VERSION, Offers

LINK = ("name lookup", "port", "proxy", "certificate", "clock", "version")
MOST_SKEW_SECONDS = 300
LEAST_FREE_BYTES = 500_000_000


@dataclass(frozen=True)
class StudyFinding(Finding):
    report: dict[str, Any]
    """As `clinmm check --json` gives it."""


def check(home: Home, name: str | None = None, *, accept: bool = False) -> list[Finding]:
    """Checks the data against one study, or against every study on offer."""
    offers = Offers(home)
    found = {finding.check: finding for finding in _link(offers)}
    findings = [found.get(step, Finding(step, None, "Not tested, since another step failed.")) for step in LINK]
    findings += [_attempt(*step) for step in (("device", _device), ("disk", lambda: _disk(home)))]
    findings += [_attempt("policy", lambda: outlook_text(home)), _attempt("data", lambda: _data(home))]
    studies = [offers.find(name)] if name else [study for study, stage in offers.stages().items() if stage in ACTIVE]
    # Only for the first study: the check of each may add suggestions, which nobody has yet read.
    return findings + [_study(offers, study, accept and not number) for number, study in enumerate(studies)]


def _attempt(name: str, test: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, test())
    except ClinmmError as error:
        return Finding(name, False, str(error))


def _link(offers: Offers) -> Iterator[Finding]:
    own = offers.home.enrolment
    findings = list(trace(own.address, Credentials(own.authority, own.certificate, own.key), own.proxy))
    yield from findings
    expires = own.certificate_expires
    if expires < datetime.now(UTC):
        text = f"It expired on {expires:%Y-%m-%d}. Check this machine's clock, or enrol again with a new invitation."
        yield Finding("certificate", False, text)
    elif all(finding.passed for finding in findings):
        yield from _conversation(offers, expires)


def _conversation(offers: Offers, expires: datetime) -> Iterator[Finding]:
    try:
        with closing(offers.home.enrolment.connect()) as connection:
            began = time.time()
            news = offers.look_through(connection)
    except ClinmmError as error:
        is_version = isinstance(error, RefusalError) and error.code == Code.VERSION
        yield Finding("version" if is_version else "certificate", False, str(error))
        return
    yield Finding("certificate", True, f"Accepted, and good until {expires:%Y-%m-%d}. It renews itself.")
    skew = abs(news.time - began)
    remedy = " Turn on time synchronisation on both machines." * (skew > MOST_SKEW_SECONDS)
    yield Finding("clock", not remedy, f"{skew:.0f} s from the coordinator's.{remedy}")
    yield Finding("version", True, f"{VERSION} here and {news.version} there, which work together.")


def _device() -> str:
    import torch

    from clinmm.runtime.compute import device

    try:
        (torch.ones(8, 8, device=device()) @ torch.ones(8, device=device())).sum().item()
    except RuntimeError as error:
        raise ClinmmError(
            f"{device()} does not work ({error}). Fix its driver, or set CUDA_VISIBLE_DEVICES=."
        ) from None
    return torch.cuda.get_device_name() if device().type == "cuda" else "The CPU; torch sees no GPU."


def _disk(home: Home) -> str:
    free = shutil.disk_usage(home.path).free
    if free < LEAST_FREE_BYTES:
        raise ClinmmError(f"{home.path} has {free / 1e6:,.0f} MB free. Free at least {LEAST_FREE_BYTES / 1e6:.0f} MB.")
    if not all(os.access(path, os.W_OK) for path in (home.path, home.ledger.database.path)):
        raise ClinmmError(f"{home.ledger.database.path} cannot be written. Check its folder's and its own permissions.")
    home.ledger.database.check()
    return f"{free / 1e9:,.1f} GB free, and the ledger is whole and can be written."


def _data(home: Home) -> str:
    folder, patients, events = one_site(Path(home.enrolment.data)), set(), 0
    for shard in folder.shards():
        patients.update(shard["subject_id"].unique().to_list())
        events += len(shard)
    if not events:
        raise ClinmmError(f"{folder.path}: the site has no events. Import its data again.")
    text = f"{len(patients):,} patients and {events:,} events; {len(patients & home.opt_outs):,} have opted out."
    if unknown := len(home.opt_outs - patients - set(folder.merged_ids()[:, 1].tolist())):
        text += f" {unknown:,} on the opt-out list are not in the data: check that the list uses its subject_id."
    return text


def _study(offers: Offers, study: str, accept: bool) -> Finding:
    from clinmm.check import check_sites

    name, home = f"study {study[:8]}", offers.home
    try:
        frozen, folder = offers.require_allowed(study), one_site(Path(home.enrolment.data))
        validates = home.site in frozen.validators
        report = check_sites(frozen.study, [folder], opted_out=home.opt_outs, accept=accept, validates=validates)
    except ClinmmError as error:
        return Finding(name, False, str(error))
    errors = [finding["text"] for finding in report["findings"] if finding["level"] == "error"]
    if errors:
        return StudyFinding(name, False, errors[0], report)
    stays, warnings = report["sites"][folder.name]["flow"]["stays"], len(report["findings"])
    return StudyFinding(name, True, f"{stays:,} stays in the cohort. Warnings: {warnings}.", report)

"""The studies that the coordinator offers this site, the site's stance on each, and checking in."""

import re
import shutil
from contextlib import closing
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

from cryptography import x509

from clinmm.privacy.ledger import OPEN, too_dear
from clinmm.privacy.lifetime import Budget
from clinmm.runtime.codes import PROTOCOL_VERSION, Code, RefusalError
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text, read_json, read_text
from clinmm.runtime.service import log, write_private
from clinmm.study.encoders import entry_point
from clinmm.study.roster import FrozenStudy
from clinmm.transport import control
from clinmm.transport.connection import Connection
from clinmm.transport.control import ACTIVE
from clinmm.transport.tls import load_key, public_pem
from clinmm_client import snapshot
from clinmm_client.charges import newer_charges, take_charges
from clinmm_client.home import POLICY, Home

_STUDY, _STAGES = "study.json", "stages.json"
_MOST_STUDY_BYTES = 10_000_000
MOST_UNDECIDED = 50
"""Of the studies that this site has never approved or declined, it keeps this many: the open and newest first."""
VERSION = version("clinmm")


def cost_of(frozen: FrozenStudy) -> Budget | None:
    privacy = frozen.study.privacy
    return Budget(privacy.epsilon, privacy.delta) if privacy.enabled else None


def require_package(home: Home, frozen: FrozenStudy) -> None:
    """Call this before anything that imports a study's own encoder. It imports nothing itself."""
    model = frozen.study.model
    if not model.package:
        return
    _raise_objections(home, home.policy.objections_to_model(model))
    try:
        entry_point(model.name, model.package)
    except ClinmmError as error:
        raise RefusalError(Code.PACKAGE, str(error)) from None


def _raise_objections(home: Home, objections: list[str]) -> None:
    if objections:
        raise RefusalError(Code.POLICY, " ".join([f"{home.path / POLICY} forbids this study.", *objections]))


class Offers:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._newer: list[control.Charge] = []

    def stages(self) -> dict[str, control.Stage]:
        """Each study that this site was offered, with its stage at the coordinator when last heard of."""
        return read_json(path)["studies"] if (path := self.home.path / _STAGES).exists() else {}

    def find(self, name: str) -> str:
        """The hash of a study, by its ID, which is the start of that hash."""
        known = self.stages().keys() | self._decided()
        found = [study for study in known if len(name) >= 4 and study.startswith(name.lower())]
        if len(found) != 1:
            raise ClinmmError(f"{len(found) or 'No'} studies match {name!r}. Give an ID from `clinmm-client studies`.")
        return found[0]

    def study(self, study: str) -> FrozenStudy:
        """The study of this hash. Raises `RefusalError` unless its text really has that hash and names this site."""
        frozen = _parsed(self.home.folder(study) / _STUDY, study) if re.fullmatch("[0-9a-f]{64}", study) else None
        own = self.home.signing_key.public_key().public_bytes_raw()
        if frozen is None or frozen.signing_keys.get(self.home.site) != own:
            raise RefusalError(
                Code.ALTERED,
                f"Study {study[:8]} does not match its hash, does not hold this site's key, or is from a later "
                "version of clinmm. Do not approve it; ask the coordinator to submit it again.",
            )
        return frozen

    def require_allowed(self, study: str) -> FrozenStudy:
        """Raises `RefusalError` unless the policy, as it is now, and the budget allow the study."""
        frozen = self.study(study)
        try:
            policy, _ = self.home.policy, self.home.opt_outs
            objections = policy.objections(frozen, self.home.site)
        except ClinmmError as error:
            raise RefusalError(Code.POLICY, str(error)) from None
        _raise_objections(self.home, objections)
        require_package(self.home, frozen)
        if cost := cost_of(frozen):
            is_reserved, account = self.home.ledger.state(study) in OPEN, self.home.account()
            if account.is_overdrawn or not (is_reserved or account.cost_within(cost)):
                raise too_dear(cost, self.home.account(without=study))
        return frozen

    def stance(self, study: str) -> control.ApprovalStatus:
        state = self.home.ledger.state(study)
        if state not in (None, *OPEN):
            return "withdrawn"
        try:
            self.require_allowed(study)
            if state == "approved":
                snapshot.about(self.home, study)
        except RefusalError as refusal:
            return refusal.code
        return "approved" if state == "approved" else "pending"

    def check_in(
        self,
        connection: Connection,
        running: bool | None = None,
        faulty: frozenset[str] = frozenset(),
        timeout: float = 30,
    ) -> control.CheckInReply:
        """Tell the coordinator where this site stands, and take in its studies and a renewed certificate."""
        known = self.stages()
        stances = {study: self.stance(study) for study, stage in known.items() if stage in ACTIVE}
        stances |= {study: Code.SITE_FAULT for study in faulty if stances.get(study) == "approved"}
        request = control.CheckIn(
            protocol=PROTOCOL_VERSION, version=VERSION, running=running, stances=stances, charges=self._newer
        )
        news = connection.call("CheckIn", request, control.CheckInReply, timeout)
        if news.certificate:
            self._renew(news.certificate)
        take_charges(self.home.ledger, self.home.signing_key, news.charges)
        self._newer = newer_charges(self.home.ledger, self.home.signing_key, news)
        stages = self._kept(known, news.studies)
        for study, stage in stages.items():
            if study not in known:
                self._fetch(connection, study)
            if stage not in ACTIVE and self.home.ledger.state(study) in OPEN:
                self.home.ledger.end(study, "", "ended")
        if stages != known:
            write_private(self.home.path / _STAGES, json_text({"studies": stages}))
            for study in known.keys() - stages.keys() - self._decided():
                shutil.rmtree(self.home.folder(study), ignore_errors=True)
        return news

    def _decided(self) -> set[str]:
        return {row["hash"] for row in self.home.ledger.studies()}

    def _kept(self, known: dict[str, control.Stage], offered: dict[str, control.Stage]) -> dict[str, control.Stage]:
        """Whatever the coordinator lists, a study that this site has decided on stays in sight."""
        decided = self._decided()
        undecided = sorted((study for study in offered if study not in decided), key=lambda s: offered[s] not in ACTIVE)
        kept = decided | set(undecided[:MOST_UNDECIDED])
        return {study: stage for study, stage in (known | offered).items() if study in kept}

    def refresh(self) -> str | None:
        """Check in once, from a command. Returns why that failed, if it did."""
        try:
            with closing(self.home.enrolment.connect()) as connection:
                before = self.stages()
                self.check_in(connection, timeout=10)
                if self.stages().keys() - before.keys():
                    self.check_in(connection, timeout=10)  # With the stance on what is new.
        except ClinmmError as error:
            return str(error)
        return None

    def _fetch(self, connection: Connection, study: str) -> None:
        text = connection.call("Study", control.Fetch(hash=study), control.StudyText).text
        write_private(self.home.folder(study) / _STUDY, text if len(text) <= _MOST_STUDY_BYTES // 4 else "")
        stance = control.stance_text(self.stance(study))
        self.home.ledger.note("offered", study=study, stance=stance)
        log.info("Study %s was offered: %s", study[:8], stance)

    def _renew(self, certificate: str) -> None:
        enrolment = self.home.enrolment
        try:
            key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
        except ValueError:
            return
        if public_pem(key) == public_pem(load_key(enrolment.key).public_key()):
            enrolment.model_copy(update={"certificate": certificate}).save(self.home.path)
            log.info("Renewed the certificate")


def _parsed(path: Path, study: str) -> FrozenStudy | None:
    try:
        return _read(path, study)
    except (ClinmmError, ValueError):
        return None


@lru_cache(maxsize=64)
def _read(path: Path, study: str) -> FrozenStudy:
    frozen = FrozenStudy.parse(read_text(path, _MOST_STUDY_BYTES))
    if frozen.hash != study:
        raise ValueError
    return frozen

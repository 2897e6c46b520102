"""The studies that the coordinator offers this site, the site's stance on each, and checking in."""

import re
import shutil
from contextlib import closing, suppress
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from threading import RLock

from cryptography import x509
from pydantic import TypeAdapter, ValidationError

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
from clinmm_client.charges import OLD_COPY, is_own, newer_charges, take_charges, unknown_charges
from clinmm_client.home import POLICY, Home

_STUDY, _STAGES = "study.json", "stages.json"
_STAGES_TYPE = TypeAdapter(dict[control.Hash, control.Stage])
_MOST_STUDY_BYTES = 10_000_000
MOST_UNDECIDED = 50
"""Of the studies that this site has never approved or declined, it keeps this many: the open and newest first."""
VERSION = version("clinmm")
_CLOSED: dict[str | None, control.ApprovalStatus] = {
    "withdrawn": "withdrawn",
    "carried over": "restored",
    "ended": "ended",
}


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
        self._seen_stages: dict[str, control.Stage] | None = None
        self._seen_texts: dict[str, FrozenStudy | None] = {}
        """What `look` found, and the home does not hold."""
        self._active: list[str] = []
        self._whole: set[str] = set()
        """The studies whose stored text has been read, or fetched, by this process."""

    def stages(self) -> dict[str, control.Stage]:
        """Each study that this site was offered, with its stage at the coordinator when last heard of."""
        return self._stored_stages() if (seen := self._seen_stages) is None else seen

    def _stored_stages(self) -> dict[str, control.Stage]:
        """If their file is missing or damaged, the ledger stands in until the next check-in writes it anew."""
        try:
            return _STAGES_TYPE.validate_python(read_json(self.home.path / _STAGES).get("studies"))
        except (ClinmmError, ValidationError):
            return {row["hash"]: "running" for row in self.home.ledger.studies() if row["state"] in OPEN}

    def find(self, name: str) -> str:
        """The hash of a study, by its ID, which is the start of that hash."""
        known = self.stages().keys() | self._decided()
        found = [study for study in known if len(name) >= 4 and study.startswith(name.lower())]
        if len(found) != 1:
            raise ClinmmError(f"{len(found) or 'No'} studies match {name!r}. Give an ID from `clinmm-client studies`.")
        return found[0]

    def study(self, study: str) -> FrozenStudy:
        """The study of this hash. Raises `RefusalError` unless its text really has that hash and names this site."""
        frozen = self._stored(study) or self._seen_texts.get(study)
        own = self.home.signing_key.public_key().public_bytes_raw()
        if frozen is None or frozen.signing_keys.get(self.home.site) != own:
            raise RefusalError(
                Code.ALTERED,
                f"Study {study[:8]} does not match its hash, does not hold this site's key, or is from a later "
                "version of clinmm. Do not approve it; ask the coordinator to submit it again. "
                f"If only {self.home.folder(study) / _STUDY} is damaged, the client fetches it again when it starts.",
            )
        return frozen

    def _stored(self, study: str) -> FrozenStudy | None:
        try:
            return _read(self.home.folder(study) / _STUDY, study) if re.fullmatch("[0-9a-f]{64}", study) else None
        except (ClinmmError, ValueError):
            return None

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
        if state in _CLOSED:
            return _CLOSED[state]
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
        busy: "RLock | None" = None,
    ) -> control.CheckInReply:
        """Tell the coordinator where this site stands, and take in its studies and a renewed certificate.

        `busy` is held during work on patients. Studies are fetched only between such work, since the pace of several
        calls in a row would show when it really ends.
        """
        ledger = self.home.ledger
        self._seen_stages = None
        self.home.keep_accepted()
        known = self.stages()
        was_open = [row["hash"] for row in ledger.studies() if row["state"] in OPEN]
        stances = {study: self.stance(study) for study in self._to_report(known)}
        if not running:  # This may be a copy, whose command must not take the real site out of a study.
            stances = {study: stance for study, stance in stances.items() if stance != "restored"}
        stances |= {study: Code.SITE_FAULT for study in faulty if stances.get(study) == "approved"}
        request = control.CheckIn(
            protocol=PROTOCOL_VERSION, version=VERSION, running=running, stances=stances, charges=self._newer
        )
        news = connection.call("CheckIn", request, control.CheckInReply, timeout)
        if news.certificate:
            self._renew(news.certificate)
        take_charges(ledger, self.home.signing_key, news.charges)
        self._newer = newer_charges(ledger, self.home.signing_key, news)
        self._active = [study for study, stage in news.studies.items() if stage in ACTIVE]
        for study in set(was_open) - set(self._active):
            if study not in news.studies:
                log.warning("Study %s: the coordinator has lost it. What it did not spend is free again.", study[:8])
            ledger.end(study, "", "ended")
        stages = self._kept(known, news.studies)
        listed = stages.keys() & news.studies.keys()
        missing = {study for study in listed - self._whole if not self._stored(study)}
        busy = busy or RLock()
        if missing and busy.acquire(timeout=1):
            try:
                while missing:
                    self._fetch(connection, missing.pop())
            finally:
                busy.release()
        stages = {study: stage for study, stage in stages.items() if study in known or study not in missing}
        self._whole = listed - missing
        if stages != known:
            write_private(self.home.path / _STAGES, json_text({"studies": stages}))
            for study in known.keys() - stages.keys() - self._decided():
                shutil.rmtree(self.home.folder(study), ignore_errors=True)
        ledger.database.checkpoint()
        return news

    def _to_report(self, known: dict[str, control.Stage]) -> list[str]:
        """Return the studies that are open here or, as after its restore, only at the coordinator."""
        return [study for study, stage in known.items() if stage in ACTIVE or study in self._active]

    def look(self) -> str | None:
        """Learn what is on offer, and change nothing here or at the coordinator. Returns what is wrong, if anything."""
        self._seen_stages = None
        try:
            with closing(self.home.enrolment.connect()) as connection:
                news = self.look_through(connection)
            unknown = unknown_charges(self.home.ledger, news.charges)
            return OLD_COPY if any(is_own(charge, self.home.signing_key) for charge in unknown) else None
        except ClinmmError as error:
            return str(error)

    def look_through(self, connection: Connection) -> control.CheckInReply:
        request = control.CheckIn(protocol=PROTOCOL_VERSION, version=VERSION, running=None, stances={})
        news = connection.call("CheckIn", request, control.CheckInReply, 10)
        stages = self._kept(self._stored_stages(), news.studies)
        texts = {study: self._seen_texts.get(study) for study in stages.keys() & news.studies.keys()}
        for study in texts:
            with suppress(ValueError):
                if not texts[study] and not self._stored(study):
                    texts[study] = _parse(_text_of(connection, study), study)
        self._seen_texts = texts
        self._seen_stages = stages
        return news

    def _decided(self) -> set[str]:
        return {row["hash"] for row in self.home.ledger.studies()}

    def _kept(self, known: dict[str, control.Stage], offered: dict[str, control.Stage]) -> dict[str, control.Stage]:
        """Whatever the coordinator lists, a study that this site has decided on stays in sight, and finished."""
        decided = self._decided()
        lost: dict[str, control.Stage] = {study: "stopped" for study, stage in known.items() if stage in ACTIVE}
        finished = {study: stage for study, stage in known.items() if stage == "finished"}
        undecided = sorted((study for study in offered if study not in decided), key=lambda s: offered[s] not in ACTIVE)
        kept = decided | set(undecided[:MOST_UNDECIDED])
        return {study: stage for study, stage in (known | lost | offered | finished).items() if study in kept}

    def refresh(self) -> str | None:
        """Check in once, from a command that decides something. Returns why that failed, if it did."""
        self._seen_stages = None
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
        write_private(self.home.folder(study) / _STUDY, _text_of(connection, study))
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


def _text_of(connection: Connection, study: str) -> str:
    text = connection.call("Study", control.Fetch(hash=study), control.StudyText).text
    return text if len(text) <= _MOST_STUDY_BYTES // 4 else ""


@lru_cache(maxsize=64)
def _read(path: Path, study: str) -> FrozenStudy:
    return _parse(read_text(path, _MOST_STUDY_BYTES), study)


def _parse(text: str, study: str) -> FrozenStudy:
    try:
        frozen = FrozenStudy.parse(text)
    except ClinmmError:
        raise ValueError from None
    if frozen.hash != study:
        raise ValueError
    return frozen

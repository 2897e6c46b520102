"""Submitting a study, which freezes its sites and their keys into it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from pathlib import Path
from sqlite3 import Row

from clinmm.models.network import Network
from clinmm.models.saved import MANIFEST, load_model, model_files, model_from_files
from clinmm.models.self_test import require_self_test
from clinmm.models.start import with_start
from clinmm.planning.plan import plan_of
from clinmm.runtime.codes import Code
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import check_new_folder
from clinmm.study.file import load_study
from clinmm.study.roster import LATEST_DEADLINE, FrozenStudy, Member, freeze
from clinmm.study.schema import Study
from clinmm.study.task import COUNTING_KEYS
from clinmm.transport.control import MOST_MESSAGE_BYTES, stance_text
from clinmm_server.home import Home

Files = Mapping[str, bytes]
"""Those of a saved model."""
_DECLINED = ("withdrawn", stance_text(Code.POLICY), stance_text(Code.BUDGET))


def deadline(text: str) -> datetime:
    """Return the end of a day such as 2030-01-31, or a time on it. Without a zone it is in this machine's."""
    try:
        moment = datetime.fromisoformat(text)
        with suppress(ValueError):
            moment = datetime.combine(date.fromisoformat(text), time(23, 59, 59))
        moment = moment.astimezone(UTC)
    except (ValueError, OverflowError):
        raise ClinmmError(f"--approve-by {text}: write it as 2030-01-31, or as 2030-01-31T17:00.") from None
    if not datetime.now(UTC) < moment < LATEST_DEADLINE:
        raise ClinmmError(f"--approve-by {text}: give a time to come, before the year {LATEST_DEADLINE.year}.")
    return moment


def submit_file(
    home: Home,
    source: str,
    out: Path,
    sites: Sequence[str],
    validators: Sequence[str],
    settings: Sequence[str],
    start: Path | None = None,
    approve_by: datetime | None = None,
) -> FrozenStudy:
    """`source` is a study, or the folder of a saved model to validate with no training."""
    if not any((Path(source) / inner / MANIFEST).is_file() for inner in (".", "model")):
        return submit(home, load_study(source, settings), out, sites, validators, start, approve_by)
    if sites or start or not validators:
        raise ClinmmError(
            f"{source} is a saved model, so it can only be validated. Name the sites with --validate alone."
        )
    keys = [f"task.{key}" for key in COUNTING_KEYS]
    if any(not setting.startswith(("privacy.", "about.", "name=", *keys)) for setting in settings):
        raise ClinmmError(
            f"A saved model's study is fixed. --set can change only its name, about and privacy, and {', '.join(keys)}."
        )
    # A validation is a study of its own, which the training's purpose and ethics reference do not cover.
    study = load_model(Path(source), ["about={}", *settings]).study
    return _offer(home, study, out, (), validators, model_files(Path(source)), {}, approve_by)


def submit(
    home: Home,
    study: Study,
    out: Path,
    sites: Sequence[str] = (),
    validators: Sequence[str] = (),
    start: Path | None = None,
    approve_by: datetime | None = None,
) -> FrozenStudy:
    """With no `sites`, every enrolled site that is not a validator trains."""
    sites = sites or [name for name in _enrolled(home) if name not in validators]
    return _offer(home, study, out, sites, validators, {}, model_files(start) if start else {}, approve_by)


def resubmit(
    home: Home, name: str, without: Collection[str] = (), out: Path | None = None, approve_by: datetime | None = None
) -> FrozenStudy:
    """Offer a study again, as a new one, less the sites that declined it or were revoked, and those in `without`.

    One that still waits is cancelled. Its deadline is kept unless that has passed.
    """
    row = home.study(name)
    old = FrozenStudy.parse(row["frozen"])
    if row["stage"] in ("running", "finished"):
        raise ClinmmError(f"Study {old.hash[:8]} is {row['stage']}. For another run, use `clinmm-server submit`.")
    stances = home.database.pairs("SELECT site, stance FROM members WHERE study = ?", old.hash)
    raise_problems(
        [f"--without {site}: the study's sites are {', '.join(stances)}." for site in {*without} - {*stances}]
    )
    kept = {site for site in _enrolled(home) if stances.get(site, "withdrawn") not in _DECLINED} - {*without}
    if row["stage"] == "waiting" and kept == stances.keys() and not approve_by:
        raise ClinmmError(
            f"No site has declined study {old.hash[:8]}. Name those to leave out with --without, or wait for them."
        )
    sites, validators = ([site for site in named if site in kept] for named in (old.sites, old.validators))
    if not (validators if old.model_hash else sites):
        raise ClinmmError(f"No site is left for study {old.hash[:8]}. Submit it to others with `clinmm-server submit`.")
    saved = stored_files(home, old.hash) if old.model_hash else {}
    start = stored_files(home, start_of(old.hash))
    approve_by = approve_by or (None if old.is_overdue else old.approve_by)
    out = out or Path(row["out"])
    return _offer(home, old.study.as_saved(), out, sites, validators, saved, start, approve_by, replaces=old.hash)


def _enrolled(home: Home) -> dict[str, Row]:
    return {row["name"]: row for row in home.database.rows("SELECT * FROM sites WHERE NOT revoked")}


def _offer(
    home: Home,
    study: Study,
    out: Path,
    sites: Sequence[str],
    validators: Sequence[str],
    saved: Files,
    start: Files,
    approve_by: datetime | None,
    replaces: str = "",
) -> FrozenStudy:
    enrolled = _enrolled(home)
    named, known = [*sites, *validators], ", ".join(sorted(enrolled)) or "none"
    raise_problems(
        [f"{name} is not enrolled. Invite it, or choose among: {known}." for name in named if name not in enrolled]
        + [f"{name} is named twice. A site either trains or validates." for name in set(named) if named.count(name) > 1]
    )
    roster = [
        Member(name=name, origin=row["origin"], signing_key=row["signing_key"], trains=name in sites)
        for name, row in enrolled.items()
        if name in named
    ]
    if not saved:
        study = with_start(study, model_from_files(start) if start else None, named)
    frozen = freeze(study, roster, model_from_files(saved).hash if saved else None, approve_by)
    plan_of(frozen)
    require_self_test(study)
    if 4 * sum(Network(study).scored_sizes) > MOST_MESSAGE_BYTES // 2:
        raise ClinmmError(f"The model is over the limit of {MOST_MESSAGE_BYTES // 8:,} weights. Use fewer features.")
    out = out.resolve()
    check_new_folder(out)
    with home.database.transaction():
        cancel = "UPDATE studies SET stage = 'cancelled', note = ? WHERE hash = ? AND stage = 'waiting'"
        home.database.change(cancel, f"offered again as {frozen.hash[:8]}", replaces)
        if home.database.row("SELECT 1 FROM studies WHERE out = ? AND stage IN ('waiting', 'running')", str(out)):
            raise ClinmmError(f"{out} is where another study will be written. Choose another --out.")
        cost = (study.privacy.epsilon, study.privacy.delta) if study.privacy.enabled else (None, None)
        columns = (frozen.hash, study.name, frozen.text, str(out), *cost)
        insert = "INSERT INTO studies (hash, name, frozen, out, epsilon, delta) VALUES (?, ?, ?, ?, ?, ?)"
        home.database.change(insert, *columns)
        for member in roster:
            insert = "INSERT INTO members (study, site, signing_key) VALUES (?, ?, ?)"
            home.database.change(insert, frozen.hash, member.name, member.signing_key)
        store_files(home, frozen.hash, saved)
        store_files(home, start_of(frozen.hash), start)
    return frozen


def store_files(home: Home, key: str, files: Files) -> None:
    """Keep files in the database. The sites of a study that has ended may fetch those under its hash."""
    for name, content in files.items():
        home.database.change("REPLACE INTO model_files VALUES (?, ?, ?)", key, name, content)


def stored_files(home: Home, key: str) -> Files:
    return home.database.pairs("SELECT name, content FROM model_files WHERE study = ?", key)


def start_of(study: str) -> str:
    """The key of a study's starting model, among the stored ones."""
    return f"start of {study}"


def report_of(study: str) -> str:
    """Return the key of a study's report, among the stored files. It outlasts the run's folder."""
    return f"report of {study}"

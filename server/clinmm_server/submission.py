"""Submitting a study, which freezes its sites and their keys into it."""

from collections.abc import Sequence
from pathlib import Path

from clinmm.models.network import Network
from clinmm.models.saved import MANIFEST, load_model, model_files
from clinmm.models.self_test import require_self_test
from clinmm.models.start import with_start
from clinmm.planning.plan import plan_of
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import check_new_folder
from clinmm.study.file import load_study
from clinmm.study.roster import FrozenStudy, Member, freeze
from clinmm.study.schema import Study
from clinmm.study.task import COUNTING_KEYS
from clinmm.transport.control import MOST_MESSAGE_BYTES
from clinmm_server.home import Home


def submit_file(
    home: Home,
    source: str,
    out: Path,
    sites: Sequence[str],
    validators: Sequence[str],
    settings: Sequence[str],
    start: Path | None = None,
) -> FrozenStudy:
    """`source` is a study, or the folder of a saved model to validate with no training."""
    if not any((Path(source) / inner / MANIFEST).is_file() for inner in (".", "model")):
        return submit(home, load_study(source, settings), out, sites, validators, start=start)
    if sites or start or not validators:
        raise ClinmmError(
            f"{source} is a saved model, so it can only be validated. Name the sites with --validate alone."
        )
    keys = [f"task.{key}" for key in COUNTING_KEYS]
    if any(not setting.startswith(("privacy.", "name=", *keys)) for setting in settings):
        raise ClinmmError(
            f"A saved model's study is fixed. --set can change only its name and its privacy, and {', '.join(keys)}."
        )
    return submit(home, load_model(Path(source), settings).study, out, (), validators, saved=Path(source))


def submit(
    home: Home,
    study: Study,
    out: Path,
    sites: Sequence[str] = (),
    validators: Sequence[str] = (),
    saved: Path | None = None,
    start: Path | None = None,
) -> FrozenStudy:
    """With no `sites`, every enrolled site that is not a validator trains."""
    enrolled = {row["name"]: row for row in home.database.rows("SELECT * FROM sites WHERE NOT revoked")}
    if not sites and not saved:
        sites = [name for name in enrolled if name not in validators]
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
        study = with_start(study, load_model(start) if start else None, named)
    frozen = freeze(study, roster, load_model(saved).hash if saved else None)
    plan_of(frozen)
    require_self_test(study)
    if 4 * len(Network(study).weights()) > MOST_MESSAGE_BYTES // 2:
        raise ClinmmError(f"The model is over the limit of {MOST_MESSAGE_BYTES // 8:,} weights. Use fewer features.")
    out = out.resolve()
    check_new_folder(out)
    with home.database.transaction():
        if home.database.row("SELECT 1 FROM studies WHERE out = ? AND stage IN ('waiting', 'running')", str(out)):
            raise ClinmmError(f"{out} is where another study will be written. Choose another --out.")
        cost = (study.privacy.epsilon, study.privacy.delta) if study.privacy.enabled else (None, None)
        columns = (frozen.hash, study.name, frozen.text, str(out), *cost)
        insert = "INSERT INTO studies (hash, name, frozen, out, epsilon, delta) VALUES (?, ?, ?, ?, ?, ?)"
        home.database.change(insert, *columns)
        for member in roster:
            insert = "INSERT INTO members (study, site, signing_key) VALUES (?, ?, ?)"
            home.database.change(insert, frozen.hash, member.name, member.signing_key)
        for key, folder in ((frozen.hash, saved), (start_of(frozen.hash), start)):
            for name, content in model_files(folder).items() if folder else ():
                home.database.change("INSERT INTO model_files VALUES (?, ?, ?)", key, name, content)
    return frozen


def start_of(study: str) -> str:
    """The key of a study's starting model, among the stored ones."""
    return f"start of {study}"

"""The rules that a site enforces whatever the coordinator sends, and its list of patients who have opted out."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pydantic import Field, ValidationError

from clinmm.data.ids import hashed_id
from clinmm.planning.trainings import colluders_of, trainings_of, usual_colluders
from clinmm.privacy.lifetime import Budget
from clinmm.runtime.errors import ClinmmError, raise_problems
from clinmm.runtime.files import read_text
from clinmm.study.encoders import ENCODERS
from clinmm.study.model import AnyModelName, Model, ModelName
from clinmm.study.roster import FrozenStudy
from clinmm.study.table import Table
from clinmm.study.toml import explain_problems, read_toml

OPT_OUT_TEMPLATE = """\
# Patients who have opted out: one id on each line, as in the export that was imported.
# A change takes effect from the next request on. It cannot take back what has already left.
"""
MOST_OPT_OUT_BYTES = 200_000_000
_FIRST_LINE = "# What this site allows. It is enforced at every request, whatever the coordinator sends."
_LAST_KEY = "allow_drafted"
"""Every version's template begins and ends with these, which shows when one has been cut short."""


class Policy(Table):
    lifetime_epsilon: float = Field(10.0, ge=0, description="The most that all studies together may cost.")
    lifetime_delta: float = Field(1e-4, ge=0, le=0.1, description="The same, for delta.")
    patient_accounts: bool = Field(
        False,
        description="Give each patient a lifetime budget. It declares that an id names one person in every export.",
    )
    require_dp: bool = Field(True, description="Refuse studies without differential privacy. They have no budget.")
    min_sites: int = Field(2, ge=1, description="The least number of sites in a sum. 1 allows unmasked updates.")
    min_sites_without_dp: int = Field(3, ge=1, description="The same, for a study without differential privacy.")
    allowed_models: list[ModelName] = Field(list(ENCODERS), description="The built-in models for a study to use.")
    allowed_own_encoders: list[AnyModelName] = Field(
        [], description="Encoders from packages that this site has installed. Their code runs here, on patients' data."
    )
    allow_shared_noise: bool = Field(False, description="Rely on other sites to add their part of the noise.")
    min_colluders: int | None = Field(
        None, ge=1, description="Shared noise must allow for so many colluding sites: by default a third of the others."
    )
    allow_drafted: bool = Field(
        False, description="Allow features drafted from patients' data, and not declared public."
    )

    @property
    def lifetime(self) -> Budget:
        return Budget(self.lifetime_epsilon, self.lifetime_delta)

    def objections(self, frozen: FrozenStudy, site: str) -> list[str]:
        """Each way in which the study breaks this policy, but for its cost, which the ledger checks."""
        study, found = frozen.study, []
        if self.require_dp and not study.privacy.enabled:
            found.append("It has no differential privacy (require_dp).")
        if study.drafted == "from-data" and not self.allow_drafted:
            found.append(
                "Its ranges and categories were drafted from patients' data (allow_drafted). "
                'Its author must check them, and then set drafted = "declared-public".'
            )
        for model in filter(None, [study.model, *(each.model for each in study.comparators.values())]):
            found += self.objections_to_model(model)
        joined = [training for training in trainings_of(study, frozen.sites) if site in training.sites]
        key = (
            "min_sites"
            if study.privacy.enabled or self.min_sites > self.min_sites_without_dp
            else "min_sites_without_dp"
        )
        least = min((training.threshold if training.masked else 1 for training in joined), default=None)
        if least is not None and least < getattr(self, key):
            cause = "would send updates unmasked" if least == 1 else f"allows sums of {least} sites"
            found.append(f"It {cause} ({key}). It needs more sites, or a higher aggregation.min_sites.")
        if any(training.noise_sharers > 1 for training in joined):
            if not self.allow_shared_noise:
                found.append("It relies on other sites for part of the noise (allow_shared_noise).")
            wanted = self.min_colluders or usual_colluders(len(frozen.sites))
            if colluders_of(study, len(frozen.sites)) < wanted:
                found.append(
                    "Its shared noise allows for too few colluding sites (min_colluders). "
                    f"It needs aggregation.colluders = {wanted}."
                )
        return found

    def objections_to_model(self, model: Model) -> list[str]:
        if model.name in (self.allowed_own_encoders if model.package else self.allowed_models):
            return []
        if model.package:
            return [f"It runs the encoder {model.name}, which is code from {model.package} (allowed_own_encoders)."]
        return [f'It uses the model {model.name} (allowed_models). To allow it, add "{model.name}" to that list.']


def policy_template() -> str:
    from clinmm.runtime.toml_writer import toml_comment, toml_line

    lines = [_FIRST_LINE]
    for key, value in Policy().model_dump().items():
        setting = f"# {key} = ..." if value is None else toml_line(key, value)
        lines += ["", toml_comment(str(Policy.model_fields[key].description)), setting]
    return "\n".join(lines) + "\n"


def read_policy(path: Path) -> Policy:
    text = read_text(path, 100_000)
    if not (settings := read_toml(text, path)):
        raise ClinmmError(
            f"{path} is empty, or has only comments, so this site will release nothing. Restore it from a backup, with "
            "`clinmm-client restore FILE`. If you want the defaults, state one of them, as in require_dp = true."
        )
    if text.startswith(_FIRST_LINE) and _LAST_KEY not in text:
        raise ClinmmError(
            f"{path} ends before its last key, so this site will release nothing. Restore it from a backup, with "
            f"`clinmm-client restore FILE`. If you removed the rest yourself, add the line {_LAST_KEY} = false."
        )
    try:
        return Policy.model_validate(settings)
    except ValidationError as error:
        raise_problems(explain_problems(error, str(path), Policy))
        raise


def read_opt_outs(path: Path, text_ids: Iterable[tuple[int, str]] = ()) -> frozenset[int]:
    """The `subject_id` of each patient on the list. `text_ids` pairs those of the site with the ids they stand for.

    A line that is not understood stops the site, since guessing could put a patient back in. For the same reason a
    line means every patient whose id differs from it only in letter case or leading zeros. Whether it is understood
    does not depend on whether its patient is at the site.
    """
    known: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for subject, text in text_ids:
        known[_loosely(text)][subject] = text
    patients, problems = set[int](), []
    for number, line in enumerate(_text(path, MOST_OPT_OUT_BYTES).split("\n"), 1):
        quoted = re.fullmatch(r'\s*"([^"]+)"[\s,;]*(#.*)?', line)
        text = quoted[1] if quoted else re.split(r"(?:^|\s)#", line)[0].strip(' \t\u00a0",;')
        patients.update(known.get(_loosely(text), ()))
        if match := re.fullmatch(r"(-?[0-9]{1,19})(\.0{1,2})?", text):
            alike = known.get(_loosely(match[1]), {})
            patients.update(alike, [] if match[1] in alike.values() and match[1][0] == "0" else [int(match[1])])
        elif not text or text.lower() == "subject_id":
            continue
        elif known and (quoted or re.fullmatch(r"(?![\d.]+(e[+-]\d+)?$)'?[\w./:-]+", text, re.IGNORECASE)):
            patients.add(hashed_id(text))  # If not in this export, then perhaps in the next.
        else:
            kind, hint = ("patient's id", ', and in "quotes" if it is unusual') if known else ("whole number", "")
            problems.append(f"{path}, line {number}: not one {kind}. Give one id on each line, in full{hint}.")
    raise_problems(problems)
    return frozenset(patients)


def _loosely(text: str) -> str:
    """What is left of an id after a spreadsheet or a typist has had it."""
    text = unicodedata.normalize("NFKC", text).casefold().removeprefix("'")
    return text.lstrip("0") or text[:1]


def _text(path: Path, most_bytes: int) -> str:
    if not (text := read_text(path, most_bytes)).strip():
        raise ClinmmError(f"{path} is empty, as a failed export leaves it. If it is meant to be, write a # line in it.")
    return text

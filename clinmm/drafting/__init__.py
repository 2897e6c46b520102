"""Drafting a study from sites' data. What it takes from them is not private, and the study says so."""

from pathlib import Path
from typing import Any

import tomli_w

from clinmm.data.codes import Patterns, matches
from clinmm.data.store import find_sites
from clinmm.drafting.features import MOST_FLAGS, MOST_NUMBERS, NOT_FEATURES, Candidate, choose_features
from clinmm.drafting.sample import Sample, take_sample
from clinmm.drafting.task import choose_task, with_window
from clinmm.errors import ClinmmError
from clinmm.study.file import commented_tables, load_study, parse_study
from clinmm.study.task import Task

_TOP = """\
# Drafted from patients' data, which its ranges and categories reveal something of. No epsilon covers them.
# Real sites refuse it until you have checked that all of them may be public, or put public ones in their place,
# and then set drafted = "declared-public".
"""
_FEATURES = """
# Remove any feature that would not be known at the time of the prediction.
[features]
"""


def draft_study(
    sites: Path, name: str, built_in: str | None = None, labels: str | None = None
) -> tuple[str, list[str]]:
    """The study's text, and what its author should be told. With `built_in`, the task is that study's."""
    folders = find_sites(sites)
    task = load_study(built_in).task.model_dump(exclude_defaults=True) if built_in else choose_task(folders, labels)
    if "visits" in task:
        raise ClinmmError(
            f"{built_in} is not drafted from data, since its codes must be public. Leave out --from, and edit the file."
        )
    if "trajectory" in task:
        raise ClinmmError(f"A trajectory cannot be drafted from data. Edit the file from `clinmm new {built_in}`.")
    sample = take_sample(folders, Task(**task))
    if sample.stays.is_empty():
        raise ClinmmError(f"{sites}: no stay has a known outcome for {task}. Start from `clinmm new` without --from.")
    task = with_window(task, sample)
    candidates = choose_features(sample, Task(**task))
    used = [candidate for candidate in candidates if not candidate.left_out]
    reasons = [f"Left out {each.family}: {each.left_out}." for each in candidates if each.left_out]
    if not used:
        raise ClinmmError(
            "\n".join(
                [f"{sites}: nothing that is known at the prediction time can be a feature. Import more.", *reasons]
            )
        )
    given: dict[str, Any] = {"task": task, "privacy": {"epsilon": 8.0, "delta": 1e-5}}
    is_series = any(candidate.keys["modality"] in ("vitals", "labs") for candidate in used)
    given["model"] = {"name": "kstamm", "steps": 6} if is_series else {"name": "logistic", "steps": 1}
    top = _TOP + tomli_w.dumps({"name": name[:100] or "study", "drafted": "from-data"})
    features = _FEATURES + "".join(map(_line, candidates))
    study = parse_study(top + tomli_w.dumps(given) + features, str(sites))
    target = task.get("labels") or f"{task.get('outcome') or built_in}, {task['observe']} after {task['index']},"
    remarks = [
        f"Drafted a study of {target} with {len(used):,} features, from {len(sample.stays):,} patients' data.",
        *(
            [f"Check that the classes go from best to worst: {', '.join(task['classes'])}."]
            if "classes" in task
            else []
        ),
        *reasons,
        *(f"Check {each.family}: {each.doubt}." for each in used if each.doubt),
        *_unlisted(sample, candidates),
        "Its ranges and categories are not private. Real sites refuse it until you declare them public in the file.",
    ]
    return top + commented_tables(study, given) + features, list(dict.fromkeys(remarks))


def _unlisted(sample: Sample, candidates: list[Candidate]) -> list[str]:
    listed = Patterns((code, code) for candidate in candidates for code in candidate.keys["codes"])
    parents = dict(sample.codes.drop_nulls("parent_codes").select("code", "parent_codes").iter_rows())
    codes = sample.facts.filter(~matches(NOT_FEATURES))["code"].unique()
    count = sum(not any(map(listed.find, [code, *parents.get(code, ())])) for code in codes)
    why = f"rare, constant, at one site only, or past the commonest {MOST_NUMBERS} numbers and {MOST_FLAGS} codes"
    return [f"Other columns and codes, not in the file: {count:,}. They are {why}."] if count else []


def _line(candidate: Candidate) -> str:
    keys = ", ".join(f"{key} = {_toml(value)}" for key, value in candidate.keys.items())
    line = f"{candidate.name} = {{ {keys} }}"
    note = f"Left out: {candidate.left_out}" if candidate.left_out else candidate.doubt or candidate.description
    comment = "  # " + "".join(c if c.isprintable() else " " for c in note)[:100] if note else ""
    return f"{'# ' * bool(candidate.left_out)}{line}{comment}\n"


def _toml(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()

"""Drafting a study from sites' data. What it takes from them is not private, and the study says so."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import meds
import polars as pl

from clinmm.data.stay_cap import fitting_cap
from clinmm.data.store import find_sites
from clinmm.drafting.candidate import Candidate
from clinmm.drafting.features import MOST_FLAGS, MOST_NUMBERS, choose_features
from clinmm.drafting.sample import take_sample
from clinmm.drafting.task import check_follow_up, choose_task, with_window
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.toml_writer import toml_comment, toml_line, toml_text
from clinmm.study.features import built_in_dictionary
from clinmm.study.file import commented_tables, load_study, parse_study
from clinmm.study.schema import Privacy
from clinmm.study.words import listed

_TOP = """\
# Drafted from patients' data, which its ranges and categories reveal something of. No epsilon covers them.
# Real sites refuse it until you have checked that all of them may be public, or put public ones in their place,
# and then set drafted = "declared-public".
"""
_FEATURES = """
# Remove any feature that would not be known at the time of the prediction.
[features]
"""
_SHOWN = 30


def draft_study(
    sites: Path,
    name: str,
    built_in: str | None = None,
    labels: str | None = None,
    classes: Sequence[str] = (),
    follow_up: Mapping[str, str] | None = None,
) -> tuple[str, list[str]]:
    """Return the text of a drafted study, and remarks for its author. With `built_in`, the task is that study's.

    `classes` go from best to worst, and `follow_up` may hold the task's `data_until` and `followed_until`.
    """
    folders = find_sites(sites)
    task = _task_of(built_in) if built_in else {}
    task = (task or choose_task(folders, labels, classes)) | dict(follow_up or {})
    if classes and "classes" not in task:
        raise ClinmmError(f"{sites}: the outcome has no classes to put in order. Leave out --class.")
    asked = parse_study(toml_text({"name": "draft", "task": task}), "The drafted task").task
    check_follow_up(asked, folders, built_in)
    sample = take_sample(folders, asked)
    if sample.stays.is_empty():
        raise ClinmmError(f"{sites}: no stay has a known outcome for {task}. Start from `clinmm new` without --from.")
    task = with_window(task, sample) | {"max_stays": fitting_cap(sample.labels)}
    candidates, passed_over = choose_features(sample, asked.model_copy(update={"observe": task["observe"]}))
    used = [candidate for candidate in candidates if not candidate.left_out]
    reasons = [f"Left out {each.source}: {each.left_out}." for each in candidates if each.left_out]
    if passed_over:
        why = f"rare, constant, at one site only, or past the commonest {MOST_NUMBERS} numbers and {MOST_FLAGS} codes"
        reasons.append(f"Left out {len(passed_over):,} other codes, which are {why}: {listed(passed_over, _SHOWN)}.")
    if not used:
        raise ClinmmError(
            "\n".join(
                [f"{sites}: nothing that is known at the prediction time can be a feature. Import more.", *reasons]
            )
        )
    given: dict[str, Any] = {"task": task, "privacy": Privacy().model_dump(include={"epsilon", "delta"})}
    is_series = any(keys["modality"] in ("vitals", "labs") for each in used for keys in each.features.values())
    given["model"] = {"name": "kstamm", "steps": 6} if is_series else {"name": "logistic", "steps": 1}
    if asked.kind == "none":
        given["model"] = {"name": "none", "steps": 1}
    top = _TOP + toml_text({"name": name[:100] or "study", "drafted": "from-data"})
    features = _FEATURES + "".join(_feature_lines(candidates, sample.codes, by_description=not asked.labels))
    study = parse_study(top + toml_text(given) + features, str(sites))
    target = task.get("labels") or f"{task.get('outcome') or built_in}, {task['observe']} after {task['index']},"
    target = target if study.has_model else "the patients alone, since there is no outcome to predict,"
    count = sum(not feature.reference for feature in study.features.values())
    remarks = [f"Drafted a study of {target} with {count:,} features, from {len(sample.stays):,} patients' data."]
    if order := task.get("classes"):
        remarks.append(f"From best to worst, the classes are {', '.join(order)}. The risk is that of {order[-1]}.")
    if task.get("kind") == "survival":
        remarks.append(f"The risk is that at {task['horizon']} of follow-up. Set task.horizon to the time you need.")
    remarks += [
        *reasons,
        *(f"Check {each.source}: {each.warning}." for each in used if each.warning),
        "Its ranges and categories are not private. Real sites refuse it until you declare them public in the file.",
    ]
    return top + commented_tables(study, given) + features, remarks


def _task_of(built_in: str) -> dict[str, Any]:
    task = load_study(built_in).task
    if why := task.why_not_drafted:
        raise ClinmmError(f"{built_in} is not drafted from data, since {why}. Leave out --from, and edit the file.")
    return task.model_dump(exclude_defaults=True)


def _feature_lines(candidates: Sequence[Candidate], codes: pl.DataFrame, *, by_description: bool) -> Iterator[str]:
    """Yield a line of TOML for each feature. One that is left out is a comment, which the author can restore."""
    descriptions = dict(codes.drop_nulls("description").select("code", "description").iter_rows())
    built_in, taken = built_in_dictionary("icu"), set[str]()
    for each in candidates:
        if each.left_out:
            yield toml_comment(f"Left out {each.source}: {each.left_out}."[:200]) + "\n"
        for text, keys in each.features.items():
            code = keys["codes"][0]
            described = "" if keys == built_in.get(text) else descriptions.get(code, "")
            title = text.replace(code, described, 1) if by_description and described else text
            title = "age" if code == meds.birth_code else title
            note = each.warning or ("" if described.lower() == code else described)
            line = toml_line(_unique_name(title, taken), keys) + (f"  {toml_comment(note[:200])}" if note else "")
            yield f"{'# ' * bool(each.left_out)}{line}\n"


def _unique_name(text: str, taken: set[str]) -> str:
    text = text.replace("<", " under ").replace(">", " over ")
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    name = stem = "_".join(re.findall("[a-z0-9]+", plain))[:50].rstrip("_") or "feature"
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name

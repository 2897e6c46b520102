"""The lines of a drafted study's [features] table."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import meds
import polars as pl

from clinmm.data.mapping.file import quoted
from clinmm.drafting.candidate import Candidate
from clinmm.study.features import built_in_dictionary


def feature_lines(candidates: Sequence[Candidate], codes: pl.DataFrame, *, by_description: bool) -> Iterator[str]:
    """Yield a line of TOML for each feature. One that is left out is a comment, which the author can restore."""
    descriptions = dict(codes.drop_nulls("description").select("code", "description").iter_rows())
    built_in, taken = built_in_dictionary("icu"), set[str]()
    for each in candidates:
        if each.left_out:
            yield _comment(f"Left out {each.source}: {each.left_out}.") + "\n"
        for text, keys in each.features.items():
            code = keys["codes"][0]
            described = "" if keys == built_in.get(text) else descriptions.get(code, "")
            title = text.replace(code, described, 1) if by_description and described else text
            title = "age" if code == meds.birth_code else title
            pairs = ", ".join(f"{key} = {quoted(value)}" for key, value in keys.items())
            note = each.warning or ("" if described.lower() == code else described)
            line = f"{_unique_name(title, taken)} = {{ {pairs} }}  {_comment(note) if note else ''}".rstrip()
            yield f"{'# ' * bool(each.left_out)}{line}\n"


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in text)[:200]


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

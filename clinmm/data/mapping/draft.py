"""Adding suggestions to a site's mapping.toml, and accepting them. Nothing that a person wrote is changed."""

import re
import shutil
from collections import defaultdict
from pathlib import Path

from clinmm.data.mapping.file import (
    PENDING,
    PENDING_START,
    MappingFile,
    Rule,
    entry_line,
    parse_mapping,
    read_mapping,
)
from clinmm.data.mapping.mapper import Mapper
from clinmm.data.mapping.suggest import Suggestion, evidence
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import FORMAT, new_file
from clinmm.runtime.toml_writer import toml_comment, toml_value

_HEADER = f"""\
# This site's own codes and units, taken to those of a study. It stays at the site, and serves every study.
#
#   "LOCAL CODE" = "feature"                                   or a study's code, such as "ICU_ADMISSION"
#   "LOCAL CODE" = {{ to = "feature", default_unit = "mg/dL" }}  for values recorded with no unit
#   "LOCAL CODE" = {{ unit = "mmol/L" }}                         where the recorded unit is wrong
#   "LOCAL CODE" = {{ to = "ignore", if_below = 3 }}             to leave some values out
#
# A line that begins with {PENDING.strip()} is only a suggestion, and has no effect. Check its code and its unit.
# Remove the {PENDING.strip()} to accept it, or delete the line. A check with --accept accepts all that are left.
format = {FORMAT}
"""
_IN_A_LINE = 6


def add_draft(mapper: Mapper, suggested: list[Suggestion]) -> int:
    """Add the suggestions that mapping.toml does not yet mention, as comments. Returns how many were new."""
    mapping = read_mapping(mapper.router.mapping.path.parent)
    by_parent = defaultdict(list)
    for usage in mapper.usage:
        if usage.route.by == "parent" and usage.route.number and not mapping.lists(usage.route.code):
            by_parent[usage.route.number, usage.route.code].append(usage)
    new = [each for each in suggested if not mapping.was_offered(each.code)]
    study, lines = toml_value(mapper.router.study.name), []
    if new:
        lines.append(f"\n# Suggested for the study {study}:")
        lines += [f"{PENDING}{entry_line(each.code, each.rule)}  {toml_comment(each.evidence)}" for each in new]
        lines.append("\n# Keep these lines, so that a deleted suggestion does not come back:")
        codes = [toml_value(each.code) for each in new]
        lines += [f"#   {' '.join(codes[at : at + _IN_A_LINE])}" for at in range(0, len(codes), _IN_A_LINE)]
    if by_parent:
        lines.append(f"\n# Already read by the study {study}, through the standard code that the source gives:")
    for (name, code), group in sorted(by_parent.items(), key=lambda item: item[0]):
        note = toml_comment(f"{group[0].route.to}; {evidence(mapper, group)}")
        lines.append(f"# {entry_line(code, Rule(to=[name]))}  {note}")
    if lines:
        block, text = "\n".join(lines) + "\n", mapping.text or _HEADER
        # Below a [heading], an accepted line would belong to that heading's code.
        has_heading = re.search(r"^\s*\[", text, re.MULTILINE)
        _save(mapping, f"{block.lstrip()}\n{text}" if has_heading else text.removesuffix("\n") + "\n" + block)
    return len(new)


def accept_pending(site: Path) -> int:
    """Accept the suggestions in a site's file, but for codes that have an entry. Returns how many."""
    mapping = read_mapping(site)
    lines, taken, accepted = mapping.text.split("\n"), set(mapping.entries), 0
    for number, line in enumerate(lines):
        if (entry := re.sub(f"^{PENDING_START}", "", line)) != line:
            try:
                codes = set(parse_mapping(entry, mapping.path).entries)
            except ClinmmError:
                parse_mapping("\n" * number + entry, mapping.path)  # The same mistake, with its line's number.
                raise
            if codes and not codes & taken:
                lines[number], accepted = entry, accepted + 1
                taken |= codes
    if accepted:
        _save(mapping, "\n".join(lines))
    return accepted


def _save(mapping: MappingFile, text: str) -> None:
    parse_mapping(text, mapping.path)
    if read_mapping(mapping.path.parent).text != mapping.text:
        raise ClinmmError(f"{mapping.path}: changed while clinmm was adding to it. Run the command again.")
    before = mapping.path.read_bytes() if mapping.path.exists() else None
    with new_file(mapping.path, overwrite=True) as draft:
        draft.write_text(text, encoding="utf-8", newline="\r\n" if before and b"\r\n" in before else "\n")
        if before is not None:
            shutil.copymode(mapping.path, draft)

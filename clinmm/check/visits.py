"""The kinds of visit, unit and discharge that an import did not know, and that the site has not yet mapped."""

from collections import Counter
from collections.abc import Iterator

from clinmm.data.codes import DISCHARGED_TO, UNIT, VISIT, end_code
from clinmm.data.mapping.file import IGNORE, NAME, Rule, entry_line
from clinmm.data.mapping.findings import Finding
from clinmm.data.mapping.mapper import Mapper
from clinmm.study.meds_names import DEATH
from clinmm.study.words import listed


def unknown_kinds(mapper: Mapper) -> Iterator[Finding]:
    """Yield a finding for each family of unknown kinds, with the mapping's lines for its commonest."""
    router, task = mapper.router, mapper.router.study.task
    counts = {each.route.code: each.events for each in mapper.usage}
    undecided = {code: sum(each.events for each in group) for code, group in mapper.unmapped().items()}
    kinds = [
        (VISIT, "Visits of a kind that clinmm does not know, which count as no admission", "stays in hospital"),
        (UNIT, "Stays in a unit that clinmm does not know, which count as no ICU stay", "intensive care"),
        (DISCHARGED_TO, "Discharges of a kind that clinmm does not know, which count as no death", "deaths"),
    ]
    targets = {
        VISIT: ["HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"],
        UNIT: ["ICU_ADMISSION", "ICU_DISCHARGE"],
        DISCHARGED_TO: [DEATH],
    }
    for family, what, meaning in kinds:
        has_end = len(targets[family]) > 1
        found = Counter(
            {
                code: count
                for code, count in undecided.items()
                if code.startswith(f"{family}//") and (end_code(code) in counts or not has_end)
            }
        )
        if found and (family == VISIT or any(map(router.reads, targets[family]))):
            commonest = found.most_common(1)[0][0]
            pairs = zip((commonest, end_code(commonest)), targets[family], strict=False)
            yield Finding(
                "unknown visits",
                f"{what}: {found.total():,}. They are {listed(_counted(mapper, found))}.",
                f'Map any that are {meaning} in {NAME}, and the others to "{IGNORE}". Only if the first is, add:',
                "\n".join(entry_line(code, Rule(to=[target])) for code, target in pairs),
            )
    if task.ends_at_discharge:
        yield from _unended(mapper, undecided)


def _counted(mapper: Mapper, found: Counter[str]) -> Iterator[str]:
    for code, count in found.most_common():
        name = mapper.name_of(code)
        yield f"{code} ({name}{': ' * bool(name)}{count:,})"


def _unended(mapper: Mapper, undecided: dict[str, int]) -> Iterator[Finding]:
    """Yield an error if a visit's start is mapped and its end is not: the stay would take a later one's outcome."""
    task = mapper.router.study.task
    start = task.discharge.replace("_DISCHARGE", "_ADMISSION")
    mapped = {each.route.code for each in mapper.usage if each.route.by == "mapping" and each.route.to == start}
    if ends := sorted(end for code in mapped if (end := end_code(code)) in undecided):
        text = f"{NAME} maps the start of some visits to {start}, but not their end."
        lines = "\n".join(entry_line(code, Rule(to=[task.discharge])) for code in ends)
        yield Finding("unknown visits", text, "Add:", lines, is_error=True)

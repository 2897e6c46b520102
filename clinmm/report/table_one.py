"""The report's Table 1."""

import math
from collections.abc import Callable, Iterator, Mapping

from clinmm.evaluation.table_one import FIGURE_COLUMNS, QUANTILES, Description, FeatureRow, every_figure
from clinmm.report.page import Block, Section, Table, Text
from clinmm.statistics.distributions import Figure
from clinmm.study.task import TaskConfig
from clinmm.study.words import counted, unit_in_words

TITLE = "Characteristics of the patients"
SITES_IN_A_TABLE = 4
NOTABLE = 0.2
"""A site is stressed where the interval of its standardised difference lies wholly beyond this."""
SWAMPED, CLAMPED = "†", "‡"
_INDENT = "\u2003"
_Cell = Callable[[Description], str]
_Line = tuple[str, FeatureRow, _Cell, bool]
"""A row's title, its feature, what to show of each group, and whether that is the feature's main figure."""


def table_one_sections(table: Mapping[str, FeatureRow], features: int, task: TaskConfig) -> list[Section]:
    """Return the section, if there is a table, for a study with so many features in all."""
    if not table:
        return []
    first = next(iter(table.values()))
    is_noised = bool(first.overall.patients_noise)
    rare = [name for name, row in table.items() if row.is_number and row.overall.missing and not row.overall.mean]
    lines = list(_lines({name: row for name, row in table.items() if name not in rare}))
    last = list(first.outcomes)[-1:]
    header = ["", _heading("All", first.overall), "95% interval"]
    header += [_heading(title[:1].upper() + title[1:], group) for title, group in first.outcomes.items()]
    header += ["Standardised difference"] * bool(last)
    rows = [
        [
            title,
            cell(row.overall),
            _interval(row) * is_main,
            *map(cell, row.outcomes.values()),
            *(_difference(row.outcomes[outcome].difference) * is_main for outcome in last),
        ]
        for title, row, cell, is_main in lines
    ]
    caption = (
        f"Characteristics of the patients{', overall and by outcome' * bool(last)}. Values are n (%) unless stated. "
        "The interval is that of the overall mean or percentage."
    ) + "".join(f" The standardised difference is that of the last group, {title}, from all others." for title in last)
    blocks: list[Block] = [Table("table-one", caption, header, rows, style="dense" + " unbroken" * (len(header) < 7))]
    notes = _notes(table, features, task, is_noised=is_noised)
    if rare:
        notes += f" Recorded too rarely to describe: {', '.join(name.replace('_', ' ') for name in rare)}."
    blocks.append(Text(notes, "small"))
    sites = list(first.sites)
    lines = [(title, row, cell, is_main) for title, row, cell, is_main in lines if _says_anything(row, cell, is_main)]
    for start in range(0, len(sites) * bool(lines), SITES_IN_A_TABLE):
        blocks.append(_by_site(lines, sites[start : start + SITES_IN_A_TABLE], start // SITES_IN_A_TABLE))
    blocks.append(Table("table-one-figures", "", list(FIGURE_COLUMNS), list(every_figure(table)), style="file"))
    return [Section(TITLE, blocks)]


def _says_anything(row: FeatureRow, cell: _Cell, is_main: bool) -> bool:
    """Return whether a line is worth showing by site. A feature's first line stays, as the heading of the others."""
    return is_main or any(cell(group) != SWAMPED for group in row.sites.values())


def _by_site(lines: list[_Line], sites: list[str], number: int) -> Table:
    caption = (
        "Characteristics of the patients at each site. Bold marks a standardised difference from the other sites that "
        f"is clearly above {NOTABLE:g}."
    )
    marked = frozenset(
        (at, column)
        for at, (_, row, _, is_main) in enumerate(lines)
        for column, site in enumerate(sites, 1)
        if is_main and (gap := row.sites[site].difference) and max(gap.low, -gap.high) > NOTABLE
    )
    header = ["", *(_heading(site, lines[0][1].sites[site]) for site in sites)]
    rows = [[title, *(cell(row.sites[site]) for site in sites)] for title, row, cell, _ in lines]
    name = f"table-one-sites-{number + 1}" if number else "table-one-sites"
    return Table(name, "Continued." if number else caption, header, rows, marked=marked, style="dense unbroken")


def _lines(table: Mapping[str, FeatureRow]) -> Iterator[_Line]:
    groups: dict[tuple[bool, str], dict[str, FeatureRow]] = {}
    for name, row in table.items():
        groups.setdefault((bool(row.category), row.category or name), {})[name] = row
    for (is_category, column), rows in groups.items():
        title = column.replace("_", " ")
        row = next(iter(rows.values()))
        if is_category:
            yield title, row, lambda group: "", False
            for name, level in rows.items():
                words = name.replace("_", " ")
                short = words[len(title) :] if words.lower().startswith(f"{title.lower()} ") else words
                yield _INDENT + short.strip(), level, _count, True
        elif row.is_number:
            unit = unit_in_words(row.unit)
            yield f"{title}{f' ({unit})' * bool(unit)}, mean (SD)", row, _mean, True
            yield f"{_INDENT}median (quartiles)", row, _median, False
        else:
            yield title, row, _count, True
        if row.is_number or any(_may_lack(group) for group in (row.overall, *row.sites.values())):
            yield _INDENT + ("other or missing" if is_category else "missing"), row, _missing, False


def _may_lack(group: Description) -> bool:
    return bool(group.missing and group.missing.estimate > 3 * group.missing.noise)


def _heading(title: str, group: Description) -> str:
    if group.patients < 2 * group.patients_noise:
        return f"{title} (n < {math.ceil(group.patients + 2 * group.patients_noise):,}{SWAMPED})"
    sign = "≈" if group.patients_noise else "="
    return f"{title} (n\u00a0{sign}\u00a0{rounded(group.patients, group.patients_noise, 0)})"


def rounded(value: float, noise: float, digits: int) -> str:
    """Return the value to so many decimals, or to fewer where the noise would leave the last meaningless."""
    digits = min(digits, -math.floor(math.log10(2 * noise))) if noise else digits
    return f"{round(value, digits):z,.{max(0, digits)}f}"


def _digits(group: Description) -> int:
    """Return the decimals that give the spread three figures."""
    spread = (group.sd and group.sd.high) or (group.mean and abs(group.mean.estimate)) or 1
    return min(6, max(0, 2 - math.floor(math.log10(3 * spread))))


def _number(figure: Figure | None, digits: int) -> str:
    return rounded(figure.estimate, figure.noise, digits) if figure and not figure.swamped else SWAMPED


def _mean(group: Description) -> str:
    if not group.mean or group.mean.swamped:
        return SWAMPED * bool(group.patients_noise)
    digits = _digits(group)
    return _number(group.mean, digits) + f" ({_number(group.sd, digits)})" * bool(group.sd) + CLAMPED * group.clamped


def _median(group: Description) -> str:
    if not group.median or group.median.swamped:
        return SWAMPED * bool(group.patients_noise)
    low, middle, high = (getattr(group, key) for key in QUANTILES)
    if not group.patients_noise:
        return f"{middle.estimate:zg} ({low.estimate:zg} to {high.estimate:zg})"
    digits = _digits(group)
    return f"{_number(middle, digits)} ({_number(low, digits)} to {_number(high, digits)})"


def share_text(share: Figure | None, patients: int) -> str:
    """Return n (%) or, for a share that the noise swamps, what can be said of it."""
    if not share:
        return SWAMPED
    if share.swamped:
        bound = f"<{math.ceil(100 * share.high)}%" if share.high < 0.25 else ""
        return (f">{math.floor(100 * share.low)}%" if share.low > 0.75 else bound) + SWAMPED
    count = rounded(share.estimate * patients, share.noise * patients, 0)
    return f"{count} ({rounded(100 * share.estimate, 100 * share.noise, 1)}%)"


def _count(group: Description) -> str:
    return share_text(group.mean, group.patients) if group.mean or group.patients_noise else ""


def _missing(group: Description) -> str:
    return share_text(group.missing, group.patients) if group.missing or group.patients_noise else ""


def _interval(row: FeatureRow) -> str:
    if not (mean := row.overall.mean):
        return ""
    if not row.is_number:
        return f"{100 * mean.low:.1f} to {mean.high:.1%}"
    digits = _digits(row.overall)
    return f"{mean.low:z,.{digits}f} to {mean.high:z,.{digits}f}"


def _difference(figure: Figure | None) -> str:
    return "" if figure is None else SWAMPED if figure.swamped else f"{figure.estimate:z.2f}"


def _notes(table: Mapping[str, FeatureRow], features: int, task: TaskConfig, *, is_noised: bool) -> str:
    notes = [
        "A measurement is the last that was recorded by the time of prediction. Percentages are of all patients in the "
        "column, including any with a missing value."
    ]
    if task.every:
        notes.append("Each patient is described at their last prediction time that counted.")
    elif task.max_stays > 1:
        notes.append("A patient with several stays is described by one of them.")
    if is_noised:
        notes.append(
            "Every figure holds privacy noise, and is rounded to match, so counts need not add up. Quartiles were "
            f"interpolated between fixed bins. {SWAMPED} The noise is too large for a figure to be given. Intervals, "
            "which hold both the noise and the sampling error, are in tables/table-one-figures.csv."
        )
    else:
        notes.append("Quartiles are those of the values rounded to a fixed grid. All other figures are exact.")
    if any(group.clamped for row in table.values() for _, _, group in row.groups()):
        notes.append(f"{CLAMPED} Over 1% of the values lay beyond the study's limits, and were counted at the limit.")
    if features > len(table):
        notes.append(f"The table leaves out the study's last {counted(features - len(table), 'feature')}.")
    return " ".join(notes)

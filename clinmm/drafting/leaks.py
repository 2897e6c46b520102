"""Detecting leakage: features that give away the outcome or the site, and would spoil a study without any sign."""

import math
import re
from collections.abc import Iterator

import polars as pl

from clinmm.study.spellings import plain

_SPAN = "time|days?|weeks?|months?|mos|years?|yrs|duration|length|period|date"
_DEATH = (
    r"death|dead(?! ?space)|mortality|surviv|deceased|verstorben|sterbe|uberleb|deces|survie|muerte|fallec|obito|overle"
    r"|\b(died|alive|expired?|expire flag|autopsy|dod|tod|exitus)\b"
)
_CARE = "needle|balloon|treat|therapy|thromboly|antibiotic|admi|arriv|present|hospital|surg|diagnos|ct|scan|peak|rosc"
_AFTERWARDS = (
    rf"{_DEATH}|outcome|censor|follow(ed)? ?up|beobachtungs|suivi|seguimiento|vital status|\blast (contact|seen|known)"
    r"|\b(recur|recurrence|relapsed?|progression|(?<!5 )fu|fup|lenfol|tte|tstop|os|pfs|rfs|dfs|efs|cens)\b"
    rf"|\b({_SPAN}) (followed|observed|at risk|(in|on) study|(to|until)(?! (first )?({_CARE})))\b"
    rf"|\b(observation|obs|event|exit|person|study|free) ?({_SPAN})\b|\b(fu|[cdefr]|os|[pdre]fs|surv)time\b"
    r"|^(time[a-z]{0,4}|t|zeit|temps|tiempo|days|weeks|months|duration|stop|status|event)"
    r"( (in|days|weeks|months|years|\d+))*$"
)
_AT_DISCHARGE = (
    r"discharge|entlass|disposition|(length|duration) of (\w+ )?stay|\blos\b|(icu|hospital)los|verweildauer"
    r"|\b(time|days) in (hospital|icu)|\b(hospital|icu|vent\w*) (free )?days\b"
)
_BEFORE = (
    r"\b(family|fam|fh|father|mother|parents?|siblings?|spouse|history|hx|prior|prev|previous|past|baseline|pre"
    r"|(?<!at )risk|expected|vaginal|nipple)\b|predicted"
)
_ABOUT_AN_EVENT = (
    f"{_SPAN}|hours?|onset|cause|reason|type|stage|grade|severity|flag|code|label|binary|num|count|any|first|final"
    r"|is|has|had|at|to|of|in|by|within|until|after|post|early|late|hospital|icu|[a-z]|\d+"
)
_LEAST_OF_EACH_OUTCOME = 10
_CHANCE, _NEARLY_ALL = 1e-5, 0.97


def leak_by_name(column: str, label: str) -> str:
    """Why a column of this name is known only after the outcome, if it is."""
    name, outcome = plain(column), plain(label)
    if re.search(_BEFORE, name):
        return ""
    rest = f" {name} ".replace(f" {outcome} ", " ")
    restates = f" {outcome} " in f" {name} " and all(re.fullmatch(_ABOUT_AN_EVENT, word) for word in rest.split())
    if restates or re.search(_AFTERWARDS, name):
        return "by its name, it is an outcome or a time of follow-up, and so is known only afterwards"
    if re.search(_AT_DISCHARGE, name) and not re.search(r"re ?adm|re ?hosp|return|revisit|wiederauf", outcome):
        return "by its name, it is known only at discharge"
    return ""


def determines_outcome(groups: pl.DataFrame, stays: pl.DataFrame) -> bool:
    """Whether the stays with some `value` nearly always have one of the rarer outcomes, and not by chance.

    Even shock leaves survivors, so such a value is set by the outcome.
    Among many values, one that is merely the worst may well have few survivors, so there it takes more stays.
    """
    rates = stays.group_by("label").agg(rate=pl.len() / len(stays))
    is_yes = pl.col("label").cast(pl.String) == "true"
    rates = rates.filter(pl.col("rate") <= pl.when(is_yes).then(0.75).otherwise(0.5))
    counts = groups.group_by("value", "label").len().with_columns(size=pl.col("len").sum().over("value"))
    least = 5 if groups["value"].n_unique() <= 2 else 20
    certain = counts.join(rates, on="label").filter(
        pl.col("len") >= (_NEARLY_ALL * pl.col("size")).clip(least),
        pl.col("len") * pl.col("rate").log() < math.log(_CHANCE),
    )
    return not certain.is_empty()


def best_auroc(rows: pl.DataFrame) -> float:
    """The highest AUROC of `value` for one `label` against the rest."""
    return max(map(_auroc, _one_versus_rest(rows)), default=0.5)


def best_auroc_by_code(stays: pl.DataFrame, levels: pl.DataFrame) -> float:
    """The `best_auroc` of categories, scoring each stay by the highest outcome rate among its codes in `levels`."""
    label, value, aurocs = pl.col("label"), pl.col("value"), [0.5]
    for own in _one_versus_rest(stays):
        coded = levels.select("stay", "code").join(own, on="stay")
        rated = coded.select("stay", value=label.mean().over("code")).group_by("stay").max()
        rows = own.join(rated, on="stay", how="left")
        aurocs.append(_auroc(rows.with_columns(value.fill_null(label.filter(value.is_null()).mean()))))
    return max(aurocs)


def _one_versus_rest(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """For each label that enough rows have and enough lack, the rows with `label` true for that one."""
    counts = rows["label"].value_counts(sort=True)
    for label, count in counts.head(1 if len(counts) == 2 else len(counts)).iter_rows():
        if min(count, len(rows) - count) >= _LEAST_OF_EACH_OUTCOME:
            yield rows.with_columns(pl.col("label") == label)


def _auroc(rows: pl.DataFrame) -> float:
    """The AUROC of `value` for `label`, in whichever direction it is higher."""
    events = int(rows["label"].sum())
    ranks = float(rows["value"].rank().cast(pl.Float64).filter(rows["label"]).sum())
    auroc = (ranks - events * (events + 1) / 2) / (events * (len(rows) - events))
    return max(auroc, 1 - auroc)


def reveals_site(rows: pl.DataFrame) -> bool:
    """Whether `value` differs between the `site`s, and hardly at all within them."""
    value = pl.col("value").cast(pl.Float64)
    within, total = rows.select(within=(value - value.mean().over("site")).var(), total=value.var()).row(0)
    free = len(rows) - rows["site"].n_unique()  # A site's one patient cannot differ from its mean.
    return bool(total) and within * (len(rows) - 1) < 0.03 * total * free

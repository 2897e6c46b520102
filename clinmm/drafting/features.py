"""Choosing a study's features from a sample of patients."""

from collections.abc import Iterator

import meds
import polars as pl

from clinmm.data.codes import DISCHARGED_TO, UNIT, VISIT, canonical, end_code, is_standard, matches
from clinmm.data.cohort import PERIOD_END, PERIOD_START
from clinmm.data.importers.personal_data import is_contact, is_personal_code, personal_kind
from clinmm.drafting import leaks
from clinmm.drafting.candidate import REVEALS_SITE, Candidate
from clinmm.drafting.columns import draft_column
from clinmm.drafting.sample import Sample
from clinmm.study.features import built_in_dictionary
from clinmm.study.spellings import is_sex
from clinmm.study.table import duration
from clinmm.study.task import TaskConfig

MOST_NUMBERS, MOST_FLAGS = 100, 150
"""Of a site's event codes. A table's columns count towards `MOST_FEATURES` alone."""
MOST_FEATURES = 1000
_LEAST_SHARE = 0.01
_BOUNDS = [VISIT, "ICU_ADMISSION", "ICU_DISCHARGE", "HOSPITAL_DISCHARGE", meds.death_code, PERIOD_START, PERIOD_END]
_BOUNDS += [end_code(VISIT), end_code(UNIT), DISCHARGED_TO]
_COHORTS = ["COHORT", "COHORT_END"]
"""ATLAS's. Each site numbers its own, and a definition may use what happened after the entry."""
_NO_TIME = "it has no time, so it may have been recorded after the prediction"
_EMBEDDED = {"notes": "NOTE", "images": "IMAGE"}


def choose_features(sample: Sample, task: TaskConfig) -> tuple[list[Candidate], list[str]]:
    """Return the candidate features, and the event codes that were passed over.

    Candidates are the built-in dictionary's features that the sites have, their columns, and their commonest codes.
    """
    of_task = filter(None, (*task.index_codes, *task.outcome_codes, task.discharge, task.followed_until))
    unwanted = [*_BOUNDS, *_COHORTS, *_EMBEDDED.values(), *of_task]
    is_spellable = ~pl.col("code").str.ends_with("*") & (pl.col("code").str.len_chars() <= 200)
    codes = sample.facts.select("code").unique().filter(~matches(unwanted), is_spellable)
    facts = sample.facts.join(codes, on="code").join(sample.stays, on="stay")
    window = duration(task.observe).total_seconds() / 3600
    facts = facts.with_columns(in_window=(pl.col("last") <= window).fill_null(False))
    known, facts = _from_dictionary(sample, facts)
    accounted = {*unwanted, *sample.facts.join(facts, on="code", how="anti")["column"].unique()}

    identifying, facts = _without_personal(facts)
    columns, facts = _split_off_columns(facts, task)
    numbers = facts.drop_nulls("value")
    numbers = numbers if task.labels else numbers.filter(pl.col("in_window") | pl.col("last").is_null())
    flags = facts.join(facts.drop_nulls("value"), on="code", how="anti")
    columns |= {rows["code"][0]: rows for rows in _commonest(numbers, sample, MOST_NUMBERS)}
    found = [
        *(draft_column(name, rows, sample, has_window=window > 0) for name, rows in columns.items()),
        *_flags(flags.clear() if task.hidden_codes else flags, sample, window > 0),  # Any code may restate a diagnosis.
    ]
    if task.labels and task.kind != "none":
        found = [each.left_out_if(leaks.leak_by_name(each.source, task.labels)) for each in found]
    untimed = {code for code in facts.filter(pl.col("last").is_null())["code"].unique() if is_standard(canonical(code))}
    found = [each.left_out_if(_NO_TIME * (each.source in untimed)) for each in found] + identifying
    unseen = sample.columns - accounted - {each.source for each in found}
    for name in sorted(unseen) if len(unseen) <= MOST_NUMBERS else ():  # More are the codes of a long table.
        found.append(Candidate(name, left_out="too few patients have it by the time of a prediction"))
    drafted = {code for each in found for keys in each.features.values() for code in keys["codes"]}
    passed_over = {*facts["code"].unique(), *unseen} - drafted - {each.source for each in found}
    return [*_within_limit([*known, *found]), *_embedded(sample)], sorted(passed_over)


def _from_dictionary(sample: Sample, facts: pl.DataFrame) -> tuple[list[Candidate], pl.DataFrame]:
    """The features that enough patients have, and the facts that none of the dictionary's takes."""
    local = facts.select(local="code").unique()
    parents = sample.codes.select(local="code", code="parent_codes").explode("code").drop_nulls()
    spellings = pl.concat([local.with_columns(code="local"), parents])
    found, taken = [], set[str]()
    for name, keys in built_in_dictionary("icu").items():
        codes = set(spellings.filter(matches(keys["codes"]))["local"])
        rows = facts.filter(pl.col("code").is_in(codes))
        taken |= codes
        if rows["stay"].n_unique() >= sample.min_patients(_LEAST_SHARE):
            found.append(Candidate(name, {name: keys}))
            sexes = [column for column in rows["column"].unique() if is_sex(column)]
            taken.update(facts.filter(pl.col("column").is_in(sexes))["code"])  # They are its reference.
    return found, facts.filter(~pl.col("code").is_in(taken))


def _without_personal(facts: pl.DataFrame) -> tuple[list[Candidate], pl.DataFrame]:
    """The columns of personal data as left-out candidates, and the other facts. A study file is public."""
    level = pl.col("code").str.splitn("//", 2).struct[1]
    text = pl.coalesce(level, pl.col("value").cast(pl.String).str.strip_suffix(".0"))
    held = {name: "personal details" for name in facts["column"].unique() if is_personal_code(name)}
    for (name,), own in facts.filter("is_cell").with_columns(text=text).drop_nulls("text").group_by("column"):
        if kind := personal_kind(name, own["text"], own["stay"].n_unique()):
            held[name] = kind
    found = [Candidate(name, left_out=f"it holds {kind}") for name, kind in sorted(held.items())]
    return found, facts.filter(~pl.col("column").is_in(list(held)), ~is_contact(facts.select(level).to_series()))


def _split_off_columns(facts: pl.DataFrame, task: TaskConfig) -> tuple[dict[str, pl.DataFrame], pl.DataFrame]:
    """The facts of each column, the fullest first, and the other facts.

    Beside a table's, a column is any family of codes of which no patient has two, such as the kinds of admission.
    """
    is_level = pl.col("value").is_null() & (pl.col("code") != pl.col("column"))
    is_category = is_level.all() & (pl.col("stay").n_unique() == pl.len()) & (pl.col("code").n_unique() > 1)
    kinds = facts.group_by("column").agg(
        pl.len(), wanted=pl.col("is_cell").any() | (is_category & (not task.hidden_codes))
    )
    names = kinds.filter("wanted").sort("len", "column", descending=[True, False])["column"]
    is_column = pl.col("column").is_in(names.implode())
    parts = facts.filter(is_column).sort("stay", "code").partition_by("column", as_dict=True)
    return {name: parts[name,] for name in names}, facts.filter(~is_column)


def _commonest(facts: pl.DataFrame, sample: Sample, most: int) -> Iterator[pl.DataFrame]:
    """The facts of each common code. One that only one site has could not help at another."""
    counts = facts.group_by("code").agg(patients=pl.col("stay").n_unique(), sites=pl.col("site").n_unique())
    least_sites = min(2, sample.stays["site"].n_unique())
    counts = counts.filter(pl.col("patients") >= sample.min_patients(_LEAST_SHARE), pl.col("sites") >= least_sites)
    chosen = counts.sort("patients", "code", descending=[True, False]).head(most)["code"]
    return iter(facts.filter(pl.col("code").is_in(chosen.implode())).sort("code", "stay").partition_by("code"))


def _flags(facts: pl.DataFrame, sample: Sample, has_window: bool) -> Iterator[Candidate]:
    """Yield a flag for each common event code. A family of codes is left out if together it leaks the outcome."""
    families: dict[str, list[pl.DataFrame]] = {}
    for rows in _commonest(facts, sample, min(MOST_FLAGS, max(30, len(sample.stays) // 20))):
        if rows["stay"].n_unique() <= len(sample.stays) - sample.min_patients(_LEAST_SHARE):
            families.setdefault(rows["code"][0].rpartition("//")[0] or rows["code"][0], []).append(rows)
    for levels in families.values():
        auroc = leaks.best_auroc_by_code(sample.stays, pl.concat(levels))
        for rows in levels:
            code, modality = rows["code"][0], "codes" if has_window and not rows["last"].has_nulls() else "static"
            having = sample.stays.with_columns(value=pl.col("stay").is_in(rows["stay"].implode()))
            determines = not sample.is_quantity and leaks.determines_outcome(having.filter("value"), sample.stays)
            found = Candidate(code, {code: {"modality": modality, "codes": [code]}})
            yield found.left_out_if(REVEALS_SITE * leaks.reveals_site(having)).screened(auroc, determines)


def _within_limit(candidates: list[Candidate]) -> Iterator[Candidate]:
    room = MOST_FEATURES
    for each in candidates:
        room -= 0 if each.left_out else len(each.features)
        yield each.left_out_if(f"a draft holds at most {MOST_FEATURES:,} features" * (room < 0))


def _embedded(sample: Sample) -> Iterator[Candidate]:
    for modality, code in _EMBEDDED.items():
        if len(rows := sample.facts.filter(matches([code]))):
            columns = sorted({each.partition("//")[2] for each in rows.filter("is_cell")["code"].unique()})
            source = f"{modality} ({', '.join(columns)})" if columns else modality
            features = {modality: {"modality": modality, "codes": [code]}}
            yield Candidate(source, features, left_out="they need a pretrained encoder at every site")

"""What a model could not use in each stay's record: an unseen category, an impossible value, or anything at all."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from clinmm.data.codes import Patterns
from clinmm.data.mapping.mapper import Mapper
from clinmm.data.site import Cohort
from clinmm.data.table_rows import with_rows
from clinmm.data.windows import TIME, Windows
from clinmm.study.features import HOURS_IN
from clinmm.study.schema import Study
from clinmm.study.spellings import NO, UNKNOWN, YES, plain
from clinmm.study.table import duration

UNSEEN = "unseen category"
IMPOSSIBLE = "impossible value"
EMPTY = "no inputs"
_TESTS = {"code": pl.String, "feature": pl.String, "test": pl.String}
_FEATURES = {
    "feature": pl.String,
    "is_static": pl.Boolean,
    "lasts": pl.Boolean,
    "low": pl.Float32,
    "high": pl.Float32,
    "log": pl.Boolean,
    "hours": pl.Float64,
}


class ProblemFinder(Mapper):
    """A mapper that also keeps the few events that the model may be unable to use, so that a site is read once."""

    def __init__(self, site: Path, study: Study) -> None:
        super().__init__(site, study)
        self._study = study
        self._suspects: list[pl.DataFrame] = []
        levels = {
            code: name
            for name, feature in study.features.items()
            for code in feature.codes
            if feature.modality == "static" and not feature.range and "//" in code
        }
        self._level_counts = Counter(code.rpartition("//")[0] for code in levels)
        self._a_level_of = {code.rpartition("//")[0]: name for code, name in levels.items()}
        self._readers = Patterns((code, name) for name, feature in study.features.items() for code in feature.codes)
        rows = [
            (
                name,
                feature.modality == "static",
                feature.modality != "static" or feature.history or feature.elapsed,
                *(feature.range or (None, None)),
                feature.log,
                HOURS_IN[str(feature.unit)] if feature.elapsed else None,
            )
            for name, feature in study.features.items()
        ]
        self._features = pl.DataFrame(rows, _FEATURES, orient="row")

    def apply(self, events: pl.DataFrame, *, count: bool = True) -> pl.DataFrame:
        mapped = super().apply(events, count=count)
        if count:
            self._suspects.append(self._suspect_events(mapped))
        return mapped

    def problems(self, cohort: Cohort) -> pl.DataFrame:
        """Return each `problem` of each `stay`, numbered as in the cohort, with its level's or feature's `name`."""
        task = self._study.task
        now = pl.col("prediction_time")
        events = pl.concat(self._suspects)
        stays = cohort.stays.select(
            "subject_id", now, index_time=now - duration(task.observe), row=pl.int_range(pl.len())
        )
        stays = stays.join(events, "subject_id", "semi")
        windows = Windows(stays.with_columns(since=now) if task.labels and cohort.folder.rows_apart() else stays, 1)
        rows = pl.concat(windows.of(events.filter(is_static=each), with_history=each) for each in (False, True))
        elapsed = (pl.col("end" if task.window_trails else "start") - pl.col("time")) / 3600e6 / pl.col("hours")
        elapsed = pl.when("log").then(elapsed.clip(pl.col("low"))).otherwise(elapsed)
        rows = rows.filter(pl.col("lasts") | (pl.col("expires") > pl.col("end")), ~_in_range(elapsed).fill_null(False))

        is_empty = cohort.inputs.are_blank()
        empty = pl.DataFrame({"stay": is_empty.nonzero()[:, 0].numpy()}).with_columns(problem=pl.lit(EMPTY))
        found = pl.concat(
            [rows.select("problem", "name", stay=stays["row"].gather(rows["stay"])), empty], how="diagonal"
        )
        return found.select("stay", "problem", "name").unique().sort("stay", "problem", "name")

    def _suspect_events(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return the events that fail a test, and all whose age is a feature, since that depends on the stay."""
        tests = [(code, *test) for code in events["code"].unique() for test in self._tests(code)]
        table = pl.DataFrame(tests, _TESTS, orient="row").join(self._features, "feature")
        value = pl.col("numeric_value")
        test = pl.col("test")
        is_bare = ~pl.col("code").str.contains("//")
        fails = (
            pl.when(test == "range")
            .then(pl.col("hours").is_not_null() | ~_in_range(value))
            .when(test == "zero or one")
            .then(~value.is_in([0.0, 1.0]))
            .otherwise(value.is_not_null() == is_bare)
        )
        patients = events.select("subject_id", "code", value).join(table, "code").filter(fails)["subject_id"]
        rows = with_rows(events.filter(pl.col("subject_id").is_in(patients.unique().implode()))).join(table, "code")
        number = pl.when(is_bare).then(value.cast(pl.String).str.strip_suffix(".0"))
        level = pl.concat_str(pl.col("code").str.replace("//", " = "), number, separator=" = ", ignore_nulls=True)
        return rows.filter(fails, pl.col("is_cell") | test.is_in(["range", "level"])).select(
            pl.col("subject_id", "expires", *_FEATURES),
            TIME,
            value=value,
            problem=pl.when(test == "range").then(pl.lit(IMPOSSIBLE)).otherwise(pl.lit(UNSEEN)),
            name=pl.when(test == "range").then("feature").otherwise(level),
        )

    def _tests(self, code: str) -> Iterator[tuple[str, str]]:
        """Yield each feature that an event of this code could spoil, with the test that would show it.

        A "level" is unseen. A "cell" is too, if it is one of a table. An author who lists one level of a column means
        the others to be its opposite, as the built-in dictionary does for sex, whereas a draft lists all that it saw.
        """
        study = self._study
        column, _, word = code.rpartition("//")
        readers = {name: study.features[name] for name in self._readers.find(code)}
        levels = self._level_counts[column or code]
        if not readers and levels >= (1 if study.drafted and column != "GENDER" else 2):
            yield self._a_level_of[column or code], "level" if levels > 1 else "cell"
        is_listed = any(code in each.codes or each.reference for each in readers.values())
        for name, feature in readers.items():
            is_yes_or_no = study.drafted and not (feature.range or feature.any_value or feature.reference)
            if feature.range:
                yield name, "range"
            if is_yes_or_no and not column:
                yield name, "zero or one"
            understood = UNKNOWN if feature.range else YES | NO | UNKNOWN
            if (feature.range or is_yes_or_no) and column and not is_listed and plain(word) not in understood:
                yield name, "cell"


def _in_range(value: pl.Expr) -> pl.Expr:
    return value.cast(pl.Float32).is_between(pl.col("low"), pl.col("high"))


def warnings_by_stay(problems: pl.DataFrame, stays: int) -> pl.Series:
    """Return each stay's problems as one text, or null."""
    text = pl.concat_str("problem", "name", separator=": ", ignore_nulls=True).str.join("; ")
    found = problems.group_by("stay").agg(warning=text)
    return pl.Series("warning", [None] * stays, pl.String).scatter(found["stay"], found["warning"])


def problem_counts(problems: pl.DataFrame) -> dict[str, object]:
    """Return how many stays have each unseen category, an impossible value of each feature, and no inputs."""

    def by_name(problem: str) -> dict[str, int]:
        return dict(problems.filter(problem=problem)["name"].value_counts().sort("name").iter_rows())

    empty = len(problems.filter(problem=EMPTY))
    return {"stays_with_unseen": by_name(UNSEEN), "stays_with_impossible": by_name(IMPOSSIBLE), "empty_stays": empty}

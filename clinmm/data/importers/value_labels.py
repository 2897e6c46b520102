"""Reading a column whose values have labels, as 1 may have "male" in a file of Stata, SPSS or SAS."""

import re
from collections.abc import Mapping
from typing import Any

import polars as pl

from clinmm.data.importers.job import Job
from clinmm.data.importers.label_column import NO_ANSWER
from clinmm.study.spellings import NO, YES, plain

_CODE_FOR_NONE = r"-?(9+[6-9]|77+|88+)|-9"
_WITHOUT_OUTCOME = r"^(no|not|non|without)\b|\b(alive|living|surviv\w*|censor\w*|free|control|healthy)\b"
_MOST_UNLABELLED = 0.1


class ValueLabels:
    """One column's labels, by the values that have them."""

    def __init__(self, column: str, labels: Mapping[Any, str], job: Job) -> None:
        self._column = column
        self._job = job
        by_code = {str(value).strip().removesuffix(".0"): str(label).strip() for value, label in labels.items()}
        self._labels = {
            code: re.sub(rf"^{re.escape(code)}[.:)]\s+", "", label) for code, label in by_code.items() if label
        }
        self._no_answer = [code for code, label in self._labels.items() if re.search(NO_ANSWER, label.upper())]
        self._is_open = True

    def read(self, cells: pl.Series) -> pl.Series:
        """Return a category's cells as their labels. Numbers stay, less those whose label says that there is none."""
        recipe = self._job.recipe
        codes = cells.cast(pl.String).str.strip_suffix(".0")
        if self._is_open and self._column not in recipe.labelled and self._is_category(codes):
            recipe.labelled.append(self._column)
        self._is_open = False
        is_label = self._column == recipe.options.label
        if self._column in recipe.labelled:
            return codes.replace(self._of_outcome() if is_label else self._labels)
        if is_label:  # The label's own reader asks what these mean.
            return codes.replace({code: self._labels[code] for code in self._no_answer})
        flags = [
            code
            for code, label in self._labels.items()
            if re.fullmatch(_CODE_FOR_NONE, code) and not re.search(r"\d", label)
        ]
        is_missing = codes.is_in([*self._no_answer, *flags]).fill_null(False)
        self._job.left_out[f"cells of {self._column} whose label says that there is no value"] += int(is_missing.sum())
        return cells.set(is_missing, None)

    def _is_category(self, codes: pl.Series) -> bool:
        """Whether the column is read by its labels. The first import decides, by whether nearly all values have one."""
        column, recipe = self._column, self._job.recipe
        options = recipe.options
        if column in (options.time, options.follow_up, options.value):
            return False
        if column in recipe.columns and column not in (options.label, options.site_by):
            return recipe.columns[column] == "words"  # As a CSV file had them.
        is_new_role = column in (not recipe.label and options.label, not recipe.sites and options.site_by)
        if recipe.path and not is_new_role:
            return False
        if column in (options.site_by, options.code, *options.category):
            return True
        answers = self._labels.keys() - self._no_answer
        filled = codes.filter((codes != "") & ~codes.is_in(self._no_answer))
        others = filled.filter(~filled.is_in(answers))
        return others.n_unique() < len(answers) and len(others) <= _MOST_UNLABELLED * len(filled)

    def _of_outcome(self) -> dict[str, str]:
        """The labels to put for an outcome's codes. Options may name either, and 1 and 0 need no --positive."""
        options = self._job.recipe.options
        labels = {code: label for code, label in self._labels.items() if code not in {*options.unknown, *options.known}}
        answers = {code: plain(label) for code, label in labels.items() if code not in self._no_answer}
        if options.positive or options.competing:
            keeps_codes = bool(self._labels.keys() & {*options.positive, *options.competing})
        else:
            keeps_codes = answers.keys() == {"0", "1"} and answers["0"] not in YES and answers["1"] not in NO
            keeps_codes = keeps_codes and not re.search(_WITHOUT_OUTCOME, answers["1"])
        if not keeps_codes:
            return labels
        meanings = ", ".join(f"{code} is {labels[code]}" for code in answers)
        self._job.remarks.append(f"In {self._column}, {meanings}.")
        return {code: label for code, label in labels.items() if code not in answers}

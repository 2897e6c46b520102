"""The vocabulary of an OMOP export."""

from typing import Literal

import polars as pl

from clinmm.data.importers.export import Export, optional, text
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.standard_codes import ICD


def concept_id(rows: Rows, column: str) -> pl.Series:
    """A column of concept ids, with null for 0, which is "no matching concept"."""
    return rows.number(column).cast(pl.Int64, strict=False).replace(0, None)


CONCEPT = optional(concept_id)


def _plain_id(rows: Rows, column: str) -> pl.Series:
    """A quicker `concept_id`, for a table of the vocabulary."""
    return rows.table[column].cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)


class Concepts:
    """The table `concept`. Ids are found by bisection, since a join would scan millions of rows for every batch."""

    def __init__(self, export: Export) -> None:
        self._export = export
        vocabulary, own = pl.col("vocabulary_id").str.to_uppercase(), pl.col("concept_code")
        own = pl.when(vocabulary.str.contains(ICD)).then(own.str.replace(".", "", literal=True)).otherwise(own)
        code = vocabulary.str.replace_all(" ", "_", literal=True) + "/" + own
        columns = dict.fromkeys(("concept_name", "vocabulary_id", "concept_code"), text)
        parts = [pl.DataFrame({"id": [0], "code": None, "name": None}, {"id": pl.Int64, "code": str, "name": str})]
        for rows in export.read("concept", concept_id=concept_id, **columns):
            parts.append(rows.select(id="concept_id", code=code, name="concept_name").drop_nulls("id"))
        self._table = pl.concat(parts).sort("id")

    def find(self, ids: pl.Series) -> pl.DataFrame:
        """The `code` and the `name` of each concept, or null."""
        found = self._table[self._table["id"].search_sorted(ids.fill_null(0)).clip(0, len(self._table) - 1)]
        return found.select(pl.when(pl.col("id") == ids).then(pl.col("code", "name")))

    def _codes(self, ids: pl.Series) -> pl.Series:
        """The code of each, which is such as `OMOP/123` for one that the vocabulary lacks."""
        return self.find(ids)["code"].fill_null("OMOP/" + ids.cast(pl.String))

    def ancestry(self, side: Literal["ancestor", "descendant"], ids: pl.Series) -> pl.DataFrame:
        """The pairs of `ancestor` and `descendant` that have one of `ids` on this `side`. The table is streamed."""
        columns = {"ancestor_concept_id": "ancestor", "descendant_concept_id": "descendant"}
        wanted = pl.col(side).is_in(ids.implode()) & (pl.col("ancestor") != pl.col("descendant"))
        batches = self._export.read("concept_ancestor", **dict.fromkeys(columns, _plain_id)) if len(ids) else ()
        none = pl.DataFrame(schema=dict.fromkeys(columns.values(), pl.Int64))
        return pl.concat([none, *(rows.rename(columns).filter(wanted) for rows in batches)])

    def parent_codes(self, ids: pl.Series) -> pl.DataFrame:
        """The `code` of each of these concepts that has ancestors, and their codes as `parent_codes`."""
        pairs = self.ancestry("descendant", ids)
        ancestors = pairs["ancestor"].unique().sort()
        named = pairs.with_columns(
            parent_codes=self._codes(ancestors).gather(ancestors.search_sorted(pairs["ancestor"]))
        )
        named = named.group_by("descendant").agg("parent_codes")
        return named.select("parent_codes", code=self._codes(named["descendant"]))

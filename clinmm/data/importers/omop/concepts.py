"""The vocabulary of an OMOP export."""

from typing import IO, Literal

import numpy as np
import polars as pl

from clinmm.data.importers.export import Export, optional, text
from clinmm.data.importers.rows import Rows
from clinmm.data.importers.standard_codes import ICD

_CONCEPTS = pl.Schema({"id": pl.Int64(), "code": pl.String(), "name": pl.String()})


def concept_id(rows: Rows, column: str) -> pl.Series:
    """A column of concept ids, with null for 0, which is "no matching concept"."""
    return rows.number(column).cast(pl.Int64, strict=False).replace(0, None)


CONCEPT = optional(concept_id)


def _plain_id(rows: Rows, column: str) -> pl.Series:
    """A quicker `concept_id`, for a table of the vocabulary."""
    return rows.table[column].cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)


class Concepts:
    """The table `concept`. Of its millions of rows few are used, so their text waits in the file `spool`."""

    def __init__(self, export: Export, spool: IO[bytes]) -> None:
        self._export = export
        self._spool = spool
        vocabulary, own = pl.col("vocabulary_id").str.to_uppercase(), pl.col("concept_code")
        own = pl.when(vocabulary.str.contains(ICD)).then(own.str.replace(".", "", literal=True)).otherwise(own)
        code = vocabulary.str.replace_all(" ", "_", literal=True) + "/" + own
        line = pl.concat_str(code.fill_null(""), pl.col("concept_name").fill_null(""), separator="\0")
        columns = dict.fromkeys(("concept_name", "vocabulary_id", "concept_code"), text)
        ids, sizes = [np.zeros(1, np.int64)], [np.zeros(2, np.int64)]
        for rows in export.read("concept", concept_id=concept_id, **columns):
            rows = rows.select("concept_id", line=line).drop_nulls()
            spool.write(rows["line"].str.join("").item().encode())
            ids.append(rows["concept_id"].to_numpy())
            sizes.append(rows["line"].str.len_bytes().to_numpy())
        self._ids = np.concatenate(ids)
        self._starts = np.concatenate(sizes).cumsum()
        self._order = self._ids.argsort(kind="stable")
        self._used = _CONCEPTS.to_frame()

    def find(self, ids: pl.Series) -> pl.DataFrame:
        """The `code` and the `name` of each concept, or null."""
        distinct = ids.unique().drop_nulls()
        if len(new := distinct.filter(~distinct.is_in(self._used["id"].implode()))):
            self._used = pl.concat([self._used, self._fetched(new)], rechunk=True)
        return ids.to_frame("id").join(self._used, on="id", how="left", maintain_order="left").drop("id")

    def _fetched(self, ids: pl.Series) -> pl.DataFrame:
        places = self._order[self._ids.searchsorted(ids, sorter=self._order).clip(max=len(self._ids) - 1)]
        rows = []
        for wanted, place in zip(ids, places, strict=True):
            self._spool.seek(self._starts[place])
            size = self._starts[place + 1] - self._starts[place] if self._ids[place] == wanted else 0
            code, _, name = self._spool.read(size).decode().partition("\0")
            rows.append((wanted, code or None, name or None))
        return pl.DataFrame(rows, _CONCEPTS, orient="row")

    def _codes(self, ids: pl.Series) -> pl.Series:
        """The code of each, which is such as `OMOP/123` for one that the vocabulary lacks."""
        return self.find(ids)["code"].fill_null("OMOP/" + ids.cast(pl.String))

    def ancestry(self, side: Literal["ancestor", "descendant"], ids: pl.Series) -> pl.DataFrame:
        """The pairs of `ancestor` and `descendant` that have one of `ids` on this `side`. The table is streamed."""
        columns = {"ancestor_concept_id": "ancestor", "descendant_concept_id": "descendant"}
        wanted = pl.col(side).is_in(ids.implode()) & (pl.col("ancestor") != pl.col("descendant"))
        export = self._export.narrowed(f"{side}_concept_id", ids)
        batches = export.read("concept_ancestor", **dict.fromkeys(columns, _plain_id)) if len(ids) else ()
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

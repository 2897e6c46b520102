"""A person's race and ethnicity, in the vocabulary's broad categories so that all sites spell them alike."""

from collections.abc import Iterator

import polars as pl

from clinmm.data.importers.omop.concepts import Concepts

_CATEGORIES = {
    "race": {
        "AMERICAN INDIAN OR ALASKA NATIVE": [8657, 38003572, 38003573],
        "ASIAN": [8515, *range(38003574, 38003598)],
        "BLACK OR AFRICAN AMERICAN": [8516, *range(38003598, 38003610)],
        "NATIVE HAWAIIAN OR OTHER PACIFIC ISLANDER": [8557, *range(38003610, 38003614)],
        "WHITE": [8527, *range(38003614, 38003617)],
    },
    "ethnicity": {"HISPANIC": [38003563], "NON-HISPANIC": [38003564]},
}
"""Each category's concept, and then its narrower ones."""
_NOT_RECORDED = (
    r"(?i)^(unknown|unable|declined|patient (declined|refused)|refused|no information|no matching|not (rep|rec))"
)


def race_and_ethnicity(people: pl.DataFrame, concepts: Concepts) -> Iterator[pl.DataFrame]:
    """Yield such as `RACE//ASIAN`. Any other concept goes by its name, and a row with none by its source's value."""
    for stem, categories in _CATEGORIES.items():
        ids = people[f"{stem}_concept_id"]
        broad = ids.replace_strict({each: name for name, its in categories.items() for each in its}, default=None)
        name = pl.coalesce(broad, concepts.find(ids)["name"], f"{stem}_source_value", ids.cast(pl.String))
        code = pl.when(~name.str.contains(_NOT_RECORDED)).then(f"{stem.upper()}//" + name.str.to_uppercase())
        yield people.select("subject_id", code=code).drop_nulls("code")

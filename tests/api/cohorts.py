"""Made-up tables for the tests of the Python API."""

import numpy as np
import polars as pl
from scipy.special import expit

ROLES = {"site": "hospital", "subject": "mrn", "label": "died"}
QUICK = {"training": {"rounds": 8}}


def patients(count=600):
    rng = np.random.default_rng(0)
    age = rng.normal(65, 12, count).round()
    lactate = rng.lognormal(0.5, 0.5, count).round(1)
    return pl.DataFrame(
        {
            "mrn": [f"{number:05}" for number in rng.permutation(count)],
            "hospital": rng.choice(["North", "South", "East"], count),
            "age": age.astype(int),
            "sex": rng.choice(["F", "M"], count),
            "lactate": pl.Series(np.where(rng.random(count) < 0.1, np.nan, lactate)).fill_nan(None),
            "died": (rng.random(count) < expit(0.09 * (age - 65) + 0.5 * (lactate - 2) - 0.7)).astype(int),
        }
    )


def with_awkward_columns(table):
    """Columns whose kind one row would not show: `3` is a grade, 2 is a ward, and 1,250 has a decimal comma."""
    rng = np.random.default_rng(1)
    count = len(table)
    return table.with_columns(
        pl.Series("Creatinine (mg/dL)", [f"{value:.3f}".replace(".", ",") for value in rng.uniform(0.5, 2, count)]),
        grade=rng.choice(["1/2", "3", "4"], count),
        ward=rng.choice([1, 2, 7], count),
        smoker=rng.random(count) < 0.3,
    )


def visits(count=300):
    """Three visits for each patient. Sex is given at the first alone, and age follows from two dates."""
    rng = np.random.default_rng(2)
    table = pl.concat(patients(count).with_columns(visit=number) for number in range(3))
    days = pl.col("visit") * 100 + rng.integers(0, 90, len(table))
    return table.with_columns(
        seen=pl.date(2020, 1, 1) + pl.duration(days=days),
        birth_date=pl.date(2020, 1, 1) - pl.duration(days=pl.col("age") * 365),
        sex=pl.when(pl.col("visit") == 0).then("sex"),
        lactate=(pl.col("lactate") * rng.uniform(0.8, 1.2, len(table))).round(1),
    ).drop("age", "visit")

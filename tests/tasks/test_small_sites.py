"""A short run of benchmarks/small_sites.py, with bounds that allow for its fewer replicates."""

import numpy as np
import polars as pl
import pytest
from small_sites import TRUTHS, replicates, summary

NOISE = 8.9
"""That of epsilon 1."""


@pytest.fixture(scope="module")
def found():
    random = np.random.default_rng(0)
    cases = ((TRUTHS[0], 0), (TRUTHS[3], 0.2))
    rows = [row for truth, spread in cases for row in replicates(truth, spread, 60, 1, NOISE, 150, random)]
    return pl.DataFrame(rows, infer_schema_length=None)


def test_a_small_sites_auroc_and_ratio_are_not_shifted_and_their_intervals_cover(found):
    for each in summary(found.filter(sites=1)).iter_rows(named=True):
        assert each["withheld"] < 0.05
        assert abs(each["shift"]) < 0.2
        assert 0.92 <= each["covered"] <= 0.98
        assert 0.8 <= each["forecast"] <= 1.25


def test_their_pooled_intervals_cover_the_average_site_and_a_new_one(found):
    for each in summary(found.filter(pl.col("sites") > 1)).iter_rows(named=True):
        assert each["withheld"] < 0.02
        assert 0.92 <= each["covered"] <= 0.98
        assert each["ahead"] >= 0.93
        assert 0.75 <= each["forecast"] <= 1.33

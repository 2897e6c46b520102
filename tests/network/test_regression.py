"""A regression across real processes."""

import csv
import json

import pytest

from tests.network.deployment import SITES, Deployment, run


@pytest.mark.slow
def test_a_regression_is_allowed_approved_fitted_and_exported(tmp_path, sites):
    deployment = Deployment(tmp_path, sites)

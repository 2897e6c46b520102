"""The step benchmark reaches into the networks and is part of `make test-gpu`, so it must follow them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import MODELS

STEP = Path(__file__).parent.parent / "benchmarks/step.py"


@pytest.mark.slow
def test_the_step_benchmark_has_a_row_for_each_model_and_finds_a_mode_of_opacus_that_agrees():
    done = subprocess.run([sys.executable, STEP, "--size", "compact"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, opacus = done.stdout.split("## A DP step against Opacus")
    assert all(f"| `{name.split('-')[0]}` | compact" in plain for name in MODELS)
    assert opacus.count("| compact | hooks") == 2

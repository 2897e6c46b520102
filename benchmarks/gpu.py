"""`clinmm simulate demo` twice on the GPU, and on the CPU. It fails without a GPU, or if the GPU's two models differ.

python benchmarks/gpu.py [--set KEY=VALUE]...
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from measure import clinmm, header, row

from clinmm.models.saved import load_model
from clinmm.report.site import METRICS
from clinmm.runtime.compute import cores
from clinmm.runtime.files import read_json


def simulated(where: str, out: Path) -> str:
    """Print a study's row, and return its model's hash."""
    cost = clinmm("simulate", "demo", "--seed", 0, "--out", out, *sys.argv[1:])
    auroc = fmean(read_json(path)["auroc"]["estimate"] for path in out.glob(f"sites/*/{METRICS}"))
    model = load_model(out).hash
    row(where, f"{cost.seconds:.1f}", f"{auroc:.3f}", model[:8])
    return model


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Check its build, the driver and CUDA_VISIBLE_DEVICES.")
    header(f"A whole study, on torch {torch.__version__}", "device", "seconds", "held-out AUROC", "model")
    with tempfile.TemporaryDirectory() as scratch:
        first, second = (simulated(torch.cuda.get_device_name(), Path(scratch, name)) for name in ("first", "second"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        simulated(f"{cores()} cores", Path(scratch, "cpu"))
    if first != second:
        sys.exit("One seed gave two different models on the GPU.")

"""Small commands on about 1,000 patients, by turns in this version and in another checkout.

python benchmarks/start_up.py CHECKOUT [--repeats N]
"""

import argparse
import compileall
import shutil
import tempfile
from pathlib import Path
from statistics import median

from measure import Cost, clinmm, header, row

HERE = Path(__file__).resolve().parent.parent
COMMANDS = {
    "plan --sites": ["plan", "demo", "--sites", "4"],
    "plan --data": ["plan", "demo", "--data", "{sites}"],
    "check": ["check", "demo", "--data", "{sites}"],
    "predict": ["predict", "{run}/model", "{sites}", "--out", "{run}/risk.csv", "--overwrite"],
}


def prepare(checkout: Path, folder: Path) -> None:
    """Copy and compile a version's source, as installing it would, and have it make its own sites and model."""
    for part in ("clinmm", "server", "client"):
        shutil.copytree(checkout / part, folder / part)
    compileall.compile_dir(folder, quiet=1)
    settings = ["synthetic.patients=250", "training.rounds=2", "privacy.epsilon=8"]
    clinmm("simulate", "demo", "--out", folder / "run", *(f"--set={each}" for each in settings), checkout=folder)


def cost_of(command: list[str], folder: Path) -> Cost:
    paths = {"run": folder / "run", "sites": folder / "run/synthetic-data"}
    return clinmm(*(word.format(**paths) for word in command), checkout=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--repeats", type=int, default=7)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "other"), Path(scratch, "this")
        for checkout, folder in zip((given.checkout, HERE), folders, strict=True):
            prepare(checkout, folder)
        columns = ("other, s", "this, s", "times faster", "other, CPU s", "this, CPU s", "times less")
        header(f"The median of {given.repeats}", "command", *columns)
        for name, command in COMMANDS.items():
            pairs = [[cost_of(command, folder) for folder in folders] for _ in range(given.repeats)]
            cells = []
            for measure in ("seconds", "processor_seconds"):
                other, this = (median(getattr(each, measure) for each in costs) for costs in zip(*pairs, strict=True))
                cells += [f"{each:.2f}" for each in (other, this, other / this)]
            row(f"`{name}`", *cells)

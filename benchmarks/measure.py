"""Running the installed commands as a user does, with their time and peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    processor_seconds: float


def clinmm(*arguments: object, checkout: Path | None = None) -> Cost:
    """Run this version of the command, or that of another checkout."""
    source = [f"PYTHONPATH={checkout}:{checkout}/server:{checkout}/client"] if checkout else []
    return run("env", *source, Path(sys.executable).with_name("clinmm"), *arguments)


def run(*arguments: object) -> Cost:
    start = time.perf_counter()
    command = list(map(str, arguments))
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{errors}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Cost(time.perf_counter() - start, megabytes, usage.ru_utime + usage.ru_stime)


def run_parts(description: str | None, parts: Mapping[str, Callable[[Path], None]]) -> None:
    """Those that the command line names, or else all, in one scratch folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        for part in parser.parse_args().parts:
            parts[part](Path(scratch))


def real_data() -> Path:
    if "CLINMM_REAL_DATA" not in os.environ:
        sys.exit("Set CLINMM_REAL_DATA to the folder of real data that docs/benchmarks.md describes.")
    return Path(os.environ["CLINMM_REAL_DATA"])


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n## {title}\n")
    row(*cells)
    row(*["---"] * len(cells))

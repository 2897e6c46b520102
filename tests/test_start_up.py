"""Small commands are mostly imports, so each must do without the libraries that it does not use."""

import json
import subprocess
import sys

import meds
import pytest

from clinmm.models.network import Network
from clinmm.study import meds_names
from clinmm.study.file import load_study

SLOW_TO_IMPORT = {"torch", "torch._dynamo", "opacus", "torch_geometric", "scipy.stats", "matplotlib", "meds", "flwr"}


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)


def test_check_and_predict_import_only_torch():
    script = "import sys, clinmm.check, clinmm.predict, clinmm.study.file as file; file.load_study('demo'); "
    assert python(script + f"print({SLOW_TO_IMPORT} & sys.modules.keys())").stdout == "{'torch'}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks")
def test_a_plan_leaves_torch_to_a_fork():
    script = "import sys, clinmm.cli; clinmm.cli.app(['plan', 'demo', '--json'], standalone_mode=False); "
    done = python(script + "sys.exit('torch' in sys.modules)")
    assert done.returncode == 0
    assert json.loads(done.stdout)["weights"] == len(Network(load_study("demo")).weights())


@pytest.mark.parametrize("failure", ["os._exit(1)", "1 / 0"])
def test_work_that_fails_in_the_background_is_done_again_in_front(failure):
    script = "import os; from clinmm.runtime.background import in_background; first = os.getpid(); "
    done = python(script + f"print(in_background(lambda: 7 if os.getpid() == first else {failure})())")
    assert (done.stdout, done.stderr) == ("7\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks")
@pytest.mark.parametrize(
    "ending",
    [
        "os.register_at_fork(after_in_child=linger); in_background(int)",
        "in_background(linger)",
        "in_background(lambda: bool(Finalize(None, linger, exitpriority=0)))()",
    ],
    ids=["starting", "working", "leaving"],
)
def test_a_fork_that_its_command_outruns_ends_in_silence(ending):
    """It must not inherit the command's habit of unwinding at a signal."""
    done = python(f"""
import os, time
from multiprocessing.util import Finalize
from clinmm.runtime.background import in_background
from clinmm.runtime.terminal import run_command

reached, reach = os.pipe()

def linger():
    os.write(reach, b".")
    time.sleep(0.3)

def command():
    {ending}
    os.read(reached, 1)

run_command(command)
""")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_quick_exit_keeps_the_status_the_output_and_what_libraries_clean_up():
    script = "import atexit, sys; from clinmm.runtime.terminal import run_and_exit; atexit.register(print, 'tidy'); "
    done = python(script + "run_and_exit(lambda: sys.exit(3))")
    assert (done.returncode, done.stdout) == (3, "tidy\n")


def test_the_names_are_those_of_meds():
    ours = meds_names.BIRTH, meds_names.DEATH, meds_names.DATA_FOLDER, meds_names.CODES_FILE
    assert ours == (meds.birth_code, meds.death_code, meds.data_subdirectory, meds.code_metadata_filepath)

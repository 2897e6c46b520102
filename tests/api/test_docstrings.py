import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import clinmm
from tests.api.cohorts import QUICK, ROLES, patients

ROOT = Path(__file__).parents[2]
CLASSES = [clinmm.Sites, clinmm.Study, clinmm.Run, clinmm.Model]
METHODS = [
    getattr(owner, name)
    for owner in CLASSES
    for name in vars(owner)
    if name[0] != "_" and callable(getattr(owner, name))
]


@pytest.fixture(scope="module")
def names():
    import polars

    frame = patients()
    sites = clinmm.Sites.from_frame(frame, **ROLES)
    study = clinmm.Study.draft(sites)
    run = study.replace(privacy={"enabled": False}, **QUICK).simulate(sites, seed=0)
    return {"clinmm": clinmm, "pl": polars, "frame": frame, "sites": sites, "study": study, "run": run}


@pytest.mark.parametrize("owner", [clinmm, *METHODS], ids=lambda owner: getattr(owner, "__qualname__", "clinmm"))
def test_the_example_runs(owner, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(owner), dict(names), owner.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__qualname__)
def test_every_parameter_and_result_is_described(method):
    text, signature = inspect.getdoc(method), inspect.signature(method)
    listed = re.split(r"\n(?:Returns|Examples)\n", text.partition("Parameters\n----------\n")[2])[0]
    described = {name for line in re.findall(r"^\**(\w[\w, ]*?)(?: :|$)", listed, re.M) for name in line.split(", ")}
    assert described == set(signature.parameters) - {"self"}
    assert ("\nReturns\n" in text) == (signature.return_annotation is not None)
    assert f"{method.__name__}(" in (ROOT / "docs/python.md").read_text()


def test_the_example_in_the_docs(names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {"frame": names["frame"]}
    exec((ROOT / "docs/python.md").read_text().split("```python")[1].split("```")[0], found)
    assert len(found["risks"]) == len(names["frame"])


def test_importing_is_light_and_the_names_are_listed():
    code = """
import sys, clinmm
assert not {"torch", "polars", "numpy", "pydantic"} & set(sys.modules)
assert [name for name in dir(clinmm) if name[0] != "_"] == ["ClinmmError", "Model", "Run", "Sites", "Study"]
assert not hasattr(clinmm, "Site")
clinmm.Sites, clinmm.Study.load("demo")
assert not {"torch", "pandas"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.name)
def test_the_notebook_runs_in_a_kernel(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("AUROC (95% interval)" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert (tmp_path / "run/report.html").is_file()

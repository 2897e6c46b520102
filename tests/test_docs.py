import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from clinmm.cli import app
from clinmm_client.cli import app as client_app
from clinmm_server.cli import app as server_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DECIMAL = re.compile(r"(\d+\.\d+)")


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def is_shown_as(printed, shown):
    """Decimals may differ by 2 in their last place, or by 0.001, since processors round differently."""
    parts, shown_parts = DECIMAL.split(printed.rstrip()), DECIMAL.split(shown)
    if parts[::2] != shown_parts[::2]:
        return False
    pairs = zip(parts[1::2], shown_parts[1::2], strict=True)
    return all(abs(float(a) - float(b)) <= max(2.1 * 10 ** -len(b.split(".")[1]), 0.001) for a, b in pairs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("program", [app, client_app, server_app], ids=["clinmm", "client", "server"])
def test_every_option_is_documented(program):
    documented = {option for page in PAGES for option in re.findall(r"--[a-z-]+", page.read_text())}
    commands = get_command(program).commands.values()
    options = {name for command in commands for each in command.params for name in each.opts if name.startswith("--")}
    assert options
    assert options <= documented


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    (tmp_path / "make_table.py").write_text(blocks("docs/tutorial.md", "python")[0])
    session = "".join(blocks("docs/tutorial.md", "console"))
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        printed = iter(shell(command, tmp_path).splitlines())
        for line in shown:
            assert line == "..." or any(is_shown_as(each, line) for each in printed), f"{command}: {line}"
    assert "Was it worth joining?" in (tmp_path / "run/sites/North/report.html").read_text()

"""What all commands share: printing, the progress bar, and ending without a traceback."""

import atexit
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from clinmm.runtime.errors import ClinmmError, file_problem
from clinmm.runtime.memory import keep_freed_memory

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StartFrom = Annotated[
    Path | None, typer.Option(metavar="MODEL", help="Begin each training from this model, as from `clinmm pretrain`.")
]
MetricsAddress = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve /metrics and /health, on loopback unless HOST is given."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output of this command.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. With 0, any that is free.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override the study: --set privacy.epsilon=3.")
]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"clinmm {version('clinmm')}")
        raise typer.Exit


_Version = Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")]


def command_line(help: str, home_variable: str | None = None) -> typer.Typer:
    """A Typer app with --version. With `home_variable`, --home may also come before the command's name."""
    typer.core.HAS_RICH = False  # Even for plain help, typer would spend half of its time importing rich.
    app = typer.Typer(
        help=help, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )

    def without_home(version: _Version = False) -> None:
        pass

    def with_home(version: _Version = False, home: Annotated[str, typer.Option(metavar="DIR")] = "") -> None:
        if home:
            os.environ[str(home_variable)] = home

    app.callback()(with_home if home_variable else without_home)
    return app


def run_command(command: Callable[[], object]) -> None:
    """Run a command line. A termination signal unwinds like Ctrl-C, so that no half-written output stays."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # Its idle threads would spin for a tenth of a second.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except ClinmmError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(file_problem(error))
    except MemoryError:
        _fail("Out of memory. Use a smaller model or fewer steps, or a machine with more memory.")


def run_and_exit(command: Callable[[], object]) -> None:
    """Run a command line, and end the process with no time spent on taking torch apart."""
    try:
        run_command(command)
    except SystemExit as end:
        atexit._run_exitfuncs()
        _exit(end.code)


def run_service(serve: Callable[[], object]) -> None:
    """Serve until stopped or failed, and then end the process.

    Whatever matters is already on disk. An orderly exit would wait for threads in the middle of a round.
    """
    from clinmm.runtime.database import close_databases

    keep_freed_memory()
    status: object = 0
    try:
        run_command(serve)
    except KeyboardInterrupt:
        pass
    except SystemExit as failure:
        status = failure.code
    except Exception:
        traceback.print_exc()
        status = 1
    close_databases()
    _exit(status)


def _exit(status: object) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status if isinstance(status, int) else int(status is not None))


def show_link(link: str) -> None:
    say(f"Open this link in a browser on this machine, and keep it private. Ctrl-C closes the console.\n\n  {link}\n")


def _fail(message: str, status: int = 1) -> None:
    say(f"Error: {message}", error=True)
    sys.exit(status)


def end_with(problems: Sequence[str]) -> None:
    """Print each problem to standard error, and exit with status 1 if there is any."""
    for problem in problems:
        say(f"Problem: {problem}", error=True)
    if problems:
        raise typer.Exit(1)


def say(text: str = "", *, error: bool = False) -> None:
    """Print lines of text without control codes, to standard output or standard error."""
    print("\n".join(map(plain, text.split("\n"))), file=sys.stderr if error else sys.stdout, flush=True)


def plain(text: str) -> str:
    """The text with `?` for each unprintable character, so that it cannot send control codes to the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print every cell whole, however narrow the terminal: the first column to the left and the rest right."""
    cells = [list(header), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for first, *rest in cells:
        say("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


_bars: list[Callable[[str, int, int], None]] = []


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function to call with a stage, the steps done and their total.

    A terminal gets a bar with the time left, and anything else a line for each stage. Nested blocks share one bar.
    """
    if _bars:
        yield _bars[0]
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task, shown = bar.add_task("", total=None), ""

    def report(stage: str, done: int, total: int) -> None:
        nonlocal shown
        bar.update(task, description=plain(stage), completed=done, total=total or None)
        if stage != shown and not console.is_terminal:
            left = bar.tasks[0].time_remaining
            say(stage + (f" ({done / total:.0%} done, about {left:.0f} s left)" if left else ""), error=True)
        shown = stage

    _bars.append(report)
    try:
        with bar:
            yield report
    finally:
        _bars.remove(report)

"""The error that a user can act on."""

from collections.abc import Sequence

MOST_PROBLEMS_SHOWN = 20
CHECK_HINT = "`clinmm check STUDY --data SITES` lists every problem in the data with its remedy, and drafts a mapping."


class ClinmmError(Exception):
    """An error whose message names the file, the cause and the remedy. Commands print it without a traceback."""

    exit_status = 1


def raise_problems(problems: Sequence[str], hint: str | None = None) -> None:
    """Report every problem at once, if there is any."""
    if not problems:
        return
    lines = list(problems[:MOST_PROBLEMS_SHOWN])
    if len(problems) > len(lines):
        lines.append(f"... and {len(problems) - len(lines):,} more.")
    raise ClinmmError("\n".join([*lines, hint] if hint else lines))


def file_problem(error: OSError) -> str:
    """Return the message for a file that could not be read or written."""
    where = f"{error.filename}: " if error.filename else ""
    return f"{where}{error.strerror or error}. Check the path, its permissions and the free disk space."

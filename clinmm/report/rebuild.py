"""Making a run's reports again from its stored figures. It reads no patient and spends no privacy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from clinmm.evaluation.exact import Comparison, SiteResults
from clinmm.evaluation.records import StoredFile, altered
from clinmm.evaluation.results import Results
from clinmm.report.comparison import COMPARISON, NOT_PRIVATE, comparison_report
from clinmm.report.page import REPORT, Page
from clinmm.report.shared import RESULTS, shared_report
from clinmm.report.site import METRICS, site_report
from clinmm.runtime.errors import ClinmmError

_REPORTS: dict[str, tuple[type[StoredFile], Callable[[Any], Page]]] = {
    RESULTS: (Results, shared_report),
    METRICS: (SiteResults, site_report),
    COMPARISON: (Comparison, comparison_report),
}
_PLACES = (RESULTS, f"sites/*/{METRICS}", f"{NOT_PRIVATE}/{COMPARISON}", METRICS, COMPARISON, f"shared/{RESULTS}")


def rebuild_reports(folder: Path) -> list[Path]:
    """Write the reports of a run or of a site's export again: all of them, or none if a file is damaged."""
    pages = {path: _page(path) for pattern in _PLACES for path in sorted(folder.glob(pattern))}
    if not pages:
        raise ClinmmError(
            f"{folder}: not a folder with a {RESULTS} or a site's {METRICS}. "
            "Give the folder of a run, or one from `clinmm-client export`."
        )
    for path, page in pages.items():
        page.write(path.parent)
    return [path.with_name(REPORT) for path in pages]


def _page(path: Path) -> Page:
    stored, report = _REPORTS[path.name]
    content = stored.read(path)
    try:
        return report(content)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        # Reading does not check a task's own details, such as its curves.
        raise altered(path, "its parts do not fit together") from None

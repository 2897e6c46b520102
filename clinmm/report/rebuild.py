"""Making a run's reports again from its stored figures. It reads no patient and spends no privacy."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from clinmm.report.comparison import COMPARISON, NOT_PRIVATE, comparison_report
from clinmm.report.page import REPORT, Page
from clinmm.report.shared import RESULTS, RESULTS_FORMAT, shared_report
from clinmm.report.site import METRICS, site_report
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import read_json

_PAGES: dict[str, Callable[[Mapping[str, Any]], Page]] = {
    RESULTS: shared_report,
    f"sites/*/{METRICS}": site_report,
    f"{NOT_PRIVATE}/{COMPARISON}": comparison_report,
    METRICS: site_report,
    COMPARISON: comparison_report,
}


def rebuild_reports(folder: Path) -> list[Path]:
    """Of a run, or of a site's export. Nothing is written unless every report can be made."""
    pages = {path: _page(path, make) for pattern, make in _PAGES.items() for path in sorted(folder.glob(pattern))}
    if not pages:
        raise ClinmmError(
            f"{folder}: not a folder with a {RESULTS} or a site's {METRICS}. "
            "Give the folder of a run, or one from `clinmm-client export`."
        )
    for path, page in pages.items():
        page.write(path.parent)
    return [path.with_name(REPORT) for path in pages]


def _page(path: Path, make: Callable[[Mapping[str, Any]], Page]) -> Page:
    content = read_json(path, RESULTS_FORMAT)
    try:
        return make(content)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise ClinmmError(
            f"{path}: altered, or not from a study. Copy it again from the run or the export that made it."
        ) from None

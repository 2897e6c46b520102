"""`clinmm.Run`."""

import shutil
from html import escape
from pathlib import Path
from typing import Self

import polars as pl

from clinmm.api.arguments import PathLike, as_path, python_errors
from clinmm.api.model import Model
from clinmm.api.scratch import ScratchFolder
from clinmm.evaluation.metrics import metrics_of
from clinmm.evaluation.results import Results
from clinmm.evaluation.table_one import FIGURE_COLUMNS, every_figure
from clinmm.report.coefficients import coefficient_findings
from clinmm.report.comparators import comparator_findings
from clinmm.report.findings import findings
from clinmm.report.shared import RESULTS
from clinmm.report.statements import cautions, privacy_statement
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder
from clinmm.simulate import is_run

POOLED = "pooled"
_METRICS = {"site": pl.String, "measure": pl.String, "estimate": pl.Float64, "low": pl.Float64, "high": pl.Float64}

_COEFFICIENTS = {
    "term": pl.String,
    **dict.fromkeys(("estimate", "se", "low", "high"), pl.Float64),
    **dict.fromkeys(("not_estimated", "caution"), pl.String),
}


class Run:
    """The results and the model of a finished study. `Study.simulate` makes one, and `open` reads one again.

    A notebook shows it as a table of its results, with its statement on privacy.

    Attributes
    ----------
    metrics : polars.DataFrame
        What the sites released. There is a row for each held-out `site` and `measure`, with the `estimate` and the
        `low` and `high` ends of its 95% interval. With enough sites, the rows of "pooled" have their meta-analysis.
    table_one : polars.DataFrame
        Table 1, with a row for each `feature`, group and `figure`, such as "mean". A group is a `site`, an `outcome`,
        or with neither all patients. Where the noise has `swamped` an `estimate`, read only `low` and `high`.
    coefficients : polars.DataFrame
        For a glm, a row for each `term`: its `estimate`, `se`, `low` and `high`, or why it is `not_estimated`, and any
        `caution`. For another model it has no rows.
    folder : Path
        Where the run's files are. A temporary one lasts as long as this object: `save` keeps a copy.
    report : Path
        The full report, for a browser.
    """

    def __init__(self, folder: Path, scratch: ScratchFolder | None = None) -> None:
        if not (folder / RESULTS).is_file():
            raise ClinmmError(f"{folder}: not a run, since it has no {RESULTS}. Give the folder that a study wrote.")
        self.folder = folder
        self.report = folder / "report.html"
        self._scratch = scratch
        self._results = Results.read(folder / RESULTS)
        found = [*coefficient_findings(self._results), findings(self._results)[0]]
        found += comparator_findings(self._results)
        self._sentences = [*found, privacy_statement(self._results), *cautions(self._results)]
        self._model = Model.load(folder) if (folder / "model").is_dir() else None
        self.metrics = pl.DataFrame(self._results.rows(), _METRICS, orient="row").fill_null(POOLED)
        self.table_one = pl.DataFrame(list(every_figure(self._results.table_one)), FIGURE_COLUMNS, orient="row")
        terms = [{"term": name, **dict(each)} for name, each in self._results.coefficients.items()]
        self.coefficients = pl.DataFrame(terms, _COEFFICIENTS)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Open the folder of a run, whether Python or a command made it.

        Parameters
        ----------
        path : path

        Returns
        -------
        Run

        Examples
        --------
        >>> clinmm.Run.open(run.folder).metrics.equals(run.metrics)
        True
        """
        with python_errors():
            return cls(as_path(path, "path"))

    @property
    def model(self) -> Model:
        """The final model, which has learned from all sites. It stays usable after the run's folder is gone."""
        if not self._results.study.has_model:
            raise ClinmmError(f"{self.folder}: its study only describes the patients. Give the study a model.name.")
        if self._model is None:
            raise ClinmmError(f"{self.folder}: has no model, since its study ended early. Run the study again.")
        return self._model

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Copy the run's folder, with its reports and its model. The reports under `sites/` are not private.

        Parameters
        ----------
        path : path
            The folder to make.
        overwrite : bool
            Replace an earlier run that is there.

        Examples
        --------
        >>> run.save("run")
        >>> clinmm.Run.open("run").report.name
        'report.html'
        """
        with python_errors("path"):
            if (target := as_path(path, "path")).resolve().is_relative_to(self.folder.resolve()):
                raise ClinmmError(f"{target} is in the run's own folder. Choose another path.")
            with new_folder(target, overwrite=overwrite, is_ours=is_run) as draft:
                shutil.copytree(self.folder, draft, dirs_exist_ok=True)

    def __repr__(self) -> str:
        return "\n  ".join([f"Run of {self._results.study.name!r}", *self._sentences])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        measures = metrics_of(self._results.study).brief
        rows = [row("th", ["Held-out site", *(f"{measure.title} (95% interval)" for measure in measures)])]
        for (site,), own in self.metrics.group_by("site", maintain_order=True):
            found = {measure: numbers for _, measure, *numbers in own.rows()}
            rows.append(row("td", [site, *(_interval(found.get(each.key), each.digits) for each in measures)]))
        rows = rows if len(rows) > 1 or self._results.study.has_model else []
        title = f"<h3>{escape(self._results.study.name)}</h3>"
        text = "".join(f"<p>{escape(sentence)}</p>" for sentence in self._sentences)
        # A notebook would typeset whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{"".join(rows)}</table>{text}</div>'


def _interval(numbers: list[float] | None, digits: int) -> str:
    return "{:z.{n}f} ({:z.{n}f} to {:z.{n}f})".format(*numbers, n=digits) if numbers else "not estimated"

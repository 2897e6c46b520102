"""`clinmm.Sites`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

import polars as pl
from pydantic import ValidationError

from clinmm.api.arguments import PathLike, as_path, as_texts, described, in_python_terms, python_errors
from clinmm.api.frames import Frame, as_table, headers, is_frame
from clinmm.api.scratch import ScratchFolder
from clinmm.data.importers import Columns, Job
from clinmm.data.importers.header import column_name
from clinmm.data.importers.in_memory import import_frame
from clinmm.data.importers.options import Options
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError

Values = object | Iterable[object]
"""One value or column name, or a list of them."""


class Sites:
    """The data of several hospitals, as one MEDS folder for each. Make one with `from_frame` or `open`.

    Attributes
    ----------
    path : Path
        The folder, which the commands take as `--data`.
    names : list of str
        The sites' names.
    remarks : list of str
        How `from_frame` read each column, and what it left out.
    """

    def __init__(self, path: Path, remarks: Sequence[str] = (), scratch: ScratchFolder | None = None) -> None:
        self.path = path
        self.names = [site.name for site in find_sites(path)]
        self.remarks = list(remarks)
        self._scratch = scratch

    @classmethod
    def from_frame(
        cls,
        frame: Frame,
        *,
        site: str | None = None,
        subject: str | None = None,
        label: str | None = None,
        one_row_per_patient: bool = False,
        time: str | None = None,
        positive: Values = (),
        unknown: Values = (),
        known: Values = (),
        follow_up: str | None = None,
        follow_up_unit: str | None = None,
        competing: Values = (),
        exclude: Values = (),
        category: Values = (),
        deal: int | None = None,
        pool_below: int | None = None,
        ids: Literal["shared", "per-site"] | None = None,
        code: str | None = None,
        value: str | None = None,
        unit: str | None = None,
        predict_after: str | None = None,
        predict_from: Values = (),
        label_from: Values = (),
        dates: Literal["day-first", "month-first"] | None = None,
        decimal: Literal["point", "comma"] | None = None,
        time_zone: str | None = None,
        recipe: "Sites | PathLike | None" = None,
        new_recipe: bool = False,
        out: PathLike | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Import a pandas or Polars frame, as `clinmm import table` imports a file.

        Parameters
        ----------
        frame : pandas or Polars DataFrame, or a dict of them
            One row for each patient, visit or measurement. A pandas index that has a name counts as a column. A dict
            holds several tables by their names, such as one of patients and one of their measurements.
        site : str, optional
            The column that names each row's hospital.
        subject : str, optional
            The column of the patient's id. Privacy is counted by patient, so only a name that says so, such as
            `patient_id`, is taken unasked.
        label : str, optional
            The outcome to predict. It never becomes a feature.
        one_row_per_patient : bool
            Declare that there is no id, and that no patient has two rows.
        time : str, optional
            The column of each row's time, or of a number that orders a patient's rows.
        positive, unknown, known : a value or a list
            The label's values that mean the outcome; that mean it is not known; and that only look as if they did.
        follow_up, follow_up_unit : str, optional
            For a survival study: the column of the time from a patient's first row to the label's event, or to when
            they were last seen; and its unit, of "min", "h", "d", "w", "mo" and "y".
        competing : a value or a list
            The label's values for events after which the outcome cannot happen.
        exclude, category : a column or a list
            Columns not to read, such as any that is filled in after the prediction; and those whose numbers name
            categories.
        deal : int, optional
            In place of `site`, deal the patients at random into this many artificial sites.
        pool_below : int, optional
            Join the sites of fewer patients than this into pools of at least so many.
        ids : {"shared", "per-site"}, optional
            Whether an id is the same patient at every site.
        code, value, unit : str, optional
            Where each row is one measurement: the columns of what was measured, its value and its unit.
        predict_after : str, optional
            For such rows, when to predict: a time after a patient's first row, such as "24h", or "last-row".
        predict_from, label_from : a name or a list
            In an export of REDCap, the events or instruments that are known at the prediction, and that have the label.
        dates, decimal, time_zone : str, optional
            How to read text such as 01/02/2024 and 1,250, and the zone of times that name none.
        recipe : Sites or path, optional
            An earlier import, whose arguments and choices this one follows.
        new_recipe : bool
            With `overwrite`, do not follow the recipe of the import that is replaced.
        out : path, optional
            The folder to make. By default it is private and temporary, and is removed with the returned object.
        overwrite : bool
            Replace an earlier import in `out`.

        Returns
        -------
        Sites

        Examples
        --------
        >>> sites = clinmm.Sites.from_frame(frame, site="hospital", subject="mrn", label="died")
        >>> sites.names
        ['East', 'North', 'South']
        """
        job = Job(site, deal, ids, dates, time_zone, decimal, pool_below=pool_below)
        columns = Columns(
            subject=subject,
            one_row_per_patient=one_row_per_patient,
            time=time,
            label=label,
            positive=as_texts(positive),
            unknown=as_texts(unknown),
            known=as_texts(known),
            follow_up=follow_up,
            follow_up_unit=follow_up_unit,
            competing=as_texts(competing),
            predict_after=predict_after,
            predict_from=as_texts(predict_from),
            label_from=as_texts(label_from),
            code=code,
            value=value,
            unit=unit,
            exclude=as_texts(exclude),
            category=as_texts(category),
        )
        with python_errors():
            _check_arguments(job, columns)
            excluded = set(map(column_name, columns.exclude))
            is_several = isinstance(frame, Mapping) and any(map(is_frame, frame.values()))
            table = (
                {str(name): _table(each, excluded) for name, each in frame.items()}
                if is_several
                else _table(frame, excluded)
            )
            scratch = None if out else ScratchFolder()
            path = scratch.path / "sites" if scratch else as_path(out, "out")
            earlier = recipe.path if isinstance(recipe, Sites) else as_path(recipe, "recipe") if recipe else None
            found = import_frame(table, path, job, columns, overwrite=overwrite, recipe=earlier, new_recipe=new_recipe)
            return cls(path, [in_python_terms(line) for line in (*found.recipe.sentences(), *found.notes())], scratch)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Open sites that are on disk, such as those that `clinmm import` wrote.

        Parameters
        ----------
        path : path
            A folder with one MEDS folder for each site, or one such folder.

        Returns
        -------
        Sites

        Examples
        --------
        >>> _ = clinmm.Sites.from_frame(frame, site="hospital", subject="mrn", label="died", out="sites")
        >>> clinmm.Sites.open("sites/North").names
        ['North']
        """
        with python_errors():
            return cls(as_path(path, "path"))

    def __repr__(self) -> str:
        return "\n  ".join([f"Sites: {', '.join(self.names)}", *self.remarks])


def as_sites(value: object, argument: str = "sites") -> Sites:
    """Return the sites themselves, or those at a path."""
    if is_frame(value):
        raise ClinmmError(f"{argument} is a frame. Make sites of it first, with clinmm.Sites.from_frame.")
    return value if isinstance(value, Sites) else Sites(as_path(value, argument))


def _table(frame: Frame, excluded: set[str]) -> pl.DataFrame:
    table, _ = as_table(frame, lambda name: name not in excluded)
    # The importer checks that each excluded column is there, but never reads it.
    return table.with_columns(**{name: None for name in headers(frame) if column_name(name) in excluded})


def _check_arguments(job: Job, columns: Columns) -> None:
    """Refuse what the command's parser would have refused."""
    if job.site_by == "file":
        raise ClinmmError("A column of sites cannot be called file. Rename it.")
    given = vars(job) | vars(columns)
    try:
        Options.model_validate({option: given[option] for option in Options.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        name, cause = str(problem["loc"][0]).removesuffix("_by"), problem["msg"].removeprefix("Input ")
        raise ClinmmError(f"{name} {cause}, but is {described(problem['input'])}.") from None

"""`clinmm.Model`."""

import os
from pathlib import Path
from typing import Self

import polars as pl

from clinmm.api.arguments import PathLike, as_path, described, python_errors
from clinmm.api.frames import Frame, as_table, headers, is_frame
from clinmm.api.sites import Sites, as_sites
from clinmm.data.importers import redcap
from clinmm.data.importers.header import column_name
from clinmm.data.mapping.file import NAME
from clinmm.data.store import find_sites
from clinmm.models.equation import EQUATION
from clinmm.models.saved import FILES, MANIFEST, model_files
from clinmm.predict.predictor import PASSES, Predictor
from clinmm.predict.rows import predict_rows
from clinmm.predict.table_layout import LAYOUT, TableLayout
from clinmm.report.card import write_equation
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_folder


class Model:
    """A trained model. It is held in memory, and holds no patient. Take it from `Run.model`, or use `load`."""

    def __init__(self, folder: Path, recalibration: Path | None = None) -> None:
        folder = folder / "model" if (folder / "model" / MANIFEST).is_file() else folder
        self._predictor = Predictor(folder, recalibration)
        self._files = model_files(folder)
        self._layout = TableLayout.read(folder)

    @classmethod
    def load(cls, path: PathLike, *, recalibration: PathLike | None = None) -> Self:
        """Read a saved model.

        Parameters
        ----------
        path : path
            The model's folder, or that of its run.
        recalibration : path, optional
            The recalibration.json of one site's report, which corrects the risks for that site.

        Returns
        -------
        Model

        Examples
        --------
        >>> clinmm.Model.load(run.folder / "model")
        Model 'study': binary, logistic, trained at East, North, South
        """
        with python_errors():
            return cls(as_path(path, "path"), as_path(recalibration, "recalibration") if recalibration else None)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model's folder, for `load` and for the commands. A recalibration is no part of it.

        Parameters
        ----------
        path : path
            The folder to make.
        overwrite : bool
            Replace an earlier model that is there.

        Examples
        --------
        >>> run.model.save("model")
        >>> clinmm.Model.load("model").predict(frame).equals(run.model.predict(frame))
        True
        """
        with python_errors("path"), new_folder(as_path(path, "path"), overwrite=overwrite, is_ours=_is_model) as draft:
            for name, content in self._files.items():
                (draft / name).write_bytes(content)
            write_equation(draft)
            if self._layout:
                self._layout.write(draft)

    def predict(
        self, data: Frame | Sites | PathLike, *, like: Sites | PathLike | None = None, passes: int = PASSES
    ) -> pl.DataFrame:
        """Predict for each row of a frame, or for each stay at some sites.

        A frame's cells are read as those of the training table were. It needs the columns that the model reads, in any
        order, and no label, id or site. If the training table had times, a row with an id and a time also sees its
        patient's earlier rows, as it did in training.

        Parameters
        ----------
        data : pandas or Polars DataFrame, Sites or path
        like : Sites or path, optional
            Read the frame as these sites were read, with their mapping.toml. An error says when this is needed.
        passes : int
            Passes of dropout for the uncertainty, where the model has dropout.

        Returns
        -------
        polars.DataFrame
            The columns of `clinmm predict`, such as `risk`, and a `warning` that says what the model could not use.
            A frame gets one row for each of its own, in their order. Sites get one for each stay in the study's
            cohort, with its `subject_id`, `prediction_time` and `site`.

        Examples
        --------
        >>> new = pl.DataFrame({"age": [50, 80], "sex": ["F", "M"], "lactate": [1.0, None]})
        >>> risks = run.model.predict(new)["risk"]
        >>> bool(risks[0] < risks[1])
        True
        """
        with python_errors():
            if not isinstance(passes, int):
                raise ClinmmError(f"passes should be a whole number, but is {described(passes)}.")
            if isinstance(data, Sites | str | os.PathLike):
                if like is not None:
                    raise ClinmmError("like= is for a frame. Sites are read as they were imported, so leave it out.")
                scored = self._predictor.score_sites(find_sites(as_sites(data).path), passes)
                return pl.concat([site.predictions for site in scored], how="vertical_relaxed")
            if not is_frame(data):
                raise ClinmmError(f"data should be a pandas or Polars DataFrame or Sites, but is {described(data)}.")
            layout, mapping = self._reading(data, like)
            wanted = {*layout.columns, layout.subject, layout.time, layout.notation.time_of_day}
            table, length = as_table(data, wanted.__contains__)
            return predict_rows(self._predictor, table, length, layout, mapping, passes)

    def _reading(self, frame: Frame, like: Sites | PathLike | None) -> tuple[TableLayout, Path | None]:
        """Return how to read a frame, and the mapping to apply to it."""
        study, mapping = self._predictor.study, None
        if like is None:
            layout = self._layout or TableLayout.of_study(study, set(map(column_name, headers(frame))))
        else:
            sites = find_sites(as_sites(like, "like").path)
            layout = TableLayout.of_sites(sites, study)
            mapping = sites[0].path / NAME if layout and layout.mapped_sites and len(sites) == 1 else None
        if layout is None or layout.is_long:
            raise ClinmmError(
                "This model does not predict from one row of a table, or does not record how its table was read. "
                "Import the data as its training data were, as with Sites.from_frame, and predict for those sites. "
                "If it trained on a table of patients or visits, you can instead give those sites as like=."
            )
        if layout.options.predict_from and redcap.is_export(list(map(column_name, headers(frame)))):
            raise ClinmmError(
                f"This model predicts from {', '.join(layout.options.predict_from)}, and not from each row of REDCap. "
                "Import the frame with Sites.from_frame, giving the training sites as recipe=, and predict for those."
            )
        if layout.mapped_sites and not mapping:
            raise ClinmmError(
                f"The {NAME} of {', '.join(layout.mapped_sites)} changed how cells were read, so a row's site matters. "
                "Predict for one site's rows at a time, and give that site's folder as like=."
            )
        return layout, mapping

    def __repr__(self) -> str:
        saved = self._predictor.model
        about = f"{saved.study.task.kind}, {saved.study.model.name}, trained at {', '.join(saved.trained_at)}"
        return f"Model {saved.study.name!r}: {about}{' (synthetic data)' * saved.synthetic}"


def _is_model(folder: Path) -> bool:
    return {path.name for path in folder.glob("[!.]*")} - {LAYOUT, EQUATION} == set(FILES)

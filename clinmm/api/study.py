"""`clinmm.Study`."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from clinmm.api.arguments import PathLike, as_path, as_texts, described, in_python_terms, python_errors
from clinmm.api.scratch import ScratchFolder
from clinmm.api.sites import Sites, Values, as_sites
from clinmm.data.store import find_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import new_file
from clinmm.runtime.toml_writer import toml_text
from clinmm.study import schema
from clinmm.study.features import built_in_dictionary
from clinmm.study.file import study_source_text, written_study
from clinmm.study.roster import numbered_sites
from clinmm.study.toml import read_toml

if TYPE_CHECKING:
    from clinmm.api.run import Run

_FINDING = dict.fromkeys(("site", "level", "topic", "feature", "text", "remedy", "line"), pl.String)
_WIDTH = {"epsilon": pl.Float64, "site": pl.String, "measure": pl.String, "width": pl.Float64}


@dataclass(frozen=True)
class Check:
    """What `Study.check` found. Its figures are exact, and so not private.

    Attributes
    ----------
    passed : bool
        Whether the study can run.
    findings : polars.DataFrame
        Each error and warning: `site`, `level`, `topic`, `feature`, `text`, `remedy`, and a `line` for mapping.toml.
    sites : dict
        For each site, its patient flow, features and unmapped codes, as in `clinmm check --json`.
    """

    passed: bool
    findings: pl.DataFrame
    sites: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Plan:
    """What `Study.plan` worked out.

    Attributes
    ----------
    epsilon, delta : float or None
        What the whole study costs each site. Both are None if privacy is off.
    trainings : polars.DataFrame
        Each fold and the final training, with the sites that are `held_out` and the `sites` that train.
    releases : polars.DataFrame
        Each `release` of a site, with its `steps`, `sampling_rate`, `sensitivity`, noise `sigma` and `share` of the
        budget.
    forecast : polars.DataFrame
        The `width` of the 95% interval of each `measure` at each `site` and `epsilon`. A pooled row has no site, one
        with no noise has no epsilon, and one that would not be estimated has no width. It is empty without sizes.
    enough : float or None
        The smallest of those epsilons at which noise at most doubles the median site's interval of the first measure.
    """

    epsilon: float | None
    delta: float | None
    trainings: pl.DataFrame
    releases: pl.DataFrame
    forecast: pl.DataFrame
    enough: float | None


class Study:
    """What to predict, from which features, with which model and at what privacy. Make one with `draft` or `load`.

    A study never changes: `replace` returns another.

    Attributes
    ----------
    name, task, features, model, training, privacy, aggregation, evaluation
        The keys and tables of the study file, with every default filled in, as in `study.privacy.epsilon`.
    remarks : list of str
        What `draft` left out, and what its author should check.
    """

    def __init__(self, text: str, source: str, remarks: Sequence[str] = ()) -> None:
        self._text = text
        self._study = written_study(read_toml(text, source), source)
        self.remarks = list(remarks)

    @classmethod
    def draft(
        cls,
        sites: Sites | PathLike,
        *,
        name: str = "study",
        built_in: str | None = None,
        labels: str | None = None,
        classes: Values = (),
        data_until: str | date | None = None,
        followed_until: str | None = None,
    ) -> Self:
        """Draft the task and the features from the sites' data, as `clinmm new --from` does.

        No epsilon covers the ranges and categories that a draft takes from patients. Real sites refuse it until its
        author has checked that they may be public, and has set `drafted="declared-public"`.

        Parameters
        ----------
        sites : Sites or path
        name : str
            The study's name in its report.
        built_in : str, optional
            A built-in study whose task to use. By default the task is the sites' label.
        labels : str, optional
            The label files to use, if the sites have several.
        classes : list, optional
            The label's classes, from best to worst.
        data_until, followed_until : str, optional
            The day until which all patients were followed, or the code whose last event ends a patient's follow-up.

        Returns
        -------
        Study

        Examples
        --------
        >>> study = clinmm.Study.draft(sites)
        >>> study.task.labels, study.model.name
        ('died', 'logistic')
        """
        from clinmm.drafting import draft_study

        ends = {"data_until": data_until, "followed_until": followed_until}
        follow_up = {key: str(end) for key, end in ends.items() if end}
        with python_errors():
            text, remarks = draft_study(as_sites(sites).path, str(name), built_in, labels, as_texts(classes), follow_up)
            return cls(text, "The draft", list(map(in_python_terms, remarks)))

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """Read a study file, or a built-in study.

        Parameters
        ----------
        source : path or str
            A TOML file, or a name such as "demo".

        Returns
        -------
        Study

        Examples
        --------
        >>> clinmm.Study.load("demo").privacy.epsilon
        3.0
        """
        with python_errors():
            path = as_path(source, "source")
            is_name = isinstance(source, str) and os.sep not in source
            return cls(study_source_text(str(source) if is_name else path), str(source))

    def replace(self, **changes: Any) -> Self:
        """Return a study with some keys changed, as `--set` changes them. Defaults that depend on those keys follow.

        Parameters
        ----------
        **changes
            A key or a table of the study file. A dict is merged into its table, and None removes a key or a feature.

        Returns
        -------
        Study

        Examples
        --------
        >>> changed = study.replace(privacy={"epsilon": 1}, features={"age": None})
        >>> changed.privacy.epsilon, changed.privacy.delta, "age" in changed.features
        (1.0, 1e-05, False)
        """
        with python_errors():
            content = read_toml(self._text, "replace")
            if isinstance(changes.get("features"), Mapping):
                features = content.get("features", schema.Study.model_fields["features"].default)
                content["features"] = built_in_dictionary(features) if isinstance(features, str) else features
                gone = [name for name, keys in changes["features"].items() if keys is None]
                if unknown := [name for name in gone if name not in content["features"]]:
                    raise ClinmmError(f"There is no feature {unknown[0]!r} to remove. `study.features` lists them.")
            return type(self)(toml_text(_merged(content, changes)), "replace", self.remarks)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the study file, for `load` and for the commands.

        Parameters
        ----------
        path : path
        overwrite : bool
            Replace a file that is there.

        Examples
        --------
        >>> study.save("study.toml")
        >>> clinmm.Study.load("study.toml") == study
        True
        """
        with python_errors("path"), new_file(as_path(path, "path"), overwrite=overwrite) as draft:
            draft.write_text(self._text, encoding="utf-8")

    def check(self, sites: Sites | PathLike, *, accept: bool = False) -> Check:
        """Find what is wrong with each site's data for this study, and draft its mapping.toml, as `clinmm check` does.

        Parameters
        ----------
        sites : Sites or path
        accept : bool
            First accept the suggestions that are left in each mapping.toml.

        Returns
        -------
        Check
            A fault in the data is one of its findings, and raises nothing.

        Examples
        --------
        >>> study.check(sites).passed
        True
        """
        from clinmm.check import check_sites

        with python_errors():
            report = check_sites(self._study, find_sites(as_sites(sites).path), accept=accept)
        findings = [
            each | {key: in_python_terms(each[key]) for key in ("text", "remedy")} for each in report["findings"]
        ]
        return Check(report["passed"], pl.DataFrame(findings, _FINDING), report["sites"])

    def plan(
        self,
        sites: Sites | PathLike | int | None = None,
        *,
        patients: int | Sequence[int] = (),
        rate: float | None = None,
        auroc: float = 0.8,
    ) -> Plan:
        """Work out the trainings, the noise and the widths of the intervals, as `clinmm plan` does. It spends nothing.

        Parameters
        ----------
        sites : Sites, path or int, optional
            The sites, or their number. A study that makes synthetic hospitals needs neither.
        patients : int or list of int, optional
            The patients expected at every site, or at each. Without it, any sites' exact counts are read.
        rate : float, optional
            The share of those `patients` expected to have the outcome.
        auroc : float
            The AUROC expected of the model.

        Returns
        -------
        Plan

        Examples
        --------
        >>> plan = study.plan(sites)
        >>> round(plan.epsilon), len(plan.trainings)
        (3, 4)
        """
        from clinmm.planning.explain import explain, forecast_of
        from clinmm.planning.plan import make_plan

        with python_errors():
            sizes = np.ravel(patients).tolist()
            if not all(isinstance(each, Real) for each in (*sizes, auroc, rate or 0)):
                raise ClinmmError("patients, rate and auroc should be numbers.")
            sites = len(sizes) if sites is None and len(sizes) > 1 else sites
            if sites is None and not self._study.synthetic:
                raise ClinmmError("A plan depends on the sites. Give them, or their number.")
            sites = self._study.synthetic.sites if sites is None and self._study.synthetic else sites
            given = None if isinstance(sites, int) else as_sites(sites)
            folders = find_sites(given.path) if given else []
            names = numbered_sites(sites) if isinstance(sites, int) else [folder.name for folder in folders]
            planned = make_plan(self._study, names)
            plan = explain(planned)
            forecast = forecast_of(planned, folders, sizes, rate, auroc) or {"widths": [], "enough": None}
        privacy = plan["privacy"] or {"total": None, "delta": None, "releases": {}}
        releases = [{"release": name, **release} for name, release in privacy["releases"].items()]
        frames = pl.DataFrame(plan["trainings"]), pl.DataFrame(releases), pl.DataFrame(forecast["widths"], _WIDTH)
        return Plan(privacy["total"], privacy["delta"], *frames, forecast["enough"])

    def simulate(
        self,
        sites: Sites | PathLike | None = None,
        *,
        out: PathLike | None = None,
        seed: int | None = None,
        compare: bool = False,
        network: bool = False,
        start_from: PathLike | None = None,
        overwrite: bool = False,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> "Run":
        """Hold each site out in turn and then train on all, on this machine, as `clinmm simulate` does.

        Parameters
        ----------
        sites : Sites or path, optional
            A study that makes synthetic hospitals needs none.
        out : path, optional
            The folder to make. By default it is private and temporary, and is removed with the returned object.
        seed : int, optional
            Make the run repeatable. A seeded run protects nobody.
        compare : bool
            Also train without privacy, for a report of what privacy cost. That report is not private.
        network : bool
            Run the coordinator and each site as processes of their own.
        start_from : path, optional
            A saved model to begin each training from.
        overwrite : bool
            Replace an earlier run in `out`.
        progress : callable, optional
            Called with the name of the stage, the rounds done, and the rounds in all.

        Returns
        -------
        Run

        Examples
        --------
        >>> run = study.replace(training={"rounds": 3}).simulate(sites, seed=0)
        >>> run.metrics.columns
        ['site', 'measure', 'estimate', 'low', 'high']
        """
        from clinmm.api.run import Run
        from clinmm.simulate import simulate

        with python_errors():
            if not isinstance(seed, int | np.integer | None):
                raise ClinmmError(f"seed should be a whole number, but is {described(seed)}.")
            scratch = None if out else ScratchFolder()
            done = simulate(
                self._study,
                None if sites is None else as_sites(sites).path,
                scratch.path / "run" if scratch else as_path(out, "out"),
                seed=None if seed is None else int(seed),
                network=network,
                compare=compare,
                start_from=as_path(start_from, "start_from") if start_from else None,
                overwrite=overwrite,
                progress=progress or (lambda stage, done, total: None),  # type: ignore[arg-type]
                advise=lambda advice: warnings.warn(in_python_terms(advice), stacklevel=4),
            )
            return Run(done.folder, scratch)

    def __getattr__(self, key: str) -> Any:
        if key not in schema.Study.model_fields:
            raise AttributeError(f"A study has no key or table called {key!r}.")
        return getattr(self._study, key)

    def __setattr__(self, key: str, value: object) -> None:
        if key in schema.Study.model_fields:
            raise ClinmmError(f"A study never changes. Make another with study.replace({key}=...).")
        super().__setattr__(key, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *schema.Study.model_fields]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Study) and self._study.model_dump() == other._study.model_dump()

    def __repr__(self) -> str:
        study = self._study
        privacy = f"epsilon {study.privacy.epsilon:g}" if study.privacy.enabled else "no privacy"
        return "\n  ".join([f"Study {study.name!r}: {study.task.kind}, {study.model.name}, {privacy}", *self.remarks])


def _merged(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(table)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            merged[str(key)] = _merged(table[key] if isinstance(table.get(key), dict) else {}, value)
        else:
            merged[str(key)] = _toml_value(key, value)
    return merged


def _toml_value(key: str, value: object) -> object:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple):
        return [_toml_value(key, each) for each in value]
    if isinstance(value, Mapping):
        return _merged({}, value)
    if not isinstance(value, str | int | float | date):
        raise ClinmmError(f"{key} is {described(value)}. Give text, a number, True or False, a list or a dict.")
    return value

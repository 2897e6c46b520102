"""Several phenotypes, of which a stay may have any. A held-out site releases a binary task's histogram for each.

It adds the mean and spread of how many a patient has, which say how far the phenotypes' errors move together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr

from clinmm.evaluation.metrics import Columns, Outcomes, Scored, TaskMetrics
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimate,
    Estimates,
    Floats,
    Measure,
    Statistic,
    interval,
    stretch,
    whole_numbers,
)
from clinmm.statistics.means import Bounded, Mean, Means
from clinmm.tasks.binary.measures import AUPRC, AUROC, OE_RATIO
from clinmm.tasks.binary.metrics import Metrics as BinaryMetrics
from clinmm.tasks.binary.metrics import fewest_for_all
from clinmm.tasks.multilabel.config import Config

MACRO_AUROC = Measure(
    "macro_auroc",
    "Macro AUROC",
    "logit",
    meaning="the chance that a patient with a phenotype is ranked above one without, averaged over the phenotypes "
    "(0.5 by guessing, 1 at best)",
)
MACRO_AUPRC = Measure("macro_auprc", "Macro AUPRC", "logit")
MACROS = {AUROC.key: MACRO_AUROC, AUPRC.key: MACRO_AUPRC}
OF_EACH = (AUROC, AUPRC, OE_RATIO)
_NUMBER_SHARE, _USUAL_MOST = 0.05, 4


class Metrics(TaskMetrics):
    task: Config
    classes = ("with none of the phenotypes", "with one or more")
    explained_text = "the log-odds of the stay's likeliest phenotype"
    calibration_intercepts = 1
    brief = (MACRO_AUROC, MACRO_AUPRC)
    count_text = "how many patients have any of the phenotypes, how many none, and how many each"
    own_model_text = "a ridge logistic regression for each phenotype, on summaries of the same features"
    enough_text = f"{FEWEST_PER_CLASS} stays with a phenotype, and as many without it"

    def __init__(self, study: AnyStudy) -> None:
        super().__init__(study)
        names = self.names = tuple(sorted(self.task.phenotypes.groups))
        self._binary = BinaryMetrics(study, thresholds=())
        self.measures_of = {name: tuple(_of(measure, name) for measure in OF_EACH) for name in names}
        self.measures = self.brief + tuple(measure for own in self.measures_of.values() for measure in own)
        self.tallies = len(names)
        self._usual = min(len(names), _USUAL_MOST)
        self._number = Means(Bounded("number", 0, len(names)))
        self._gains = np.sqrt([(1 - _NUMBER_SHARE) / len(names), _NUMBER_SHARE])
        self.cells = len(names) * self._binary.cells + self._number.cells
        self.summary_text = (
            f"{self._binary.summary_text}, for each of {len(names)} phenotypes, with sums of how many a patient has"
        )

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        return (labels != 0).astype(np.int64)

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        return np.any(labels, axis=1)

    def tally(self, labels: Outcomes) -> Floats:
        """Return each stay's phenotypes, scaled down if it has very many, which spares the others noise."""
        return labels / np.sqrt(labels.sum(1, keepdims=True).clip(min=self._usual))

    def rates(self, counts: Floats) -> list[float]:
        having = (counts[2:] * self._usual**0.5).clip(min=FEWEST_PER_CLASS)
        return (having / counts[:2].clip(min=1).sum()).clip(max=0.9).tolist()

    def counts_at(self, rate: float | None) -> Floats | None:
        """Each phenotype has this rate."""
        if rate is None:
            return None
        none = (1 - rate) ** self.tallies
        return np.array([none, 1 - none, *[rate / self._usual**0.5] * self.tallies])

    def typical_text(self, auroc: float) -> str:
        return f"{self._binary.typical_text(auroc)} for each phenotype"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        patients = counts[:2].sum()
        having = (counts[2:] * self._usual**0.5).clip(max=patients)
        histograms = np.hstack([self._binary.expected(np.array([patients - own, own]), auroc) for own in having])
        causes = np.random.default_rng(0).normal(size=(2000, 1 + len(having)))
        has = ndtr(0.5 * causes[:, :1] + 0.75**0.5 * causes[:, 1:]) < having / max(patients, 1)
        number = patients * self._number.contributions({"number": has.sum(1)}).mean(0)
        return np.hstack([self._gains[0] * histograms, self._gains[1] * number])

    def is_enough(self, scored: Scored) -> bool:
        return any(map(self._binary.is_enough, _each(scored)))

    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored:
        from clinmm.statistics.ridge import cross_validated, yes_or_no

        return Scored(cross_validated(yes_or_no, features, scored.labels, patients), scored.labels)

    def columns(self, outputs: Floats) -> Columns:
        chances = expit(outputs)
        likeliest = {"risk": chances.max(1), "phenotype": np.array(self.names)[outputs.argmax(1)]}
        return likeliest | {f"probability_{name}": own for name, own in zip(self.names, chances.T, strict=True)}

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        """Return that of each stay's likeliest phenotype."""
        rows, likeliest = np.arange(len(outputs)), outputs.argmax(1)
        return self._binary.uncertainty(outputs[rows, likeliest], passes[rows, :, likeliest])

    def contributions(self, scored: Scored) -> Floats:
        histograms = np.hstack([self._binary.contributions(own) for own in _each(scored)])
        number = self._number.contributions({"number": scored.labels.sum(1)})
        return np.hstack([self._gains[0] * histograms, self._gains[1] * number])

    def released(self, summary: Floats, noise: float) -> Estimates:
        histograms, sums = map(np.divide, np.split(summary, [-self._number.cells]), self._gains)
        number = self._number.released(sums, noise / self._gains[1])["number"]
        released = [self._binary.released(own, noise / self._gains[0]) for own in np.split(histograms, len(self.names))]
        others, events = np.array([np.sum(own["histogram"], 1) for own in released]).T
        patients = max(0.0, (others + events).mean())
        having = ((patients + events - others) / 2).clip(0, patients)
        # The macro measures need both the AUROC and the AUPRC. And of many rare phenotypes, noise would lift some
        # over a narrower margin.
        enough = np.minimum(others, events) >= fewest_for_all(noise / self._gains[0])
        each = [own if is_enough else {} for own, is_enough in zip(released, enough, strict=True)]
        counted = np.array([bool(own.get(AUROC.key)) for own in each])
        stored: Estimates = {"patients": round(patients), "noise": noise, **self._described(having, counted)}
        if noise:
            ratios = self._by_phenotype([{} if "unresolved" in own else own["ratios"] for own in released])
            stored["ratios"] = {key: one for key, one in ratios.items() if one}
        if not counted.any():
            return self.unestimated("too few patients with any phenotype, by the released count") | stored
        together = _correlation(having / max(patients, 1), number)
        macros = {one.key: _macro(list(compress(each, counted)), key, together) for key, one in MACROS.items()}
        return stored | macros | self._by_phenotype(each)

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        each = [self._binary.statistics(own) if self._binary.is_enough(own) else {} for own in _each(scored)]
        found = self._by_phenotype(each)
        for key, macro in MACROS.items():
            parts = [one for own in each if (one := own.get(key))]
            value, slopes = sum(one.value for one in parts), np.sum([one.slopes for one in parts], 0)
            found[macro.key] = Statistic(value / len(parts), slopes / len(parts)) if parts else None
        return found

    def details(self, scored: Scored) -> Estimates:
        return self._described(scored.labels.sum(0), np.array([*map(self._binary.is_enough, _each(scored))]))

    def target(self) -> str:
        return f"which of {len(self.names)} phenotypes are coded {self.horizon_text()}"

    def method_text(self, private: bool) -> str:
        return (
            f"The codes that define a phenotype were kept from the model. {self._binary.method_text(private)} A macro "
            "measure is the mean over the phenotypes that have enough patients at that site, and its interval allows "
            "for phenotypes that come together."
        )

    def _by_phenotype(self, each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {
            own.key: found.get(measure.key)
            for name, found in zip(self.names, each, strict=True)
            for own, measure in zip(self.measures_of[name], OF_EACH, strict=True)
        }

    def _described(self, having: Floats, counted: NDArray[np.bool_]) -> Estimates:
        found: Estimates = {"having": dict(zip(self.names, whole_numbers(having), strict=True))}
        found["counted"] = np.array(self.names)[counted].tolist()
        if 0 < counted.sum() < len(counted):
            covered = f"only {counted.sum()} of the {len(counted)} phenotypes"
            found["caution"] = f"the macro measures cover {covered}, as too few patients have the others"
        return found


def _of(measure: Measure, name: str) -> Measure:
    return replace(measure, key=f"{measure.key}_of_{name}", where=f"of {name}", compared=measure is AUROC)


def _each(scored: Scored) -> list[Scored]:
    return [Scored(outputs, labels) for outputs, labels in zip(scored.outputs.T, scored.labels.T, strict=True)]


def _correlation(rates: Floats, number: Mean | None) -> float:
    """The mean correlation between two phenotypes, from the spread of their sum.

    That between their AUROCs is about this times the correlation of their scores, and so no higher.
    """
    spreads = np.sqrt(rates * (1 - rates))
    pairs = spreads.sum() ** 2 - spreads @ spreads
    return float(np.clip((number.spread - spreads @ spreads) / pairs, 0, 1)) if number and pairs > 0 else 1.0


def _macro(of_each: Sequence[Estimates], key: str, correlation: float) -> Estimate | None:
    """None if a phenotype that counts has no estimate, since the mean of the rest would be another measure.

    The phenotypes share their patients, and so their sampling errors go together. Their noise does not.
    """
    if not all(own[key] for own in of_each):
        return None
    values, errors = np.array([(own[key].estimate, own[key].se) for own in of_each]).T
    sampling = errors.copy()
    for place, own in enumerate(of_each):
        if "unresolved" not in own and (ratio := own.get("ratios", {}).get(key)):
            sampling[place] = (ratio.dispersion * stretch(values[place], "logit")) ** 0.5 / ratio.bottom
    variance = errors @ errors + correlation * (sampling.sum() ** 2 - sampling @ sampling)
    return interval(float(values.mean()), float(variance) / len(errors) ** 2, "logit")

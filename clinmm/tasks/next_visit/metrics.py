"""The codes of the next visit, by their recall among the likeliest, beside a baseline that repeats the patient's own.

Outputs are those of `Head.reported`, and labels those of `Labels.tensor`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from clinmm.evaluation.metrics import Columns, Outcomes, Scored, TaskMetrics
from clinmm.evaluation.performance import BySite, estimates_of
from clinmm.evaluation.settings import AnyStudy
from clinmm.statistics.estimates import (
    FEWEST_PER_CLASS,
    Estimates,
    Floats,
    Measure,
    Statistic,
    normal_scores,
    whole_numbers,
)
from clinmm.statistics.means import Bounded, Means
from clinmm.study.table import duration
from clinmm.study.vocabulary import MOST_NEXT, RANKS
from clinmm.study.words import counted
from clinmm.tasks.next_visit.config import Config

PARTS = {"": "", "new_": "of new codes", "recurring_": "of recurring codes"}
_MEANING = "the share of the next visit's codes that are among the model's {} likeliest, averaged over visits"


def recall(rank: int, part: str = "", *, baseline: bool = False) -> Measure:
    title = f"{'Baseline recall' if baseline else 'Recall'} at {rank}"
    key = f"{'baseline_' * baseline}{part}recall_at_{rank}"
    return Measure(key, title, "logit", meaning=_MEANING.format(rank), where=PARTS[part], compared=not baseline)


def gain(rank: int) -> Measure:
    return Measure(f"gain_at_{rank}", f"Gain at {rank}", "plain", compared=False)


class Metrics(TaskMetrics):
    task: Config
    classes = ("with a new code next", "with only recurring ones")
    count_text = "how many patients have a new code at their next visit, and how often each code comes then"
    summary_text = "sums of each patient's recall and of its square, under the model and under the baseline"
    own_model_text = "each code's rate among the patients who have had it, and among those who have not"
    enough_text = f"{FEWEST_PER_CLASS} stays"
    explains = False

    def __init__(self, study: AnyStudy) -> None:
        super().__init__(study)
        self.names = self.task.visits.vocabulary.names
        self.tallies = len(self.names)
        recalls = [recall(rank, part, baseline=flag) for part in PARTS for rank in RANKS for flag in (False, True)]
        self.measures = (*recalls, *map(gain, RANKS))
        self.brief = (recall(RANKS[0]), recall(RANKS[0], baseline=True), gain(RANKS[0]), recall(RANKS[1]))
        # A gain varies little between patients but spans twice the range, so the noise weighs most on it.
        shares = {self.headline.key: 2, gain(RANKS[0]).key: 8, gain(RANKS[1]).key: 3}
        self._means = Means(*(Bounded(m.key, -(m.scale == "plain"), 1, shares.get(m.key, 1)) for m in self.measures))
        self.cells = self._means.cells

    def truth(self, labels: NDArray[np.float32]) -> Outcomes:
        return labels.astype(np.int16)

    def class_of(self, labels: Outcomes) -> NDArray[Any]:
        return np.all(labels[:, :MOST_NEXT] >= 0, axis=1)

    def tally(self, labels: Outcomes) -> Floats:
        """Return 1 / sqrt(n) for each code of a visit that has n."""
        row, place = np.nonzero(labels[:, :MOST_NEXT])
        tallies = np.zeros((len(labels), self.tallies))
        tallies[row, np.abs(labels[row, place]) - 1] = np.bincount(row)[row] ** -0.5
        return tallies

    def rates(self, counts: Floats) -> list[float]:
        patients, tallies = max(1.0, counts[:2].sum()), counts[2:]
        root_of_size = np.clip(tallies.sum() / patients, 1, MOST_NEXT**0.5)
        # What the noise alone made negative tells its size. Tallies within it are drawn towards zero, in their order.
        noise = np.sqrt(np.square(tallies[tallies < 0]).mean()) if (tallies < 0).any() else 0.0
        shrunk = tallies.clip(min=0) ** 3 / (np.square(tallies) + 4 * noise**2 + 1e-9) + 0.2 + noise / 20
        return (shrunk * root_of_size / patients).clip(1e-6, 0.9).tolist()

    def typical_text(self, auroc: float) -> str:
        return "recalls of about a half, which vary by 0.3 between visits, and gains that vary by 0.15"

    def expected(self, counts: Floats, auroc: float) -> Floats:
        scores = normal_scores()
        values = {m.key: 0.15 * scores if m.scale == "plain" else 0.5 + 0.3 * scores for m in self.measures}
        return counts[:2].sum() * self._means.contributions(values).mean(0)

    def is_enough(self, scored: Scored) -> bool:
        return len(scored.labels) >= FEWEST_PER_CLASS

    def own_model(self, features: NDArray[np.float32], scored: Scored, patients: NDArray[np.int64]) -> Scored:
        from clinmm.tasks.next_visit.local_baseline import cross_validated

        outputs = scored.outputs.copy()
        outputs[:, 0] = cross_validated(scored.labels, patients, len(self.names))
        return Scored(outputs, scored.labels)

    def columns(self, outputs: Floats) -> Columns:
        codes, chances = outputs[:, 0].astype(np.int64), expit(outputs[:, 1])
        names = np.array(self.names)[np.abs(codes) - 1]
        columns: Columns = {"risk": chances[:, 0]}
        for place in range(RANKS[-1]):
            own = {"code": names[:, place], "probability": chances[:, place], "new": codes[:, place] < 0}
            columns |= {f"{name}_{place + 1}": values for name, values in own.items()}
        return columns

    def uncertainty(self, outputs: Floats, passes: Floats) -> Columns:
        return {"risk_sd": expit(passes).std(1)} if passes.shape[1] else {}

    def contributions(self, scored: Scored) -> Floats:
        return self._means.contributions(*_recalls(scored))

    def released(self, summary: Floats, noise: float) -> Estimates:
        found = self._means.released(summary, noise)
        if not (everyone := found[gain(RANKS[0]).key]):
            return self.unestimated("too few patients, by the released count")
        with_new = [one.patients for key, one in found.items() if one and "new_" in key]
        new = min(everyone.patients, float(np.mean(with_new or 0)))
        sizes = {
            "patients": round(everyone.patients),
            "classes": whole_numbers(np.array([new, everyone.patients - new])),
        }
        return sizes | {m.key: (one := found[m.key]) and one.estimate(m.scale) for m in self.measures}

    def statistics(self, scored: Scored) -> dict[str, Statistic | None]:
        return self._means.statistics(*_recalls(scored))

    def findings(self, by_site: BySite) -> list[str]:
        if not (gains := estimates_of(gain(RANKS[0]), by_site).values()):
            return []
        better, worse = sum(one.low > 0 for one in gains), sum(one.high < 0 for one in gains)
        if len(by_site) == 1:
            verdict = "clearly better" if better else "clearly worse" if worse else "not clearly better or worse"
        else:
            verdict = f"clearly better at {better} of {counted(len(gains), 'site')}, and clearly worse at {worse}"
        mean = sum(one.estimate for one in gains) / len(gains)
        return [
            f"Against repeating the patient's earlier codes and adding the commonest, the model was {verdict}. "
            f"Its gain in recall at {RANKS[0]} was {mean:+.3f}{' on average' * (len(gains) > 1)}."
        ]

    def target(self) -> str:
        entries = self.task.visits.codes
        listed = ", ".join(entries[:3]) + " and others" * (len(entries) > 3)
        return f"which of {len(self.names):,} codes ({listed}) the next visit will have"

    def inputs_text(self) -> str:
        return f"those of the visits so far and the {self.task.observe} before {self._moment()}"

    def cohort_text(self) -> str:
        return (
            f"At {self._moment()}, the model predicted {self.target()}. A visit had the codes recorded since "
            "the one before. Visits with none of the codes were passed over, and a patient's last visit was left out."
        )

    def method_text(self, private: bool) -> str:
        return (
            "The baseline lists the patient's earlier codes, the most often recorded first. It fills up with the "
            f"commonest codes of the training sites, by their {'noised ' * private}counts."
        )

    def _moment(self) -> str:
        wait = self.task.visits.coded_within
        return f"each {self.task.index}" + f" plus {wait}" * bool(duration(wait))


def _recalls(scored: Scored) -> tuple[dict[str, Floats], dict[str, NDArray[np.bool_]]]:
    """Each measure of each stay, and whether the stay has any such code."""
    values, weights, stays = {}, {}, len(scored.labels)
    row, slot = np.nonzero(scored.labels[:, :MOST_NEXT])
    codes = scored.labels[row, slot]
    for is_baseline, listed in ((False, scored.outputs[:, 0]), (True, scored.outputs[:, 2])):
        hits = np.abs(listed).astype(np.int16)[row] == np.abs(codes)[:, None]
        for part, which in zip(PARTS, (codes != 0, codes < 0, codes > 0), strict=True):
            sizes = np.bincount(row[which], minlength=stays)
            for rank in RANKS:
                key = recall(rank, part, baseline=is_baseline).key
                found = np.bincount(row[which & hits[:, :rank].any(1)], minlength=stays)
                values[key], weights[key] = found / sizes.clip(min=1), sizes > 0
    for rank in RANKS:
        values[gain(rank).key] = values[recall(rank).key] - values[recall(rank, baseline=True).key]
    return values, weights

"""The measures of a survival task, from `RiskSets` and each group's score, which is log(-log(1 - risk)).

They are those of McLernon et al. (2023) and, with competing events, of van Geloven et al. (2022).
"""

from dataclasses import replace

import numpy as np

from clinmm.statistics.estimates import Floats, Measure, Statistic
from clinmm.tasks.binary.measures import BRIER, OE_RATIO, SLOPE
from clinmm.tasks.survival.config import COMPETING, OUTCOME
from clinmm.tasks.survival.risk_sets import Places, RiskSets, from_top, totals

C_INDEX = Measure(
    "c_index",
    "C-index",
    "logit",
    meaning="the chance that, of two patients, the one who has the outcome first was given the higher risk "
    "(0.5 by guessing, 1 at best)",
)
AUROC = Measure("auroc", "AUROC", "logit")
OBSERVED = Measure("observed_risk", "Observed risk", "logit", compared=False)
COMPETING_RISK = Measure("competing_risk", "Competing events", "logit", compared=False)
KAPLAN_MEIER = Measure("kaplan_meier_risk", "Kaplan-Meier risk", "logit", compared=False)
OF_MODEL = (C_INDEX, AUROC, OE_RATIO, SLOPE, BRIER)
_STEEPEST = 50


def scores_of(log_odds: Floats) -> Floats:
    """Return the scores of risks with these log-odds. NaN counts as the highest."""
    return np.log(np.logaddexp(0, np.nan_to_num(log_odds, nan=40).clip(-40, 40)))


def risks_of(scores: Floats) -> Floats:
    return -np.expm1(-np.exp(scores))


def of_model(sets: RiskSets, scores: Floats) -> dict[str, Statistic | None]:
    """Return each measure of a model."""
    levels = np.unique(scores, return_inverse=True)[1]
    risks = risks_of(scores)
    return {
        C_INDEX.key: concordance(sets, levels),
        AUROC.key: auroc(sets, levels),
        OE_RATIO.key: observed_over_expected(sets, risks),
        SLOPE.key: calibration_slope(sets, scores),
        BRIER.key: sets.mean(np.square(risks - (sets.endings == OUTCOME))),
    }


def concordance(sets: RiskSets, levels: Places) -> Statistic | None:
    """Return Harrell's C. A patient with a competing event never has the outcome (Wolbers et al., 2009)."""
    is_case = sets.endings == OUTCOME
    order = 2 * np.where(sets.endings == COMPETING, sets.last, sets.steps) + ~is_case
    counts = sets.counts
    cases = counts * is_case
    everyone, of_cases = (totals(order, each) for each in (counts, cases))
    within = 0 if sets.tied else of_cases / 2
    after = (from_top(everyone) - everyone + within)[order]
    before = (of_cases.cumsum() - of_cases + within)[order]
    if (pairs := float(cases @ after)) <= 0:
        return None
    ahead = _lead(levels, order, counts)
    behind = _lead(levels, order.max() - order, cases)
    somers = float(cases @ ahead) / pairs
    of_pairs = (is_case * after + before) / pairs
    slopes = (is_case * ahead - behind) / pairs - somers * of_pairs
    return Statistic((1 + somers) / 2, slopes / 2, bottom_slopes=of_pairs)


def _lead(levels: Places, order: Places, counts: Floats) -> Floats:
    """Return, for each group, the count of those later in the order at a lower level, less those at a higher one.

    Each pair is counted at the highest bit in which their levels differ, which takes a sort for each bit.
    """
    span = order.max() + 1
    lead = np.zeros(len(levels))
    for bit in range(int(levels.max()).bit_length()):
        block = levels >> bit
        keys = block * span + order
        ranked = np.argsort(keys)
        summed = np.append(0, counts[ranked].cumsum())
        other = (block ^ 1) * span
        first, end = np.searchsorted(keys[ranked], [other + order + 1, other + span])
        lead += (2 * (block & 1) - 1) * (summed[end] - summed[first])
    return lead


def auroc(sets: RiskSets, levels: Places) -> Statistic | None:
    """Return the AUROC for having had the outcome by the horizon, weighted for censoring (Uno et al., 2007)."""
    is_case = sets.endings == OUTCOME
    cases, others = (totals(levels, sets.shares * group) for group in (is_case, ~is_case))
    if min(cases.sum(), others.sum()) <= 1e-9:
        return None
    above = (from_top(cases) - cases / 2) / cases.sum()
    below = (others.cumsum() - others / 2) / others.sum()
    value = float(cases @ below / cases.sum())
    sizes = np.where(is_case, cases.sum(), others.sum())
    slopes = sets.mean((np.where(is_case, below[levels], above[levels]) - value) / sizes).slopes
    return Statistic(value, slopes, bottom_slopes=sets.mean(1 / sizes).slopes + 2 / sets.at_risk[0])


def observed_over_expected(sets: RiskSets, risks: Floats) -> Statistic | None:
    observed = sets.incidence(OUTCOME)
    if (expected := float(sets.counts @ risks)) <= 0 or observed.value <= 0:
        return None
    stays = sets.at_risk[0]
    value = observed.value * stays / expected
    slopes = (observed.value + stays * observed.slopes - value * risks) / expected
    return Statistic(float(value), slopes, bottom_slopes=risks / expected)


def calibration_slope(sets: RiskSets, scores: Floats) -> Statistic | None:
    """Return the score's coefficient in Cox's model, or with competing events Fine and Gray's, if it is finite.

    The events of one step leave its risk set halfway through, which comes close to Efron's rule.
    """
    is_case, competed = sets.endings == OUTCOME, sets.endings == COMPETING
    events = sets.by_step(sets.counts * is_case)
    gone = (1 - sets.tied / events.clip(min=1)) / 2
    followed = sets.at_risk / sets.survival.clip(min=1e-12)
    kept_on = competed / followed[sets.steps]
    centred = scores - sets.counts @ scores / sets.at_risk[0]

    def at_risk(values: Floats) -> Floats:
        earlier = sets.by_step(values * kept_on)
        still = from_top(sets.by_step(values)) - gone * sets.by_step(values * is_case)
        return still + followed * (earlier.cumsum() - earlier)

    def while_at_risk(values: Floats) -> Floats:
        later = from_top(values * followed) - values * followed
        return values.cumsum()[sets.steps] - is_case * (gone * values)[sets.steps] + kept_on * later[sets.steps]

    slope = 0.0
    for _ in range(60):
        relative = np.exp((slope * centred).clip(-_STEEPEST, _STEEPEST))
        total, first, second = (at_risk(sets.counts * relative * centred**power) for power in range(3))
        total = np.where(total > 1e-30, total, np.inf)
        mean = first / total
        if (information := float(events @ (second / total - mean**2))) <= 1e-7 * abs(events.sum()):
            return None
        step = ((sets.counts * is_case) @ centred - events @ mean) / information
        if abs(step) < 1e-7:
            hazard = events / total
            expected = relative * (centred * while_at_risk(hazard) - while_at_risk(hazard * mean))
            return Statistic(slope, (is_case * (centred - mean[sets.steps]) - expected) / information)
        slope += float(step / max(1, abs(step) * (information / events.sum()) ** 0.5))
    return None


def of_curves(sets: RiskSets, causes: int, step: int | None = None) -> dict[str, Statistic]:
    """Return the risks that were observed up to a step, or the horizon. They do not depend on a model."""
    found = {OBSERVED.key: sets.incidence(OUTCOME, step)}
    if causes > 1:
        found[COMPETING_RISK.key] = sets.incidence(COMPETING, step)
        found[KAPLAN_MEIER.key] = sets.kaplan_meier(step)
    # With nobody or everybody, the delta method would give an interval of no width.
    return {
        key: replace(one, out_of=float(sets.at_risk[0])) if not 1e-9 < one.value < 1 - 1e-9 else one
        for key, one in found.items()
    }

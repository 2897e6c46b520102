"""Twelve weeks of rehabilitation, then a risk stratum and the actions that follow from the patient's state.

Each modality shows something that no other shows well: the heart in the vitals, nutrition in the labs, function in the
scales, mood in the notes, the lungs in an image, pain in the medication, and the disease in its code.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import expit

from clinmm.data.importers.offsets import events
from clinmm.data.synthetic.recorder import Hospital, Recorder
from clinmm.study.features import built_in_dictionary

HOSPITALS = (
    Hospital("teaching", 1.4, 44, 0.15, 0.0, 72),
    Hospital("general", 1.1, 50, 0.0, 0.1, 96, ("images",)),
    Hospital("specialist", 0.9, 38, 0.1, -0.2, 72, ("notes",)),
    Hospital("community", 0.6, 55, -0.15, 0.2, 120, ("labs", "medication")),
)
STRATA = ("low", "moderate", "high", "critical")
_CUTS = (-0.7, 0.9, 2.4)
_WEEK, _WEEKS = 24 * 7, 12
# Loadings on the states of the heart, nutrition, function, mood, the lungs and pain. Higher is worse.
_RISK = (0.6, 0.5, 0.7, 0.45, 0.45, 0.4)
_LOADINGS = {
    "heart_rate": (0.7, 0, 0, 0, 0, 0.1),
    "mean_pressure": (-0.6, 0, 0, 0, 0, 0),
    "respiratory_rate": (0.3, 0, 0, 0, 0.1, 0),
    "albumin": (0, -0.8, 0, 0, 0, 0),
    "haemoglobin": (0, -0.6, 0, 0, 0, 0),
    "creatinine": (0.2, 0, 0, 0, 0, 0),
    "barthel_index": (0, 0, -0.8, 0, 0, 0),
    "berg_balance": (0, 0, -0.7, 0, 0, 0),
    "pain_score": (0, 0, 0, 0, 0, 0.3),
}
_MOODS: tuple[tuple[str, ...], ...] = (
    ("depression", "low mood"),
    ("anxiety", "panic attacks"),
    ("insomnia", "poor sleep"),
    ("apathy",),
)
# Each disease's share of patients, and its effect on the risk.
_DISEASES = {
    "G71.3": (0.3, 0.5),
    "G12.21": (0.12, 1.5),
    "E74.02": (0.18, 0.3),
    "D83.9": (0.2, 0.0),
    "Q79.60": (0.2, -0.5),
}


def records(recorder: Recorder) -> Iterator[pl.DataFrame]:
    random, count = recorder.random, len(recorder)
    age = yield from recorder.people()
    yield events(recorder.patients, "REHABILITATION_ADMISSION", 0)
    shares, effects = np.array(list(_DISEASES.values())).T
    disease = random.choice(len(_DISEASES), count, p=shares)
    codes = np.char.add("ICD10CM/", np.array(list(_DISEASES))[disease])
    yield from recorder.codes("codes", disease >= 0, codes, -_WEEK)

    first = random.normal(recorder.hospital.severity, 0.9, (count, len(_RISK)))
    change = random.normal(0, 0.8, first.shape)
    dictionary, window = built_in_dictionary("rehabilitation"), (0, _WEEK * _WEEKS)
    gaps = {"labs": 3 * _WEEK, "scales": _WEEK}
    yield from recorder.measurements(dictionary, _LOADINGS, first, change / (7 * _WEEKS), window, gaps)
    for week in range(_WEEKS):
        _, _, function, mood, lungs, pain = (first + change * week / _WEEKS).T
        hour = _WEEK * week + 12
        yield from recorder.codes("medication", random.random(count) < expit(2 * pain - 1.5), "RXNORM/7052", hour)
        yield from recorder.codes("medication", random.random(count) < expit(function - 1.5), "RXNORM/1292", hour)
        if week % 4 == 3:
            findings = {words: random.random(count) < expit(1.5 * mood - 0.7) for words in _MOODS}
            yield from recorder.notes("NOTE//nursing", hour, findings)
        if week == _WEEKS - 3:
            yield from recorder.images(
                "IMAGE//chest_xray", hour, random.random(count) < 0.8, 1.2 * expit(1.5 * lungs - 0.5)
            )

    last = first + change
    risk = last @ _RISK + 0.3 * change @ _RISK + effects[disease] + 0.025 * (age - 45) + recorder.hospital.log_odds
    stratum = np.digitize(risk + random.logistic(0, 0.45, count), _CUTS)
    now = _WEEK * _WEEKS
    yield from recorder.codes("risk", stratum >= 0, np.char.add("RISK//", np.array(STRATA)[stratum]), now + 1)
    for order, (action, chosen) in enumerate(_plan(last + random.normal(0, 0.3, last.shape), stratum).items()):
        yield from recorder.codes("plan", chosen, f"ACTION//{action}", now + 2 + order)


def _plan(state: np.ndarray, stratum: np.ndarray) -> dict[str, np.ndarray]:
    """Who gets each action, in order. No one gets two kinds of monitoring, or two of the last three actions."""
    heart, nutrition, function, mood, lungs, pain = (state > 0.9).T
    rests = heart & (stratum == 3)
    return {
        "increase_monitoring": stratum >= 2,
        "routine_monitoring": stratum == 1,
        "reduce_monitoring": stratum == 0,
        "cardiology_consultation": heart,
        "respiratory_therapy": lungs,
        "nutrition_support": nutrition,
        "pain_review": pain,
        "psychology_referral": mood,
        "bed_rest": rests,
        "intensive_physiotherapy": function & ~rests,
        "community_reintegration": (stratum == 0) & ~function,
    }

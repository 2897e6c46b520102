"""Years of hospital visits. Chronic diseases stay and lead to others, and each makes some acute ones likelier.

A disease that a patient has is not coded at every visit, and hospitals differ in how much they code.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import expit, logit

from clinmm.data.importers.offsets import events
from clinmm.data.synthetic.recorder import Hospital, Recorder
from clinmm.study.features import built_in_dictionary

HOSPITALS = (
    Hospital("teaching", 1.4, 62, 0.25, 0.5, 24),
    Hospital("general", 1.1, 66, 0.0, 0.0, 24),
    Hospital("regional", 0.9, 59, -0.1, 0.2, 24),
    Hospital("community", 0.6, 71, -0.15, -0.4, 24, ("labs",)),
)
"""`log_odds` is that of coding a chronic disease."""
_MOST_VISITS, _RETURNS, _HOURS_IN_STAY = 8, 0.7, 96
# Each cluster's chronic diseases, every one of which makes the next likelier, and then its acute ones. ICD-10.
_CLUSTERS = {
    "heart": ("I10 I25 I48 I50 I42 I34", "I21 I20 I47 J81 R55 R07"),
    "metabolism": ("E78 E66 E11 N18 D63 G63", "N17 E87 E16 L03 L97 E86"),
    "lungs": ("F17 J44 J43 I27 J47 J84", "J18 J96 J20 J15 R06 J90"),
    "liver": ("F10 K76 K70 K74 I85 D69", "K85 K92 R18 K72 K29 E83"),
    "brain": ("I67 I69 F01 G30 G40 G20", "I63 G45 F05 N39 J69 R29"),
    "bones": ("M17 M16 M81 M48 M06 M10", "S72 M54 S32 I26 I82 D62"),
    "mood": ("F41 F32 G47 F33 K58 G43", "R45 R51 R10 T43 R42 K59"),
    "cancer": ("C18 C77 C78 C79 D64 E46", "K56 D70 A41 R50 R11 K65"),
}
_CHRONIC, _ACUTE = (np.array([each[part].split() for each in _CLUSTERS.values()]) for part in (0, 1))
_PREVALENCE = np.array([0.3, 0.22, 0.14, 0.07, 0.07, 0.12, 0.12, 0.05])
_BY_AGE = np.array([0.04, 0.01, 0.01, -0.02, 0.06, 0.04, -0.03, 0.02])
_LOADINGS = {"creatinine": (0, 0, 1.5), "glucose": (1.5, 0, 0), "haemoglobin": (0, -1.5, -0.5)}


def records(recorder: Recorder) -> Iterator[pl.DataFrame]:
    random, count, stages = recorder.random, len(recorder), _CHRONIC.shape[1]
    age = yield from recorder.people()
    prone = logit(_PREVALENCE) + recorder.hospital.severity + (age[:, None] - 65) * _BY_AGE
    has = np.zeros((count, *_CHRONIC.shape), bool)
    has[..., 0] = random.random(prone.shape) < expit(prone)

    def progress() -> None:
        after = np.concatenate([expit(prone - 2)[..., None], 0.003 + 0.22 * has[..., :-1]], -1)
        has[:] |= random.random(has.shape) < after

    for _ in range(3):
        progress()
    visits = np.minimum(random.geometric(1 - _RETURNS, count) + (random.random(count) < 0.7), _MOST_VISITS)
    hours = np.zeros(count)
    for visit in range(_MOST_VISITS):
        progress()
        acute = (0.004 + 0.11 * has.sum(-1, keepdims=True)) * 0.75 ** np.arange(stages)
        coded = [has & (random.random(has.shape) < expit(recorder.hospital.log_odds)), random.random(has.shape) < acute]
        row, column = np.nonzero(np.hstack([each.reshape(count, -1) for each in coded]) & (visits > visit)[:, None])
        names = np.char.add("ICD10CM/", np.append(_CHRONIC, _ACUTE))[column]
        stays = recorder.patients.with_columns(hour=hours + _HOURS_IN_STAY)
        yield events(stays.filter(visits > visit), "HOSPITAL_DISCHARGE", pl.col("hour"))
        yield events(stays[row].with_columns(name=names), pl.col("name"), pl.col("hour"))
        state = np.stack([has[:, code == _CHRONIC][:, 0] for code in ("E11", "C18", "N18")], 1).astype(float)
        yield from _labs(recorder, state, hours, visits > visit)
        hours = hours + _HOURS_IN_STAY + random.gamma(2, 2000, count).round() + 24


def _labs(recorder: Recorder, state: np.ndarray, hours: np.ndarray, came: np.ndarray) -> Iterator[pl.DataFrame]:
    starts = recorder.patients.select("subject_id", start=hours.astype(int)).filter(came)
    dictionary, window = built_in_dictionary("icu"), (0, _HOURS_IN_STAY)
    for rows in recorder.measurements(dictionary, _LOADINGS, state, 0 * state, window, {"labs": 48}):
        timed = rows.join(starts, on="subject_id", maintain_order="left")
        yield timed.with_columns(pl.col("time") + pl.duration(hours="start")).drop("start")

"""A day on a ward, and whether pneumonia is coded at discharge.

Pneumonia shows a little in each of the vitals' trend, the labs, a note and a chest X-ray. Chronic lung disease makes it
likelier, and comes under many codes that only the ICD hierarchy puts together.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import expit

from clinmm.data.importers.offsets import events
from clinmm.data.synthetic.recorder import Hospital, Recorder
from clinmm.study.features import built_in_dictionary

HOSPITALS = (
    Hospital("teaching", 1.4, 61, 0.1, -1.5, 3),
    Hospital("general", 1.1, 67, 0.0, -1.3, 4, ("lactate",)),
    Hospital("community", 0.9, 70, -0.1, -1.7, 4, ("notes",)),
    Hospital("rural", 0.6, 72, 0.0, -1.1, 6, ("images", "lactate")),
)
# Each feature's loading on inflammation and on breathing.
_LOADINGS = {
    "heart_rate": (0.4, 0.3),
    "mean_pressure": (-0.2, 0),
    "respiratory_rate": (0.1, 0.7),
    "temperature": (0.8, 0),
    "pulse_oximetry": (0, -0.6),
    "white_cells": (0.7, 0),
    "lactate": (0.3, 0.2),
    "urea_nitrogen": (0.2, 0),
    "sodium": (-0.2, 0),
}
# Each finding's share of patients without pneumonia, and with it.
_FINDINGS = {
    ("cough", "coughing", "productive cough"): (0.25, 0.6),
    ("fever", "pyrexia"): (0.2, 0.45),
    ("dyspnea", "dyspnoea", "shortness of breath"): (0.25, 0.5),
    ("crackles", "rales"): (0.08, 0.35),
    ("headache", "headaches"): (0.2, 0.2),
    ("nausea", "vomiting"): (0.25, 0.15),
    ("dysuria", "painful urination"): (0.2, 0.05),
}
_LUNG_DISEASES = ["J41.0", "J41.1", "J42", "J43.1", "J43.2", "J43.9", "J44.0", "J44.1", "J44.9", "J47.1", "J47.9"]
_OTHER_DISEASES = ["I10", "I48.0", "I50.9", "E11.9", "E78.5", "E03.9", "K21.9", "M17.9", "M81.0", "N18.9", "F32.9"]


def records(recorder: Recorder) -> Iterator[pl.DataFrame]:
    random, count = recorder.random, len(recorder)
    age = yield from recorder.people()
    yield events(recorder.patients, "HOSPITAL_ADMISSION", 0)
    lung_disease, steroids = random.random(count) < 0.25, random.random(count) < 0.1
    for has, codes in ((lung_disease, _LUNG_DISEASES), (random.random(count) < 0.7, _OTHER_DISEASES)):
        yield from recorder.codes("codes", has, np.char.add("ICD10CM/", random.choice(codes, count)), -24 * 90)
    yield from recorder.codes("medication", steroids, "RXNORM/8640", 2)
    ill = random.random(count) < expit(
        recorder.hospital.log_odds + 0.02 * (age - 65) + 1.2 * lung_disease + 0.7 * steroids
    )

    state = random.normal(recorder.hospital.severity - 0.3, 0.9, (count, 2)) + 0.3 * ill[:, None]
    drift = random.normal(0, 0.6, (count, 2)) + 0.5 * ill[:, None]
    yield from recorder.measurements(built_in_dictionary("icu"), _LOADINGS, state, drift, (0, 24), {"labs": 14})
    findings = {words: random.random(count) < np.where(ill, *shares[::-1]) for words, shares in _FINDINGS.items()}
    yield from recorder.notes("NOTE//admission", 3, findings)
    shadow = random.normal(0.15 + 0.4 * ill, 0.3).clip(0, 1.2)
    yield from recorder.images("IMAGE//chest_xray", 5, random.random(count) < 0.85, shadow)

    stays = recorder.patients.with_columns(end=25 + random.exponential(96, count))
    yield events(stays, "HOSPITAL_DISCHARGE", pl.col("end"))
    yield events(stays.filter(ill), "ICD10CM/J18.9", pl.col("end"))

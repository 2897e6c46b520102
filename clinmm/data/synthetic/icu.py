"""Two days of intensive care, how long the stay lasts, what it is coded with, and whether the patient dies.

Four hidden states drive a stay. Circulation and brain show in the vitals, kidney and infection in the labs.
Chronic disease shows only in codes, and age only in the static features. All of them bear on death.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import expit

from clinmm.data.importers.offsets import events
from clinmm.data.synthetic.recorder import Hospital, Recorder
from clinmm.study.features import built_in_dictionary

_HOURS = 48
_READMITTED = 0.08
# Each feature's loading on circulation, brain, kidney and infection.
_LOADINGS = {
    "heart_rate": (0.6, 0, 0, 0.2),
    "mean_pressure": (-0.7, 0, 0, 0),
    "respiratory_rate": (0.4, 0, 0, 0.3),
    "temperature": (0, 0, 0, 0.4),
    "pulse_oximetry": (-0.3, 0, 0, 0),
    "glasgow_coma_scale": (0, -0.8, 0, 0),
    "creatinine": (0, 0, 0.8, 0),
    "urea_nitrogen": (0, 0, 0.7, 0),
    "bicarbonate": (-0.2, 0, -0.4, 0),
    "lactate": (0.4, 0, 0, 0.5),
    "white_cells": (0, 0, 0, 0.7),
    "platelets": (0, 0, 0, -0.4),
    "sodium": (0, 0, 0, 0),
}
# Each diagnosis's share of patients, and its effect on the log-odds of death.
_DIAGNOSES = {"I50.9": (0.2, 0.7), "N18.3": (0.15, 0.4), "J44.9": (0.12, 0.5), "C78.0": (0.07, 1.6)}
# What a stay is coded with at its end: each code's log-odds, and its loading on the four states.
_ACUTE = {
    "R57.9": (-2.2, (1.5, 0, 0, 0.3)),
    "G93.40": (-2.0, (0, 1.5, 0, 0)),
    "N17.9": (-1.6, (0.3, 0, 1.5, 0)),
    "A41.9": (-1.8, (0.3, 0, 0, 1.5)),
    "J96.00": (-1.2, (0.8, 0.8, 0, 0.3)),
    "J18.9": (-1.9, (0, 0, 0, 0.8)),
    "I48.91": (-1.7, (0.6, 0, 0, 0)),
    "I21.4": (-2.0, (0.6, 0, 0, -0.4)),
    "I63.9": (-2.4, (-0.3, 1.0, 0, -0.3)),
    "Z51.89": (9.0, (0, 0, 0, 0)),  # Aftercare, so that every stay has a code.
}


HOSPITALS = (
    Hospital("teaching", 1.4, 61, 0.25, -2.9, 2),
    Hospital("general", 1.1, 67, 0.0, -2.7, 3, ("lactate",)),
    Hospital("cardiac", 0.9, 70, -0.15, -3.0, 2, ("glasgow_coma_scale", "platelets")),
    Hospital("rural", 0.6, 72, -0.1, -2.3, 5, ("lactate", "bicarbonate", "codes")),
)


def records(recorder: Recorder) -> Iterator[pl.DataFrame]:
    hospital, random, dictionary = recorder.hospital, recorder.random, built_in_dictionary("icu")
    age = yield from recorder.people()
    coder = random.spawn(1)[0]
    log_odds = hospital.log_odds + 0.035 * (age - 65)
    for code, (share, effect) in _DIAGNOSES.items():
        has = random.random(len(recorder)) < share * age / 65
        log_odds += effect * has
        yield from recorder.codes("codes", has, f"ICD10CM/{code}", -24)
    stays = recorder.patients.with_columns(log_odds=log_odds)
    for start in (0.0, 24.0 * 200):
        state = random.normal(hospital.severity, 1, (len(stays), 4))
        drift = random.normal(0, 0.5, state.shape)  # A day's change: who is getting worse matters too.
        risk = expit(stays["log_odds"].to_numpy() + (state + drift) @ np.array([0.7, 0.6, 0.6, 0.5]))
        died, days = random.random(len(stays)) < risk, 6 * random.exponential(1, len(stays)) ** 0.6
        end = start + _HOURS + 1 + 24 * (days * np.exp(0.2 * (state + drift).sum(1))).clip(max=180)
        stays = stays.with_columns(end=end)
        yield events(stays, "ICU_ADMISSION", start)
        yield from replace(recorder, patients=stays).measurements(
            dictionary, _LOADINGS, state, drift, (start, _HOURS), {"labs": 14}
        )
        ventilated = random.random(len(stays)) < expit(state[:, 0] + state[:, 1] - 1)
        yield events(stays.filter(ventilated), "SNOMED/40617009", start + 1)
        for code, (base, loading) in _ACUTE.items():
            has = coder.random(len(stays)) < expit(base + (state + drift) @ np.array(loading))
            yield events(stays.filter(has), f"ICD10CM/{code}", pl.col("end"))
        yield events(stays, "HOSPITAL_DISCHARGE", pl.col("end"))
        yield events(stays.filter(died), "MEDS_DEATH", pl.col("end"))
        stays = stays.filter(~died & (random.random(len(stays)) < _READMITTED))

"""A bleed in the brain: a scan on admission, six hours of observation, and up to three later scans.

Some hematomas go on bleeding, and level off within about a day. That is likelier, and larger, with a high blood
pressure, poor clotting, a spot sign and an early first scan. It is all made up, and was fitted to no patients.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import expit

from clinmm.data.importers.offsets import events
from clinmm.data.synthetic.recorder import Hospital, Recorder
from clinmm.study.features import built_in_dictionary

HOSPITALS = (
    Hospital("stroke-centre", 1.4, 64, 0.2, -1.5, 0.5),
    Hospital("teaching", 1.1, 67, 0.1, -1.6, 1),
    Hospital("general", 0.9, 72, -0.1, -1.4, 1, ("platelets",)),
    Hospital("rural", 0.6, 74, -0.2, -1.2, 2, ("inr", "codes")),
)
_OBSERVED = 6
_SCANS = ((6, 0.85), (24, 0.95), (66, 0.85))
"""Hours after the prediction, and the share of patients who have each."""
_SCAN_ERROR = 0.07
# Loadings on the states of blood pressure, clotting and consciousness. Higher is worse.
_LOADINGS = {
    "systolic_pressure": (0.8, 0, 0),
    "diastolic_pressure": (0.6, 0, 0),
    "heart_rate": (0.1, 0, 0.2),
    "glasgow_coma_scale": (0, 0, -0.8),
    "inr": (0, 0.8, 0),
    "platelets": (0, -0.5, 0),
    "glucose": (0, 0, 0.3),
}


def records(recorder: Recorder) -> Iterator[pl.DataFrame]:
    random, count, dictionary = recorder.random, len(recorder), built_in_dictionary("hematoma")
    yield from recorder.people()
    yield events(recorder.patients, "STROKE_ADMISSION", 0)
    size, onset = random.normal(recorder.hospital.severity, 1, count), np.exp(random.normal(1.2, 0.7, count))
    anticoagulated = random.random(count) < 0.15
    state, drift = random.normal(0, 1, (count, 3)), random.normal(0, 2, (count, 3)) * (1, 0, 1)
    state[:, 1] += 1.5 * anticoagulated - 0.2
    state[:, 2] = 0.7 * size + 0.7 * state[:, 2]
    pressure, clotting = state[:, 0] + drift[:, 0] * _OBSERVED / 24, state[:, 1]
    tendency = 0.6 * pressure + 0.6 * clotting + 0.3 * size - 0.8 * np.log(onset / 3.3)
    bleeds = random.random(count) < expit(recorder.hospital.log_odds + 0.5 + tendency)
    drift[:, 2] += 3 * bleeds

    yield events(recorder.patients.with_columns(onset=onset), "STROKE_ONSET", -pl.col("onset"))
    yield from recorder.codes("medication", anticoagulated, "RXNORM/11289", 0)
    yield from recorder.codes("codes", random.random(count) < np.where(bleeds, 0.55, 0.12), "FINDING//spot_sign", 0.5)
    yield from recorder.measurements(dictionary, _LOADINGS, state, drift, (0, _OBSERVED), {"labs": 3})

    growth = np.where(bleeds, random.gamma(4, 0.11 * np.exp(0.15 * tendency)), 0) + random.normal(0, 0.05, count)
    hours_to_level, shrinking = np.exp(random.normal(2.2, 0.4, count)), random.normal(0.03, 0.03, count)
    volume = dictionary["hematoma_volume"]
    planned = [(_OBSERVED + hours * random.uniform(0.8, 1.08, count), share) for hours, share in _SCANS]
    for hour, share in [(np.full(count, 0.5), 1.0), *planned]:
        change = growth * -np.expm1(-hour / hours_to_level) - shrinking * hour / 72
        value = 14 * np.exp(0.8 * size + change + random.normal(0, _SCAN_ERROR, count))
        rows = recorder.patients.with_columns(hour=hour, value=value.clip(*volume["range"]).round(1))
        rows = rows.filter(random.random(count) < share)
        yield events(rows, volume["codes"][0], pl.col("hour"), pl.col("value"), pl.lit(volume["unit"]))

"""What a site releases in a training by DP-SGD."""

import math

from clinmm.evaluation.metrics import metrics_of
from clinmm.methods.dp_sgd.config import Config
from clinmm.privacy.query import Descent, Query
from clinmm.study.schema import Study

CALIBRATION_SHARE, CALIBRATION_ROUNDS = 0.04, 3
CALIBRATION_BOUNDS = (1.42, 0.5)
"""The longest gradient, and the longest Jacobian, that one stay adds to a round of calibration."""


def queries(study: Study, share: float) -> list[Query]:
    """Return the updates of the weights and, where clipping would bias the model's risks, their calibration."""
    config = study.training
    assert isinstance(config, Config)
    private = study.privacy.enabled
    cap = study.task.most_rows
    intercepts = metrics_of(study).calibration_intercepts if private else 0
    update = Query(
        "training",
        "updates of the model's weights",
        size=None,
        bound=study.gradient_clip,
        share=share - CALIBRATION_SHARE * bool(intercepts),
        stays=cap,
        sampling_rate=config.sampling_rate,
        rounds=config.rounds,
        descent=Descent(
            config.learning_rate,
            config.local_steps or 1,
            pull=config.proximal if config.strategy == "fedprox" else 0.0,
            buckets=study.privacy.buckets if private and study.model.graph == "patients" else 0,
        ),
    )
    calibration = Query(
        "calibration",
        "sums of the errors in a trained model's risks, by which to correct them",
        size=(intercepts + 1) * (intercepts + 2),
        bound=cap * math.hypot(*CALIBRATION_BOUNDS),
        share=CALIBRATION_SHARE,
        stays=cap,
        rounds=CALIBRATION_ROUNDS,
    )
    return [update, calibration] if intercepts else [update]

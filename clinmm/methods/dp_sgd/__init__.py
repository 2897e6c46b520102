"""Federated DP-SGD, and then the calibration of its risks."""

CALIBRATION_SHARE, CALIBRATION_ROUNDS = 0.04, 3
CALIBRATION_BOUNDS = (1.21, 0.5)
"""The longest gradient, and the longest Jacobian, that one stay adds to a round of calibration."""
CALIBRATION_TEXT = "sums of the errors in a trained model's risks, by which to correct them"

"""Federated DP-SGD, and then the calibration of its risks."""

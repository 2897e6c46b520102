"""Estimates, intervals and meta-analysis, with no input or output."""

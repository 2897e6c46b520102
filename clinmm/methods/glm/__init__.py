"""Generalised linear models, fitted by Newton's method on sums over the sites."""

"""The error that clinmm raises on bad input."""

from clinmm.runtime.errors import ClinmmError

__all__ = ["ClinmmError"]

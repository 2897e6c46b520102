"""The codes of a patient's next visit."""

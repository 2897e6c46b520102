"""Whether an outcome happens."""

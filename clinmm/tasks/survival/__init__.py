"""The time until an outcome, where follow-up may end first and other events may compete with it."""

"""A task with no outcome. It only says which stays a study describes."""

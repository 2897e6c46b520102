"""No model: a study that only describes its cohort."""

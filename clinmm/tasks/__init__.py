"""What a study predicts: one folder for each kind in `clinmm.study.registry.TASKS`."""

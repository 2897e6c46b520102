"""How a study reaches its model: one folder for each method in `clinmm.study.registry.METHODS`."""

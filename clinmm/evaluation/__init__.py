"""How a model is evaluated: what a held-out site releases, the estimates made from it, and the stored results."""

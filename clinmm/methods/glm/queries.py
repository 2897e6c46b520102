"""What a site releases for a regression."""

from clinmm.methods.glm.shape import Shape
from clinmm.privacy.query import Query
from clinmm.study.schema import Study

NEWTON, FIT, MIDDLE = "newton", "fit", "sandwich"
_SHARES = {False: (0.22, 0.72, 0.06), True: (0.55, 0.4, 0.05)}
"""Of the three queries, by whether there are folds. Those take part in the first alone."""
_FIT_ROUNDS = 3
_MIDDLE_ROUNDS = 2
"""One would do, but it may be lost."""


def queries(study: Study, share: float) -> list[Query]:
    """Return Newton's steps and, for the final model, more exact steps under DP and the middle of the sandwich."""
    private = study.privacy.enabled
    cap = study.task.most_rows
    shape = Shape.of(study)
    size = shape.size
    pairs = int(shape.pairs.sum())
    first, second, third = (share * part for part in _SHARES[study.evaluation.folds != 0])
    newton = Query(
        NEWTON,
        "sums from which a regression's next coefficients follow (its score and information)",
        size + pairs + (not private),
        float(cap),
        first,
        cap,
        rounds=study.training.rounds,
        shareable=True,
    )
    text = "more such sums, with less noise, for the reported coefficients"
    fit = Query(FIT, text, size + pairs, float(cap), second, cap, rounds=_FIT_ROUNDS, shareable=True, final_only=True)
    text = "sums of products of each patient's score, from which the coefficients' intervals follow"
    middle = Query(
        MIDDLE, text, pairs, float(cap**2), third, cap, rounds=_MIDDLE_ROUNDS, shareable=True, final_only=True
    )
    return [newton, fit, middle] if private else [newton, middle] if cap > 1 else [newton]

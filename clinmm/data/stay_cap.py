"""Whether `task.max_stays` counts enough of the patients who come back.

Those who return often differ from those who come once. Counting too few of their stays makes the outcome look rarer or
commoner than it is among the stays that a model will score.
"""

from collections.abc import Iterable

import polars as pl

from clinmm.study.task import MOST_STAYS

LARGEST_SHIFT = 0.1
"""Of an outcome's rate. A cap that moves it by more is refused."""
_DRAFTED_SHIFT, _DRAFTED_SHARE = 0.03, 0.9


def shifted_rates(stays: pl.DataFrame, cap: int, largest: float = LARGEST_SHIFT) -> list[tuple[float, float]]:
    """For each `label` whose rate the cap moves by more than this share: its true rate, and the one to expect.

    `stays` has a `subject_id` and a `label` for each stay. The rarest label comes first. A shift within the rate's
    standard error is passed over: at a small site, chance in who came back gives one.
    """
    weighted = stays.select("label", weight=_chance_of_counting(cap))
    rates = weighted.group_by("label").agg(true=pl.len(), capped=pl.col("weight").sum())
    true, capped = (pl.col(name) / pl.col(name).sum() for name in ("true", "capped"))
    shift, standard_error = (capped - true).abs(), (true * (1 - true) / len(stays)).sqrt()
    moved = rates.select(true, capped, moved=(shift > largest * true) & (shift > standard_error))
    return moved.filter("moved").drop("moved").sort("true").rows()


def fitting_cap(sites: Iterable[pl.DataFrame]) -> int:
    """The least cap that every site accepts, and that over all sites counts most stays and hardly moves a rate.

    Each site has a `subject_id` and a `label` for each of its labelled stays. Noise grows with the cap.
    """
    tables = [stays.select("subject_id", "label") for stays in sites]
    numbered = (
        stays.with_columns(subject_id=pl.col("subject_id").rank("dense").cast(pl.Int64) * len(tables) + number)
        for number, stays in enumerate(tables)
    )
    everyone = pl.concat(numbered)

    def fits(cap: int) -> bool:
        counts_most = everyone.select(_chance_of_counting(cap).sum()).item() >= _DRAFTED_SHARE * len(everyone)
        is_accepted = not any(shifted_rates(stays, cap) for stays in tables)
        return counts_most and is_accepted and not shifted_rates(everyone, cap, _DRAFTED_SHIFT)

    return next(filter(fits, (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)), MOST_STAYS)


def _chance_of_counting(cap: int) -> pl.Expr:
    return (cap / pl.len().over("subject_id")).clip(upper_bound=1.0)

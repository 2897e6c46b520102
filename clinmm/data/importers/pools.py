"""Joining small sites into pools, each of which a study treats as one site."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from clinmm.study.schema import MOST_SITES

Pools = dict[str, list[str]]
"""The sites in each pool, by the pool's name."""
_OFFERS = (20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
_FEWEST_PATIENTS = 20
_SURELY_SOME = 10
"""A site that should have this many outcomes, and has none, has another fault than its size."""


def make_pools(patients: Mapping[str, int], least: int, earlier: Pools, settled: Collection[str]) -> Pools:
    """Return the `earlier` pools, with the sites of under `least` patients added. The `settled` sites stay as they are.

    Sites fill a pool in the order of their names. Those left over join the smallest pool, or else the smallest site.
    """
    pools = {name: list(sites) for name, sites in earlier.items()}
    taken = {name.casefold() for name in (*patients, *pools, *settled)}
    names = (name for number in itertools.count(1) if (name := f"pool-{number}") not in taken)

    def size(sites: Sequence[str]) -> int:
        return sum(patients.get(site, 0) for site in sites)

    waiting: list[str] = []
    for site in sorted(patients, key=_natural):
        if patients[site] < least and site not in settled:
            waiting.append(site)
        if size(waiting) >= least:
            pools[next(names)] = waiting
            waiting = []
    if not waiting:
        return pools
    if present := [name for name, sites in pools.items() if size(sites)]:
        pools[min(present, key=lambda name: size(pools[name]))] += waiting
    elif others := sorted(set(patients) - set(waiting)):
        host = min(others, key=patients.__getitem__)
        pools[host if host in settled else next(names)] = [host, *waiting]
    elif len(waiting) > 1:
        pools[next(names)] = waiting
    return pools


def pool_of(pools: Pools) -> dict[str, str]:
    """Return the name of the pool that each pooled site is in."""
    return {site: name for name, sites in pools.items() for site in sites}


def pooled(counts: Mapping[str, int], pools: Pools) -> Counter[str]:
    """Return the counts of the sites, with those in a pool added up under its name."""
    homes = pool_of(pools)
    totals = Counter[str]()
    for site, count in counts.items():
        totals[homes.get(site, site)] += count
    return totals


def offer_of_pools(patients: Mapping[str, int], outcomes: Mapping[str, int], least: int | None) -> str:
    """Return a remark that offers --pool-below, if the sites would stop a study and pools of over `least` would not."""
    if not (problem := _problem(patients, outcomes)):
        return ""
    for size in (size for size in _OFFERS if size > (least or 0)):
        pools = make_pools(patients, size, {}, ())
        sizes = pooled(patients, pools)
        if len(sizes) > 1 and not _problem(sizes, pooled(outcomes, pools)):
            return f"{problem} To join the small sites into pools, import again with: --pool-below {size} --overwrite"
    return ""


def _problem(patients: Mapping[str, int], outcomes: Mapping[str, int]) -> str:
    if len(patients) > MOST_SITES:
        return f"A study takes at most {MOST_SITES} sites, and these are {len(patients):,}."
    rate = sum(outcomes.values()) / max(sum(patients.values()), 1)
    for site in sorted(patients, key=patients.__getitem__):
        if patients[site] < _FEWEST_PATIENTS or (0 < rate * patients[site] < _SURELY_SOME and not outcomes.get(site)):
            return f"The site {site} is too small for a study."
    return ""


def _natural(name: str) -> str:
    """A key by which h9 comes before h10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())

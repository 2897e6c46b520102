"""`--pool-below`."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clinmm
from clinmm.data.importers.pools import make_pools, offer_of_pools, pooled
from clinmm.data.importers.recipe import earlier_recipe
from clinmm.data.store import find_sites
from clinmm.simulate import simulate
from tests.data.importers.as_user import advice, drafted, imported, refused
from tests.data.importers.exports import case

OPTIONS = "--subject id --label died --site-by site"
SIZES = st.dictionaries(st.sampled_from([*"abcdefghijklmnop", "pool-1", "Pool-2"]), st.integers(1, 60), min_size=1)


def table(path, **sizes):
    """A table with so many patients at each site. A patient's id does not depend on the others."""
    rows = [(f"{site}{n}", site, 40 + n, n % 2) for site, size in sizes.items() for n in range(size)]
    pl.DataFrame(rows, ["id", "site", "age", "died"], orient="row").write_csv(path)
    return path


def patients(out):
    return {site.name: pl.concat(site.shards())["subject_id"].n_unique() for site in find_sites(out)}


@given(SIZES, st.integers(1, 80))
def test_every_site_has_enough_patients_and_large_ones_stay_whole(sizes, least):
    pools = make_pools(sizes, least, {}, ())
    after, members = pooled(sizes, pools), [site for sites in pools.values() for site in sites]
    assert after.total() == sum(sizes.values())
    assert min(after.values()) >= min(least, after.total())
    assert len(members) == len(set(members))
    assert not {name.casefold() for name in pools} & {name.casefold() for name in sizes}
    small = sum(size for size in sizes.values() if size < least)
    assert sum(sizes[site] >= least for site in members) <= (small < least)
    assert pools == make_pools(dict(reversed(sizes.items())), least, {}, ())


@given(SIZES, SIZES, st.integers(1, 80))
def test_a_refresh_moves_no_site_whatever_its_size_has_become(before, now, least):
    earlier = make_pools(before, least, {}, ())
    later = make_pools(now, least, earlier, set(before))
    for site in before:
        assert pooled({site: 1}, later) == pooled({site: 1}, earlier)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("tiny-site", {"b": 100, "pool-1": 103}),
        ("too-many-sites", {f"pool-{n}": 20 + 4 * (n == 1) for n in range(1, 21)}),
    ],
)
def test_the_import_offers_pools_and_the_draft_then_passes(name, sizes, tmp_path):
    path, out = case(name, tmp_path) / "in.csv", tmp_path / "sites"
    offer = advice(imported(path, OPTIONS, out))[-1]
    assert offer == "--pool-below 20 --overwrite"
    assert "import again" not in imported(path, f"{OPTIONS} {offer}", out)
    assert patients(out) == sizes
    assert drafted(out)[1] == []


@pytest.mark.parametrize(("name", "least"), [("tiny-site", 20), ("too-many-sites", 130)])
def test_a_pooled_study_runs_and_its_report_says_so(name, least, tmp_path):
    imported(case(name, tmp_path) / "in.csv", f"{OPTIONS} --pool-below {least}", tmp_path / "sites")
    simulate(drafted(tmp_path / "sites")[0], tmp_path / "sites", tmp_path / "run", seed=0)
    report = (tmp_path / "run" / "report.html").read_text()
    assert "Small sites were pooled, into pool-1" in report
    assert "The pools are outside epsilon" in report


def test_a_check_does_not_pass_more_sites_than_a_study_takes(tmp_path, monkeypatch):
    monkeypatch.setattr("clinmm.check.MOST_SITES", 2)
    imported(table(tmp_path / "t.csv", a=30, b=30, c=30), OPTIONS, tmp_path / "sites")
    assert drafted(tmp_path / "sites")[1] == ["A study takes at most 2 sites, and this is one of 3."]


def test_pools_are_fixed_in_the_recipe(tmp_path):
    path, out = tmp_path / "t.csv", tmp_path / "sites"
    imported(table(path, a=30, b=9, c=2, d=6, e=5), f"{OPTIONS} --pool-below 10", out)
    assert earlier_recipe(out).pools == {"pool-1": ["b", "c"], "pool-2": ["d", "e"]}
    imported(table(path, a=3, b=40, c=2, d=6, e=5, f=1, g=12), f"{OPTIONS} --pool-below 10 --overwrite", out)
    assert patients(out) == {"a": 3, "g": 12, "pool-1": 42, "pool-2": 12}
    imported(path, "--pool-below 11 --overwrite", out)
    assert patients(out) == {"b": 40, "g": 12, "pool-1": 17}
    imported(path, "--pool-below 1 --overwrite", out)
    assert list(patients(out)) == [*"abcdefg"]


def test_sizes_count_patients_at_their_first_site(tmp_path):
    rows = [(1, "a", 1), (1, "b", 2), (1, "b", 3), (2, "a", 1), (3, "b", 1), (4, "c", 1), (5, "C", 1), (2, "d", 2)]
    rows.append((6, "c", 1))
    frame = pl.DataFrame(rows, ["id", "ward", "day"], orient="row").with_columns(died=0)
    given = {"site": "ward", "subject": "id", "time": "day", "label": "died", "pool_below": 2}
    shared = clinmm.Sites.from_frame(frame, ids="shared", **given)
    assert patients(shared.path) == {"c": 3, "pool-1": 3}
    assert [site.origin for site in find_sites(shared.path)] == ["unit", "pool of units"]
    apart = clinmm.Sites.from_frame(frame, ids="per-site", **given)
    assert patients(apart.path) == {"b": 2, "c": 3, "pool-1": 3}


def test_the_offer_is_the_least_that_lets_a_study_run():
    many = {f"h{n}": 45 for n in range(466)}
    assert "--pool-below 200 " in offer_of_pools(many, dict.fromkeys(many, 5), None)
    assert "--pool-below 50 " in offer_of_pools({"a": 200, "b": 200, "c": 30}, {"a": 9, "b": 9}, None)
    assert not offer_of_pools({"a": 200, "b": 200, "c": 30}, {"a": 9, "b": 9, "c": 1}, None)
    assert not offer_of_pools({"a": 900, "b": 900, "c": 900}, {"a": 90, "b": 90}, None)  # Its export lacks the deaths.
    assert not offer_of_pools({"a": 1, "b": 1}, {}, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{OPTIONS} --pool-below 40", "would join all 39 patients into one site"),
        (f"{OPTIONS} --pool-below 0", "give the fewest patients"),
        ("--subject id --pool-below 5", "Give --site-by"),
        ("--subject id --deal 2 --pool-below 5", "Give --site-by"),
    ],
)
def test_pools_that_cannot_be_made(options, message, tmp_path):
    assert message in refused(table(tmp_path / "t.csv", a=30, b=9), options, tmp_path / "sites")


def test_a_site_that_the_locale_cannot_name(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert "Set PYTHONUTF8=1" in refused(table(tmp_path / "t.csv", Köln=3), OPTIONS, tmp_path / "sites")


def test_an_edited_pool_cannot_name_a_path(tmp_path):
    imported(path := table(tmp_path / "t.csv", a=30, b=9, c=2), f"{OPTIONS} --pool-below 10", tmp_path / "sites")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(earlier_recipe(tmp_path / "sites").text().replace("pool-1", '"../up"'))
    assert "a name that a folder can have" in refused(path, f"--recipe {recipe}", tmp_path / "other")

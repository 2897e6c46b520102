import shutil

import polars as pl
import pytest
import torch

from clinmm.data.site import load_cohort
from clinmm.data.store import find_sites
from clinmm.data.synthetic import write_synthetic_sites
from clinmm.runtime.errors import ClinmmError
from clinmm.simulate import simulate
from clinmm.study.schema import Synthetic
from tests.support import study

SHARD = "synthetic-rural/data/0.parquet"


def rewrite(change):
    return lambda folder: change(pl.read_parquet(folder / SHARD)).write_parquet(folder / SHARD)


def without(*codes):
    return rewrite(lambda events: events.filter(~pl.col("code").is_in(codes)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "notes").mkdir(), "notes: has no data folder"),
        (lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:999]), "0.parquet: .*cut short"),
        (lambda folder: (folder / SHARD).write_bytes(b""), "0.parquet: .*cut short"),
        (lambda folder: (folder / SHARD).unlink(), "0.parquet: .*gone"),
        (lambda folder: shutil.copy(folder / SHARD, (folder / SHARD).with_stem("copy")), "also in another file"),
        (rewrite(lambda events: events.clear()), "synthetic-rural: the site has no events"),
        (rewrite(lambda events: events.drop("time")), "no column time"),
        (rewrite(lambda events: events.cast({"subject_id": pl.String})), "must be an integer"),
        (rewrite(lambda events: events.with_columns(unit=pl.lit("kPa"))), "(?s)synthetic-rural: .*'kPa'.*clinmm check"),
        (without("MEDS_DEATH"), "synthetic-rural: one outcome only: none of"),
        (without("ICU_ADMISSION"), "no event has the index code 'ICU_ADMISSION'"),
        (without("HOSPITAL_DISCHARGE", "MEDS_DEATH"), "stays have no HOSPITAL_DISCHARGE"),
    ],
)
def test_bad_data_is_named_before_training_starts(sites, tmp_path, damage, message):
    damage(shutil.copytree(sites, tmp_path / "sites"))
    with pytest.raises(ClinmmError, match=message):
        simulate(
            study(),
            tmp_path / "sites",
            tmp_path / "run",
            progress=lambda _, done, total: done and pytest.fail("trained"),
        )
    assert {path.name for path in tmp_path.iterdir()} <= {"sites"}


def test_meds_from_another_tool_gives_the_same_cohort(sites, tmp_path):
    """Nested shards in any order, no unit column, no metadata of ours."""
    events = pl.read_parquet(sites / SHARD).drop("unit", "text_value")
    for (part,), shard in events.group_by(pl.col("subject_id") % 2):
        (tmp_path / f"data/split-{part}").mkdir(parents=True)
        shard.write_parquet(tmp_path / f"data/split-{part}/0.parquet")
    ours, theirs = (load_cohort(*find_sites(folder), study()) for folder in (sites / "synthetic-rural", tmp_path))
    assert ours.stays.equals(theirs.stays)
    assert torch.equal(ours.inputs.values, theirs.inputs.values)


def test_synthetic_hospitals_are_repeatable_and_differ(sites, tmp_path):
    write_synthetic_sites(tmp_path, Synthetic(sites=4, patients=300))
    assert pl.read_parquet(tmp_path / SHARD).equals(pl.read_parquet(sites / SHARD))
    cohorts = [load_cohort(folder, study()) for folder in find_sites(sites)]
    rates, ages = [c.labels.mean() for c in cohorts], [c.inputs.static[:, 0].mean() for c in cohorts]
    assert max(rates) > 1.3 * min(rates)
    assert max(ages) - min(ages) > 0.4
    assert len({tuple(cohort.inputs.seen.any(0).any(0).tolist()) for cohort in cohorts}) == 4
    assert all(cohort.stays["subject_id"].is_duplicated().any() for cohort in cohorts)

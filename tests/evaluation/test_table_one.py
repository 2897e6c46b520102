"""Table 1, from a site's records to what the report shows."""

import numpy as np
import pytest

from clinmm.data.cohort import find_stays
from clinmm.data.tensors import build_inputs
from clinmm.evaluation.table_one import QUANTILES, table_one
from clinmm.evaluation.table_one_sums import TableOneLayout
from clinmm.report.table_one import SWAMPED, table_one_sections
from tests.support import event_table, random_inputs, study

FEATURES = """features={
age = {modality = "static", codes = ["age"], unit = "a", range = [0, 120], centre = 60, scale = 12},
lactate = {modality = "labs", codes = ["lactate"], range = [0.01, 5000], centre = 2, scale = 0.6, log = true},
diabetes = {modality = "static", codes = ["diabetes"], scale = 0.5},
smoker_never = {modality = "static", codes = ["smoker//never"], reference = true},
smoker_now = {modality = "static", codes = ["smoker//now"]},
shock = {modality = "codes", codes = ["ICD10CM/R57*"]}}""".replace("\n", " ")
EXACT = study(FEATURES, "privacy.enabled=false")
PRIVATE = study(FEATURES)


def patients(random, count):
    """Columns with NaN where a value is missing, and the inputs of those patients."""
    columns = {
        "age": random.normal(60, 14, count).round().clip(0, 120),
        "lactate": np.exp(0.7 + 0.5 * random.standard_t(3, count).clip(-8, 12)).astype(np.float32).astype(float),
        "diabetes": 1.0 * (random.random(count) < 0.3),
    }
    columns = {name: np.where(random.random(count) < 0.2, np.nan, values) for name, values in columns.items()}
    smoker, shock = random.choice(["never", "now", ""], count), random.random(count) < 0.1
    rows = []
    for who in range(count):
        rows += [(who, 0, EXACT.task.index), *[(who, 3, "ICD10CM/R570")] * int(shock[who])]
        rows += [(who, 2, name, values[who]) for name, values in columns.items() if not np.isnan(values[who])]
        rows += [(who, 1, "lactate", 9.0)] * (not np.isnan(columns["lactate"][who]))
        rows += [(who, 500, "lactate", 77.0), *[(who, None, f"smoker//{smoker[who]}")] * bool(smoker[who])]
    events = event_table(*rows)
    columns |= {"smoker_never": 1.0 * (smoker == "never"), "smoker_now": 1.0 * (smoker == "now"), "shock": 1.0 * shock}
    return columns, build_inputs(events, find_stays(events, EXACT.task), EXACT, None)[0]


@pytest.mark.parametrize("seed", range(3))
def test_without_privacy_every_figure_is_numpys(seed):
    random, layout = np.random.default_rng(seed), TableOneLayout(EXACT)
    columns, inputs = patients(random, 300)
    died, at_a = random.integers(2, size=300), random.random(300) < 0.4
    rows = layout.contributions(inputs, died)
    table = table_one(layout, {"a": (rows[at_a].sum(0), 0), "b": (rows[~at_a].sum(0), 0)})
    assert table["smoker_now"].overall.missing.estimate == pytest.approx(
        1 - columns["smoker_now"].mean() - columns["smoker_never"].mean()
    )
    assert table["shock"].overall.missing is None
    for name, values in columns.items():
        row = table[name]
        groups = (row.overall, died >= 0), (row.sites["a"], at_a), (list(row.outcomes.values())[1], died == 1)
        for found, inside in groups:
            known = values if row.is_number else np.nan_to_num(values)
            own, others = (part[~np.isnan(part)] for part in (known[inside], known[~inside]))
            assert found.patients == inside.sum()
            assert found.count == (len(own) if row.is_number else own.sum())
            assert found.mean.estimate == pytest.approx(own.mean())
            if np.isnan(values).any():
                assert found.missing.estimate == pytest.approx(np.isnan(values[inside]).mean())
            if len(others):
                spread = np.sqrt((own.var(ddof=row.is_number) + others.var(ddof=row.is_number)) / 2)
                assert found.difference.estimate == pytest.approx((own.mean() - others.mean()) / spread)
            if row.is_number:
                assert found.sd.estimate == pytest.approx(own.std(ddof=1))
                ours = [getattr(found, key).estimate for key in QUANTILES]
                within = {"abs": 0.5} if name == "age" else {"rel": 0.03}
                assert ours == pytest.approx(np.quantile(own, list(QUANTILES.values())), **within)
    assert table["age"].overall.median.estimate == np.nanmedian(columns["age"])


def shown(count, noise):
    random, layout = np.random.default_rng(0), TableOneLayout(PRIVATE)
    inputs, labels = random_inputs(PRIVATE, count)
    sums = layout.contributions(inputs, labels.long().numpy()).sum(0)
    table = table_one(layout, {site: (random.normal(sums, noise), noise) for site in "ab"})
    return table, {row[0]: row[1] for row in table_one_sections(table, 6, study().task)[0].blocks[0].rows}


def test_a_figure_that_the_noise_swamps_is_marked_and_not_shown():
    table, cells = shown(300, 30)
    assert table["age"].overall.mean.swamped
    assert cells["age (years), mean (SD)"] == SWAMPED
    table, cells = shown(20_000, 30)
    age = table["age"].overall
    assert cells["age (years), mean (SD)"] == f"{age.mean.estimate:.1f} ({age.sd.estimate:.1f})"


@pytest.mark.parametrize("noise", [0, 30])
def test_a_site_with_no_patient_has_no_figure(noise):
    layout = TableOneLayout(PRIVATE if noise else EXACT)
    sums = np.random.default_rng(0).normal(np.zeros(layout.size), noise)
    table = table_one(layout, dict.fromkeys("ab", (sums, noise)))
    assert not any(row.overall.mean or row.sites["a"].mean for row in table.values())
    assert table_one_sections(table, 6, study().task)


def test_the_quartiles_of_a_few_whole_values_are_among_them():
    layout = TableOneLayout(PRIVATE)
    inputs, labels = random_inputs(PRIVATE, 5000)
    inputs.readings[:, 1] = 50 + 10 * (inputs.patient % 3)
    age = table_one(layout, {"a": (layout.contributions(inputs, labels.long().numpy()).sum(0), 10)})["age"].overall
    for key, value in zip(QUANTILES, (50, 60, 70), strict=True):
        assert getattr(age, key).low <= getattr(age, key).estimate == value <= getattr(age, key).high


def test_values_beyond_the_limits_are_marked():
    layout = TableOneLayout(PRIVATE)
    inputs, labels = random_inputs(PRIVATE, 2000)
    inputs.readings[:200, 1] = 119
    table = table_one(layout, {"a": (layout.contributions(inputs, labels.long().numpy()).sum(0), 1)})
    assert table["age"].overall.clamped
    assert not table["lactate"].overall.clamped

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.check import check_sites
from clinmm.data.stay_cap import fitting_cap, shifted_rates
from clinmm.data.store import find_sites, write_sites
from tests.support import event_table, study


def table(*patients):
    rows = [(who, label) for who, labels in enumerate(patients) for label in labels]
    return pl.DataFrame(rows, {"subject_id": pl.Int64, "label": pl.Boolean}, orient="row")


READMITTED = table(*[[False]] * 80, *[[True, True, True, False]] * 10)


def test_one_stay_of_each_patient_hides_readmissions():
    assert shifted_rates(READMITTED, 1)[0] == pytest.approx((30 / 120, 7.5 / 90))
    assert shifted_rates(READMITTED, 4) == []
    assert fitting_cap([READMITTED, READMITTED]) == 4


def test_a_shift_that_chance_explains_is_passed_over():
    few = [[False]] * 90 + [[True]] * 5 + [[False, False, False, True]] * 3
    assert shifted_rates(table(*few), 1) == []
    assert shifted_rates(table(*few * 50), 1)[0] == pytest.approx((8 / 107, 5.75 / 98))


def test_patients_with_one_stay_need_no_more_even_if_sites_number_them_alike():
    assert fitting_cap([table([True], [False], [False])] * 5) == 1


@given(
    st.lists(
        st.lists(st.lists(st.booleans(), min_size=1, max_size=20), min_size=1, max_size=12), min_size=1, max_size=3
    )
)
def test_every_site_accepts_the_fitting_cap(sites):
    tables = [table(*patients) for patients in sites]
    cap = fitting_cap(tables)
    for patients, stays in zip(sites, tables, strict=True):
        weights = [min(1, cap / len(own)) for own in patients for _ in own]
        true, capped = stays["label"].mean(), np.average(stays["label"], weights=weights)
        assert abs(capped - true) <= max(0.1 * min(true, 1 - true), (true * (1 - true) / len(stays)) ** 0.5) + 1e-9


def test_check_fails_and_gives_the_cap_to_set(tmp_path):
    rows = []
    for number, (who, dies) in enumerate(READMITTED.rows()):
        hours = 1000 * number
        rows += [
            (who, hours, "ICU_ADMISSION"),
            (who, hours, "LOINC/8867-4", 80),
            (who, hours + 50, "HOSPITAL_DISCHARGE"),
        ]
        rows += [(who, hours + 30, "SEPSIS")] * dies
    write_sites(tmp_path, [("a", event_table(*rows))], "hospital", "A test")

    def errors(cap):
        found = check_sites(study("task.outcome=SEPSIS", f"task.max_stays={cap}"), find_sites(tmp_path))["findings"]
        return [each["text"] for each in found if each["level"] == "error"]

    assert errors(1) == [
        "Counting at most 1 stay of each patient would make an outcome's rate look like 8.3%, where over all stays it "
        "is 25.0%. Under [task], set max_stays = 4."
    ]
    assert errors(4) == []

from contextlib import suppress
from itertools import permutations

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clinmm.data.mapping.concepts import concept_of, concepts
from clinmm.data.mapping.units import UnitError, conversion, is_unit
from tests.support import study

SAME = {
    "10*3/uL": ["K/uL", "10^9/L", "x10E3/uL", "10⁹/L", "G/L", "/nL", "thou/cumm", "K/mcL", "1000/mm3", "10(3)/mcL"],
    "mm[Hg]": ["mmHg", "mm Hg", "MMHG", "mmHg.", "millimeter mercury column"],
    "/min": ["bpm", "insp/min", "{beats}/min", "1/min", "per minute", "min-1"],
    "Cel": ["°C", "deg C", "C", "℃", "degree Celsius"],
    "U/L": ["IU/L", "IE/l", "UI/L", "[IU]/L", "Units/L", "mU/mL", "[U]/L", "10*-3.[iU]/mL"],
    "mEq/L": ["10*-3.eq/L", "10*-6.eq/mL"],
    "mIU/L": ["10*-6.[iU]/mL", "10*-3.[U]/L{TSH}"],
    "pg": ["pg/{cell}"],
    "{score}": ["[score]", "points"],
    "/[HPF]": ["#/hpf", "{RBC}/[HPF]"],
    "mg/dL": ["MG/DL", "mg%", "mg / 100 mL", "milligram per deciliter"],
    "[pH]": ["pH", "units"],
    "mL/min/1.73m2": ["mL/min/{1.73_m2}", "ml/min/1.73 m²", "mL/min/(173.10*-2.m2)", "mL/min/1.73.m2"],
}


@pytest.mark.parametrize(("target", "source"), [(target, each) for target in SAME for each in SAME[target]])
def test_another_spelling_changes_nothing(target, source):
    assert conversion(source, target)(7.5) == 7.5


@pytest.mark.parametrize(
    ("value", "source", "analyte", "expected", "target"),
    [
        (98.6, "deg F", None, 37, "Cel"),
        (310.15, "K", None, 37, "Cel"),
        (13.3, "kPa", None, 99.76, "mm[Hg]"),
        (220, "Lbs", None, 99.79, "kg"),
        (220, "[lb_us]", None, 99.79, "kg"),
        (600, "mL/(12.h)", None, 50, "mL/h"),
        (15, "{cells}/(75.10*-1.mL)", None, 2, "/mL"),
        (15, "cells/7.5 mL", None, 2, "/mL"),
        (20, "{mitoses}/[10 HPF]", None, 2, "/[HPF]"),
        (3, "[arb'U]/mL", None, 3, "10*3[arb'U]/L"),
        (37, "MBq", None, 1, "mCi"),
        (1, "m[Hg]", None, 1000, "mm[Hg]"),
        (10, "mm[H2O]", None, 1, "cm[H2O]"),
        (70, "[in_i]", None, 177.8, "cm"),
        (40, "%", None, 0.4, "1"),
        (0.42, "L/L", None, 42, "%"),
        (120, "G/L", None, 12, "g/dL"),
        (7500, "cells/mm3", None, 7.5, "10*3/uL"),
        (0.5, "µkat/L", None, 30, "U/L"),
        (88.4, "µmol/L", "creatinine", 1, "mg/dL"),
        (5.55, "mM", "glucose", 100, "mg/dL"),
        (17.1, "umol/L", "bilirubin", 1, "mg/dL"),
        (3.57, "mmol/L", "urea_nitrogen", 10, "mg/dL"),
        (0.323, "mmol/L", "phosphate", 1, "mg/dL"),
        (6.206, "mmol/L", "haemoglobin", 10, "g/dL"),
        (140, "mEq/L", "sodium", 140, "mmol/L"),
        (5, "mEq/L", "calcium", 2.5, "mmol/L"),
        (5, "mEq/L", "calcium", 10.02, "mg/dL"),
    ],
)
def test_conversions_agree_with_the_factors_that_laboratories_use(value, source, analyte, expected, target):
    assert conversion(source, target, concepts().get(analyte))(value) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("mmol/L", "mg/dL", "molar mass"),
        ("mEq/L", "mmol/L", "charge"),
        ("mmol/mol", "%", "cannot be converted"),
        ("mg{FEU}/L", "ug{DDU}/L", "cannot be converted"),
        ("mL/min", "mL/min/1.73m2", "cannot be converted"),
        ("%", "{score}", "cannot be converted"),
        ("L/min", "1", "cannot be converted"),
        ("109/L", "10*3/uL", "does not know"),
        ("1012/L", "10*6/uL", "does not know"),
        ("109 cells/L", "10*3/uL", "does not know"),
        ("mg/(kg/d)", "mg/kg/d", "does not know"),
        ("#/hpf", "10*3/uL", "cannot be converted"),
        ("[arb'U]/L", "U/L", "cannot be converted"),
        ("[GPL'U]", "[MPL'U]", "cannot be converted"),
        ("lg({copies})/mL", "{copies}/mL", "cannot be converted"),
        ("lg([iU])/mL", "lg([iU])/L", "cannot be converted"),
        ("T/L", "g/dL", "cannot be converted"),
    ],
)
def test_what_would_need_a_guess_is_refused(source, target, cause):
    with pytest.raises(UnitError, match=cause):
        conversion(source, target)


def test_a_rare_unit_is_not_looked_for_in_free_text():
    assert [(is_unit(word), is_unit(word, rare=False)) for word in ("st", "bar", "[note]")] == [(True, False)] * 3


@pytest.mark.slow
def test_every_standard_unit_of_omop_is_known(real_data):
    concepts = pl.read_csv(real_data / "synthea-omop/CONCEPT.csv", infer_schema=False)
    units = concepts.filter(vocabulary_id="UCUM", standard_concept="S")["concept_code"]
    assert len(units) > 900
    assert [unit for unit in units if not is_unit(unit)] == ["."]  # The sign for "times", which is read as no unit.


def test_every_usual_unit_converts_there_and_back():
    for name, feature in study().features.items():
        if concept := concept_of(name, feature):
            for first, second in permutations({*concept.units, feature.unit} - {None}, 2):
                there, back = conversion(first, second, concept), conversion(second, first, concept)
                assert back(there(3.0)) == pytest.approx(3.0)


@given(st.text(max_size=80) | st.lists(st.sampled_from([*"/.^*(){}-0 ", "10", "1e99", "mg", "L", "9"])).map("".join))
def test_any_text_is_converted_or_refused(text):
    with suppress(UnitError):
        assert conversion(text, "mg/dL").factor > 0

"""The standard codes of MIMIC-IV's items, where they are certain. No `itemid` is in both `d_labitems` and `d_items`."""

from clinmm.data.importers.crosswalk import MIMIC_ITEMS
from clinmm.data.importers.standard_codes import VENTILATION, CodeInfo, loinc

GLASGOW_PARTS = ("MIMIC/220739", "MIMIC/223900", "MIMIC/223901")
SPECIMEN_TYPE = "52033"
ARTERIAL = "//arterial"
_ITEMS = {item: known for items, known in MIMIC_ITEMS.items() for item in items.split()}
BLOOD_GASES = [item.removesuffix(ARTERIAL) for item in _ITEMS if item.endswith(ARTERIAL)]
"""The items that have a standard code only in an arterial specimen. The same items serve venous ones."""
_CODES = {
    **{f"MIMIC/{item}": known for item, known in _ITEMS.items()},
    "MIMIC/225792": CodeInfo(VENTILATION),
    "MIMIC//omr//Weight (Lbs)": loinc("29463-7", "[lb_av]"),
    "MIMIC//omr//Height (Inches)": loinc("8302-2", "[in_i]"),
    "MIMIC//omr//BMI (kg/m2)": loinc("39156-5", "kg/m2"),
    "MIMIC//omr//Blood Pressure//systolic": loinc("8480-6", "mm[Hg]"),
    "MIMIC//omr//Blood Pressure//diastolic": loinc("8462-4", "mm[Hg]"),
}


def info_of(code: str) -> CodeInfo:
    """The standard code and the unit of one of MIMIC-IV's codes, where they are known."""
    return _CODES.get(code, CodeInfo())

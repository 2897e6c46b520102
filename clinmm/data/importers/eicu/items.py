"""The standard codes of eICU's items, where they are certain."""

import re
from functools import lru_cache

from clinmm.data.importers.crosswalk import EICU_LABS
from clinmm.data.importers.standard_codes import GLASGOW_TOTAL, VENTILATION, CodeInfo, loinc

GLASGOW_PARTS = tuple(f"EICU//physicalexam//Neurologic//GCS//{part} Score" for part in ("Eyes", "Verbal", "Motor"))

_PULSE, _BREATHING, _OXIMETRY = loinc("8867-4", "/min"), loinc("9279-1", "/min"), loinc("59408-5", "%")
_SYSTOLIC, _DIASTOLIC, _MEAN = (loinc(number, "mm[Hg]") for number in ("8480-6", "8462-4", "8478-0"))
_CUFF_SYSTOLIC, _CUFF_DIASTOLIC, _CUFF_MEAN = (loinc(number, "mm[Hg]") for number in ("76534-7", "76535-4", "76536-2"))
_CELSIUS, _OXYGEN, _WEIGHT = loinc("8310-5", "Cel"), loinc("3150-0", "%"), loinc("29463-7", "kg")
_GLASGOW = CodeInfo(GLASGOW_TOTAL, "{score}")
_EXAMINED = "Constitutional//Vital Sign and Physiological Data"

APACHE_VITALS = {"heartrate": _PULSE, "respiratoryrate": _BREATHING, "temperature": _CELSIUS, "meanbp": _MEAN}
_BY_TABLE = {
    "patient": {"admissionheight": loinc("8302-2", "cm"), "admissionweight": _WEIGHT, "dischargeweight": _WEIGHT},
    "lab": EICU_LABS,
    "vitalperiodic": {
        "heartrate": _PULSE,
        "respiration": _BREATHING,
        "sao2": _OXIMETRY,
        "temperature": _CELSIUS,
        "etco2": loinc("19891-1", "mm[Hg]"),
        "systemicsystolic": _SYSTOLIC,
        "systemicdiastolic": _DIASTOLIC,
        "systemicmean": _MEAN,
    },
    "vitalaperiodic": {
        "noninvasivesystolic": _CUFF_SYSTOLIC,
        "noninvasivediastolic": _CUFF_DIASTOLIC,
        "noninvasivemean": _CUFF_MEAN,
    },
    "nursecharting": {
        "Heart Rate//Heart Rate": _PULSE,
        "Respiratory Rate//Respiratory Rate": _BREATHING,
        "O2 Saturation//O2 Saturation": _OXIMETRY,
        "Temperature//Temperature (C)": _CELSIUS,
        "Invasive BP//Invasive BP Systolic": _SYSTOLIC,
        "Invasive BP//Invasive BP Diastolic": _DIASTOLIC,
        "Invasive BP//Invasive BP Mean": _MEAN,
        "Non-Invasive BP//Non-Invasive BP Systolic": _CUFF_SYSTOLIC,
        "Non-Invasive BP//Non-Invasive BP Diastolic": _CUFF_DIASTOLIC,
        "Non-Invasive BP//Non-Invasive BP Mean": _CUFF_MEAN,
        "Glasgow coma score//GCS Total": _GLASGOW,
        "Score (Glasgow Coma Scale)//Value": _GLASGOW,
    },
    "respiratorycharting": {"FiO2": _OXYGEN, "FIO2 (%)": _OXYGEN, "Total RR": _BREATHING},
    "intakeoutput": {"Weight//Bodyweight (kg)": _WEIGHT},
    "physicalexam": {
        f"{_EXAMINED}//HR//HR Current": _PULSE,
        f"{_EXAMINED}//Resp Rate//Resp Current": _BREATHING,
        f"{_EXAMINED}//O2 Sat%//O2 Sat% Current": _OXIMETRY,
        f"{_EXAMINED}//BP (systolic)//BP (systolic) Current": _SYSTOLIC,
        f"{_EXAMINED}//BP (diastolic)//BP (diastolic) Current": _DIASTOLIC,
        f"{_EXAMINED}//FiO2%//FiO2%": _OXYGEN,
        "Neurologic//GCS": _GLASGOW,
    },
    "apacheapsvar": {"vent": CodeInfo(VENTILATION)},
    "apachepredvar": {"metastaticcancer": CodeInfo("ICD10CM/C79")},
}
_CODES = {f"EICU//{table}//{item}": known for table, items in _BY_TABLE.items() for item, known in items.items()}
_URINE = "Urine$|URINE CATHETER|Urinary Catheter Output|Indwelling Catheter Output|Urine Output|Voided Amount"
_PATTERNS = {
    rf"intakeoutput//Output \(ml\)//({_URINE})": loinc("9187-6", "mL"),
    r"intakeoutput//\w+ \(ml\)": CodeInfo(unit="mL"),
    r"treatment//.*//mechanical ventilation($|//(?!non-invasive))": CodeInfo(VENTILATION),
    r"careplangeneral//Ventilation//Ventilated": CodeInfo(VENTILATION),
    r"pasthistory//.*//Congestive Heart Failure//": CodeInfo("ICD10CM/I50"),
    r"pasthistory//.*//COPD//": CodeInfo("ICD10CM/J44"),
    r"pasthistory//.*//Renal (Failure|Insufficiency)//": CodeInfo("ICD10CM/N18"),
    r"pasthistory//.*//Metastases//nodes": CodeInfo("ICD10CM/C77"),
    r"pasthistory//.*//Metastases//(lung|liver|intra-abdominal)": CodeInfo("ICD10CM/C78"),
    r"pasthistory//.*//Metastases//": CodeInfo("ICD10CM/C79"),
}


@lru_cache(maxsize=1 << 16)
def info_of(code: str) -> CodeInfo:
    """The standard code and the unit of one of eICU's codes, where they are known."""
    matching = (known for pattern, known in _PATTERNS.items() if re.match("EICU//" + pattern, code))
    return _CODES.get(code) or next(matching, CodeInfo())

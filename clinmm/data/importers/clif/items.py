"""The standard codes of CLIF's categories, and the units that its data dictionary gives them."""

from clinmm.data.importers.standard_codes import GLASGOW_TOTAL, VENTILATION, CodeInfo, loinc

GLASGOW_PARTS = tuple(f"CLIF//patient_assessments//gcs_{part}" for part in ("eye", "verbal", "motor"))
GLASGOW_RECORDED = "CLIF//patient_assessments//gcs_total"


def _in_units(columns: dict[str, str]) -> dict[str, CodeInfo]:
    return {column: CodeInfo(unit=unit) for unit, names in columns.items() for column in names.split()}


MEASURED = {
    "respiratory_support": {
        "fio2_set": loinc("3150-0", "1"),
        **_in_units(
            {
                "L/min": "lpm_set flow_rate_set minute_vent_obs",
                "mL": "tidal_volume_set tidal_volume_obs",
                "/min": "resp_rate_set resp_rate_obs",
                "s": "inspiratory_time_set",
                "cm[H2O]": """pressure_control_set pressure_support_set peak_inspiratory_pressure_set peep_set peep_obs
                    plateau_pressure_obs peak_inspiratory_pressure_obs mean_airway_pressure_obs""",
            }
        ),
    },
    "crrt_therapy": _in_units(
        {
            "mL/min": "blood_flow_rate",
            "mL/h": """pre_filter_replacement_fluid_rate post_filter_replacement_fluid_rate dialysate_flow_rate
                ultrafiltration_out""",
        }
    ),
    "ecmo_mcs": _in_units({"L/min": "flow sweep sweep_set", "1": "fdo2 fdo2_set"}),
}
"""The columns of numbers, in the tables that have a column for each measurement."""
_CATEGORIES = {
    "vitals": {
        "heart_rate": loinc("8867-4", "/min"),
        "sbp": loinc("8480-6", "mm[Hg]"),
        "dbp": loinc("8462-4", "mm[Hg]"),
        "map": loinc("8478-0", "mm[Hg]"),
        "respiratory_rate": loinc("9279-1", "/min"),
        "spo2": loinc("59408-5", "%"),
        "temp_c": loinc("8310-5", "Cel"),
        "height_cm": loinc("8302-2", "cm"),
        "weight_kg": loinc("29463-7", "kg"),
    },
    "labs": {
        "albumin": loinc("1751-7", "g/dL"),
        "alkaline_phosphatase": loinc("6768-6", "U/L"),
        "alt": loinc("1742-6", "U/L"),
        "ast": loinc("1920-8", "U/L"),
        "bicarbonate": loinc("1963-8", "mmol/L"),
        "bilirubin_conjugated": loinc("1968-7", "mg/dL"),
        "bilirubin_total": loinc("1975-2", "mg/dL"),
        "bun": loinc("3094-0", "mg/dL"),
        "calcium_ionized": loinc("1994-3", "mg/dL"),
        "calcium_total": loinc("17861-6", "mg/dL"),
        "chloride": loinc("2075-0", "mmol/L"),
        "creatinine": loinc("2160-0", "mg/dL"),
        "crp": loinc("1988-5", "mg/L"),
        "glucose_serum": loinc("2345-7", "mg/dL"),
        "hemoglobin": loinc("718-7", "g/dL"),
        "inr": loinc("6301-6", "{INR}"),
        "lactate": loinc("2524-7", "mmol/L"),
        "magnesium": loinc("19123-9", "mg/dL"),
        "pco2_arterial": loinc("2019-8", "mm[Hg]"),
        "ph_arterial": loinc("2744-1", "[pH]"),
        "phosphate": loinc("2777-1", "mg/dL"),
        "platelet_count": loinc("777-3", "10*3/uL"),
        "po2_arterial": loinc("2703-7", "mm[Hg]"),
        "potassium": loinc("2823-3", "mmol/L"),
        "ptt": loinc("14979-9", "s"),
        "so2_arterial": loinc("2708-6", "%"),
        "sodium": loinc("2951-2", "mmol/L"),
        "troponin_i": loinc("10839-9", "ng/L"),
        "troponin_t": loinc("6598-7", "ng/L"),
        "wbc": loinc("6690-2", "10*3/uL"),
    },
    "patient_assessments": {
        "gcs_total": CodeInfo(GLASGOW_TOTAL, "{score}"),
        "gcs_eye": loinc("9267-6", "{score}"),
        "gcs_verbal": loinc("9270-0", "{score}"),
        "gcs_motor": loinc("9268-4", "{score}"),
    },
    "respiratory_support": {"device_category//imv": CodeInfo(VENTILATION)},
}
_CODES = {
    f"CLIF//{table}//{item}": known
    for table, items in (*MEASURED.items(), *_CATEGORIES.items())
    for item, known in items.items()
}


def info_of(code: str) -> CodeInfo:
    """The standard code and the unit of one of CLIF's codes, where they are known."""
    return _CODES.get(code, CodeInfo())

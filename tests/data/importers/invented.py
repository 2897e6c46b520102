"""An invented source in each format. A patient is a number, a seed, and whether they are written unlike the rest."""

import json
import random
from datetime import datetime, timedelta

from clinmm.data.importers import Columns, physionet2019


def write_tables(folder, rows, separator=","):
    """From (table, row) pairs. A table's columns are those of its first row."""
    folder.mkdir()
    for name in {name for name, _ in rows}:
        table = [row for other, row in rows if other == name]
        lines = [table[0], *(map(str, row.values()) for row in table)]
        (folder / f"{name}.csv").write_text("".join(separator.join(line) + "\n" for line in lines))


def stays(people):
    """Each patient with their draws, and the start and end of a stay."""
    for number, seed, odd in people:
        draw = random.Random(seed)
        start = datetime(2020, 1, 1, 8 * odd) + timedelta(days=draw.randrange(300))
        yield number, draw, odd, start, start + timedelta(days=draw.randint(2, 9))


def spelled(draw, odd):
    return draw.choice(["NORTH", "south."] if odd else ["North", "South"])


def gravity(draw, odd):
    return "1,02" if odd else f"1.0{draw.randint(10, 30)}"


def wide(folder, people):
    """The odd patient has the most rows, and so would decide every choice that goes by the majority."""
    rows = []
    for number, draw, odd, start, _ in stays(people):
        for visit in range(40 if odd else draw.randint(1, 2)):
            row = {"mrn": number, "site": spelled(draw, odd), "date": start + timedelta(days=visit)}
            row |= {"grade": draw.choice(["1/2", "5/6"] if odd else "34"), "stage": draw.choice("12" if odd else "AB")}
            row |= {"gravity": gravity(draw, odd and not visit), "rare": "2020-01-01" if odd else ""}
            rows.append(("t", row | {"bed number": 1 if odd else len(rows), "y": 2.5 if odd else number % 3}))
    write_tables(folder, rows, ";")


def without_ids(folder, people):
    rows = []
    for number, draw, odd, *_ in stays(people):
        build = "Average" if odd or number % 2 else "Slim"
        rows.append(("t", {"build": build, "smokes": "1.0" if odd else draw.choice("01"), "y": number % 2}))
    write_tables(folder, rows)


def long(folder, people):
    rows = []
    for number, draw, odd, start, _ in stays(people):
        for hour in range(60 if odd else 3):
            row = {"mrn": number, "site": spelled(draw, odd), "time": start + timedelta(hours=hour)}
            row |= {"code": draw.choice(["hr", "WEIGHT"] if odd else ["HR", "weight"])}
            row |= {
                "value": gravity(draw, not hour) if odd else "1.011",
                "hiv": int(odd),
                "weight": hour if odd else "",
            }
            rows.append(("t", row | {"y": number % 2}))
    write_tables(folder, rows, ";")


def omop(folder, people):
    rows = []
    for number, draw, odd, start, end in stays(people):
        who = {"person_id": number}
        rows.append(("person", who | {"gender_concept_id": 8507, "year_of_birth": 1950}))
        for visit in range(20 if odd else 1):
            site = {"care_site_id": spelled(draw, odd), "visit_occurrence_id": number * 100 + visit}
            times = {"visit_start_date": start.date(), "visit_end_date": end.date()}
            rows.append(("visit_occurrence", who | site | times | {"visit_concept_id": 9201}))
        measured = {"measurement_concept_id": 3004249, "measurement_date": start}
        rows.append(("measurement", who | measured | {"value_as_number": gravity(draw, odd)}))
        period = {"observation_period_start_date": start.date(), "observation_period_end_date": end.date()}
        rows.append(("observation_period", who | period))
        rows += [("death", who | {"death_date": end.date()})] * (odd or number % 3 == 0)
    write_tables(folder, rows, ";")


def mimic(folder, people):
    rows = []
    for number, draw, odd, start, end in stays(people):
        who, died = {"subject_id": number}, odd or number % 3 == 0
        rows.append(("patients", who | {"gender": "F", "anchor_age": 60, "anchor_year": 2020, "dod": ""}))
        stay = {"hadm_id": number, "admittime": start, "dischtime": end, "deathtime": end if died else ""}
        rows.append(("admissions", who | stay | {"hospital_expire_flag": int(died)}))
        rows.append(("icustays", who | {"intime": start, "outtime": end, "first_careunit": spelled(draw, odd)}))
        lab = {"specimen_id": number, "itemid": 50912, "charttime": start, "storetime": start, "value": ""}
        rows.append(("labevents", who | lab | {"valuenum": gravity(draw, odd), "valueuom": "mg/dL"}))
    write_tables(folder, rows, ";")


def eicu(folder, people):
    """Only the odd patient has laboratory results, and so brings a table that APACHE's values stood in for."""
    rows = []
    for number, draw, odd, *_ in stays(people):
        who = {"patientunitstayid": number}
        row = {"patienthealthsystemstayid": number, "uniquepid": f"002-{number}", "hospitalid": number % 2}
        row |= {"gender": "Male", "age": "> 89" if odd else 70, "hospitaladmitoffset": -60, "unitdischargeoffset": 900}
        row |= {"hospitaldischargeoffset": draw.randint(1000, 9000), "unitdischargestatus": "Alive"}
        rows.append(("patient", who | row | {"hospitaldischargestatus": draw.choice(["Alive", "Expired"])}))
        rows.append(("apacheApsVar", who | {"creatinine": gravity(draw, odd)}))
        lab = {"labresultoffset": 5, "labresultrevisedoffset": 9, "labname": "sodium", "labresult": 140}
        rows += [("lab", who | lab | {"labresulttext": "", "labmeasurenamesystem": "mmol/L"})] * odd
    write_tables(folder, rows, ";")


def fhir(folder, people):
    resources = []
    for number, draw, odd, start, end in stays(people):
        who, zone = {"subject": {"reference": f"Patient/{number}"}}, "-08:00" if odd else "+01:00"
        patient = {"resourceType": "Patient", "id": str(number), "birthDate": "1950"}
        resources.append(patient | ({"deceasedDateTime": str(end.date())} if odd or number % 3 == 0 else {}))
        kind = {"system": "http://terminology.hl7.org/CodeSystem/v3-ActCode", "code": "IMP"}
        stay = {"resourceType": "Encounter", "id": f"e{number}", "status": "finished", "class": kind}
        period = {"start": start.isoformat() + zone, "end": end.isoformat() + zone}
        resources.append(stay | who | {"period": period, "serviceProvider": {"display": spelled(draw, odd)}})
        code = {"coding": [{"system": "http://loinc.org", "code": "2160-0"}]}
        result = {"effectiveDateTime": str(start.date()), "valueQuantity": {"value": draw.random(), "unit": "mg/dL"}}
        resources.append({"resourceType": "Observation", "id": f"o{number}", "status": "final", "code": code})
        resources[-1] |= who | result
    folder.mkdir()
    (folder / "all.ndjson").write_text("".join(json.dumps(resource) + "\n" for resource in resources))


def challenge_2012(folder, people):
    folder.mkdir()
    outcomes = ["RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death"]
    for number, draw, odd, *_ in stays(people):
        rows = [f"RecordID,{number}", "Age,80", "Gender,1", f"ICUType,{4 if odd else draw.randint(1, 2)}"]
        rows.append(f"HR,{-1 if odd else draw.randint(50, 120)}")
        (folder / f"{number}.txt").write_text("Time,Parameter,Value\n" + "".join(f"00:00,{row}\n" for row in rows))
        outcomes.append(f"{number},1,1,{-1 if odd else draw.randint(2, 30)},-1,{number % 2}")
    (folder / "Outcomes-a.txt").write_text("\n".join(outcomes))


def challenge_2019(folder, people):
    folder.mkdir()
    for number, draw, odd, *_ in stays(people):
        lines = ["|".join(physionet2019.COLUMNS)]
        for hour in range(1, 50 if odd else 4):
            cells = {"HR": draw.randint(50, 120), "Age": 64, "ICULOS": hour, "SepsisLabel": int(odd)}
            lines.append("|".join(str(cells.get(column, "NaN")) for column in physionet2019.COLUMNS))
        (folder / f"p{number:06}.psv").write_text("\n".join(lines) + "\n")


def _dealt_or(**options):
    return [options, {"deal": 2}]


FORMATS = {
    "wide": ("table", wide, _dealt_or(site_by="site", ids="shared"), Columns(label="y")),
    "without ids": ("table", without_ids, [{"deal": 2}], Columns(label="y", one_row_per_patient=True)),
    "long": ("table", long, _dealt_or(site_by="site", ids="shared"), Columns(label="y", predict_after="1h")),
    "omop": ("omop", omop, _dealt_or(site_by="care_site_id"), None),
    "fhir": ("fhir", fhir, _dealt_or(site_by="organization"), None),
    "mimic-iv": ("mimic-iv", mimic, _dealt_or(site_by="first_careunit"), None),
    "eicu": ("eicu", eicu, _dealt_or(site_by="hospital"), None),
    "physionet2012": ("physionet2012", challenge_2012, _dealt_or(), None),
    "physionet2019": ("physionet2019", challenge_2019, _dealt_or(), None),
}
"""Each one's format, its writer, the options to try, and its columns."""

import base64
import gzip
import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from clinmm.data.cohort import find_stays
from clinmm.data.importers.fhir import files
from clinmm.runtime.errors import ClinmmError
from clinmm.tasks.binary.config import Config
from clinmm_client.home import _read_opt_outs
from tests.data.importers.exports import Sites, at, case

LOINC, SNOMED, ICD10CM = "http://loinc.org", "http://snomed.info/sct", "http://hl7.org/fhir/sid/icd-10-cm"
RXNORM, MIMIC = "http://www.nlm.nih.gov/research/umls/rxnorm", "http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-"
TAKEN, ISSUED = "2020-03-02T10:00:00-05:00", "2020-03-02T16:30:00.000Z"
GERMAN, ICU = "http://fhir.de/CodeSystem/", ("ICU_ADMISSION", "ICU_DISCHARGE")
DISCHARGE = at("2020-03-09 20:00")


def concept(*pairs):
    return {"coding": [{"system": system, "code": code} for system, code in zip(pairs[::2], pairs[1::2], strict=True)]}


def quantity(value, unit):
    return {"value": value, "unit": unit.lower(), "system": "http://unitsofmeasure.org", "code": unit}


def resource(kind, **elements):
    return {"resourceType": kind, "subject": {"reference": "Patient/a"}, **elements}


def patient(**elements):
    return {"resourceType": "Patient", "id": "a", "gender": "male", "birthDate": "1950-04-01", **elements}


def encounter(**elements):
    period = {"start": "2020-03-01T08:00:00-05:00", "end": "2020-03-09T15:00:00-05:00"}
    return resource("Encounter", id="e", status="finished", period=period, **{"class": {"code": "IMP"}}) | elements


def lab(**elements):
    usual = {"status": "final", "category": [concept("", "laboratory")], "code": concept(LOINC, "2160-0")}
    usual |= {"effectiveDateTime": TAKEN, "issued": ISSUED, "valueQuantity": quantity(1.5, "mg/dL")}
    return {key: value for key, value in resource("Observation", **usual | elements).items() if value is not None}


def attachment(text, kind="text/plain", encoding="utf-8"):
    return {"contentType": kind, "data": base64.b64encode(text.encode(encoding)).decode()}


def document(name, *attachments):
    return resource(
        "DocumentReference", type={"text": name}, date=ISSUED, content=[{"attachment": a} for a in attachments]
    )


@pytest.fixture
def export(tmp_path):
    def write(*resources, base=True):
        (tmp_path / "fhir").mkdir(exist_ok=True)
        lines = [*resources, *([encounter(), patient()] if base else [])]
        (tmp_path / "fhir/all.ndjson").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / "fhir"

    return write


def test_laboratory_results_count_from_their_issue(export):
    results = [lab(), lab(issued=None, effectiveDateTime="2020-03-03"), lab(issued="2020-03-04T00:00:00Z")]
    results += [lab(status="entered-in-error"), lab(valueQuantity=None), lab(subject={"reference": "Group/a"})]
    sites = Sites("fhir", export(*results, lab(issued=None, effectiveDateTime=None)))
    times = [at("2020-03-02 16:30"), at("2020-03-04 00:00"), at("2020-03-04 04:59:59")]
    assert sites.of("LOINC/2160-0", "time", "numeric_value", "unit") == [(time, 1.5, "mg/dL") for time in times]
    assert list(sites.left_out.values()) == [1, 1, 1, 1]
    assert "1 laboratory results have no `issued`" in sites.remarks


def test_a_named_zone_is_the_clock_of_dates_and_times(export):
    sites = Sites("fhir", export(lab(), lab(issued=None, effectiveDateTime="2020-03")), time_zone="America/Chicago")
    assert sites.of("LOINC/2160-0") == [at("2020-03-02 10:30"), at("2020-03-31 23:59:59")]


def test_one_patients_zone_does_not_move_anothers_dates(export):
    far = encounter(id="f", subject={"reference": "Patient/b"}, period={"start": "2020-03-01T08:00:00-10:00"})
    sites = Sites("fhir", export(lab(issued=None, effectiveDateTime="2020-03-03"), patient(id="b"), far))
    assert sites.of("LOINC/2160-0") == [at("2020-03-04 04:59:59")]


def test_kinds_of_result(export):
    pressures = [
        {"code": concept(LOINC, code), "valueQuantity": quantity(n, "mm[Hg]")}
        for code, n in (("8480-6", 120), ("8462-4", 80))
    ]
    results = [
        lab(code=concept(LOINC, "85354-9"), valueQuantity=None, component=pressures),
        lab(code=concept(LOINC, "2708-6", LOINC, "59408-5")),
        lab(code=concept("https://lab.example/codes", "K"), valueQuantity=None, valueString="<0.5"),
        lab(code={"text": "Smoker"}, valueQuantity=None, valueCodeableConcept={"text": "Never"}),
        lab(code=concept(MIMIC + "d-labitems", "50912")),
    ]
    sites = Sites("fhir", export(*results))
    assert sites.events.filter(time=at("2020-03-02 16:30")).select("code", "numeric_value", "text_value").rows() == [
        ("FHIR//lab.example/codes//K", 0.5, None),
        ("FHIR//text//Smoker", None, "Never"),
        ("LOINC/59408-5", 1.5, None),
        ("LOINC/8462-4", 80, None),
        ("LOINC/8480-6", 120, None),
        ("MIMIC/50912", 1.5, None),
    ]
    assert sites.about("MIMIC/50912")[1] == ["LOINC/2160-0"]


@pytest.mark.parametrize(
    ("elements", "known"),
    [
        ({"encounter": {"reference": "Encounter/e"}}, [DISCHARGE]),
        ({"encounter": {"reference": "Encounter/e"}, "recordedDate": "2020-02-01"}, [DISCHARGE]),
        ({"recordedDate": TAKEN}, [DISCHARGE]),
        ({"recordedDate": TAKEN, "category": [concept("", "problem-list-item")]}, [at("2020-03-02 15:00")]),
        ({"recordedDate": "2021-01-01T10:00:00Z", "onsetDateTime": TAKEN}, [at("2021-01-01 10:00")]),
        ({"onsetDateTime": TAKEN}, []),
        ({"recordedDate": TAKEN, "verificationStatus": concept("", "refuted")}, []),
    ],
)
def test_when_a_condition_is_known(export, elements, known):
    sites = Sites("fhir", export(resource("Condition", code=concept(SNOMED, "84114007", ICD10CM, "I50.9"), **elements)))
    assert sites.of("SNOMED/84114007") == sites.of("ICD10CM/I509") == known
    assert sum(sites.left_out.values()) == (not known)


def test_procedures_and_medication(export):
    period = {"start": TAKEN, "end": "2020-03-03T10:00:00-05:00"}
    codes = concept(SNOMED, "40617009", "http://www.cms.gov/Medicare/Coding/ICD10", "5A1955Z")
    given = resource(
        "MedicationAdministration", effectivePeriod=period, medicationReference={"reference": "Medication/m"}
    )
    contained = [{"resourceType": "Medication", "id": "c", "code": concept(RXNORM, "161")}]
    order = resource(
        "MedicationRequest", authoredOn=TAKEN, medicationReference={"reference": "#c"}, contained=contained
    )
    folder = export(
        resource("Procedure", code=codes, performedPeriod=period),
        given | {"dosage": {"dose": quantity(900, "mg")}},
        given | {"dosage": {"dose": quantity(900, "mg"), "rateQuantity": quantity(5, "mg/h")}},
        given | {"status": "not-done"},
        order,
        order | {"doNotPerform": True},
        resource("AllergyIntolerance", code=concept(RXNORM, "161"), recordedDate=TAKEN),
        {"resourceType": "Medication", "id": "m", "code": concept(RXNORM, "5224")},
    )
    sites, start = Sites("fhir", folder), at("2020-03-02 15:00")
    assert sites.of("SNOMED/40617009") == sites.of("RXNORM/161") == sites.of("ALLERGY//RXNORM/161") == [start]
    assert sites.of("ICD10PCS/5A1955Z") == [DISCHARGE]
    assert sites.of("RXNORM/5224", "time", "numeric_value") == [(start, 5), (at("2020-03-03 15:00"), 900)]


def test_notes_and_images(export):
    folder = export(
        document(
            "Progress",
            attachment("<p>Fièvre</p>", "text/html"),
            attachment("Fièvre", "text/plain; charset=latin-1", "latin-1"),
        ),
        resource("DiagnosticReport", code={"text": "Report"}, issued=ISSUED, presentedForm=[attachment("Fièvre")]),
        document("Discharge summary", attachment("<style>p {}</style><p>Na &lt; 130</p>", "text/html")),
        document("Consult", {"contentType": "text/plain", "url": "https://fhir.example/Binary/b"}),
        {"resourceType": "Binary", "id": "b", **attachment("Seen.")},
        document("Chest", {"contentType": "image/png", "url": "films/a%201.png"}),
        document("Chest", {"contentType": "image/png", "url": "https://pacs.example/1.png"}),
        document("Scan", attachment("%PDF", "application/pdf")),
    )
    sites = Sites("fhir", folder)
    assert sites.events.drop_nulls("text_value").select("code", "text_value").rows() == [
        ("IMAGE//Chest", "images/films/a 1.png"),
        ("NOTE//Consult", "Seen."),
        ("NOTE//Progress", "Fièvre"),
        ("NOTE//Discharge summary", "Na < 130"),
    ]
    assert sites.of("NOTE//Discharge summary") == [DISCHARGE]
    assert sites.left_out == {
        "DocumentReference resources with no text, and no image that is a local file": 2,
        "second copies of notes": 1,
    }


def test_intensive_care_is_found_by_location_or_by_type(export):
    unit = {"resourceType": "Location", "id": "u", "name": "ICU 2", "type": [concept("", "ICU")]}
    first, second = ({"start": f"2020-03-0{day}T12:00:00Z", "end": f"2020-03-0{day + 1}T12:00:00Z"} for day in (2, 5))
    stay = encounter(location=[{"location": {"reference": "Location/u"}, "period": first}])
    part = encounter(id="p", period=second, type=[concept(SNOMED, "305351004")], partOf={"reference": "Encounter/e"})
    sites = Sites("fhir", export(patient(), stay, part, unit, base=False), site_by="location")
    assert sites.of("ICU_ADMISSION", "site", "time") == [("ICU-2", at(f"2020-03-0{day} 12:00")) for day in (2, 5)]
    assert sites.of("HOSPITAL_DISCHARGE") == [DISCHARGE]
    assert not sites.left_out


@pytest.mark.parametrize(
    ("death", "disposition", "label"),
    [
        ({"deceasedDateTime": "2020-03-09"}, "oth", True),
        ({"deceasedDateTime": "2020-03-10"}, "home", False),
        ({"deceasedBoolean": True}, "exp", True),
        ({"deceasedBoolean": True}, "home", False),
    ],
)
def test_deaths(export, death, disposition, label):
    stay = encounter(hospitalization={"dischargeDisposition": concept("", disposition)})
    assert Sites("fhir", export(patient(**death), stay, base=False)).died_in_hospital() == [label]


def test_a_death_with_no_date_is_at_the_discharge_that_tells_of_it(tmp_path):
    sites = Sites("fhir", case("fhir-death-without-date/in", tmp_path))
    assert sites.of("MEDS_DEATH") == [at("2022-05-09 12:00")] * 4
    assert sorted(sites.died_in_hospital()) == [False, True, True, True, True]


def test_a_death_at_an_unknown_time_ends_the_follow_up(export):
    sites = Sites("fhir", export(patient(deceasedBoolean=True), encounter(), base=False))
    task = Config(
        index="HOSPITAL_ADMISSION", observe="1h", outcome="MEDS_DEATH", horizon="30d", data_until="2024-01-01"
    )
    assert find_stays(sites.events, task)["label"].to_list() == [None]
    assert sites.left_out == {"deaths with no date": 1}


@pytest.mark.parametrize(
    ("disposition", "died", "event"),
    [
        (concept("http://terminology.hl7.org/CodeSystem/v2-0112", "20"), True, None),
        (concept(SNOMED, "371828006"), True, None),
        (concept(f"{GERMAN}dkgev/EntlassungsgrundErsteUndZweiteStelle", "20"), False, None),
        (concept("http://www.nubc.org/patient-discharge", "07"), False, None),
        (concept("https://a.example", "20"), False, "DISCHARGED_TO//20//a.example"),
        (concept("https://a.example", "3") | {"text": "Décès"}, True, None),
        ({"text": "Not deceased"}, False, "DISCHARGED_TO//Not deceased"),
    ],
)
def test_a_disposition_is_read_in_its_own_system(export, disposition, died, event):
    sites = Sites(
        "fhir", export(patient(), encounter(hospitalization={"dischargeDisposition": disposition}), base=False)
    )
    assert sites.died_in_hospital() == [died]
    assert [code for code in sites.events["code"] if code.startswith("DISCHARGED_TO")] == [event] * bool(event)


def test_german_intensive_care(tmp_path):
    sites = Sites("fhir", case("fhir-german-icu/in", tmp_path))
    assert sites.spans("ICU") == [(at("2022-05-02 08:00"), at("2022-05-06 08:00"))]
    assert sites.spans("HOSPITAL") == [(at("2022-05-01 08:00"), at("2022-05-09 12:00"))]


def test_a_bed_is_in_its_unit_and_a_location_may_be_contained(tmp_path):
    sites = Sites("fhir", case("fhir-location/export", tmp_path))
    assert sites.spans("ICU") == [(at("2021-03-02 08:00"), at("2021-03-05 08:00"))] * 3


def at_location(**location):
    contained = [{"resourceType": "Location", "id": "u", "name": "4B", **location}]
    return {"contained": contained, "location": [{"location": {"reference": "#u"}}]}


@pytest.mark.parametrize(
    ("elements", "start", "end"),
    [
        ({"serviceType": concept(f"{GERMAN}dkgev/Fachabteilungsschluessel-erweitert", "3618")}, *ICU),
        ({"serviceType": concept("https://a.example", "3600")}, "UNIT//3600", "UNIT_END//3600"),
        (at_location(type=[concept("urn:oid:2.16.840.1.113883.6.259", "1027-2")]), *ICU),
        (at_location(name="Soins intensifs"), *ICU),
        (at_location(type=[concept("https://a.example", "CCU")]), "UNIT//4B", "UNIT_END//4B"),
        (at_location(partOf={"reference": "#u"}), "UNIT//4B", "UNIT_END//4B"),
    ],
)
def test_a_part_of_a_stay_is_intensive_care_or_a_unit_to_map(export, elements, start, end):
    period = {"start": "2020-03-01T10:00:00Z", "end": "2020-03-01T18:00:00Z"}
    part = encounter(id="p", period=period, partOf={"reference": "Encounter/e"}, **elements)
    sites = Sites(
        "fhir", export(patient(), encounter(period={"start": "2020-03-01", "end": "2020-03-09"}), part, base=False)
    )
    assert sites.of(start) + sites.of(end) == [at("2020-03-01 10:00"), at("2020-03-01 18:00")]
    assert len(sites.spans("HOSPITAL")) == 1


@pytest.mark.parametrize(
    ("system", "code", "contact", "start", "end"),
    [
        ("http://terminology.hl7.org/CodeSystem/v2-0004", "I", "", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"),
        ("http://hl7.org/fhir/v3/ActCode", "EMER", "", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"),
        ("https://a.example", "SS", "", "VISIT//SS//a.example", "VISIT_END//SS//a.example"),
        ("", "IMP", "begleitperson", "VISIT//IMP//begleitperson", "VISIT_END//IMP//begleitperson"),
    ],
)
def test_eight_days_are_a_stay_or_a_visit_to_map(export, system, code, contact, start, end):
    stay = encounter(type=[concept(f"{GERMAN}kontaktart-de", contact)], **{"class": {"system": system, "code": code}})
    sites = Sites("fhir", export(patient(), stay, base=False))
    assert sites.of(start) + sites.of(end) == [at("2020-03-01 13:00"), DISCHARGE]
    assert ("does not know: 1," in sites.remarks) == start.startswith("VISIT")


def test_a_stay_that_is_part_of_an_emergency_keeps_its_own_end(export):
    period = {"start": "2020-03-01T10:00:00Z", "end": "2020-03-01T14:00:00Z"}
    first = encounter(id="d", period=period, **{"class": {"code": "EMER"}})
    sites = Sites("fhir", export(patient(), first, encounter(partOf={"reference": "Encounter/d"}), base=False))
    assert sites.spans("HOSPITAL") == [(at("2020-03-01 13:00"), DISCHARGE)]


@pytest.mark.parametrize("name", ["2-since", "0-since"])
def test_the_later_export_wins(tmp_path, name):
    folder = case("fhir-incremental/export", tmp_path)
    (folder / "2-since").rename(folder / name)
    sites = Sites("fhir", folder)
    assert sites.of("MEDS_DEATH") == sites.of("HOSPITAL_DISCHARGE") == [at("2021-03-06 12:00")]
    assert sites.of("LOINC/2160-0", "numeric_value") == [pytest.approx(0.7)]
    assert sites.left_out["Observation resources that were deleted"] == 1


def write_lines(path, *resources):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in resources))
    return path.parent


def test_exports_with_no_versions_are_ordered_by_the_user_or_by_their_manifests(tmp_path):
    gone = {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": "Observation/back"}}]}
    old = write_lines(tmp_path / "all/z/a.ndjson", patient(), lab(id="o"), gone)
    later = [lab(id=name, valueQuantity=quantity(value, "mg/dL")) for name, value in (("o", 2), ("back", 3))]
    new = write_lines(tmp_path / "all/b/a.ndjson", *later)
    with pytest.raises(ClinmmError, match="nothing says which is later"):
        Sites("fhir", tmp_path / "all")
    write_lines(new / "b.ndjson", patient(deceasedDateTime="2021-01-01"))
    sites = Sites("fhir", old, new)
    assert (sites.of("LOINC/2160-0", "numeric_value"), len(sites.of("MEDS_DEATH"))) == ([2, 3], 1)
    for folder, year in ((old, 2021), (new, 2022)):
        write_lines(folder / "manifest.json", {"transactionTime": f"{year}-01-01T00:00:00Z"})
    assert_frame_equal(Sites("fhir", new, old).events, sites.events)


def test_a_new_version_may_be_another_patients_but_another_person_is_no_new_version(export):
    moved = lab(id="o", subject={"reference": "Patient/b"}, meta={"versionId": "10"})
    sites = Sites("fhir", export(moved, lab(id="o", meta={"versionId": "9"}), patient(id="b", gender="female")))
    assert sites.of("LOINC/2160-0", "subject_id") == sites.of("GENDER//F", "subject_id")
    twins = [patient(birthDate=f"195{n}", meta={"lastUpdated": f"202{n}-01-01T00:00:00Z"}) for n in (1, 2)]
    with pytest.raises(ClinmmError, match="add --site-by file"):
        Sites("fhir", export(*twins, base=False))


def test_bundles_that_number_their_own_resources_do_not_change_each_other(tmp_path):
    def write(who, drug, day):
        resources = [
            patient(id=who),
            encounter(period={"start": "2020-03-01", "end": f"2020-03-0{day}"}),
            lab(id="1", valueQuantity=quantity(day, "mg/dL")),
            resource("Condition", id="1", code=concept(ICD10CM, "I50"), encounter={"reference": "Encounter/e"}),
            resource("MedicationRequest", authoredOn=TAKEN, medicationReference={"reference": "Medication/1"}),
            {"resourceType": "Medication", "id": "1", "code": concept(RXNORM, drug)},
            document("Note", {"contentType": "text/plain", "url": "Binary/1"}),
            {"resourceType": "Binary", "id": "1", **attachment(f"Of {who}.")},
        ]
        text = json.dumps({"resourceType": "Bundle", "entry": [{"resource": item} for item in resources]})
        write_lines(tmp_path / f"fhir/{who}.json", json.loads(text.replace("Patient/a", f"Patient/{who}")))
        return Sites("fhir", tmp_path / "fhir").events.filter(subject_id=3)

    alone = write("3", "161", 9)
    assert len(alone) == 8
    assert_frame_equal(write("1", "5224", 5), alone)
    assert_frame_equal(write("2", "161", 6), alone)


def test_what_is_not_plainly_the_patients_is_left_out_and_counted(tmp_path):
    sites = Sites("fhir", case("fhir-modifiers/export", tmp_path))
    assert sites.of("LOINC/2160-0", "numeric_value") == pytest.approx([15, 4.4])
    assert [(why.split()[4], count) for why, count in sites.left_out.items()] == [
        ("modifierExtension", 1),
        ("patient", 1),
        ("is", 1),
    ]


def test_a_focus_may_be_the_patients_own_and_a_manifest_names_the_server(export):
    own = [lab(focus=[{"reference": name}]) for name in ("Condition/c", "Patient/a")]
    own.append(lab(subject={"reference": "https://a.example/r4/Patient/a"}))
    others = [lab(focus=[{"reference": "Patient/b"}]), lab(component=[{"modifierExtension": [{"url": "x"}]}])]
    others.append(lab(subject={"reference": "https://b.example/r4/Patient/a"}))
    manifest = {"transactionTime": ISSUED, "request": "https://a.example/r4/Group/1/$export?_type=Patient"}
    assert len(Sites("fhir", export(manifest, *own, *others, patient(id="b"))).of("LOINC/2160-0")) == 3


@pytest.mark.parametrize(
    ("links", "people"),
    [
        ({"a": ("replaces", "Patient/b")}, 1),
        ({"b": ("refer", "Patient/a")}, 1),
        ({"a": ("seealso", "Patient/b"), "b": ("seealso", "Patient/a")}, 1),
        ({"a": ("replaced-by", "Patient/b"), "b": ("replaced-by", "Patient/a")}, 1),
        (dict.fromkeys("ab", ("refer", "https://index.example/Patient/7")), 1),
        ({"a": ("seealso", "RelatedPerson/b")}, 2),
        ({"a": ("seealso", "https://b.example/Patient/b")}, 2),
    ],
)
def test_linked_records_are_one_person(export, links, people):
    link = {who: [{"type": kind, "other": {"reference": other}}] for who, (kind, other) in links.items()}
    records = [patient(id=who, link=link.get(who, [])) for who in "ba"]
    sites = Sites("fhir", export(*records, lab(), lab(subject={"reference": "Patient/b"}), base=False))
    assert (sites.result.patients.total(), len(sites.of("MEDS_BIRTH"))) == (people, people)
    assert len(sites.of("LOINC/2160-0")) == 2


def test_a_replaced_record_need_not_be_in_the_export(export):
    record = patient(link=[{"type": "replaces", "other": {"reference": "Patient/old"}}])
    sites = Sites("fhir", export(record, lab(subject={"reference": "Patient/old"}), base=False))
    assert sites.of("LOINC/2160-0", "subject_id") == sites.of("MEDS_BIRTH", "subject_id")


def test_merged_records_are_one_patient_and_sites_are_organizations(export):
    old = patient(id="old", link=[{"type": "replaced-by", "other": {"reference": "Patient/a"}}])
    hospital = {
        "resourceType": "Organization",
        "id": "o",
        "name": "St Mary's",
        "identifier": [{"system": "s", "value": "1"}],
    }
    stay = encounter(subject={"reference": "Patient/old"}, serviceProvider={"reference": "Organization?identifier=s|1"})
    other = patient(id="b", managingOrganization={"reference": "Organization/absent", "display": "General"})
    sites = Sites("fhir", export(old, patient(), other, hospital, stay, lab(), base=False), site_by="organization")
    assert sites.result.patients == {"St-Marys": 1, "absent": 1}
    assert sites.of("LOINC/2160-0", "subject_id") == sites.of("HOSPITAL_ADMISSION", "subject_id")


def test_an_opt_out_outlives_the_merging_of_its_record(export):
    source = export(patient(id="old", link=[{"type": "replaced-by", "other": {"reference": "Patient/a"}}]), lab())
    sites, opt_outs = Sites("fhir", source), source.parent / "opt-out.txt"
    opt_outs.write_text("old")
    assert set(sites.of("LOINC/2160-0", "subject_id")) <= _read_opt_outs(opt_outs, source.parent / "sites", ())


def as_bulk(folder, resources):
    for item in resources:
        text = "\ufeff" + json.dumps(item) + "\r\n\r\n"
        (folder / f"{item['resourceType']}.000.ndjson.gz").write_bytes(gzip.compress(text.encode()))


def as_transaction(folder, resources):
    entries = [{"fullUrl": f"urn:uuid:u-{item.get('id')}", "resource": item} for item in resources]
    text = json.dumps({"resourceType": "Bundle", "type": "transaction", "entry": entries}, indent=2)
    (folder / "a.json").write_text(text.replace("Patient/", "urn:uuid:u-").replace("Encounter/", "urn:uuid:u-"))


def as_search_pages(folder, resources):
    for number, item in enumerate(resources):
        text = json.dumps({"resourceType": "Bundle", "entry": [{"resource": item}, {"resource": patient()}]})
        (folder / f"{number}.json").write_text(
            text.replace("Patient/a", "https://fhir.example/r4/Patient/a/_history/2")
        )


@pytest.mark.parametrize("save", [as_bulk, as_transaction, as_search_pages])
def test_every_way_of_saving_gives_the_same_events(export, save):
    resources = [lab(), resource("Condition", code=concept(ICD10CM, "I50.9"), encounter={"reference": "Encounter/e"})]
    folder = export(*resources)
    expected = Sites("fhir", folder).events
    (folder / "all.ndjson").unlink()
    save(folder, [*resources, encounter(), patient()])
    assert len(expected) == 6
    assert_frame_equal(Sites("fhir", folder).events, expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.ndjson", json.dumps(lab()) + "\n" + json.dumps(lab())[:50], r"x.ndjson, line 2: not JSON"),
        ("x.json", "[" * 100_000, "not JSON"),
        ("x.ndjson.gz", gzip.compress(json.dumps(lab()).encode(), mtime=0)[:-20], "cannot be unpacked"),
        ("x.ndjson", json.dumps(lab(issued="2 March")), "line 1: the Observation '' is not valid FHIR R4"),
        ("x.ndjson", json.dumps(encounter(id="r5", **{"class": [{}]})), "the Encounter 'r5' is not valid FHIR R4"),
        ("x.ndjson", json.dumps(patient(gender="female")), "another Patient has the id 'a'"),
        ("x.json", "{\n" + " " * 200_000 + "}", "larger than 150,000 bytes"),
        ("all.ndjson", json.dumps(lab()), "has no Patient resource"),
    ],
    ids=range(8),
)
def test_faults_name_their_cause(export, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "MOST_BYTES", 150_000)
    folder = export()
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ClinmmError, match=message):
        Sites("fhir", folder)
    assert not (folder.parent / "sites").exists()


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(inner)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 999), st.sampled_from([None, 7, 1e999, True, "", "x", "\ud800", "0001", [], ["x"], {}, {"a": 1}]))
def test_any_wrong_element_gives_events_or_a_message(export, where, wrong):
    resources = [patient(deceasedDateTime="2021"), encounter(), lab(), document("Note", attachment("Well."))]
    holder, key = (found := list(places(resources)))[where % len(found)]
    holder[key] = wrong
    with suppress(ClinmmError):
        assert Sites("fhir", export(*resources, base=False)).result.patients.total() == 1

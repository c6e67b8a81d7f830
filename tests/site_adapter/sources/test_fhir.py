import gzip
import json

import pandas as pd
import pytest

SOURCE = {"format": "fhir", "path": "bulk"}
LOINC, RXNORM = "http://loinc.org", "http://www.nlm.nih.gov/research/umls/rxnorm"
ICD10CM, ICD9 = "http://hl7.org/fhir/sid/icd-10-cm", "http://hl7.org/fhir/sid/icd-9-cm"
NOON = "2020-03-02T12:00:00Z"


def build_concept(*pairs):
    return {"coding": [{"system": system, "code": code} for system, code in zip(pairs[::2], pairs[1::2], strict=True)]}


def build_resource(resource_type, encounter_id=None, **elements):
    reference = {"encounter": {"reference": f"Encounter/{encounter_id}"}} if encounter_id else {}
    return {"resourceType": resource_type, "subject": {"reference": "Patient/p"}} | reference | elements


def build_encounter(encounter_id, class_code, start, end, **elements):
    period = {"start": start, "end": end}
    return (
        build_resource("Encounter", id=encounter_id, status="finished", period=period)
        | {"class": {"code": class_code}}
        | elements
    )


def build_observation(code, value, unit, **elements):
    quantity = {"value": value, "unit": "as printed", "system": "http://unitsofmeasure.org", "code": unit}
    return build_resource("Observation", code=code, valueQuantity=quantity, effectiveDateTime=NOON) | elements


PATIENT = {"resourceType": "Patient", "id": "p", "gender": "female", "birthDate": "1960-12-31"}
STAY = build_encounter("e", "IMP", "2020-03-01T08:00:00-05:00", "2020-03-09T15:00:00-04:00")
DISCHARGE = "2020-03-09 19:00:00"


@pytest.fixture
def write_export(tmp_path):
    def write_export(*resources, patient=PATIENT, stay=STAY):
        directory = tmp_path / "bulk"
        directory.mkdir(exist_ok=True)
        (directory / "1.ndjson.gz").write_bytes(
            gzip.compress(f"{json.dumps(patient)}\r\n{json.dumps(stay)}\r\n".encode())
        )
        (directory / "2.ndjson").write_text("".join(f"{json.dumps(item)}\n" for item in resources))
        return directory

    return write_export


def test_outermost_inpatient_encounter_is_the_stay(write_export, read_site):
    write_export(
        build_encounter("icu", "ACUTE", NOON, NOON, partOf={"reference": "Encounter/e"}),
        build_encounter(
            "bed", "EMER", NOON, NOON, partOf={"reference": "https://example.org/Encounter/icu/_history/2"}
        ),
        build_encounter("clinic", "AMB", "2020-01-05T09:00:00Z", "2020-01-05T11:00:00Z"),
        build_encounter("slip", "IMP", NOON, NOON, status="entered-in-error"),
        build_encounter(
            "now", "IMP", "2020-05-01T09:00:00Z", "2020-05-09", status="in-progress", priority=build_concept("", "EL")
        ),
        build_resource("Condition", "bed", code=build_concept(ICD10CM, "I10"), recordedDate=NOON),
        build_resource("Condition", "clinic", code=build_concept(ICD10CM, "E11.9"), onsetDateTime="2015-01-01"),
    )
    result = read_site(source=SOURCE, subgroups=["planned"])
    assert result.stays.admitted_at.astype(str).to_dict() == {"e": "2020-03-01 13:00:00", "now": "2020-05-01 09:00:00"}
    assert pd.isna(result.stays.discharged_at["now"]) and result.stays.planned["now"] == "yes"
    assert result.get_set_aside("Encounter") == {
        "part of a stay": 2,
        "not a stay: class AMB": 1,
        "not a stay: entered-in-error": 1,
    }
    assert {code[2:4] for code in result.codes} == {("I10", DISCHARGE), ("E119", "2020-01-05 11:00:00")}


def test_codes_are_read_from_each_resource_type(write_export, read_site):
    write_export(
        build_resource(
            "Condition", "e", id="c", code=build_concept("http://snomed.info/sct", "44054006", ICD9, "250.00")
        ),
        build_resource(
            "Condition", "e", code=build_concept(ICD10CM, "I21.9"), verificationStatus=build_concept("", "refuted")
        ),
        build_resource("Procedure", "e", code=build_concept(ICD9, "99.04"), performedDateTime="2020-03-03"),
        build_resource("Procedure", "e", code=build_concept(ICD9, "96.04"), performedDateTime=NOON, status="not-done"),
        {"resourceType": "Medication", "id": "m", "code": build_concept(RXNORM, "1")},
        build_resource("MedicationRequest", "e", medicationReference={"reference": "Medication/m"}, authoredOn=NOON),
        build_resource(
            "MedicationRequest",
            medicationCodeableConcept=build_concept(RXNORM, "9"),
            authoredOn=NOON,
            doNotPerform=True,
        ),
        build_resource("MedicationRequest", "e", medicationCodeableConcept={"text": "Herbal tea"}, authoredOn=NOON),
        build_resource(
            "MedicationAdministration",
            context={"reference": "urn:uuid:e"},
            contained=[{"resourceType": "Medication", "id": "x", "code": build_concept(RXNORM, "2")}],
            medicationReference={"reference": "#x"},
            effectivePeriod={"start": NOON},
        ),
        stay=STAY | {"diagnosis": [{"condition": {"reference": "Condition/c"}, "rank": 1}]},
    )
    assert read_site(source=SOURCE).codes == {
        ("e", "icd9cm", "25000", DISCHARGE, 1),
        ("e", "icd9pcs", "9904", "2020-03-03 23:59:59", None),
        ("e", "rxnorm", "1", "2020-03-02 12:00:00", None),
        ("e", "rxnorm", "2", "2020-03-02 12:00:00", None),
        ("e", "text", "herbal tea", "2020-03-02 12:00:00", None),
    }


def test_observation_components_issued_time_and_local_codes(write_export, read_site):
    creatinine, limits = (
        build_concept("local", "C1", LOINC, "2160-0"),
        [{"low": {"value": 0.5}, "high": {"value": 1.1}}],
    )
    pressures = [
        build_observation(build_concept(LOINC, "8480-6"), 120, "mm[Hg]"),
        build_observation(build_concept(LOINC, "8462-4"), 80, "mm[Hg]"),
    ]
    write_export(
        build_observation(creatinine, 1.5, "mg/dL", issued="2020-03-02T10:30:00.000-05:00", referenceRange=limits),
        build_observation(creatinine, 9, "mg/dL", status="entered-in-error"),
        build_observation(build_concept(LOINC, "2161-8") | {"text": "Creatinine"}, 20, "mg/dL"),  # in urine
        build_observation(build_concept(LOINC, "38483-4", "local", "POC"), 2.5, "mg/dL"),
        build_resource("Observation", code=build_concept(LOINC, "85354-9"), effectiveInstant=NOON, component=pressures),
    )
    result = read_site(source=SOURCE, measurements={"creatinine": {"names": ["POC"]}})
    assert result.measurements == [
        ("creatinine", 1.5, "2020-03-02 12:00:00", "2020-03-02 15:30:00"),
        ("creatinine", 2.5, "2020-03-02 12:00:00", "2020-03-02 12:00:00"),
        ("sbp", 120, "2020-03-02 12:00:00", "2020-03-02 12:00:00"),
    ]
    assert result.ranges == [(0.5, 1.1), (None, None), (None, None)]
    assert result.get_set_aside("Observation") == {"void by its status": 1}


def test_identifier_systems_and_year_only_births(write_export, read_site):
    write_export(
        build_resource("Condition", "e", code=build_concept(ICD10CM, "I10")),
        patient=PATIENT | {"identifier": [{"system": "ssn", "value": "1"}, {"system": "mrn", "value": "007"}]},
        stay=STAY | {"identifier": [{"system": "csn", "value": "042"}]},
    )
    assert read_site(source=SOURCE).stays.age.to_dict() == {"e": 59}
    result = read_site(source=SOURCE | {"identifiers": ["mrn", "csn"], "births": "year"})
    assert result.stays.loc["042", ["patient_id", "age"]].tolist() == ["007", 60]
    assert result.codes == {("042", "icd10cm", "I10", DISCHARGE, None)}


def test_undated_death_takes_discharge_time_or_is_reported(write_export, read_site):
    dead = PATIENT | {"deceasedBoolean": True}
    write_export(patient=dead)
    assert read_site(source=SOURCE).get_locations("time-missing") == [("warning", "bulk/1.ndjson.gz", (1,))]
    write_export(patient=dead, stay=STAY | {"hospitalization": {"dischargeDisposition": build_concept("", "exp")}})
    assert read_site(source=SOURCE).stays.died_at["e"] == pd.Timestamp(DISCHARGE)


@pytest.mark.parametrize("block_bytes", [100, 1 << 20])
def test_invalid_lines_and_dangling_references_report_file_and_line(write_export, read_site, monkeypatch, block_bytes):
    monkeypatch.setattr("site_adapter.sources.fhir._BLOCK_BYTES", block_bytes)
    valid_line = json.dumps(build_resource("Condition", "e", code=build_concept(ICD10CM, "I10"))).encode()
    lines = [
        b"\xef\xbb\xbf" + valid_line,
        b"",
        b'{"resourceType": "Patient", "name": "Secret',
        valid_line.replace(b"Encounter/e", b"Encounter/Secret"),
        valid_line.replace(b"I10", b"\xff"),
        b"[1]",
        valid_line.replace(b"Patient/p", b"Patient/Secret"),
        b" \t\r",
        b"  " + valid_line + b"\r",
    ]
    (write_export() / "2.ndjson").write_bytes(b"\n".join(lines))
    result = read_site(source=SOURCE)
    assert result.get_locations("line-broken") == [("error", "bulk/2.ndjson", (3, 5, 6))]
    assert result.get_locations("reference-dangling") == [
        ("error", "bulk/2.ndjson", (7,)),
        ("warning", "bulk/2.ndjson", (4,)),
    ]
    assert not any("Secret" in finding.message for finding in result.findings)


def test_truncated_gzip_file_is_an_error(write_export, read_site):
    directory = write_export()
    (directory / "3.ndjson.gz").write_bytes((directory / "1.ndjson.gz").read_bytes()[:-20])
    assert read_site(source=SOURCE).get_locations("file-unreadable") == [("error", "bulk/3.ndjson.gz", ())]


def test_missing_resource_type_is_reported(write_export, read_site):
    write_export(stay={"resourceType": "Location"})
    errors = [finding.table for finding in read_site(source=SOURCE).findings if finding.severity == "error"]
    assert errors == ["Encounter", "Observation"]


def test_encounter_classes_are_listed_when_none_is_inpatient(write_export, read_site):
    write_export(stay=STAY | {"class": {"code": "OBSENC"}})
    assert any(
        "`visits:`" in finding.message and "'OBSENC'" in finding.message
        for finding in read_site(source=SOURCE).findings
    )
    assert len(read_site(source=SOURCE | {"visits": ["OBSENC"]}).stays) == 1


HL7 = "http://terminology.hl7.org/CodeSystem"


@pytest.mark.parametrize("order", [1, -1])
def test_coding_order_is_ignored(write_export, read_site, order):
    def build_ordered_concept(*pairs):
        return {"coding": build_concept(*pairs)["coding"][::order]}

    refuted = build_ordered_concept("local", "X", f"{HL7}/condition-ver-status", "refuted")
    confirmed = build_ordered_concept("local", "refuted", f"{HL7}/condition-ver-status", "confirmed")
    death = {"dischargeDisposition": build_ordered_concept("local", "8", f"{HL7}/discharge-disposition", "exp")}
    write_export(
        build_resource("Condition", "e", code=build_concept(ICD10CM, "I21.9"), verificationStatus=refuted),
        build_resource(
            "Condition", "e", code=build_ordered_concept(ICD9, "401.9", ICD10CM, "I10"), verificationStatus=confirmed
        ),
        build_resource(
            "Condition", "e", code=build_ordered_concept("local", "7", "http://snomed.info/sct", "44054006")
        ),
        build_resource("Condition", "e", code=build_ordered_concept("a", "1", "b", "2")),
        build_encounter(
            "later",
            "IMP",
            "2020-02-01",
            "2020-02-02",
            priority=build_ordered_concept("a", "EL", f"{HL7}/v3-ActPriority", "UR"),
        ),
        stay=STAY
        | {"priority": build_ordered_concept("local", "1", f"{HL7}/v3-ActPriority", "EL"), "hospitalization": death},
    )
    result = read_site(source=SOURCE, subgroups=["planned"])
    assert {code[1:3] for code in result.codes} == {("icd10cm", "I10"), ("snomed", "44054006"), ("a", "1")}
    assert result.stays.planned.to_dict() == {"e": "yes", "later": "no"}
    assert result.stays.died_at["e"] == pd.Timestamp(DISCHARGE)


def test_partial_date_resolves_to_end_of_period(write_export, read_site):
    creatinine = build_concept(LOINC, "2160-0")
    write_export(
        build_resource("Condition", code=build_concept(ICD10CM, "I10"), recordedDate="2015"),
        build_resource("Procedure", code=build_concept(ICD9, "99.04"), performedDateTime="2020-02"),
        build_observation(creatinine, 1, "mg/dL", effectiveDateTime="2019-11"),
        build_observation(creatinine, 2, "mg/dL", effectiveDateTime="2020-03", issued=NOON),
        build_encounter("old", "IMP", "2012-06", "2012-06-09"),
        patient=PATIENT | {"deceasedDateTime": "2020-04"},
    )
    result = read_site(source=SOURCE)
    assert not result.get_locations("time-unreadable")
    assert {code[2:4] for code in result.codes} == {("I10", "2015-12-31 23:59:59"), ("9904", "2020-02-29 23:59:59")}
    assert [(row[1], row[3]) for row in result.measurements] == [(1, "2019-11-30 23:59:59"), (2, "2020-03-02 12:00:00")]
    assert result.stays.admitted_at["old"].date() == result.stays.discharged_at["old"].date()
    assert result.stays.died_at["e"] == pd.Timestamp("2020-04-30 23:59:59")


def test_discharge_time_refines_a_partial_death_date(write_export, read_site):
    died = {"hospitalization": {"dischargeDisposition": build_concept("", "exp")}}
    write_export(patient=PATIENT | {"deceasedDateTime": "2020-03"}, stay=STAY | died)
    assert read_site(source=SOURCE).stays.died_at["e"] == pd.Timestamp(DISCHARGE)


def build_diagnosis_list(*references, role=None):
    use = {"use": build_concept(f"{HL7}/diagnosis-role", role)} if role else {}
    return [{"condition": {"reference": name}, "rank": rank} | use for rank, name in enumerate(references, 1)]


def test_condition_is_ranked_by_each_encounter_that_lists_it(write_export, read_site):
    may = ("2020-05-01T08:00:00Z", "2020-05-04T10:00:00Z")
    write_export(
        build_resource("Condition", "e", id="heart", code=build_concept(ICD10CM, "I50.9"), recordedDate=NOON),
        build_resource("Condition", id="lungs", code=build_concept(ICD10CM, "J18.9")),
        build_resource("Condition", id="old", code=build_concept(ICD10CM, "E11.9"), recordedDate="2015-06-01"),
        build_resource("Condition", "e", id="pain", code=build_concept(ICD10CM, "R07.9")),
        build_encounter(
            "icu",
            "ACUTE",
            NOON,
            NOON,
            partOf={"reference": "Encounter/e"},
            diagnosis=build_diagnosis_list("Condition/heart"),
        ),
        build_encounter(
            "may", "IMP", *may, diagnosis=build_diagnosis_list("Condition/heart", "Condition/old", "Procedure/pain")
        ),
        build_encounter(
            "slip", "AMB", NOON, NOON, status="entered-in-error", diagnosis=build_diagnosis_list("Condition/lungs")
        ),
        stay=STAY
        | {
            "diagnosis": build_diagnosis_list("Condition/pain", role="AD")
            + build_diagnosis_list("Condition/lungs", "Condition/heart", role="DD")
        },
    )
    result = read_site(source=SOURCE)
    assert {(stay, *rest) for stay, _, *rest in result.codes} == {
        ("e", "J189", DISCHARGE, 1),
        ("e", "I509", DISCHARGE, 2),
        ("e", "R079", DISCHARGE, None),
        ("may", "I509", "2020-05-04 10:00:00", 1),
        ("may", "E119", "2020-05-04 10:00:00", 2),
        (None, "E119", "2015-06-01 23:59:59", None),
    }


def test_description_is_coding_display_or_concept_text(write_export, read_site):
    displayed = {"coding": [{"system": "local", "code": "7", "display": "Heparin"}], "text": "as the ward calls it"}
    write_export(
        {"resourceType": "Medication", "id": "m", "code": displayed},
        build_resource("MedicationRequest", "e", medicationReference={"reference": "Medication/m"}, authoredOn=NOON),
        build_resource(
            "Procedure", "e", code=build_concept("local", "8") | {"text": "Dialysis"}, performedDateTime=NOON
        ),
    )
    assert read_site(source=SOURCE).descriptions == {"local:7": "Heparin", "local:8": "Dialysis"}


def test_disposition_is_interpreted_by_its_code_system(write_export, read_site):
    nubc = "https://www.nubc.org/CodeSystem/PatDischargeStatus"
    dispositions = {
        "20": build_concept(nubc, "20"),
        "41": build_concept(nubc, "41"),
        "in-words": {"text": "Expired"},
        "home": build_concept(nubc, "01"),
        "local-20": build_concept("local", "20"),
    }
    patients = [PATIENT | {"id": name} for name in dispositions]
    stays = [
        STAY
        | {
            "id": name,
            "subject": {"reference": f"Patient/{name}"},
            "hospitalization": {"dischargeDisposition": disposition},
        }
        for name, disposition in dispositions.items()
    ]
    emergency = build_encounter("ed", "EMER", "2020-04-01T08:00:00Z", "2020-04-01T09:00:00Z")
    write_export(*patients, *stays, emergency | {"hospitalization": {"dischargeDisposition": dispositions["20"]}})
    died = read_site(source=SOURCE).stays.died_at.dropna().astype(str).to_dict()
    assert died == dict.fromkeys(("20", "41", "in-words"), DISCHARGE) | {"e": "2020-04-01 09:00:00"}


def test_linked_patients_are_merged(write_export, read_site):
    def build_link(link_type, other):
        return {"type": link_type, "other": {"reference": other}}

    write_export(
        {"resourceType": "Patient", "id": "a", "link": [build_link("replaced-by", "Patient/p")]},
        {"resourceType": "Patient", "id": "c", "link": [build_link("seealso", "RelatedPerson/p")]},
        *(STAY | {"id": name, "subject": {"reference": f"Patient/{name}"}} for name in "abc"),
        patient=PATIENT | {"link": [build_link("replaces", "Patient/b")]},
    )
    result = read_site(source=SOURCE)
    assert result.stays.patient_id.to_dict() == {"a": "p", "b": "p", "c": "c", "e": "p"}
    assert result.stays.age["b"] == 59 and not result.get_locations("reference-dangling") + result.get_locations(
        "key-conflict"
    )


def test_observation_version_is_valid_until_the_next(write_export, read_site):
    def build_version(name, value, hour, status="final"):
        meta = {"lastUpdated": f"2020-03-02T{hour}:00:00Z"}
        effective_time = {
            "effectiveDateTime": f"2020-03-02T09:{sum(name.encode()) % 60:02}:00Z"
        }  # each result has its own time
        return (
            build_observation(
                build_concept(LOINC, "2160-0"), value, "mg/dL", id=name, meta=meta, status=status, issued=NOON
            )
            | effective_time
        )

    def build_deletion(name, **elements):
        return {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": name}}]} | elements

    history = [{"resource": build_version("a", 2, 14, "corrected")}, {"resource": build_version("a", 1, 13)}]
    write_export(
        {"resourceType": "Bundle", "type": "history", "entry": history},
        build_version("b", 3, 13),
        build_version("b", 3, 15, "entered-in-error"),
        build_version("c", 4, 13),
        build_deletion("Observation/c", meta={"lastUpdated": "2020-03-02T16:00:00Z"}),
        build_version("d", 5, 13),
        build_deletion("Observation/d"),
        build_version("alone", 6, 17, "amended"),
        build_version("e", 7, 18),
        STAY | {"status": "in-progress", "meta": {"versionId": "1"}},
        build_resource("Condition", "e", id="e", code=build_concept(ICD10CM, "I10")),
        build_deletion("Condition/e"),
        stay=STAY | {"meta": {"versionId": "2"}},
    )
    result = read_site(source=SOURCE)
    valid_hours = {row.value: (row.available.hour, row.withdrawn and row.withdrawn.hour) for row in result.results}
    assert valid_hours == {1: (12, 14), 2: (14, None), 3: (12, 15), 4: (12, 16), 6: (17, None), 7: (12, None)}
    assert (
        str(result.stays.discharged_at["e"]) == DISCHARGE
        and not result.codes
        and not result.get_locations("key-conflict")
    )


def test_urea_nitrogen_is_identified_by_loinc_code(write_export, read_site):
    write_export(build_observation(build_concept("local", "L7", LOINC, "3094-0"), 14, "mg/dL"))
    result = read_site({"urea": {"kind": "last", "unit": "mmol/L"}}, source=SOURCE, measurements={"urea": "L7"})
    assert result.measurements[0][1] == pytest.approx(5, abs=0.01)

"""The elements that are read from each FHIR R4 resource type, and the SQL that flattens them into columns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from site_adapter.sources.database import is_in, quote_list, quote_literal
from site_adapter.sources.relations import ROW_COLUMN
from site_adapter.sources.staging import DEATH_DISPOSITIONS, Feed, Staging

_TEXT = "VARCHAR"
_CODING = {"system": _TEXT, "code": _TEXT}
_CONCEPT = {"coding": [_CODING], "text": _TEXT}
_DESCRIBED_CONCEPT = {"coding": [_CODING | {"display": _TEXT}], "text": _TEXT}
_REFERENCE = {"reference": _TEXT}
_PERIOD = {"start": _TEXT, "end": _TEXT}

_DATE_LENGTH = len("2020-03-01")
_META_ELEMENTS = {"id": _TEXT, "meta": {"versionId": _TEXT, "lastUpdated": _TEXT}}
_IS_CORRECTION = is_in("r.status", ("corrected", "amended"))
_LAST_CHANGE = "greatest(try_cast(r.meta.lastUpdated as timestamptz), try_cast(r.issued as timestamptz))"
VERSION_ORDER = "changed_at, version, status_rank"
FEEDS_BY_TYPE: dict[str, Feed] = {
    "Observation": "measurements",
    "Condition": "diagnoses",
    "Procedure": "procedures",
    "MedicationRequest": "drugs",
    "MedicationAdministration": "drugs",
}
_IDENTIFIER_ELEMENTS = {"identifier": [{"system": _TEXT, "value": _TEXT}]}
_EVENT_ELEMENTS = {"subject": _REFERENCE, "encounter": _REFERENCE, "status": _TEXT}
_EFFECTIVE_ELEMENTS = {"effectiveDateTime": _TEXT, "effectivePeriod": _PERIOD}
_DRUG_ELEMENTS = {
    "medicationCodeableConcept": _DESCRIBED_CONCEPT,
    "medicationReference": _REFERENCE,
    "contained": [{"id": _TEXT, "code": _DESCRIBED_CONCEPT}],
}
_RESULT_ELEMENTS = {  # of an Observation, and of each of its components
    "code": _CONCEPT,
    "valueQuantity": {"value": _TEXT, "comparator": _TEXT, "unit": _TEXT} | _CODING,
    "valueInteger": _TEXT,
    "valueString": _TEXT,
    "referenceRange": [{"low": {"value": "DOUBLE"}, "high": {"value": "DOUBLE"}}],
}
# Systems in order of preference, each with a pattern for its URL or OID. Procedures and diagnoses share ICD's URLs.
_SNOMED = {"snomed": r"^http://snomed\.info/sct$"}
_DIAGNOSIS_SYSTEMS = {
    "icd10": r"sid/icd-10$|icd-?10-?(who|gm|am|ca|cn)|cim-?10|\.6\.3$",
    "icd10cm": r"icd-?10|\.6\.90$",
    "icd9cm": r"icd-?9|\.6\.103$",
} | _SNOMED
_PROCEDURE_SYSTEMS = {
    "icd10pcs": r"icd-?10|\.6\.4$",
    "icd9pcs": r"icd-?9|\.6\.104$",
    "cpt": r"/cpt$|hcpcs|\.6\.12$",
} | _SNOMED
_DRUG_SYSTEMS = {"atc": "/atc$", "rxnorm": "/rxnorm$"} | _SNOMED
# The discharge status of the UB-04 claim form, at www.nubc.org/CodeSystem/PatDischargeStatus or, in older guides,
# www.nubc.org/patient-discharge. 20 is expired, and 40 to 42 are its variants for hospice care.
_NUBC_SYSTEM = r"nubc|\.6\.301\.5$"
_NUBC_EXPIRED = ("20", "40", "41", "42")
_HL7 = "http://terminology.hl7.org/CodeSystem"


@dataclass(frozen=True)
class ResourceSchema:
    elements: dict[str, object]
    """The JSON elements that are parsed into the struct `r`."""
    columns: str
    is_void: str = "false"
    """SQL for whether the resource records something that did not happen."""
    steps: Sequence[str] = ()
    """Intermediate columns, each visible to the later ones. DuckDB would recompute a repeated list expression."""

    def build_query(self, resource_type: str, lines: str) -> str:
        """Return a query that flattens `lines`, which are all of `resource_type`.

        `resource` is a hash of the id, since the ids would dominate the table of versions.
        """
        structure = quote_literal(json.dumps(self.elements | _META_ELEMENTS))
        rows = f"(select {ROW_COLUMN}, from_json(line, {structure}) as r from {lines})"
        for step in self.steps:
            rows = f"(select *, {step} from {rows})"
        is_observation = resource_type == "Observation"
        changed_at = _LAST_CHANGE if is_observation else "try_cast(r.meta.lastUpdated as timestamptz)"
        is_correction = _IS_CORRECTION if is_observation else "false"
        return f"""select {ROW_COLUMN}, {self.is_void} as is_void,
            if(r.id is null, null, hash('{resource_type}/' || r.id)) as resource,
            coalesce({changed_at}, timestamptz '-infinity') as changed_at,
            coalesce(try_cast(r.meta.versionId as integer), 0) as version,
            case when {self.is_void} then 2 when {is_correction} then 1 else 0 end::tinyint as status_rank,
            {self.columns} from {rows}"""


def build_resource_schemas(staging: Staging) -> dict[str, ResourceSchema]:
    """Return the schema of each resource type that the translation needs."""
    is_local = is_in("i.system", staging.warehouse.identifiers)
    ids = f"r.id, coalesce(list_filter(r.identifier, lambda i: {is_local})[1].value, r.id) as local_id"
    performed_at = "coalesce(r.performedDateTime, r.performedPeriod.end, r.performedPeriod.start)"
    administered_at = "coalesce(r.effectiveDateTime, r.effectivePeriod.start)"
    contained = "list_filter(r.contained, lambda m: '#' || m.id = r.medicationReference.reference)[1].code"
    drug_steps = _build_coding_steps(f"coalesce(r.medicationCodeableConcept, {contained})", _DRUG_SYSTEMS)
    drug_columns = f"best.*, if(concept is null, {_extract_id('r.medicationReference')}, null) as medication"
    verifications = _list_codes("r.verificationStatus", f"{_HL7}/condition-ver-status")
    schemas = {
        "Patient": _build_patient_schema(ids),
        "Encounter": _build_encounter_schema(ids),
        "Observation": _build_observation_schema(staging),
        "Medication": ResourceSchema(
            {"code": _DESCRIBED_CONCEPT}, "r.id, best.*", steps=_build_coding_steps("r.code", _DRUG_SYSTEMS)
        ),
        # An onset is often backdated, so it does not say when a diagnosis became known.
        "Condition": ResourceSchema(
            _EVENT_ELEMENTS | {"code": _DESCRIBED_CONCEPT, "recordedDate": _TEXT, "verificationStatus": _CONCEPT},
            f"r.id, {_select_event_columns('r.recordedDate')}, best.*",
            f"list_has_any({verifications}, ['refuted', 'entered-in-error'])",
            _build_coding_steps("r.code", _DIAGNOSIS_SYSTEMS),
        ),
        "Procedure": ResourceSchema(
            _EVENT_ELEMENTS | {"code": _DESCRIBED_CONCEPT, "performedDateTime": _TEXT, "performedPeriod": _PERIOD},
            f"{_select_event_columns(performed_at)}, best.*",
            is_in("r.status", ("preparation", "not-done", "entered-in-error")),
            _build_coding_steps("r.code", _PROCEDURE_SYSTEMS),
        ),
        # An order that was cancelled later was still active at its time.
        "MedicationRequest": ResourceSchema(
            _EVENT_ELEMENTS | _DRUG_ELEMENTS | {"authoredOn": _TEXT, "doNotPerform": "BOOLEAN"},
            f"{_select_event_columns('r.authoredOn')}, {drug_columns}",
            f"r.doNotPerform is true or {is_in('r.status', ('draft', 'entered-in-error'))}",
            drug_steps,
        ),
        "MedicationAdministration": ResourceSchema(
            _EVENT_ELEMENTS | _DRUG_ELEMENTS | _EFFECTIVE_ELEMENTS | {"context": _REFERENCE},
            f"{_select_event_columns(administered_at, 'r.context')}, {drug_columns}",
            is_in("r.status", ("not-done", "entered-in-error")),
            drug_steps,
        ),
    }
    unused_types = {name for name, feed in FEEDS_BY_TYPE.items() if not staging.needs_feed(feed)}
    return {name: schema for name, schema in schemas.items() if name not in unused_types}


def _select_event_columns(time: str, encounter: str = "r.encounter", not_after: str = "null::varchar") -> str:
    return f"""{_extract_id("r.subject")} as subject, {_extract_id(encounter)} as encounter,
        {complete_date(time, not_after)} as time"""


def _build_patient_schema(ids: str) -> ResourceSchema:
    patient_links = "list_filter(r.link, lambda l: not contains(l.other.reference, 'RelatedPerson/'))"
    return ResourceSchema(
        _IDENTIFIER_ELEMENTS
        | dict.fromkeys(("gender", "birthDate", "deceasedDateTime", "deceasedBoolean"), _TEXT)
        | {"link": [{"other": _REFERENCE, "type": _TEXT}]},
        f"""{ids}, r.gender, r.birthDate, r.deceasedDateTime, r.deceasedBoolean,
        list_transform({patient_links}, lambda l: {{'other': {_extract_id("l.other")}, 'type': l.type}}) as links""",
    )


def _build_encounter_schema(ids: str) -> ResourceSchema:
    is_open = is_in("r.status", ("arrived", "triaged", "in-progress", "onleave"))  # its end is only an estimate
    priorities = _list_codes("r.priority", f"{_HL7}/v3-ActPriority")
    # `diagnosis` may also list Procedures, whose ids can collide with those of Conditions.
    conditions = "list_filter(r.diagnosis, lambda d: not contains(d.condition.reference, 'Procedure/'))"
    roles = _list_codes("d.use", f"{_HL7}/diagnosis-role")
    return ResourceSchema(
        _IDENTIFIER_ELEMENTS
        | _EVENT_ELEMENTS
        | {"class": _CODING, "type": [_CONCEPT], "period": _PERIOD, "partOf": _REFERENCE, "priority": _CONCEPT}
        | {"hospitalization": {"dischargeDisposition": _DESCRIBED_CONCEPT}}
        | {"diagnosis": [{"condition": _REFERENCE, "use": _CONCEPT, "rank": "INTEGER"}]},
        f"""{ids}, {_extract_id("r.subject")} as subject, {_extract_id("r.partOf")} as partOf,
        r.status, r.class.code as class,
        list_concat([r.class.code], list_transform(r.identifier, lambda i: i.system),
            flatten(list_transform(r.type, lambda t: list_transform(t.coding, lambda c: c.code)))) as visit_types,
        {complete_date("r.period.start", "r.period.end")} as started,
        if({is_open}, null, {complete_date("r.period.end")}) as ended,
        list_contains(nullif({priorities}, []), 'EL') as planned, {_select_died_in_stay()} as died_in_stay,
        list_transform({conditions}, lambda d: {{'condition': {_extract_id("d.condition")}, 'rank': d.rank,
            'at_discharge': coalesce(list_has_any({roles}, ['DD', 'billing']), false)}}) as diagnoses""",
    )


def _select_died_in_stay() -> str:
    """Return SQL for 'yes' or 'no' from a standard disposition code, else 'yes' from local text, else null."""
    concept = "r.hospitalization.dischargeDisposition"

    def has_coding(condition: str) -> str:
        return f"len(list_filter({concept}.coding, lambda c: {condition})) > 0"

    is_hl7 = f"c.system = '{_HL7}/discharge-disposition' and c.code <> 'oth'"
    is_nubc = f"regexp_matches(lower(c.system), {quote_literal(_NUBC_SYSTEM)})"
    is_expired = f"({is_hl7} and c.code = 'exp') or ({is_nubc} and c.code in {_NUBC_EXPIRED})"
    dispositions = quote_list(("exp", *DEATH_DISPOSITIONS))
    return f"""case when {has_coding(is_expired)} then 'yes'
        when {has_coding(f"({is_hl7}) or {is_nubc}")} then 'no'
        when {has_coding(f"list_has_any({dispositions}, [lower(c.code), lower(c.display)])")}
            or list_contains({dispositions}, lower({concept}.text)) then 'yes' end"""


def _build_observation_schema(staging: Staging) -> ResourceSchema:
    """Build a schema that gives one row for the Observation's own value, and one for each component."""
    top_level_result = f"struct_pack({', '.join(f'{name} := r.{name}' for name in _RESULT_ELEMENTS)})"
    component_count = "coalesce(len(r.component), 0)"
    has_value = "coalesce(r.valueQuantity.value, r.valueInteger, r.valueString) is not null"
    loinc_codes = "[c.code for c in codings if c.system = 'http://loinc.org']"
    steps = [
        # Index 0 is the Observation itself. Unnesting indexes is several times faster than unnesting structs.
        f"unnest(range(if({has_value} or {component_count} = 0, 0, 1), {component_count} + 1)) as result_index",
        f"if(result_index = 0, {top_level_result}, r.component[result_index]) as result",
        f"{_sort_codings('result.code')} as codings",
        f"list_concat({loinc_codes}, [c.code for c in codings], [result.code.text]) as names",
    ]
    time = "coalesce(r.effectiveDateTime, r.effectiveInstant, r.effectivePeriod.end, r.effectivePeriod.start, r.issued)"
    quantity = "result.valueQuantity"
    ucum_unit = f"if({quantity}.system = 'http://unitsofmeasure.org', {quantity}.code, null)"
    has_one_range = "len(result.referenceRange) = 1"  # with several, the applicable one is unknown
    columns = f"""{_select_event_columns(time, not_after="r.issued")}, {staging.select_measurement_name("names")},
        coalesce(coalesce({quantity}.comparator, '') || {quantity}.value, result.valueInteger, result.valueString)
            as value,
        coalesce({ucum_unit}, {quantity}.unit, {quantity}.code) as unit,
        if({has_one_range}, result.referenceRange[1].low.value, null) as normal_low,
        if({has_one_range}, result.referenceRange[1].high.value, null) as normal_high,
        coalesce(if({_IS_CORRECTION}, {format_instant(_LAST_CHANGE)}, null), r.issued) as available_at,
        null::timestamptz as withdrawn_at"""
    elements = {"effectiveInstant": _TEXT, "issued": _TEXT, "component": [_RESULT_ELEMENTS]}
    return ResourceSchema(
        _EVENT_ELEMENTS | _RESULT_ELEMENTS | _EFFECTIVE_ELEMENTS | elements,
        columns,
        is_in("r.status", ("cancelled", "entered-in-error")),
        steps,
    )


def _extract_id(reference: str) -> str:
    """Return SQL for the id in `Patient/1`, `https://host/Patient/1/_history/2` or `urn:uuid:1`."""
    return f"replace(split_part(split_part({reference}.reference, '/_history/', 1), '/', -1), 'urn:uuid:', '')"


def _sort_codings(concept: str) -> str:
    """Return SQL for the codings that have a code, in sorted order.

    "Ordering of codings is undefined and SHALL NOT be used to infer meaning" (R4, CodeableConcept.coding).
    """
    return f"list_sort(list_filter({concept}.coding, lambda c: c.code is not null))"


def _list_codes(concept: str, system: str) -> str:
    """Return SQL for the codes of `concept` in `system`, or for all its codes if it has none in that system."""
    in_system = f"list_filter({_sort_codings(concept)}, lambda c: c.system = {quote_literal(system)})"
    return f"list_transform(coalesce(nullif({in_system}, []), {_sort_codings(concept)}), lambda c: c.code)"


def _build_coding_steps(concept: str, systems: Mapping[str, str]) -> list[str]:
    """Return the steps that compute `best`: a coding in the earliest of `systems`, else any coding, else the text.

    `best` has a `system`, `code` and `description`. `systems` maps each name to a pattern for its URL or OID.
    """
    cases = " ".join(
        f"when regexp_matches(lower(c.system), {quote_literal(url)}) then '{name}'" for name, url in systems.items()
    )
    preferred = ", ".join(f"list_filter(codings, lambda c: c.system = '{name}')[1]" for name in systems)
    text = "{'code': concept.text, 'system': 'text', 'description': null::varchar}"
    return [
        f"{concept} as concept",
        f"""list_transform({_sort_codings("concept")}, lambda c: {{'code': c.code,
            'system': case {cases} else c.system end, 'description': coalesce(c.display, concept.text)}}) as codings""",
        f"coalesce({preferred}, codings[1], {text}) as best",
    ]


def complete_date(time: str, not_after: str = "null::varchar") -> str:
    """Return SQL that resolves a bare year or month, which is a valid dateTime (R4, datetime.profile.json.html).

    It becomes the day of `not_after` if that is in the period. Otherwise it becomes the last day, which cannot leak.
    """
    month = f"if(len({time}) = 4, {time} || '-12', {time})"
    last_day = f"last_day(try_cast({month} || '-01' as date))::varchar"
    is_bounded = f"starts_with({not_after}, {time}) and len({not_after}) >= {_DATE_LENGTH}"
    bound = f"if({is_bounded}, left({not_after}, {_DATE_LENGTH}), null)"
    return f"if(len({time}) < {_DATE_LENGTH}, coalesce({bound}, {last_day}, {time}), {time})"


def format_instant(timestamp: str) -> str:
    return f"strftime(timezone('UTC', {timestamp}), '%Y-%m-%dT%H:%M:%S.%fZ')"


def select_deletions(bundles: str) -> str:
    """Return a query for the deletions in `bundles`, as in the Bulk Data guide. One without a time sorts last."""
    entry = '[{"request": {"method": "VARCHAR", "url": "VARCHAR"}, "response": {"lastModified": "VARCHAR"}}]'
    return f"""select hash(regexp_extract(e.request.url, '([A-Za-z]+/[^/]+)(/_history/.*)?$', 1)) as resource,
            coalesce(try_cast(e.response.lastModified as timestamptz), updated, timestamptz 'infinity') as changed_at,
            2147483647 as version, 2 as status_rank
        from (select unnest(from_json(line -> '$.entry', '{entry}')) as e,
            try_cast(line ->> '$.meta.lastUpdated' as timestamptz) as updated from {bundles})
        where upper(e.request.method) = 'DELETE'"""

"""Finds an event file's code column and its dictionary, and infers the code system from format and file name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from site_adapter.clinical.code_systems import CODE_PATTERNS, normalize_code, normalize_system
from site_adapter.extract.source_table import SYSTEMATIC_FAULT_SHARE
from site_adapter.onboarding.drafting.draft import ColumnGuess, Draft, DraftSource, DraftValueMap
from site_adapter.onboarding.drafting.events import EventFile
from site_adapter.onboarding.drafting.samples import MIN_SHARE, Column, Sample, find_column
from site_adapter.onboarding.headers import normalize_words
from site_adapter.sources.database import quote_identifier, quote_literal
from site_adapter.text.parsing import normalize_header

_PROCEDURE_WORDS = re.compile(r"\bproc|prozedur|\bops\b|\bactes?\b|ccam|interven|surg|operat|\b(pr|pc|px|pcs) ?\d*\b")
_STANDARD_WORDS = re.compile(r"icd|\b(cim|cie|dx)|diag|cpt|hcpcs|\batc")
_CPT_WORDS = re.compile("cpt|hcpcs")
_CLINICAL_WORDS = re.compile(
    r"diag|problem|histor|treat|drug|medi[ck]|prescri|order|verordn|traitement|tratamiento|farmac"
)
_MAX_SAMPLED_CODES = 500  # enough to identify the system
_MIN_DESCRIPTION_RATIO = 2  # a description's length over its code's
_MIN_CODES_FOR_EXCLUSION = 30  # with fewer, the absence of a format is not evidence
_MIN_INITIAL_LETTERS = 4  # real ICD-10 codes start with many letters, and a local list like X001 with one
_HIERARCHY_SEPARATOR = "|"
_MIN_CODE_COUNT = 3  # fewer codes occur in any numeric column by chance
_MAX_SERIAL_SPREAD = 2  # the largest code over the number of codes, up to which they are row numbers


def add_codes(draft: Draft, events: EventFile, lookups: Sequence[Sample]) -> None:
    """Add the file to `draft` if it has a code column. `lookups` are the files that may describe its codes."""
    columns = events.other_columns
    has_time = "time" in events.source.columns
    if not (has_time or "stay_id" in events.source.columns):
        return
    standard = {column: systems for column in columns if (systems := _infer_systems(column, events.sample))}
    if code := find_column("code", standard) or next(iter(standard), None):
        source = events.build_source({"code": ColumnGuess(code.header, code.has_name("code"))})
        if not find_column("system", columns):
            _map_systems(draft, source, events.sample, code, standard[code])
        _map_numbered_columns(source, code, list(standard))
    elif code := _find_local_code(events, lookups) if has_time else find_column("code", columns):
        source = events.build_source({"code": ColumnGuess(code.header)})
        system = events.sample.title.replace(" ", "_")
        is_reserved = normalize_system(system) in CODE_PATTERNS
        source.settings["constants"] = {"system": f"local_{system}" if is_reserved else system}
        if sum(_HIERARCHY_SEPARATOR in cell for cell in code.examples) >= MIN_SHARE * len(code.examples):
            source.settings["hierarchy"] = _HIERARCHY_SEPARATOR
        elif dictionary := find_dictionary([code], lookups):
            draft.dictionaries.append(dictionary.to_source(system))
    else:
        return
    others = [column for column in columns if column is not code]
    if not source.wide and (position := find_column("position", (column for column in others if column.is_number))):
        source.columns["position"] = ColumnGuess(position.header, is_certain=True)
    if "hierarchy" not in source.settings and (description := _find_description(code, others)):
        source.columns["description"] = ColumnGuess(description.header)
    if system_column := find_column("system", others):
        source.columns["system"] = ColumnGuess(system_column.header, is_certain=True)
        source.settings.pop("constants", None)
    draft.add_source("codes", source)


def _find_description(code: Column, columns: Sequence[Column]) -> Column | None:
    """Find text that `code` determines. Without a matching header it must also determine `code`, unlike a class."""
    texts = [column for column in columns if column.is_text and code.compute_determinacy(column) >= MIN_SHARE]
    min_length = _MIN_DESCRIPTION_RATIO * code.median_length
    one_to_one = (
        text for text in texts if text.compute_determinacy(code) >= MIN_SHARE and text.median_length > min_length
    )
    return find_column("description", (text for text in texts if len(text.values) > 1)) or next(one_to_one, None)


def _find_local_code(events: EventFile, lookups: Sequence[Sample]) -> Column | None:
    filled = [column for column in events.other_columns if column.fill_rate > SYSTEMATIC_FAULT_SHARE]
    if code := find_column("code", filled):
        return code
    if dictionary := find_dictionary(filled, lookups):
        return dictionary.foreign_key
    texts = [column for column in filled if column.is_text and not column.is_unique]
    if sum(not column.is_unique for column in events.other_columns) == 1 or _CLINICAL_WORDS.search(events.sample.title):
        return max(texts, key=lambda column: len(column.values), default=None)
    return None


def _infer_systems(column: Column, sample: Sample) -> list[str]:
    """Return the standard system whose format the codes have, or both ICD versions, or an empty list."""
    codes = list(column.value_counts.index[:_MAX_SAMPLED_CODES])
    header = normalize_words(column.header)
    context = f"{sample.title} {header}"

    def has_format(*systems: str) -> bool:
        match_count = sum(any(normalize_code(system, code) for system in systems) for code in codes)
        return match_count >= MIN_SHARE * len(codes)

    if column.has_name("position", "stay_id") or "version" in header:
        return []
    # Any number has the format of an ICD-9 code, so a header or the initial letters must also give evidence.
    has_code_context = _STANDARD_WORDS.search(context) or _PROCEDURE_WORDS.search(context)
    has_code_header = _STANDARD_WORDS.search(header) or (column.has_name("code") and has_code_context)
    if not (has_code_header or len({code[0] for code in codes if code[0].isalpha()}) >= _MIN_INITIAL_LETTERS):
        return []
    if _CPT_WORDS.search(context) and has_format("cpt"):
        return ["cpt"]
    # Among many ICD-9 diagnoses, some have five digits or a letter. No procedure does.
    is_procedure = _PROCEDURE_WORDS.search(context) or (
        len(codes) >= _MIN_CODES_FOR_EXCLUSION and all(map(CODE_PATTERNS["icd9pcs"].fullmatch, codes))
    )
    if is_procedure:
        icd9, icd10 = "icd9pcs", "icd10pcs"
        choices = [[icd9], [icd10], [icd9, icd10], ["cpt"]]
    else:
        icd9, icd10 = "icd9cm", "icd10cm"
        choices = [[icd10], ["icd10"], [icd9], [icd9, icd10], ["atc"]]
    if "atc" in context:
        choices = [["atc"]]
    systems = next((systems for systems in choices if has_format(*systems)), [])
    return [icd9, icd10] if systems and systems[0] in (icd9, icd10) and _find_version_column(sample) else systems


def _find_version_column(sample: Sample) -> Column | None:
    """Find a column that says whether each row's code is in ICD-9 or ICD-10."""
    binary = (column for column in sample.columns if len(column.values) == 2)
    return next((column for column in binary if set(map(_extract_digits, column.values)) == {"9", "10"}), None)


def _extract_digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _map_systems(draft: Draft, source: DraftSource, sample: Sample, code: Column, systems: list[str]) -> None:
    if len(systems) == 1:
        source.settings["constants"] = {"system": systems[0]}
        return
    if not (version := _find_version_column(sample)):
        source.notes.append(f"Its {code.header} mixes {' and '.join(systems)}. Give each row its `system`.")
        return
    mapping = {value: systems[_extract_digits(value) == "10"] for value in sorted(version.values)}
    if "icd9cm" in systems:
        source.columns["system"] = ColumnGuess(version.header)
        draft.values["system"] = DraftValueMap(draft.values.get("system", DraftValueMap({})).mapping | mapping)
        return
    # Procedures need a query, since `values:` would map the same 9 and 10 to diagnosis systems.
    cases = " ".join(f"when {quote_literal(value)} then {quote_literal(system)}" for value, system in mapping.items())
    system_column = f"case {quote_identifier(version.header)}::varchar {cases} end as procedure_system"
    headers = ", ".join(map(quote_identifier, sample.headers))
    source.sql = f"select {headers}, {system_column} from {quote_literal(source.file)}"
    source.columns["system"] = ColumnGuess("procedure_system")


def _map_numbered_columns(source: DraftSource, code: Column, columns: Sequence[Column]) -> None:
    """Map columns like dx1, dx2 and dx3 as wide, with one code in each."""
    prefix = re.sub(r"\d+$", "", code.header)
    headers = [column.header for column in columns if re.fullmatch(rf"{re.escape(prefix)}\d+", column.header)]
    if len(headers) > 1:
        source.wide = headers
        del source.columns["code"]


@dataclass(frozen=True)
class Dictionary:
    sample: Sample
    code: Column
    description: Column
    foreign_key: Column
    """The other file's column that refers to `code`."""

    def to_source(self, system: str) -> DraftSource:
        """Restrict the dictionary to `system`, so that it cannot describe another file's codes by accident."""
        columns = {
            "code": ColumnGuess(self.code.header, self.code.header == self.foreign_key.header),
            "description": ColumnGuess(self.description.header, self.description.has_name("description")),
        }
        return DraftSource(self.sample.file, columns, {"constants": {"system": system}})

    def get_entries(self) -> dict[str, tuple[str, list[str]]]:
        """Return each used code's description, and the other text in its row, such as a specimen or a LOINC code."""
        keys = (self.code, self.description)
        others = [column for column in self.sample.columns if column not in keys and column.examples]
        columns = (*keys, *(column for column in others if not column.is_number))
        return {
            code: (description, [cell for cell in context if isinstance(cell, str)])
            for code, description, *context in zip(*(column.cells.tolist() for column in columns), strict=True)
            if code in self.foreign_key.values and isinstance(description, str)
        }


def find_dictionary(columns: Sequence[Column], lookups: Sequence[Sample]) -> Dictionary | None:
    """Return the best dictionary for any of `columns`. `lookups` are the files without patient or stay ids."""
    scores = {}
    for sample in lookups:
        texts = [column for column in sample.columns if column.is_text and column.fill_rate >= MIN_SHARE]
        for code in (column for column in sample.columns if column.is_unique):
            candidates = [text for text in texts if text is not code]
            most_varied = max(candidates, key=lambda text: len(text.values), default=None)
            description = find_column("description", candidates) or most_varied
            for column in columns:
                has_same_header = normalize_header(column.header) == normalize_header(code.header)
                if description and _is_listed(column, code, has_same_header=has_same_header):
                    scores[Dictionary(sample, code, description, column)] = (has_same_header, len(column.values))
    return max(scores, key=scores.__getitem__, default=None)


def _is_listed(column: Column, code: Column, *, has_same_header: bool) -> bool:
    # Row numbers and small counts are a subset of any serial key.
    is_serial = column.is_number and code.is_number and code.numbers.max() <= _MAX_SERIAL_SPREAD * len(code.values)
    if is_serial and column.is_unique:
        return False
    if not has_same_header and (is_serial or len(column.values) < _MIN_CODE_COUNT):
        return False
    return column.fill_rate >= MIN_SHARE and len(column.values & code.values) >= MIN_SHARE * len(column.values)

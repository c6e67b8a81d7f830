"""Finds the file of stays, and maps the attributes of a stay or patient: birth, death, and the task's columns.

A file of stays has a key that other files refer to, a start time, and a later end time.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import pandas as pd

from bundle.features import CategoryFeature, NumberFeature
from bundle.task import Task
from site_adapter.config.layouts import YES_NO
from site_adapter.extract.times import SECONDS_PER_UNIT
from site_adapter.onboarding.drafting.draft import ColumnGuess, Draft, DraftSource, DraftValueMap
from site_adapter.onboarding.drafting.names import match_measurement_name
from site_adapter.onboarding.drafting.samples import MAX_CERTAIN_RANK, MIN_SHARE, Column, Sample, find_column
from site_adapter.onboarding.headers import normalize_words
from site_adapter.sources.database import quote_identifier, quote_literal

ID_COLUMNS = ("stay_id", "patient_id")
SECONDS_PER_DAY = SECONDS_PER_UNIT["days"]
_TYPICAL_STAY_DAYS = 3  # used to infer the unit of a length of stay
_MAX_MEDIAN_STAY_DAYS = 180  # two times that are typically further apart are not admission and discharge
_MIN_KEY_COVERAGE = 0.2  # of a key's values, for a column with another header to count as a foreign key
_MIN_DISTINCTIVE_ID_LENGTH = 6  # from this many characters, a count or a value does not match an id by chance
_MIN_KEY_SPREAD = 10  # a key's range over its number of ids, above which few numbers are ids by chance
_MAX_STAYS_PER_PATIENT = 10  # a column whose values repeat more often is a ward or a doctor
_SYNTHETIC_RANGE_MINUTES = 40_000_000  # 76 years, so that a patient's stays rarely overlap
_LENGTH_HEADER = re.compile(r"\b(los|lov|length|duration|duree|estancia)\b|dauer|\b(minutes|hours|days|time) in")
_MAX_CATEGORY_VALUES = 40
# The range of a hospital's median age, which identifies age or birth when no header does.
_MIN_MEDIAN_AGE = 30
_MAX_MEDIAN_AGE = 85
_DAYS_PER_YEAR = 365.25
# M is in neither list: it means male alongside F or W, and female (mujer) alongside H or V.
_SEX_SYNONYMS = {
    "female": "female woman weiblich frau feminin femme femenino mujer f w",
    "male": "male man mannlich maennlich mann masculin homme masculino hombre varon h v",
}
_BOOLEAN_SYNONYMS = {"yes": "ja oui si", "no": "nein non"}
_DEATH_SYNONYMS = {
    "yes": "expired dead died deceased verstorben decede fallecido exitus",
    "no": "alive lebend vivant vivo",
}
_BOOLEAN_LITERALS = ("y", "n", "0", "1", "0 0", "1 0", "true", "false")  # normalized, and read without a mapping
_DEATH_NAME = "died|death|mortal"
# For column names that tasks often use, a pattern for headers that may hold the same data.
_RELATED_HEADERS = {
    _DEATH_NAME: r"expire|death|died|dead|mortal|verstorben|deces|decede|exitus|fallec",
    r"race|ethnic": r"race|ethni|raza|etnia",
    r"reason|complaint": r"complaint|reason|adm\w* ?(dx|diag)|^diagnosis$|grund|motif|motivo",
}


@dataclass(frozen=True)
class StayFile:
    sample: Sample
    source: DraftSource
    length_days: pd.Series

    def get_column(self, name: str) -> Column:
        return self.sample[self.source.columns[name].header]


def find_stay_file(samples: Sequence[Sample]) -> StayFile | None:
    candidates = [stays for sample in samples if (stays := _detect_by_times(sample, samples))]
    candidates = candidates or [stays for sample in samples if (stays := _detect_by_length(sample, samples))]

    def score_candidate(stays: StayFile) -> tuple[bool, int, int]:
        reference_count = _count_references(stays.get_column("stay_id"), stays.sample, samples)
        return stays.source.columns["discharged_at"].is_certain, reference_count, len(stays.sample.columns)

    best = max(candidates, key=score_candidate, default=None)
    if not best:
        return None
    alternatives = [stays.source for stays in candidates if stays.source.headers != best.source.headers]
    if best.source.columns["stay_id"].is_certain:
        alternatives = [source for source in alternatives if source.columns["stay_id"].is_certain]
    if alternatives:
        best.source.caveat = "it is not the only file of stays"
        best.source.notes.append(f"The task may mean the stays of {', '.join(source.file for source in alternatives)}.")
    return best


def is_foreign_key(column: Column, key: Column, owner: Sample) -> bool:
    """Return whether `column` holds ids of `key`. Unless its `owner` is complete, many of the ids are unknown."""
    if not column.examples or column.is_time:
        return False
    shared_count = len(column.values & key.values)
    if column.header.casefold() == key.header.casefold():
        return shared_count > 0
    if owner.is_complete and shared_count <= len(column.values) / 2:
        return False
    if column.has_name(*ID_COLUMNS) or (column.median_length >= _MIN_DISTINCTIVE_ID_LENGTH and _is_sparse(key)):
        return shared_count > 0
    return shared_count > _MIN_KEY_COVERAGE * len(key.values)


def _is_sparse(key: Column) -> bool:
    return not key.is_number or key.numbers.max() - key.numbers.min() > _MIN_KEY_SPREAD * len(key.values)


def _count_references(key: Column, owner: Sample, samples: Sequence[Sample]) -> int:
    """Count the other files that refer to `key`. Two files' row numbers overlap too, but both are unique."""
    is_id = key.has_name(*ID_COLUMNS)

    def is_reference(column: Column) -> bool:
        return (is_id or not column.is_unique) and is_foreign_key(column, key, owner)

    return sum(any(map(is_reference, sample.columns)) for sample in samples if sample is not owner)


def _detect_by_times(sample: Sample, samples: Sequence[Sample]) -> StayFile | None:
    interval = _find_interval(sample)
    offsets = [column for column in sample.columns if column.is_number and column.has_name("offset")]
    offsets = [column for column in offsets if column.has_name("discharged_at")]
    if not (interval or offsets) or not (ids := _find_keys(sample, samples)):
        return None
    if not interval:
        return _synthesize_dates(sample, ids, min(offsets, key=lambda column: column.numbers.median()))
    start, end = interval
    is_certain = max(start.rank_name("admitted_at"), end.rank_name("discharged_at")) <= MAX_CERTAIN_RANK
    times = {"admitted_at": ColumnGuess(start.header, is_certain), "discharged_at": ColumnGuess(end.header, is_certain)}
    source = DraftSource(sample.file, ids | times)
    if any(column.is_time_of_day for column in sample.columns):
        source.notes.append("If a date and its time of day are in two columns, join them in `sql:`.")
    return StayFile(sample, source, end.days - start.days)


def _detect_by_length(sample: Sample, samples: Sequence[Sample]) -> StayFile | None:
    """Detect a survey with only lengths of stay. This is the fallback, since drugs have a duration too."""
    numeric = (column for column in sample.columns if column.is_number)
    length = next((column for column in numeric if _LENGTH_HEADER.search(normalize_words(column.header))), None)
    if not length or any(column.is_time for column in sample.columns) or not (ids := _find_keys(sample, samples)):
        return None
    return _synthesize_dates(sample, ids, length)


def _find_keys(sample: Sample, samples: Sequence[Sample]) -> dict[str, ColumnGuess] | None:
    filled = [column for column in sample.columns if column.fill_rate >= MIN_SHARE and not column.is_time]
    references = {
        column: _count_references(column, sample, samples)
        for column in filled
        if len(column.values) * _MAX_STAYS_PER_PATIENT >= len(column.cells)
    }
    patient = find_column("patient_id", (column for column in filled if not column.has_name("stay_id")))
    keys = [column for column in references if column.is_unique and column is not patient]
    keys = [column for column in keys if references[column] or column.has_name("stay_id")]
    if not keys:
        return None
    stay = max(keys, key=lambda column: (column.has_name("stay_id"), references[column], len(column.values)))
    others = [column for column in references if column is not stay and references[column]]
    patient = patient or max(others, key=lambda column: (references[column], len(column.values)), default=stay)
    is_patient_certain = patient is not stay and patient.rank_name("patient_id") <= MAX_CERTAIN_RANK
    return {
        "stay_id": ColumnGuess(stay.header, stay.has_name("stay_id")),
        "patient_id": ColumnGuess(patient.header, is_patient_certain),
    }


def _find_interval(sample: Sample) -> tuple[Column, Column] | None:
    """Return the start and end columns: by header, else the ordered pair that is most filled and furthest apart."""
    empty_ends = [column for column in sample.columns if not column.examples and column.has_name("discharged_at")]
    times = [column for column in sample.columns if column.is_time or column in empty_ends]
    scores = {}
    for start, end in permutations(times, 2):
        lengths = (end.days - start.days).dropna() if start.examples and end.examples else pd.Series([], dtype=float)
        ranks = list(filter(math.isfinite, (start.rank_name("admitted_at"), end.rank_name("discharged_at"))))
        # A discharge may be a date without a time. Two matching headers suffice, as day and month may be swapped.
        is_ordered = (
            len(lengths) and (lengths > -1).mean() >= MIN_SHARE and 0 < lengths.median() < _MAX_MEDIAN_STAY_DAYS
        )
        if start.fill_rate >= MIN_SHARE and (is_ordered or len(ranks) == 2):
            scores[start, end] = (len(ranks), -sum(ranks), round(end.fill_rate, 1), lengths.median())
    return max(scores, key=scores.__getitem__, default=None)


def _synthesize_dates(sample: Sample, ids: dict[str, ColumnGuess], length: Column) -> StayFile | None:
    """Draft a query that derives each admission from a hash of its stay id. See 'Data without dates' in site.md."""
    median = length.numbers.median()
    if not median > 0:
        return None
    header_units = [unit for unit in SECONDS_PER_UNIT if unit in normalize_words(length.header).split()]
    unit = min(
        header_units or SECONDS_PER_UNIT,
        key=lambda unit: abs(math.log(median * SECONDS_PER_UNIT[unit] / SECONDS_PER_DAY / _TYPICAL_STAY_DAYS)),
    )
    minutes = f"(md5_number({quote_identifier(ids['stay_id'].header)}::varchar) % {_SYNTHETIC_RANGE_MINUTES})::bigint"
    end = f"made_up_start + {quote_identifier(length.header)}::double * interval 1 {unit}"
    notes = ["With no dates, admissions are made up. If you know the order of a patient's stays, put it in the query."]
    if (length.numbers < 0).any():
        end = f"greatest({end}, made_up_start + interval 1 minute)"
        notes.append(f"A stay whose {length.header} is negative or empty is taken to last one minute.")
    sql = (
        f"select *, timestamp '2000-01-01' + to_minutes({minutes}) as made_up_start, {end} as made_up_end "
        f"from {quote_literal(sample.file)}"
    )
    columns = ids | {"admitted_at": ColumnGuess("made_up_start"), "discharged_at": ColumnGuess("made_up_end")}
    source = DraftSource(sample.file, columns, sql=sql, notes=notes)
    return StayFile(sample, source, length.numbers * SECONDS_PER_UNIT[unit] / SECONDS_PER_DAY)


def add_attributes(draft: Draft, task: Task, sample: Sample, source: DraftSource, mapped: Sequence[str] = ()) -> None:
    """Add columns to a source of stays or patients, except for the names that `stays` has `mapped` already."""
    _add_birth_and_death(sample, source)
    features = dict(task.column_features.values())
    boolean_names = [*task.outcome_columns.values(), "planned"]
    for name in dict.fromkeys([*features, *task.cohort, *boolean_names, *task.subgroups, *task.comparators]):
        if name in (*mapped, *source.columns) or (name == "age" and "born_at" in source.columns):
            continue
        feature = features.get(name)
        unused = sample.exclude_columns(source.headers.values())
        candidates = [column for column in unused if column.examples and not column.is_time]
        if name == "age" or isinstance(feature, NumberFeature):
            guess = _find_number_column(name, candidates)
        else:
            values = YES_NO if name in boolean_names else feature.values if isinstance(feature, CategoryFeature) else ()
            guess = _find_text_column(name, candidates, values)
            if guess and values and (value_map := _map_values(sample[guess.header], values)):
                draft.values[name] = value_map
        if guess:
            source.columns[name] = guess


def _add_birth_and_death(sample: Sample, source: DraftSource) -> None:
    unused = sample.exclude_columns(source.headers.values())
    times = [column for column in unused if column.is_time or not column.examples]
    if birth := find_column("born_at", times):
        source.columns["born_at"] = ColumnGuess(birth.header, birth.is_time)
    if death := find_column("died_at", times):
        source.columns["died_at"] = ColumnGuess(death.header, death.is_time)
    # Without a header, the birth is a time that every row has, and that spans decades.
    for column in () if birth else times:
        span = column.days.quantile(MIN_SHARE) - column.days.quantile(1 - MIN_SHARE) if column.examples else 0
        if column is not death and column.fill_rate >= MIN_SHARE and span > _MIN_MEDIAN_AGE * _DAYS_PER_YEAR:
            admission = source.columns.get("admitted_at")
            if not admission or (sample[admission.header].days - column.days).median() > _DAYS_PER_YEAR:
                source.columns.setdefault("born_at", ColumnGuess(column.header))


def _find_number_column(name: str, columns: Sequence[Column]) -> ColumnGuess | None:
    numeric = [column for column in columns if column.is_number]
    if match := find_column(name, numeric):
        # A header with further words, such as `anchor_age`, may be the age on another day.
        return ColumnGuess(match.header, match.rank_name(name) <= MAX_CERTAIN_RANK)
    if name == "age":
        similar = [c for c in numeric if _MIN_MEDIAN_AGE < c.numbers.median() < _MAX_MEDIAN_AGE < c.numbers.max()]
    else:
        similar = [column for column in numeric if match_measurement_name(column.header, name)]
    return ColumnGuess(similar[0].header) if len(similar) == 1 else None


def _find_text_column(name: str, columns: Sequence[Column], values: Sequence[str]) -> ColumnGuess | None:
    """Find a category with the task's `values`, or free text if there are none."""
    candidates = [column for column in columns if not values or len(column.values) <= _MAX_CATEGORY_VALUES]
    if match := find_column(name, candidates):
        return ColumnGuess(match.header, is_certain=True)
    pattern = next((headers for names, headers in _RELATED_HEADERS.items() if re.search(names, name)), None)
    similar = [column for column in candidates if pattern and re.search(pattern, normalize_words(column.header))]
    if values == YES_NO:
        similar = [column for column in similar if len(column.values) <= len(YES_NO)]
        if re.search(_DEATH_NAME, name):
            similar += [column for column in candidates if _has_vocabulary(column, *_DEATH_SYNONYMS.values())]
    elif name == "sex":
        similar = [column for column in candidates if _has_vocabulary(column, *_SEX_SYNONYMS.values(), "m")]
    return ColumnGuess(similar[0].header) if similar else None


def _has_vocabulary(column: Column, *word_lists: str) -> bool:
    vocabulary = " ".join(word_lists).split()
    match_count = sum(normalize_words(cell) in vocabulary for cell in column.examples)
    return len(column.values) > 1 and match_count >= MIN_SHARE * len(column.examples)


def _map_values(column: Column, values: Sequence[str]) -> DraftValueMap | None:
    """Map the column's values to the task's `values`. Return None if no mapping is needed."""
    known = {*map(normalize_words, values), *(_BOOLEAN_LITERALS if values == YES_NO else ())}
    unknown = [cell for cell in column.value_counts.index if normalize_words(cell) not in known]
    synonyms = _SEX_SYNONYMS | {value: f"{_BOOLEAN_SYNONYMS[value]} {_DEATH_SYNONYMS[value]}" for value in YES_NO}
    observed = set(map(normalize_words, column.values))
    if observed & {"f", "w"}:
        synonyms["male"] += " m"
    elif observed & {"h", "v"}:
        synonyms["female"] += " m"
    mapping = {}
    for cell in unknown:
        text = normalize_words(cell)
        matches = [value for value in values if text in synonyms.get(normalize_words(value), "").split()]
        matches = matches or [value for value in values if _is_prefix_match(text, normalize_words(value))]
        if len(matches) == 1:
            mapping[cell] = matches[0]
    unmapped = [cell for cell in unknown if cell not in mapping]
    return DraftValueMap(mapping, unmapped, is_certain=observed == {"f", "m"}) if unknown else None


def _is_prefix_match(text: str, value: str) -> bool:
    return bool(text) and (value.startswith(text) or text.startswith(f"{value} "))

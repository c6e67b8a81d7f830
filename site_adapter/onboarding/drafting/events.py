"""Finds the id and time columns of an event file, and the sources of the task's outcomes and anchor events."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass

import pandas as pd

from site_adapter.extract.times import SECONDS_PER_UNIT
from site_adapter.onboarding.drafting.draft import ColumnGuess, DraftSource
from site_adapter.onboarding.drafting.samples import MAX_CERTAIN_RANK, Column, Sample, find_column
from site_adapter.onboarding.drafting.stays import ID_COLUMNS, SECONDS_PER_DAY, StayFile, is_foreign_key
from site_adapter.onboarding.headers import normalize_words
from site_adapter.sources.database import quote_identifier, quote_literal
from site_adapter.text.parsing import normalize_header

_MIN_SHARE_WITHIN_STAY = 0.7  # of the positive offsets, under their true unit
_TOLERANCE_DAYS = 1  # a row may be slightly later than its stay's discharge
_MAX_STATUS_VALUES = 12  # a column with this few values may mark a row as a non-event


@dataclass(frozen=True)
class EventFile:
    sample: Sample
    source: DraftSource
    """It maps only ids and times."""
    other_columns: list[Column]
    """The non-empty columns that are neither ids nor times."""

    def build_source(self, columns: dict[str, ColumnGuess]) -> DraftSource:
        source = deepcopy(self.source)
        source.columns |= columns
        return source


def find_id_columns(sample: Sample, stays: StayFile | None) -> dict[str, ColumnGuess]:
    """Return the columns that refer to the ids of `stays`. An id of another kind of stay is ignored."""
    ids: dict[str, ColumnGuess] = {}
    for name in ID_COLUMNS:
        unused = sample.exclude_columns([guess.header for guess in ids.values()])
        candidates = [column for column in unused if not column.is_time]
        if stays:
            if guess := _find_reference(name, candidates, stays):
                ids[name] = guess
        elif column := find_column(name, candidates):
            ids[name] = ColumnGuess(column.header)
    if not ids and (column := find_column("patient_id", sample.columns)):  # `check` reports why it does not join
        ids["patient_id"] = ColumnGuess(column.header)
    return ids


def _find_reference(name: str, columns: list[Column], stays: StayFile) -> ColumnGuess | None:
    other_name = "patient_id" if name == "stay_id" else "stay_id"
    key, other_key = stays.get_column(name), stays.get_column(other_name)
    if name == "patient_id" and key is other_key:
        return None
    scores = {}
    for column in columns:
        has_key_header = column.header == key.header
        is_other_id = column.header == other_key.header or (column.has_name(other_name) and not column.has_name(name))
        if (has_key_header or not is_other_id) and is_foreign_key(column, key, stays.sample):
            scores[column] = (has_key_header, column.has_name(name), not column.is_unique)
    best = max(scores, key=scores.__getitem__, default=None)
    return ColumnGuess(best.header, best.header == key.header or best.has_name(name)) if best else None


def build_event_file(sample: Sample, ids: dict[str, ColumnGuess], stays: StayFile | None) -> EventFile:
    source = DraftSource(sample.file, dict(ids))
    # The reader uses any column with a standard name unless it is ignored.
    unmapped_ids = {normalize_header(name) for name in ID_COLUMNS if name not in ids}
    unused = sample.exclude_columns(source.headers.values())
    source.ignore = [column.header for column in unused if normalize_header(column.header) in unmapped_ids]
    columns = [column for column in unused if column.header not in source.ignore and column.examples]
    times = {column: column.days for column in columns if column.is_time}
    if not times and stays and "stay_id" in ids:
        times = {column: column.numbers for column in columns if column.is_number and column.has_name("offset")}
    if times:
        time = _map_time_columns(source, times)
        if stays and not time.is_time:
            source.settings["offset_unit"] = _infer_offset_unit(time, sample[ids["stay_id"].header], stays)
    if times_of_day := [column.header for column in columns if column.is_time_of_day]:
        source.notes.append(f"Join each time of day to its date in `sql:`: {', '.join(times_of_day)}.")
    return EventFile(sample, source, [column for column in columns if not (column in times or column.is_time_of_day)])


def _map_time_columns(source: DraftSource, times: dict[Column, pd.Series]) -> Column:
    """Map `time` and `available_at`, and return the column of `time`. Only its header marks a later time as an end."""

    def is_later(column: Column, other: Column) -> bool:
        lag = times[column] - times[other]
        return bool((lag > 0).any() and (lag > 0).sum() >= (lag < 0).sum())

    def find_latest(columns: list[Column]) -> Column | None:
        return max(columns, key=lambda column: sum(is_later(column, other) for other in times), default=None)

    candidates = [column for column in times if not column.has_name("available_at", "ended_at", "born_at")]
    # A file may repeat the admission time in every row, and a result is not available from then.
    candidates = [column for column in candidates if column.rank_name("admitted_at") > MAX_CERTAIN_RANK]
    candidates = candidates or [column for column in times if column.has_name("available_at")] or list(times)
    max_fill_rate = max(column.fill_rate for column in candidates)
    filled = [column for column in candidates if column.fill_rate >= max_fill_rate / 2]
    time = find_column("time", filled) or min(filled, key=lambda column: sum(is_later(column, c) for c in filled))
    # An offset is never certain, since its header does not give its origin.
    is_certain = time.is_time and time.has_name("time") and not time.has_name("available_at")
    source.columns["time"] = ColumnGuess(time.header, is_certain)
    others = [column for column in times if column is not time]
    later = [column for column in others if is_later(column, time)]
    if available := find_latest([column for column in others if column.has_name("available_at")]):
        source.columns["available_at"] = ColumnGuess(available.header, available.is_time and available in later)
    elif available := find_latest([column for column in later if not column.has_name("ended_at")]):
        source.columns["available_at"] = ColumnGuess(available.header)
    else:
        source.ignore += [column.header for column in others if column.has_name("ended_at")]
    return time


def _infer_offset_unit(offset: Column, stay_id: Column, stays: StayFile) -> str:
    """Return the largest unit under which most rows are within their stay."""
    lengths = stays.length_days.set_axis(stays.get_column("stay_id").cells.astype("str")).groupby(level=0).max()
    limits = stay_id.cells.astype("str").map(lengths) + _TOLERANCE_DAYS
    ratios = (offset.numbers / limits)[offset.numbers > 0].dropna()
    units = [
        unit
        for unit, seconds in SECONDS_PER_UNIT.items()
        if (ratios * seconds / SECONDS_PER_DAY <= 1).mean() >= _MIN_SHARE_WITHIN_STAY
    ]
    return max(units, key=SECONDS_PER_UNIT.__getitem__, default="seconds")


def find_event_name(text: str, names: Collection[str]) -> str | None:
    """Return the first of `names` that occurs in normalized `text`.

    >>> find_event_name("blood transfusions", ["sepsis", "transfusion"])
    'transfusion'
    """
    return next((name for name in names if normalize_words(name) in text), None)


def add_event_file(sources: dict[str, list[DraftSource]], names: Collection[str], events: EventFile) -> bool:
    """Add the file to `sources` if its name or its time header contains one of `names`. Return whether it does."""
    time = events.source.columns.get("time")
    name = find_event_name(f"{events.sample.title} {normalize_words(time.header)}", names) if time else None
    if name is None:
        return False
    source = events.build_source({})
    source.caveat = "every row will count as an event"
    varying = [column for column in events.other_columns if len(column.values) > 1]
    if statuses := [column.header for column in varying if len(column.values) <= _MAX_STATUS_VALUES]:
        source.notes.append(
            f"If {', '.join(statuses)} can mean no event, keep only the events in `sql:`, or else `ignore:` it."
        )
    source.ignore += [column.header for column in varying if column.header not in statuses and not column.is_unique]
    sources.setdefault(name, []).append(source)
    return True


def add_event_columns(
    sources: dict[str, list[DraftSource]], names: Collection[str], stays: StayFile, file: str
) -> None:
    """Add to `sources` a query for the non-null rows of each time column of `stays` that is named after an event."""
    stay_id = stays.source.columns["stay_id"]
    for column in stays.sample.exclude_columns(stays.source.headers.values()):
        if column.is_time and (name := find_event_name(normalize_words(column.header), names)):
            key, time = quote_identifier(stay_id.header), quote_identifier(column.header)
            query = f"select {key}, {time} from {quote_literal(file)} where {time} is not null"
            columns = {"stay_id": stay_id, "time": ColumnGuess(column.header)}
            sources.setdefault(name, []).append(DraftSource(file, columns, sql=query))

"""Reads a bounded sample of an exported file, and profiles its columns."""

import codecs
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from bundle.limits import MB
from site_adapter.clinical.measurements import is_unit
from site_adapter.onboarding.headers import contains_times, normalize_words, rank_header
from site_adapter.sources.database import Database
from site_adapter.sources.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, FileReader
from site_adapter.sources.relations import ROW_COLUMN, open_decompressed
from site_adapter.text.parsing import NULL_MARKERS, infer_date_order, parse_number

MIN_SHARE = 0.9
"""The share of a column's cells that must satisfy a rule, since real exports have errors in every column."""
MAX_CERTAIN_RANK = 1
"""Headers of a higher rank are ambiguous: `start` also fits a transfer or a drug."""
_MAX_EXCERPT_BYTES = 24 * MB  # of a text file, so that a draft takes seconds
_BLOCK_COUNT = 96  # spread over the file, which may be sorted by test or by patient
_MAX_GZIP_BYTES = 60 * MB  # a gzip file has no index, so only a prefix is decompressed
_COMPRESSION_RATIO = 6  # typical for a table
_MAX_CELLS = 3_000_000  # for each file, since all samples are in memory together
_MAX_ROWS = 200_000
_EXAMPLE_COUNT = 200  # enough to infer a column's type
_TIME_OF_DAY = r"(\d\d?:\d\d(?::\d\d)?)"


@dataclass(frozen=True, eq=False)
class Column:
    """A sampled column. Its types are approximate, and serve only to draft a mapping.

    >>> column = Column("Wert", pd.Series(["1,5", "<2", None], dtype="category"))
    >>> column.is_number, column.has_name("value"), column.numbers.tolist()
    (True, True, [1.5, 2.0, nan])
    """

    header: str
    cells: pd.Series
    """Trimmed text as a categorical, with empty cells missing."""

    @cached_property
    def value_counts(self) -> pd.Series:
        return self.cells.value_counts()

    @cached_property
    def values(self) -> set[str]:
        return set(self.value_counts.index.tolist())

    @cached_property
    def fill_rate(self) -> float:
        return float(self.cells.notna().mean())

    @cached_property
    def examples(self) -> list[str]:
        """Evenly spaced non-empty cells."""
        cells = self.cells.dropna()
        return list(cells.iloc[:: max(len(cells) // _EXAMPLE_COUNT, 1)])

    @cached_property
    def is_time(self) -> bool:
        return contains_times(self.examples)

    @cached_property
    def is_time_of_day(self) -> bool:
        return bool(self.examples) and bool(pd.Series(self.examples).str.fullmatch(_TIME_OF_DAY).all())

    @cached_property
    def is_number(self) -> bool:
        numbers = filter(None, map(parse_number, self.examples))
        return 2 * sum(not number.suffix or is_unit(number.suffix) for number in numbers) > len(self.examples)

    @property
    def is_text(self) -> bool:
        return bool(self.examples) and not (self.is_number or self.is_time or self.is_time_of_day)

    @cached_property
    def is_unique(self) -> bool:
        return self.fill_rate >= MIN_SHARE and len(self.values) >= MIN_SHARE * len(self.cells)

    @cached_property
    def numbers(self) -> pd.Series:
        """The cells as floats, with either decimal mark."""
        digits = self._categories.str.lstrip("<>= ").str.replace(",", ".")
        return self._expand_categories(pd.to_numeric(digits, errors="coerce").astype(float))

    @cached_property
    def days(self) -> pd.Series:
        """The cells as days since 1970."""
        order = next(filter(None, (infer_date_order(cell.split()[0]) for cell in self.examples)), None)
        times = pd.to_datetime(self._categories, format="ISO8601", errors="coerce", utc=True)
        if times.isna().mean() > 1 - MIN_SHARE:
            parts = self._categories.str.extract(rf"^(\d\d?)\W(\d\d?)\W(\d{{4}})(?:\D+{_TIME_OF_DAY})?").fillna("00:00")
            day, month = (parts[1], parts[0]) if order == "month-first" else (parts[0], parts[1])
            iso_times = parts[2] + "-" + month + "-" + day + " " + parts[3]
            times = pd.to_datetime(iso_times, format="ISO8601", errors="coerce", utc=True)
        epoch = pd.Timestamp(0, tz="UTC").as_unit("s")
        return self._expand_categories((times.dt.as_unit("s") - epoch) / pd.Timedelta(days=1))

    @property
    def median_length(self) -> float:
        return float(pd.Series(self.examples, dtype="str").str.len().median())

    def compute_determinacy(self, other: Column) -> float:
        """Return 1 if each value determines the value of `other`, and less the more values it occurs with."""
        pairs = pd.DataFrame({"key": self.cells, "other": other.cells}).dropna().drop_duplicates()
        return pairs.key.nunique() / len(pairs) if len(pairs) else 0

    def rank_name(self, name: str) -> float:
        """Return how well the header matches a standard column name: 0 is best, and infinity is no match."""
        rank = rank_header(name, self.header)
        return math.inf if rank is None else rank

    def has_name(self, *names: str) -> bool:
        """Return whether the header matches any of these standard column names."""
        return any(self.rank_name(name) < math.inf for name in names)

    @property
    def _categories(self) -> pd.Series:
        return pd.Series(self.cells.cat.categories, dtype="str")

    def _expand_categories(self, by_category: pd.Series) -> pd.Series:
        return by_category.reindex(self.cells.cat.codes.to_numpy()).set_axis(self.cells.index)


@dataclass(frozen=True, eq=False)
class Sample:
    file: str
    """The path as it appears in site.yaml."""
    columns: list[Column]
    is_complete: bool

    @property
    def title(self) -> str:
        """The normalized words of the file name."""
        return normalize_words(Path(self.file).name.split(".")[0])

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    def __getitem__(self, header: str) -> Column:
        return self.columns[self.headers.index(header)]

    def exclude_columns(self, headers: Collection[str]) -> list[Column]:
        return [column for column in self.columns if column.header not in headers]


def find_column(name: str, columns: Iterable[Column]) -> Column | None:
    """Return the column whose header best matches a standard column name."""
    matches = (column for column in columns if column.has_name(name))
    return min(matches, key=lambda match: (match.rank_name(name), not match.examples, len(match.header)), default=None)


def read_sample(db: Database, path: Path, file: str) -> Sample:
    """Sample the file at `path`, or raise SourceError."""
    excerpt = db.directory / "excerpt.csv"
    is_excerpt = _write_excerpt(path, excerpt)
    rows = FileReader(db).open_relation(excerpt if is_excerpt else path, ("patient_id", "stay_id"))
    max_rows = min(_MAX_ROWS, _MAX_CELLS / max(len(rows.columns), 1))
    stride = max(math.ceil(db.count_rows(rows.sql) / max_rows), 1)
    cells = [f"nullif(trim({column.sql}::varchar), '') as c{index}" for index, column in enumerate(rows.columns)]
    frame = db.execute(f"select {', '.join(cells) or 1} from {rows.sql} where hash({ROW_COLUMN}) % {stride} = 0").df()
    db.drop_tables(rows.scratch_tables)
    columns = [Column(column.header, _to_categorical(frame[f"c{index}"])) for index, column in enumerate(rows.columns)]
    return Sample(file, columns, is_complete=stride == 1 and not is_excerpt)


def _to_categorical(cells: pd.Series) -> pd.Series:
    """Convert null markers to missing, except for `NA`, which also means sodium."""
    codes, categories = pd.factorize(cells.astype("str"))
    null_markers = categories.intersection([marker for marker in (*NULL_MARKERS, "nan") if marker != "NA"])
    return pd.Series(pd.Categorical.from_codes(codes, categories).remove_categories(null_markers))


def _write_excerpt(path: Path, excerpt: Path) -> bool:
    """Copy the header and evenly spaced blocks of a large text file. Return False if it must be read in full."""
    size = path.stat().st_size
    if path.suffix.lower() == ".gz":
        size = min(size, _MAX_GZIP_BYTES) * _COMPRESSION_RATIO
    if size <= _MAX_EXCERPT_BYTES or path.suffix.lower() in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES):
        return False
    with open_decompressed(path) as source, excerpt.open("wb") as output:
        if source.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return False
        for block_index in range(_BLOCK_COUNT):
            source.seek(block_index * size // _BLOCK_COUNT)
            lines = source.read(_MAX_EXCERPT_BYTES // _BLOCK_COUNT).split(b"\n")[1 if block_index else 0 : -1]
            # A line with an odd number of quotes is part of a multi-line cell.
            output.writelines(line + b"\n" for line in lines if line.count(b'"') % 2 == 0)
    return True

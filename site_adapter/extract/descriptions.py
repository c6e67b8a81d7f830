"""A site's descriptions of its codes. One that comes from patients' rows counts only from their availability."""

from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from bundle.limits import MIN_PATIENTS


@dataclass(frozen=True)
class CodeDescriptions:
    """Codes are identified by their index in `Extract.codes`."""

    from_warehouse: dict[int, str] = field(default_factory=dict)
    """From its vocabulary, and so no remark about a patient."""
    from_rows: list[pl.DataFrame] = field(default_factory=list)
    """For each source with a `description` column: that, with `code`, `patient` and `available`."""
    from_dictionaries: dict[int, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.from_warehouse or self.from_rows or self.from_dictionaries)

    def get_descriptions(self, until: datetime | None, patient_counts: dict[int, int]) -> dict[int, str]:
        """Return each code's description as of `until`. `patient_counts` is the result of `count_patients_by_code`.

        Among rows, the one that most patients share wins. One that few share, of a code that many have, is free text.
        """
        candidates: list[tuple[int, str, int]] = []
        for rows in self.from_rows:
            counts = _count_patients(rows, until, "code", "description")
            candidates += [(-count, description, code) for code, description, count in counts.iter_rows()]
        best = {code: (-negated_count, text) for negated_count, text, code in sorted(candidates, reverse=True)}
        from_rows = {
            code: text
            for code, (count, text) in best.items()
            if count >= min(MIN_PATIENTS, patient_counts.get(code, 0))
        }
        return self.from_warehouse | from_rows | self.from_dictionaries


def count_patients_by_code(code_rows: pl.DataFrame, until: datetime | None) -> dict[int, int]:
    """Return the number of patients with each code that was available by `until`.

    >>> rows = pl.DataFrame({"code": [0, 0, 1], "patient": [7, 7, 7], "available": [datetime(2031, 1, 1)] * 3})
    >>> count_patients_by_code(rows, None)
    {0: 1, 1: 1}
    """
    return dict(sorted(_count_patients(code_rows, until, "code").iter_rows()))


def _count_patients(rows: pl.DataFrame, until: datetime | None, *keys: str) -> pl.DataFrame:
    is_available = pl.col("available") <= until if until else pl.col("available").is_not_null()
    counts = rows.lazy().filter(is_available).group_by(keys).agg(pl.col("patient").n_unique())
    return counts.collect(engine="in-memory")

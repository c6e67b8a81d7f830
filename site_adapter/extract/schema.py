"""Column schemas of the standard tables in an `Extract`.

A missing value is always null. Times are naive UTC. `patient` numbers the patients in the order of their ids, and
`stay` is a row index into `Stays.core`. `row_id` identifies a file and a row, as `FindingCollector.add_rows` expects.
A column that no source fills is a Polars scalar column, which takes no memory until it is materialized.
"""

from collections.abc import Sequence

import polars as pl

TIMESTAMP = pl.Datetime("us")
INDEX = pl.Int32()
"""The type of `patient`, `stay` and `code`."""

STAYS_SCHEMA = pl.Schema(
    {
        "stay_id": pl.String(),  # the sort key
        "patient_id": pl.String(),  # the surviving id, after merges
        "patient": INDEX,
        "admitted_at": TIMESTAMP,
        "discharged_at": TIMESTAMP,  # for a date without a time, the end of that day
        "discharged_at_from": TIMESTAMP,  # for a date without a time, the start of that day
        "row_id": pl.Int64(),
        "fault": pl.String(),  # the reason why the stay is excluded; null for a valid stay
        "died_at": TIMESTAMP,  # the patient's death, in this stay or at any later time
        "death_undated": pl.Boolean(),  # the patient is recorded as dead, with no date
        "in_stay_until": TIMESTAMP,  # the last instant at which a death counts as one in this stay
        "in_hospital_until": TIMESTAMP,  # likewise for the hospital; later if the stay ends with a transfer to a ward
        "left_dead": pl.Boolean(),
        "next_admitted_at": TIMESTAMP,  # the patient's next admission
        "never_closed": pl.Boolean(),  # there is no discharge, and the patient was admitted again
    }
)

RESULTS_SCHEMA = pl.Schema(
    {
        "patient": INDEX,
        "value": pl.Float64(),  # in the task's unit
        "side": pl.Int8(),  # -1 or 1 if the true value is below or above `value`, else 0
        "time": TIMESTAMP,
        "available": TIMESTAMP,
        "withdrawn": TIMESTAMP,  # when the result was corrected, voided or deleted
        "normal_low": pl.Float64(),
        "normal_high": pl.Float64(),
    }
)
"""One measurement's results, sorted by patient, time, availability and value."""

CODE_ROWS_SCHEMA = pl.Schema(
    {
        "patient": INDEX,
        "stay": INDEX,
        "code": INDEX,  # an index into `Extract.codes`
        "position": pl.Float64(),  # the row's `position` times MAX_CODES_PER_CELL, plus the code's index in its cell
        "time": TIMESTAMP,
        "available": TIMESTAMP,
        "billed": pl.Boolean(),  # the code counts from discharge; both times are null while its stay is open
    }
)

EVENTS_SCHEMA = pl.Schema(
    {"patient": INDEX, "stay": INDEX, "time": TIMESTAMP, "available": TIMESTAMP, "withdrawn": TIMESTAMP}
)

IMAGES_SCHEMA = pl.Schema(
    {
        "patient": INDEX,
        "stay": INDEX,
        "time": TIMESTAMP,
        "available": TIMESTAMP,
        "row_id": pl.Int64(),
        "path": pl.String(),
        "embedding": pl.String(),  # a JSON list, if the site supplies it
        "embedder": pl.String(),
    }
)

ORPHAN_CODES_SCHEMA = pl.Schema({"stay_id": pl.String(), "row_id": pl.Int64()})
"""Code rows that name a stay outside the extract, and that have no patient or no time without it."""


def concat_rows(parts: Sequence[pl.DataFrame], schema: pl.Schema) -> pl.DataFrame:
    """Concatenate frames under `schema`, without copying. A column that a frame lacks becomes a null scalar."""
    frames = []
    for part in parts:
        if part.height:
            dtypes = part.schema
            changes = {
                name: pl.col(name).cast(dtype) if name in dtypes else pl.lit(None, dtype)
                for name, dtype in schema.items()
                if dtypes.get(name) != dtype
            }
            frames.append((part.with_columns(**changes) if changes else part)[schema.names()])
    return pl.concat(frames) if frames else schema.to_frame()

"""Fast membership tests for string ids."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bundle.arrays import Mask


def is_in_ids(ids: pd.Series, others: pd.Series) -> Mask:
    """Return which `ids` are in `others`. `Series.isin` is far slower, since it creates a Python object per string."""
    id_array, other_array = (pa.table({"id": part})["id"].cast(pa.large_string()) for part in (ids, others))
    mask: Mask = pc.is_in(id_array, other_array.combine_chunks()).to_numpy()
    return mask

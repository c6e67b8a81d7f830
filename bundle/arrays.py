"""Type aliases for NumPy and sparse arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Sparse = csr_array

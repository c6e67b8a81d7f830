"""Limits on input size, each well above real use, and small-count thresholds. docs/security.md lists them."""

from dataclasses import dataclass
from typing import SupportsFloat

MB = 1 << 20

MIN_PATIENTS = 11
"""The minimum number of patients behind any statistic that leaves a hospital."""


ROUNDING = 20
"""Exported counts are multiples of this, so no count, sum or difference of counts lies from 1 to 10."""


def round_count(count: SupportsFloat) -> int:
    """Round to the nearest multiple of ROUNDING, with halves upward.

    >>> round_count(9), round_count(30)
    (0, 40)
    """
    return ROUNDING * int(float(count) / ROUNDING + 0.5)


@dataclass(frozen=True)
class Limits:
    yaml_bytes: int = MB
    yaml_depth: int = 20
    yaml_values: int = 100_000  # after aliases are expanded
    line_characters: int = MB
    columns: int = 5_000
    text_file_bytes: int = 64_000 * MB  # after decompression
    workbook_bytes: int = 1_000 * MB  # after decompression
    workbook_cells: int = 100_000_000  # from A1 to a sheet's furthest cell
    key_bytes: int = 16_384
    bundle_members: int = 256
    bundle_bytes: int = 256 * MB  # the file, and its members together
    json_bytes: int = 32 * MB
    signature_bytes: int = MB
    onnx_nodes: int = 5_000
    neighbours: int = 1_024
    image_pixels: int = 100_000_000


LIMITS = Limits()

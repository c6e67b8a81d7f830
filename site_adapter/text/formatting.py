"""Formats numbers, intervals and p-values for reports, and escapes user text for terminals and spreadsheets."""

import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

NOT_ESTIMABLE = "not estimable"
_FORMULA_START = r"[=+\-@\t\r]"
_MIN_P_VALUE = 0.001  # the minimum that three decimals can show


def format_number(value: float | None, spec: str = ".2f", empty: str = NOT_ESTIMABLE) -> str:
    return empty if value is None or not math.isfinite(value) else format(value, spec)


def format_interval(value: float, low: float, high: float, spec: str = ".2f") -> str:
    """Format an estimate with its interval, if that is finite.

    >>> format_interval(0.8, 0.71, 0.9), format_interval(0.8, math.nan, math.nan)
    ('0.80 (0.71 to 0.90)', '0.80')
    """
    if all(map(math.isfinite, (value, low, high))):
        return f"{value:{spec}} ({low:{spec}} to {high:{spec}})"
    return format_number(value, spec)


def format_p_value(p: float) -> str:
    return f"<{_MIN_P_VALUE}" if p < _MIN_P_VALUE else format_number(p, ".3f", "")


def escape_control_characters(text: str) -> str:
    """Replace control characters, other than newlines, with spaces."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to any cell that a spreadsheet would evaluate as a formula.

    >>> escape_formula("=1+1"), escape_formula("-1.5")
    ("'=1+1", '-1.5')
    """
    return f"'{text}" if re.match(_FORMULA_START, text) and not re.fullmatch(r"-[\d.]+", text) else text


def escape_formula_column(texts: pd.Series) -> pd.Series:
    is_formula = texts.str.match(_FORMULA_START)
    return texts.mask(is_formula, texts[is_formula].map(escape_formula)) if is_formula.any() else texts

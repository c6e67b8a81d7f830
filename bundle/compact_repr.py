"""A short `repr` for result objects in notebooks."""

from dataclasses import fields
from typing import Any, ClassVar

_MAX_FIELD_LENGTH = 100


class CompactRepr:
    """A mixin for dataclasses with `repr=False`: one line per field, and only the shape of a DataFrame."""

    _repr_fields: ClassVar[tuple[str, ...]] = ()
    """The fields to show, by default all."""

    def __repr__(self: Any) -> str:
        names = self._repr_fields or [field.name for field in fields(self)]
        lines = [f"  .{name}: {_summarize_value(getattr(self, name))}" for name in names]
        return "\n".join([type(self).__name__, *lines])


def _summarize_value(value: object) -> str:
    if hasattr(value, "columns") and hasattr(value, "index"):
        text = f"{len(value.index):,} rows of {', '.join(map(str, value.columns))}"
    elif isinstance(value, list) and value and not isinstance(value[0], str):
        return "".join(f"\n    {item}" for item in value)
    else:
        text = " ".join(str(value).split())
    return text if len(text) <= _MAX_FIELD_LENGTH else f"{text[: _MAX_FIELD_LENGTH - 3]}..."

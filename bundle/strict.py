"""The strict base class of all pydantic models, their JSON form, and the `Duration` field type.

JSON that two parsers could read differently is rejected.
"""

import ast
import inspect
import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from itertools import pairwise
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError

from bundle.errors import TrustError, UnknownContentError, suggest_choice
from bundle.limits import LIMITS


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys. A key with a null value takes its default."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        hide_input_in_errors=True,
        serialize_by_alias=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        if unknown := [str(key) for key in data if key not in fields]:
            text = " ".join(f"Unknown key '{key}'. {suggest_choice(key, fields)}" for key in unknown[:10])
            if any(value is None for key, value in data.items() if key not in fields):  # as in {a: one, two}
                text += " If it is the end of a text that holds a comma, put quotes around that text."
            raise PydanticCustomError("unknown_key", "{text}", {"text": text, "key": unknown[0]})
        return {key: value for key, value in data.items() if value is not None or fields[key].is_required()}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Use each field's docstring as its description.

        pydantic's `use_attribute_docstrings` does the same, but reads every class's source in every command.
        """
        schema = handler(core_schema)
        keys = handler.resolve_ref_schema(schema).get("properties", {})
        for model_class in reversed(cls.__mro__[: cls.__mro__.index(StrictModel)]):
            for name, text in _read_attribute_docstrings(model_class).items():
                if (field := cls.model_fields.get(name)) and (key := field.alias or name) in keys:
                    keys[key]["description"] = text
        return schema


def _read_attribute_docstrings(model_class: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model_class))).body
    except OSError:  # installed without its source
        return {}
    docstrings = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


_SIGNED_CONTEXT = "signed"
"""The pydantic validation context of a bundle's signed documents."""


def authoring_validator(check: Callable[[Any], None]) -> Any:
    """Turn `check` into a model validator that is skipped for signed documents.

    A signed document passed the checks of its own release. A stricter check must not invalidate a site's model.
    """

    def check_unless_signed(document: Any, info: ValidationInfo) -> Any:
        if info.context != _SIGNED_CONTEXT:
            check(document)
        return document

    return model_validator(mode="after")(check_unless_signed)


_SECONDS_PER_UNIT = {"d": 86_400, "h": 3_600, "min": 60, "s": 1}
_DURATION = re.compile(r"([+-]?) ?(\d{1,9}(?:\.\d+)?) ?(?:(d)(?:ays?)?|(h)(?:ours?)?|(min)(?:utes?)?|(s))")
_MAX_DURATION = timedelta(days=36_500)


def parse_duration(text: object) -> timedelta:
    """Parse a signed duration in days, hours, minutes or seconds.

    >>> format_duration(parse_duration("48 hours"))
    '2d'
    """
    if isinstance(text, timedelta):
        return text
    if not (match := _DURATION.fullmatch(str(text).strip().lower())):
        raise ValueError(f"'{text}' is not a duration. Write it like 48h, 7d, 30min or -365d.")
    sign, number, *units = match.groups()
    seconds = round(float(number) * _SECONDS_PER_UNIT[next(filter(None, units))])
    if seconds > _MAX_DURATION.total_seconds():
        raise ValueError(f"'{text}' is longer than 100 years, the maximum duration.")
    return timedelta(seconds=-seconds if sign == "-" else seconds)


def format_duration(duration: timedelta) -> str:
    seconds = round(duration.total_seconds())
    return next(f"{seconds // size}{unit}" for unit, size in _SECONDS_PER_UNIT.items() if seconds % size == 0)


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "examples": ["48h", "7d"]}),
]


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, count),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate keys: {key[:80]!r} occurs {count} times; expected once")
    return mapping


def parse_json(name: str, content: bytes) -> Any:
    if len(content) > LIMITS.json_bytes:
        raise TrustError(f"{name} is larger than the limit of {LIMITS.json_bytes:,} bytes.")
    try:
        return json.loads(content.decode(), object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise TrustError(f"{name} is not valid JSON: {error}.") from error


def parse_document[Document: BaseModel](name: str, content: bytes, model_class: type[Document]) -> Document:
    try:
        return model_class.model_validate(parse_json(name, content), context=_SIGNED_CONTEXT)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        context = first_error.get("ctx", {})
        description = f"what {name} has at {location}"
        if first_error["type"] == "unknown_key":
            description = f"the key {context['key'][:80]!r} in {name}"
        elif first_error["type"] == "union_tag_invalid":
            description = f"the kind {context['tag'][:80]!r} in {name}"
        raise UnknownContentError(f"{name} is not valid at {location}: {first_error['msg']}", description) from error


def dump_document(document: BaseModel, indent: int | None = None) -> bytes:
    """Serialize without defaults, so that older releases can read a document that leaves a new key unused.

    Defaults are therefore part of the format: changing one requires a step in `migrations`.
    """
    return document.model_dump_json(exclude_defaults=True, indent=indent).encode()

"""Validates a YAML file or a dict against a pydantic model, and reports each error with its line and key."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from bundle.errors import UsageError, suggest_choice
from bundle.files import StrPath, read_at_most
from bundle.limits import LIMITS

_MAX_ERRORS_SHOWN = 50


class StringScalarLoader(yaml.SafeLoader):
    """Loads scalars as strings for pydantic to convert, so that `042` stays a code and `no` a category."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' occurs twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


StringScalarLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|)$"), ["~", "n", ""])
StringScalarLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def load_document[Document: BaseModel](
    source: Document | Mapping[str, Any] | StrPath, model_class: type[Document]
) -> Document:
    if isinstance(source, model_class):
        return source
    if isinstance(source, str | PathLike):
        root, content = _parse_yaml(Path(source))
        name = str(source)
    else:
        root = None
        content = source
        name = f"The {model_class.__name__.lower()}"
    try:
        return model_class.model_validate(content)
    except ValidationError as error:
        lines = []
        for details in error.errors()[:_MAX_ERRORS_SHOWN]:
            lines.append(f"{', '.join([name, *_locate_error(root, content, details)])}: {_describe_error(details)}")
        raise UsageError("\n".join(lines)) from error


def _parse_yaml(path: Path) -> tuple[yaml.Node | None, Any]:
    content = read_at_most(path, LIMITS.yaml_bytes)
    if len(content) > LIMITS.yaml_bytes:
        raise UsageError(f"{path} is larger than the limit of {LIMITS.yaml_bytes:,} bytes.")
    try:
        _check_size(content)
        loader = StringScalarLoader(content)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} contains no settings; expected lines of the form `key: value`.")
        return root, loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{path}, line {line}: {error.problem}. Indent with spaces, use no tab or no-break space, and put "
            "'single quotes' around text that contains punctuation."
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not readable YAML text. Save it as UTF-8, with no control characters.") from error


def _check_size(content: bytes) -> None:
    """Measure nesting and alias expansion on the event stream, before anything is built."""
    value_count = 0
    open_collections: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(content, StringScalarLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            sizes[event.anchor] = LIMITS.yaml_values  # a recursive alias expands without limit
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            sizes[anchor] = value_count - start_count
        value_count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > LIMITS.yaml_depth or value_count > LIMITS.yaml_values:
            problem = f"past the limits of {LIMITS.yaml_depth} levels and {LIMITS.yaml_values:,} values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def _locate_error(node: yaml.Node | None, content: Any, error: ErrorDetails) -> list[str]:
    """Return the error's line, if there is a file, and its key path."""
    line = node.start_mark.line + 1 if node else None
    keys = []
    # Steps that the content lacks are pydantic's names for the branches of a union.
    for step in (*error["loc"], error.get("ctx", {}).get("key")):
        if isinstance(content, Mapping) and step in content:
            content = content[step]
            keys.append(str(step))
        elif isinstance(content, list) and isinstance(step, int) and step < len(content):
            content = content[step]
        if isinstance(node, yaml.MappingNode) and (pairs := [pair for pair in node.value if pair[0].value == step]):
            key, node = pairs[0]
            line = key.start_mark.line + 1
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            node = node.value[step]
            line = node.start_mark.line + 1
    return [part for part in (f"line {line}" if line and keys else "", ".".join(keys)) if part]


def _describe_error(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = f"The key '{error['loc'][-1]}' is needed."
    elif error["input"] is None:
        message = "It needs a value."
    elif error["type"] == "union_tag_not_found":
        message = "The key 'kind' is needed."
    elif error["type"] in ("literal_error", "union_tag_invalid"):
        actual = str(context.get("tag", error["input"]))[:80]
        choices = re.findall(r"'(.*?)'", context.get("expected_tags") or context["expected"])
        message = f"'{actual}' is not valid here. {suggest_choice(actual, choices)}"
    return message

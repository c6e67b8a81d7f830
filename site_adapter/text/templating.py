"""Renders Jinja templates. HTML is autoescaped; YAML and Markdown use the filters `quoted` and `plain`."""

import json
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from bundle.card import RESEARCH_ONLY, escape_markdown, format_markdown_table
from bundle.strict import format_duration
from site_adapter.text.formatting import escape_control_characters


def _quote_yaml(value: object) -> str:
    """Serialize `value` as JSON, which is also single-line YAML."""
    return escape_control_characters(json.dumps(value, ensure_ascii=False))


def render_template(package: str, template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": _quote_yaml, "plain": escape_markdown, "duration": format_duration}
    return environment.get_template(template).render(research_only=RESEARCH_ONLY, table=format_markdown_table, **values)

"""Formats code groups as labels for reports."""

from collections.abc import Mapping

from bundle.code_group import CodeGroup
from site_adapter.features.descriptions import describe_group_for_display

HIERARCHY_SEPARATOR = " > "


def format_short_label(group: CodeGroup, site_descriptions: Mapping[str, str]) -> str:
    """Return the group's description, else its name. A numeric name is prefixed with its code system.

    >>> format_short_label(CodeGroup("problem", "lung|asthma"), {}), format_short_label(CodeGroup("hicl", "585"), {})
    ('lung > asthma', 'hicl 585')
    >>> format_short_label(CodeGroup("icd10", "M81"), {}), format_short_label(CodeGroup("icd10", "M810"), {})
    ('Codes like: Localized osteoporosis [Lequesne]', 'Age-related osteoporosis without current pathological fracture')
    """
    description = describe_group_for_display(group, site_descriptions)
    if description != group.name:
        return description
    is_numeric = " " not in description and any(map(str.isdigit, description))
    return f"{group.system} {description}" if is_numeric else description.replace("|", HIERARCHY_SEPARATOR)


def format_full_label(group: CodeGroup, site_descriptions: Mapping[str, str]) -> str:
    """Return the short label with the code and time window, since two groups can have the same description.

    >>> format_full_label(CodeGroup("drug", "x1").earlier, {"drug:x1": "Aspirin"})
    'Aspirin (drug x1), before the stay'
    """
    label = format_short_label(group, site_descriptions)
    omitted = [part for part in (group.system, group.name.replace("|", HIERARCHY_SEPARATOR)) if part not in label]
    code = f" ({' '.join(omitted)})" if omitted else ""
    return label + code + (", before the stay" if group.is_earlier else "")

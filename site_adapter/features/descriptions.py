"""Descriptions of code groups, from the site's data or from the code system."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from bundle.code_group import CodeGroup
from bundle.limits import MIN_PATIENTS
from site_adapter.clinical.code_systems import CODE_PATTERNS, Code, describe_code, is_described_by_example
from site_adapter.extract.descriptions import count_patients_by_code
from site_adapter.extract.tables import Extract


def collect_site_descriptions(extract: Extract, until: datetime | None = None) -> dict[str, str]:
    """Return, by label, the site's description of each group that is one of its own codes, as known at `until`."""
    if not extract.descriptions:
        return {}
    patient_counts = count_patients_by_code(extract.code_rows, until)
    code_descriptions = extract.descriptions.get_descriptions(until, patient_counts)
    member_counts = Counter(label for index in patient_counts for label in extract.codes[index].groups)
    descriptions = {}
    for index, code in enumerate(extract.codes):
        description = code_descriptions.get(index)
        label = f"{code.system}:{code.code}"
        # A rare code's description may be about one patient, so it must not describe the common codes beneath it.
        represents_group = member_counts[label] <= 1 or patient_counts.get(index, 0) >= MIN_PATIENTS
        if description and code.system not in CODE_PATTERNS and label in code.groups and represents_group:
            descriptions[label] = description
    return descriptions


def describe_group(group: CodeGroup, site_descriptions: Mapping[str, str]) -> str:
    """Return the site's description of `group`, else the code system's, else the group's name.

    >>> describe_group(CodeGroup.from_code("drug:fur"), {"drug:fur": "Furosemide"})
    'Furosemide'
    """
    if description := site_descriptions.get(f"{group.system}:{group.name}"):
        return description
    return describe_code(Code(group.system, group.name, ())) if group.kind != "column" else str(group)


def describe_group_for_display(group: CodeGroup, site_descriptions: Mapping[str, str]) -> str:
    """Return `describe_group`, marked as an example if it describes one member and may be untrue of the others."""
    description = describe_group(group, site_descriptions)
    is_example = group.kind != "column" and is_described_by_example(Code(group.system, group.name, ()))
    return f"Codes like: {description}" if is_example else description

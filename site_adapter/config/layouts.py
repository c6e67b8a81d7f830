"""Derives the columns that a task reads from each standard table, and checks site.yaml's names against them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from bundle.errors import UsageError, suggest_choice
from bundle.features import NumberFeature, Quantity
from bundle.task import Task
from site_adapter.clinical.measurements import is_synonym
from site_adapter.config.site import Site, Source, Tables
from site_adapter.config.warehouse import DIED_IN_HOSPITAL
from site_adapter.findings import FindingCollector
from site_adapter.text.parsing import normalize_header

YES_NO = ("no", "yes")
_TABLES_WITH_TASK_COLUMNS = ("stays", "patients", "features")
_TYPO_SIMILARITY = 0.85  # the difflib ratio from which a name counts as a typo of another
_STANDARD_CATEGORY_COLUMNS = ("planned", "died_in_stay", "deceased", "system", "status")
_VERSION_COLUMNS = ("result_id", "status", "withdrawn_at")
_EVENT_COLUMNS = ("patient_id", "stay_id", "available_at")


@dataclass(frozen=True)
class Layout:
    """The columns that are read from a table. If the table has one row per id, that id comes first."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    numbers: Mapping[str, Quantity] = field(default_factory=dict)
    """Optional numeric columns that the task names."""
    texts: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    """Optional text columns that the task names, each with its allowed values or None."""
    unread: Collection[str] = ()
    """Columns that are valid in site.yaml, but that this command does not need."""
    wide: tuple[str, str] | None = None
    """The columns that receive a wide column's header and cell."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys((*self.required, *self.optional, *self.numbers, *self.texts)))

    @property
    def times(self) -> list[str]:
        return [name for name in (*self.required, *self.optional) if name == "time" or name.endswith("_at")]

    @property
    def is_event_table(self) -> bool:
        return "available_at" in self.optional


def build_layouts(task: Task, site: Site, *, outcomes: bool = True) -> dict[str, Layout]:
    """Return the layout of each table that `task` needs, in reading order. `outcomes=False` omits outcome columns."""
    numbers, texts, unread = _collect_stay_columns(task, site, outcomes)
    stay_columns = ["stay_id", "patient_id", "admitted_at", "discharged_at"]
    death_columns: dict[str, Sequence[str] | None] = {"died_in_stay": YES_NO}
    if site.source and site.source.has_other_stays:
        death_columns[DIED_IN_HOSPITAL] = YES_NO
    stay_times = ["died_at", "born_at", "left_hospital_at"]
    patient_columns = ["born_at", "died_at", "merged_into"]
    layouts = {
        "stays": Layout(stay_columns, stay_times, numbers, texts | death_columns, unread),
        "patients": Layout(["patient_id"], patient_columns, numbers, texts | {"deceased": YES_NO}, unread),
        "features": _build_features_layout(task, site),
        "dictionaries": Layout(["code", "description"], ["system"]),
    }
    if task.measured_features.keys() - site.absent:
        optional = [*_EVENT_COLUMNS, "unit", "description", "normal_low", "normal_high", *_VERSION_COLUMNS]
        layouts["measurements"] = Layout(["name", "value", "time"], optional, wide=("name", "value"))
    layouts |= {f"code_groups.{system}": Layout(["code", "group"]) for system in site.code_groups}
    optional = ["system", "time", "position", "description", *_EVENT_COLUMNS]
    layouts["codes"] = Layout(["code"], optional, wide=("position", "code"))
    if task.image_features.keys() - site.absent:
        layouts["images"] = Layout(["path", "time"], [*_EVENT_COLUMNS, "embedding", "embedder"])
    return layouts | dict.fromkeys(_list_event_tables(task), Layout(["time"], _EVENT_COLUMNS))


def _list_event_tables(task: Task) -> list[str]:
    return [*(f"events.{name}" for name in task.events), *(f"outcomes.{name}" for name in task.event_outcomes)]


def _collect_stay_columns(
    task: Task, site: Site, outcomes: bool
) -> tuple[dict[str, Quantity], dict[str, Sequence[str] | None], list[str]]:
    numbers = {name: Quantity() for name, rule in task.cohort.items() if rule.numeric}
    texts: dict[str, Sequence[str] | None] = dict.fromkeys(site.edges.sources)
    texts |= {name: None for name, rule in task.cohort.items() if not rule.numeric}
    scores = [*task.comparators, *(["emergency_visits"] if "lace" in task.comparators else [])]
    binary_columns = [*task.outcome_columns.values(), "planned"]
    unread = [*binary_columns, *task.subgroups, *scores]
    if "age" in (*site.edges.sources, *task.subgroups):
        numbers["age"] = Quantity()
    if outcomes:
        numbers |= {name: Quantity() for name in scores}
        texts |= dict.fromkeys(task.subgroups) | dict.fromkeys(binary_columns, YES_NO)
    for name, (column, feature) in task.column_features.items():
        if name in site.absent:
            unread.append(column)
        elif isinstance(feature, NumberFeature):
            numbers[column] = feature.model_copy(update={"analyte": "age"}) if is_age(name, feature) else feature
        else:
            texts[column] = feature.categories
    return {name: _apply_default_unit(name, quantity) for name, quantity in numbers.items()}, texts, unread


def is_age(name: str, quantity: Quantity) -> bool:
    return is_synonym(quantity.analyte or name, "age")


def _apply_default_unit(name: str, quantity: Quantity) -> Quantity:
    """Default an age's unit to years, so that `18 months` is never read as 18."""
    return quantity.model_copy(update={"unit": "years"}) if is_age(name, quantity) and not quantity.unit else quantity


def _build_features_layout(task: Task, site: Site) -> Layout:
    numbers: dict[str, Quantity] = {}
    texts: dict[str, Sequence[str] | None] = {}
    for name, feature in task.features.items():
        if name in site.absent or feature.encoding == "image":
            continue
        if feature.encoding == "number":
            quantity = feature if feature.is_level and isinstance(feature, Quantity) else Quantity()
            if feature.kind == "sum":  # the range is that of one result
                quantity = Quantity(unit=feature.unit)
            numbers[name] = _apply_default_unit(name, quantity)
        else:
            texts[name] = feature.categories
    return Layout(["stay_id"], ["predicted_at"], numbers, texts, site.absent)


def _is_typo(name: str, declared: Collection[str], valid: Collection[str]) -> bool:
    """Return whether `name` resembles a valid name that site.yaml lacks. If not, it belongs to another task."""
    undeclared = [normalize_header(candidate) for candidate in valid if candidate not in declared]
    return bool(get_close_matches(normalize_header(name), undeclared, cutoff=_TYPO_SIMILARITY))


def check_source(table: str, source: Source, layout: Layout) -> None:
    """Raise UsageError if `source` uses a column or an option that `table` does not have."""
    valid = [*layout.columns, *layout.unread]
    declared = [*source.columns, *source.constants]
    for name in (name for name in declared if name not in valid):
        if (header := source.columns.get(name)) in valid and header not in declared:
            raise UsageError(f"site.yaml, {table}: the standard name comes first, so write `{header}: {name}`.")
        if table not in _TABLES_WITH_TASK_COLUMNS or _is_typo(name, declared, valid):
            raise UsageError(f"site.yaml, {table}: unknown column '{name}'. {suggest_choice(name, valid)}")
    if source.wide and not layout.wide:
        raise UsageError(f"site.yaml, {table}: only measurements and codes can be 'wide'.")
    if source.offset_unit and not layout.is_event_table:
        raise UsageError(
            f"site.yaml, {table}: `offset_unit` counts from admission, so this table needs real dates and times. "
            "If the data has none, see 'Data without dates' in docs/site.md."
        )


def check_names(task: Task, site: Site, table_names: Collection[str], collector: FindingCollector) -> None:
    """Check site.yaml's names against `task`. A typo is an error; a name that may serve another task is a note."""
    columns = [column for column, _ in task.column_features.values()]
    quantities = [*(source for source, _ in task.measured_features.values()), *columns, *task.features]
    categorical = [*columns, *task.features, *task.cohort, *task.outcome_columns.values(), *task.subgroups]
    for key, declared, valid in (
        ("site.yaml, measurements", site.measurements, quantities),
        ("site.yaml, values", site.values, [*categorical, *site.edges.sources, *_STANDARD_CATEGORY_COLUMNS]),
        ("site.yaml, absent", site.absent, list(task.features)),
        ("site.yaml, outcomes", site.outcomes, task.event_outcomes),
        ("site.yaml, events", site.events, list(task.events)),
        ("site.yaml, expected_rates", site.expected_rates, list(task.outcomes)),
        ("tables", table_names, [*Tables.model_fields, "dictionaries", *_list_event_tables(task)]),
    ):
        unused = [name for name in declared if name not in valid]
        for name in unused:
            if _is_typo(name, declared, valid) or (key == "tables" and not name.startswith(("outcomes.", "events."))):
                raise UsageError(f"{key}: the task has no '{name}' of that kind. {suggest_choice(name, valid)}")
        if unused:
            collector.add("note", "setting-unused", key, t"This task has no use for {unused}.", count=len(unused))
    for name in task.features.keys() & site.absent:
        if task.features[name].required or (name in task.image_features and task.anchor == "each_image"):
            raise UsageError(f"site.yaml, absent: '{name}' is required. Only optional features can be absent.")
    if leaks := sorted(task.post_outcome_columns & set(site.edges.sources)):
        raise UsageError(f"site.yaml, edges.from: '{leaks[0]}' is an outcome, id or time, so it cannot make edges.")

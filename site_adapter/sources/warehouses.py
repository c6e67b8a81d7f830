"""Translates an OMOP, MEDS or FHIR warehouse into sources of the standard tables."""

from bundle.errors import UsageError
from bundle.task import Task
from site_adapter.config.site import Site
from site_adapter.config.warehouse import DIED_IN_HOSPITAL, Warehouse
from site_adapter.findings import FindingCollector
from site_adapter.sources.fhir import translate_fhir
from site_adapter.sources.files import FileReader
from site_adapter.sources.meds import translate_meds
from site_adapter.sources.omop import translate_omop
from site_adapter.sources.raw import RawSource
from site_adapter.sources.staging import Staging

_TRANSLATORS = {"omop": translate_omop, "meds": translate_meds, "fhir": translate_fhir}
_OMOP_DISCHARGE_PREFIXES = ("discharge", "visit_end")


def translate_warehouse(
    reader: FileReader, site: Site, warehouse: Warehouse, task: Task, collector: FindingCollector, replaced: set[str]
) -> list[RawSource]:
    """Return one source for each feed of `warehouse`, except for the `replaced` tables."""
    _check_column_leakage(warehouse.columns, task, site)
    staging = Staging(reader, site, warehouse, task, collector, replaced)
    reader.db.set_timezone(site.timezone)
    with staging.capture_errors("stays", staging.label):
        _TRANSLATORS[warehouse.format](staging)
        return staging.build_sources()
    return []


def _check_column_leakage(aliases: dict[str, str], task: Task, site: Site) -> None:
    """Raise UsageError if `source.columns` maps an outcome, id or time to a feature, cohort or edge column."""
    outcome_columns = set(task.outcome_columns.values())
    if reserved := sorted(aliases.keys() & (task.post_outcome_columns - outcome_columns)):
        raise UsageError(f"site.yaml, source.columns: '{reserved[0]}' is set by the warehouse. Remove this key.")
    post_outcome_columns = task.post_outcome_columns | {DIED_IN_HOSPITAL}
    post_outcome_columns |= {aliases[name] for name in outcome_columns & aliases.keys()}
    input_columns = {*(column for column, _ in task.column_features.values()), *task.cohort, *site.edges.sources}
    for name in sorted(input_columns):
        column = aliases.get(name, name)
        if column in post_outcome_columns or (name in aliases and column.startswith(_OMOP_DISCHARGE_PREFIXES)):
            raise UsageError(
                f"site.yaml, source.columns: '{column}' is an outcome, id, time or discharge status, so it cannot be "
                f"the model input '{name}'."
            )

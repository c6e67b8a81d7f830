"""The public `Scorer`, which scores one patient at a time for a ward's own software or the service."""

from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from threading import Lock
from typing import Self

import pandas as pd

from bundle.errors import DataError, UsageError
from bundle.files import StrPath
from bundle.loading import Bundle
from bundle.task import Task
from site_adapter.config.site import Site, parse_time
from site_adapter.pipeline.standard_layout import PatientTables
from site_adapter.storage.patient_scoring import PatientScorer
from site_adapter.storage.pin import read_pin, require_workspace
from site_adapter.storage.record import RunRecord
from site_adapter.storage.score_store import ScoreStore


@dataclass(frozen=True)
class Status:
    """The bundle, fit and last run of a `Scorer`, as its `status` returns them.

    Example:
        status = scorer.status()
        print(status.name, status.model_version, status.last_run_at)
    """

    bundle_id: str
    name: str
    model_version: int
    expires: date | None
    """The last day on which the bundle may be used."""
    fit_id: str
    """As the column `fit` of `runs` gives it."""
    last_run: int | None
    last_run_at: datetime | None
    timezone: str
    task: Task = field(repr=False)
    bundle: Bundle = field(repr=False)
    site: Site = field(repr=False)


class Scorer:
    """Scores one patient's rows at a time, and records each risk.

    It may be shared between threads. It notices a new fit, run, bundle or site.yaml by itself, and neither locks the
    workspace nor keeps a file open, so every command can run beside it. Opening it after a new fit takes about as
    long as scoring the history does.

    Args:
        workspace: A directory on which `fit` has run.

    Example:
        with Scorer("site") as scorer:
            scores = scorer.score({"stays": stays, "measurements": labs, "codes": codes})
    """

    def __init__(self, workspace: StrPath) -> None:
        self._directory = Path(workspace).absolute()
        self._reload_lock = Lock()
        # Concurrent calls would only contend for the interpreter lock, each with its own copy of the neighbours.
        self._score_lock = Lock()
        patient_scorer = PatientScorer.from_workspace(self._directory)
        patient_scorer.index.synchronize()
        self._patient_scorer: PatientScorer | None = patient_scorer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for a call to `score` that is in progress, and release the model. A `with` block does this itself.

        Example:
            scorer.close()
        """
        with self._score_lock, self._reload_lock:
            self._patient_scorer = None

    def score(self, tables: PatientTables, *, as_of: str | date | datetime | None = None) -> pd.DataFrame:
        """Return the rows that `score` would write for one patient, once their risks are on the disk.

        Raises ChecksFailed for rows that cannot be read, DataError for those of several patients, and TrustError once
        the bundle has expired. Lesser findings are in the result's `attrs["findings"]`.

        Args:
            tables: All the patient's rows within the model's look-back, earlier stays too, by table name. Every table
                that the fit read must be there, if only as an empty list. Each is a DataFrame or a list of dicts with
                the standard column names, ISO 8601 times and decimal points.
            as_of: The time to score at, by default now. It and the rows' times are in the site's zone unless they
                carry an offset.

        Example:
            stay = {"stay_id": "S1", "patient_id": "P1", "admitted_at": "2031-03-01T08:00", "discharged_at": None}
            scorer.score({"stays": [stay | {"age": 71}], "measurements": [], "codes": []}, as_of="2031-03-03T09:00")
        """
        with self._score_lock:
            current = self._get_patient_scorer()
            try:
                cutoff = None if as_of is None else current.workspace.site.to_utc(parse_time(as_of))
            except (ValueError, OverflowError) as error:
                raise DataError("`as_of` is not a time. Write it like 2025-06-30T08:00.") from error
            return current.score_patient(tables, cutoff)

    def latest(self, patient_id: str) -> pd.DataFrame:
        """Return the current risk of each of this patient's predictions, earliest first.

        It comes from a daily run or a request; before the first daily run, also from the nodes that `fit` read.

        It has the columns of the scores, and `recorded_at`. A risk that was withdrawn is left out, as is one from rows
        that held less than was recorded. A daily run overrules what was served before it, wherever its extract reaches.

        Args:
            patient_id: The patient's id, as the scores give it.

        Example:
            scorer.latest("P1").groupby("outcome").last()
        """
        return self._get_patient_scorer().get_cards(str(patient_id))

    def status(self) -> Status:
        """Return the bundle, fit and last run. Raises as `score` would if the bundle has expired or there is no fit.

        Example:
            scorer.status().last_run_at
        """
        current = self._get_patient_scorer()
        bundle = current.workspace.bundle
        site = current.workspace.site
        last_run = current.store.record.get_last_run()
        return Status(
            bundle_id=bundle.id,
            name=bundle.manifest.name,
            model_version=bundle.manifest.model_version,
            expires=bundle.manifest.expires,
            fit_id=current.serialized_fit.digest,
            last_run=last_run.entry.run if last_run else None,
            last_run_at=last_run.entry.ran_at if last_run else None,
            timezone=site.timezone,
            task=bundle.task,
            bundle=bundle,
            site=site,
        )

    def _get_patient_scorer(self) -> PatientScorer:
        with self._reload_lock:
            if self._patient_scorer is None:
                raise UsageError("The Scorer has been closed. Create another one.")
            if not self._patient_scorer.is_current:
                self._patient_scorer = PatientScorer.from_workspace(self._directory)
            return self._patient_scorer


def served(workspace: StrPath) -> pd.DataFrame:
    """Return every risk that a `Scorer` or `serve` has given, and every withdrawal of one, in order.

    Beside the columns of the scores it has `served_at`, `run` (the last one before it), `bundle_id`, `fit`, and
    `features`: the values that the model was given, as JSON. A daily run's withdrawal has none of the last three.

    Args:
        workspace: A directory that `init` created.

    Example:
        served("site").query("tier == 'high'")
    """
    require_workspace(Path(workspace))
    read_pin(Path(workspace))
    return ScoreStore(RunRecord.from_workspace(Path(workspace))).get_served_risks()

"""Only daily runs and requests change cards and the journal, and no cache changes a result. The data is synthetic."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pandas as pd
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import site_adapter
from bundle_builder.demo.synthetic import Hospital, simulate
from tests.hospitals import write_hospital
from tests.site_adapter.storage.exports import DAY, delete_caches, export_known_rows, renew_bundle, select_patient

HOSPITAL = simulate(200, seed=7, days=40)
START = pd.Timestamp("2023-01-22 06:00")
_STAYS = HOSPITAL.stays.query("age >= 18 and discharged_at - admitted_at > @DAY and admitted_at < @START")
PATIENT_IDS = _STAYS.patient_id.drop_duplicates().tolist()[-4:]
OPERATIONS = ["daily", "batch", "as_of", "subset", "preview", "request", "update", "fit", "check"]


def read_journal(workspace):
    if not (path := workspace / "record" / "messages.sqlite").exists():
        return []
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def read_cards(workspace):
    with site_adapter.Scorer(workspace) as scorer:
        return pd.concat(map(scorer.latest, PATIENT_IDS), ignore_index=True)


class TwinWorkspaces(RuleBasedStateMachine):
    """Applies each operation to two workspaces, of which the second loses its caches before every step."""

    def __init__(self, fitted, shipped, directory, applied):
        super().__init__()
        self.workspaces = [shutil.copytree(fitted, directory / name) for name in ("cached", "uncached")]
        self.shipped = shipped
        self.applied = applied
        self.hospital = HOSPITAL
        self.now = START
        self.has_daily_run = False
        self.renewal_count = 0

    @initialize(starts_daily=st.booleans())
    def start(self, starts_daily):
        self.cards = read_cards(self.workspaces[0])
        if starts_daily:
            self.apply_operation("daily", PATIENT_IDS[0])

    @rule(operations=st.permutations(OPERATIONS), patient_ids=st.permutations(PATIENT_IDS))
    def interleave_operations(self, operations, patient_ids):
        for index, operation in enumerate(operations):
            if index % 4 == 0:
                self.export_next_day(patient_ids[index // 4])
            self.apply_operation(operation, patient_ids[index % len(patient_ids)])

    def export_next_day(self, corrected_patient_id):
        stays = self.hospital.stays
        stays = stays.assign(age=stays.age + (stays.patient_id == corrected_patient_id))
        self.hospital = replace(self.hospital, stays=stays)
        self.now += DAY
        for workspace in self.workspaces:
            write_extract(self.hospital, self.now, workspace)

    def apply_operation(self, operation, patient_id):
        cached, uncached = self.workspaces
        journal = read_journal(cached)
        self.renewal_count += operation == "update"
        delete_caches(uncached)
        results = [self.run_operation(operation, workspace, patient_id) for workspace in self.workspaces]
        delete_caches(uncached)
        cards, uncached_cards = map(read_cards, self.workspaces)

        if results[0] is not None:
            pd.testing.assert_frame_equal(*results, rtol=0, atol=1e-5)
            assert results[0].attrs.get("messages", {}).get("new") == results[1].attrs.get("messages", {}).get("new")
        columns = cards.columns.drop("recorded_at")
        pd.testing.assert_frame_equal(cards[columns], uncached_cards[columns], rtol=0, atol=1e-5)
        # Before the first daily run, the history is the fit's.
        if operation not in ("daily", "request") and (operation != "fit" or self.has_daily_run):
            pd.testing.assert_frame_equal(cards, self.cards, check_exact=True)
        if operation != "daily":
            assert read_journal(cached) == journal
        self.applied.append((operation, not cards.equals(self.cards)))
        self.has_daily_run |= operation == "daily"
        self.cards = cards

    def run_operation(self, operation, workspace, patient_id):
        tables = export_known_rows(self.hospital, self.now)
        match operation:
            case "daily":
                return site_adapter.score(workspace, daily=True, as_of=self.now, out=workspace / "outbox", format="hl7")
            case "batch":
                return site_adapter.score(workspace)
            case "as_of":
                return site_adapter.score(workspace, as_of=START - 9 * DAY)
            case "subset":
                return site_adapter.score(workspace, tables=export_known_rows(self.hospital, START - DAY))
            case "preview":
                return site_adapter.score(workspace, out=workspace / "preview.hl7")
            case "request":
                rows = select_patient(tables, patient_id)
                with site_adapter.Scorer(workspace) as scorer:
                    return scorer.score(rows | {"stays": rows["stays"].assign(age=99)}, as_of=self.now)
            case "update":
                renew_bundle(workspace, self.shipped, 365 + self.renewal_count)
            case "fit":
                site_adapter.fit(workspace, until=self.now - 3 * DAY)
            case "check":
                return site_adapter.check(workspace).to_frame()
        return None


def write_extract(hospital, now, workspace):
    exported = Hospital(*export_known_rows(hospital, now).values())
    write_hospital(exported, workspace, extract_end=now.isoformat(), edges={"embedder": "static"})


def test_only_daily_runs_and_requests_change_live_state(workspace, shipped, tmp_path_factory):
    write_extract(HOSPITAL, START, workspace)
    site_adapter.fit(workspace, until=START - 3 * DAY)
    applied = []
    run_state_machine_as_test(
        lambda: TwinWorkspaces(workspace, shipped, tmp_path_factory.mktemp("twins"), applied),
        settings=settings(max_examples=3, stateful_step_count=2, phases=[Phase.generate]),
    )
    assert {operation for operation, _ in applied} == set(OPERATIONS)
    assert {operation for operation, has_changed_cards in applied if has_changed_cards} >= {"daily", "request"}

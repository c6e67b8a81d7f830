"""Many daily runs at synthetic hospitals: one whose data keeps changing, and clean ones whose feeds close."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import site_adapter
from bundle_builder.demo.synthetic import Hospital, simulate
from site_adapter.storage.record import DELETED_STATUS
from tests.site_adapter.storage.exports import DAY, HOUR, assert_matches_batch, export_known_rows, export_last_week

pytestmark = pytest.mark.simulation

START = pd.Timestamp("2023-02-01 06:00")


def correct_result(hospital, stay, rng):
    labs = hospital.measurements
    wrong = (labs.patient_id == stay.patient_id) & (labs.name == "creatinine") & (labs.time >= stay.admitted_at)
    return replace(hospital, measurements=labs.assign(value=labs.value.mask(wrong, labs.value * 1.7)))


def void_result(hospital, stay, rng):
    labs = hospital.measurements
    void = (labs.patient_id == stay.patient_id) & (labs.name == "hemoglobin") & (labs.time >= stay.admitted_at)
    return replace(hospital, measurements=labs[~void])


def cancel_stay(hospital, stay, rng):
    return replace(hospital, stays=hospital.stays[hospital.stays.stay_id != stay.stay_id])


def shorten_stay(hospital, stay, rng):
    stays = hospital.stays
    discharged = stays.discharged_at.mask(stays.stay_id == stay.stay_id, stay.admitted_at + 5 * HOUR)
    return replace(hospital, stays=stays.assign(discharged_at=discharged))


def merge_patient(hospital, stay, rng):
    """Merge into a patient who left long before this one first came."""
    stays = hospital.stays
    left = stays.groupby("patient_id").discharged_at.max()
    others = left.index[left < stays.admitted_at[stays.patient_id == stay.patient_id].min()]
    ids = {stay.patient_id: rng.choice(others) if len(others) else "99" + stay.patient_id}
    return Hospital(*(table.assign(patient_id=table.patient_id.replace(ids)) for table in hospital.tables.values()))


def drop_patient_rows(tables, patients, names):
    return tables | {name: tables[name][~tables[name].patient_id.isin(patients)] for name in names}


def test_sixty_daily_runs_on_changing_data_end_equal_to_one_batch_run(workspace):
    rng = np.random.default_rng(16)
    hospital = simulate(650, seed=3, days=92)
    site_adapter.fit(workspace, until=START, tables=export_known_rows(hospital, START))
    files = [site_adapter.score(workspace, as_of=START, daily=True, tables=export_known_rows(hospital, START))]
    file_count = len(list(workspace.rglob("*")))
    stopped = []
    for day in range(1, 61):
        now = START + day * DAY
        stays = hospital.stays
        recent = stays[stays.admitted_at.between(now - 4 * DAY, now - 2 * DAY)]
        edit = (correct_result, cancel_stay, merge_patient, void_result, shorten_stay)[day % 5]
        hospital = edit(hospital, recent.iloc[rng.integers(len(recent))], rng)
        tables = export_last_week(hospital, now)
        due_today = stays.patient_id[stays.admitted_at.between(now - 2 * DAY, now - DAY)]
        if day % 10 == 3:  # a file cut at a line end
            labs = tables["measurements"].sort_values("patient_id")
            tables["measurements"] = labs[: int(len(labs) * rng.uniform(0.7, 0.99))]
        elif day < 60:  # one patient's rows come a day late
            tables = drop_patient_rows(tables, due_today[:1], [["measurements"], ["codes"], list(tables)][day % 3])
        try:
            files.append(site_adapter.score(workspace, as_of=now, daily=True, tables=tables))
        except site_adapter.ChecksFailed:
            stopped.append(day)

    assert len(list(workspace.rglob("*"))) == file_count
    batch = site_adapter.score(workspace, as_of=now, tables=export_known_rows(hospital, now))
    assert_matches_batch(files[-1][files[-1].status != DELETED_STATUS], batch)
    assert stopped and {day % 10 for day in stopped} == {3}
    # A reader who takes only the marked rows has had every patient, and holds each current one's true risk.
    read = pd.concat(files).query("new or changed")
    assert set(batch.dropna(subset="risk").node_id) <= set(read.query("new").node_id)
    ward = read.drop_duplicates("node_id", keep="last").set_index("node_id")
    current = files[-1].dropna(subset="risk")
    np.testing.assert_allclose(ward.risk[current.node_id], current.risk, rtol=0, atol=1e-5)
    assert ward.risk[~ward.index.isin(batch.node_id)].isna().all()
    assert set(read.change.dropna()) == {"features", "codes", "patient", "status", "neighbours"}
    # The history is right throughout, so a whole export finds nothing to mend.
    whole = site_adapter.score(workspace, as_of=now, daily=True, tables=export_known_rows(hospital, now))
    assert_matches_batch(whole[whole.status != DELETED_STATUS], batch)
    assert site_adapter.runs(workspace).changed_nodes.iloc[-1] == 0
    assert len(list(workspace.rglob("*"))) == file_count


EASTER = pd.date_range("2023-04-07", "2023-04-10")


def close_laboratory(hospital, names, weekends):
    labs = hospital.measurements
    is_closed = labs.time.dt.normalize().isin(EASTER) | (weekends & (labs.time.dt.day_of_week >= 5))
    return replace(hospital, measurements=labs[~(is_closed & labs.name.isin(names))])


def add_winter_swabs(hospital):
    stays = hospital.stays[hospital.stays.admitted_at < "2023-04-01"][::2]
    swabs = pd.DataFrame({"patient_id": stays.patient_id, "time": stays.admitted_at, "system": "swab", "code": "flu"})
    return replace(hospital, codes=pd.concat([hospital.codes, swabs.assign(time=swabs.time + HOUR)]))


@pytest.mark.parametrize(
    ("names", "weekends"),
    [(["creatinine", "hemoglobin", "lactate", "pulse"], True), (["creatinine"], True), (["creatinine"], False)],
    ids=["every lab closes weekly", "one closes weekly", "one closes only at Easter"],
)
def test_weekly_holiday_and_seasonal_closures_never_stop_a_daily_run(workspace, names, weekends):
    hospital = add_winter_swabs(close_laboratory(simulate(3_000, seed=4, days=110), names, weekends))
    start = pd.Timestamp("2023-03-31 06:00")
    site_adapter.fit(workspace, until=start, tables=export_known_rows(hospital, start))
    for day in ("04-03", "04-08", "04-10", "04-11", "04-17"):
        now = pd.Timestamp(f"2023-{day} 06:00")
        scores = site_adapter.score(workspace, as_of=now, daily=True, tables=export_last_week(hospital, now))
        waiting = (scores.status == "not yet due") & (scores.predicted_at <= now.tz_localize("UTC"))
        assert not waiting.any() or (not weekends and day in ("04-08", "04-10"))
    assert site_adapter.check(workspace, tables=export_known_rows(hospital, now)).ok

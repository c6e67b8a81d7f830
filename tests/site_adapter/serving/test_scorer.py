"""A `Scorer` gives one patient the risks of a batch run, and rejects invalid rows. The hospitals are synthetic."""

import json
import shutil
import subprocess
import sys
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bundle_builder
import site_adapter
from bundle import loading
from bundle.errors import DataError, TrustError, UsageError
from bundle_builder.demo.synthetic import simulate, write_exports
from site_adapter.serving.scorer import Scorer, served
from site_adapter.storage import patient_scoring
from tests.hospitals import edit_site, write_hospital, write_site
from tests.site_adapter.serving.patients import (
    HOSPITAL,
    NOW,
    STATIC,
    TABLES,
    assert_patient_matches,
    create_scored_workspace,
    get_rows,
    to_json_tables,
)
from tests.site_adapter.storage.exports import DAY, HOUR, assert_matches_batch, export_known_rows, export_last_week


def sample_patients(batch, count=3):
    """Return the patient with most rows, one with each status, and the latest `count`."""
    others = [*batch.drop_duplicates("status").patient_id, *batch.dropna(subset="risk").patient_id[-count:]]
    return list(dict.fromkeys([batch.patient_id.mode()[0], *others]))


@pytest.fixture(scope="module")
def scored(_initialised, tmp_path_factory):
    return create_scored_workspace(_initialised, tmp_path_factory.mktemp("scored") / "site")


@pytest.fixture
def site(scored, tmp_path):
    return shutil.copytree(scored.directory, tmp_path / "site")


def test_patient_scores_equal_the_batch_scores(site, scored):
    batch = scored.batch
    assert batch.neighbours.max() > 10
    with Scorer(site) as scorer:
        for patient in sample_patients(batch):
            assert_patient_matches(batch, scorer.score(to_json_tables(get_rows(patient)), as_of=NOW))
        assert_patient_matches(batch, scorer.score(get_rows(patient), as_of=NOW))
    with pytest.raises(UsageError, match="closed"):
        scorer.status()


def test_scorer_follows_runs_corrections_and_fits_without_reopening(site):
    stays = HOSPITAL.stays
    older = type(HOSPITAL)(
        stays.assign(age=stays.age.mask(stays.index % 7 == 3, 95)), *list(HOSPITAL.tables.values())[1:]
    )
    with Scorer(site) as scorer:
        first_fit = scorer.status().fit_id
        for now, hospital in ((NOW, HOSPITAL), (NOW + 2 * DAY, older), (NOW + 3 * DAY, older)):
            tables = export_known_rows(hospital, now)
            if now == NOW + 3 * DAY:
                site_adapter.fit(site, tables=tables, until=NOW)
            site_adapter.score(site, as_of=now, daily=True, tables=tables)
            batch = site_adapter.score(site, as_of=now, tables=tables)
            for patient in batch.dropna(subset="risk").patient_id.iloc[[20, -1]]:
                assert_patient_matches(batch, scorer.score(get_rows(patient, tables), as_of=now))
        status = scorer.status()
        assert (status.last_run, status.model_version) == (7, 5)
        assert first_fit != status.fit_id == site_adapter.runs(site).fit.iloc[-1]
        edit_site(site, absent=["pulse"])
        with pytest.raises(UsageError, match="no longer matches"):
            scorer.status()


def test_unrecorded_patient_gets_the_risk_of_the_next_run_and_is_new_there(site, scored):
    patient = scored.patient_id
    site_adapter.score(site, as_of=NOW, daily=True, tables={n: t[t.patient_id != patient] for n, t in TABLES.items()})
    with Scorer(site) as scorer:
        scores = scorer.score(get_rows(patient), as_of=NOW)
    daily = site_adapter.score(site, as_of=NOW + HOUR, daily=True, tables=TABLES)
    assert_patient_matches(daily, scores)
    assert daily.new[daily.patient_id == patient].all()
    assert len(site_adapter.runs(site)) == 3


@pytest.mark.parametrize(
    ("table", "corrupt", "code"),
    [
        ("measurements", lambda rows: rows.assign(unit="furlongs"), "unit-unknown"),
        ("measurements", lambda rows: rows.assign(time="yesterday"), "time-unreadable"),
        ("measurements", lambda rows: rows.drop(columns="available_at"), "plan-contradicted"),
        ("measurements", lambda r: r.assign(value=r.value.mask(r.name == "creatinine", 88)), "unit-suspect"),
        ("measurements", lambda rows: rows.replace({"name": {"creatinine": "creatinin"}}), "name-unused"),
        ("measurements", lambda rows: rows.rename(columns={"value": "result"}), "column-missing"),
        ("stays", lambda rows: rows.drop(columns="age"), "column-missing"),
        ("stays", lambda rows: rows.assign(sex="Q"), "value-unmapped"),
    ],
)
def test_invalid_rows_get_the_findings_of_check(site, scored, table, corrupt, code):
    rows = get_rows(scored.patient_id)
    rows[table] = corrupt(rows[table])
    with Scorer(site) as scorer, pytest.raises(site_adapter.ChecksFailed) as failure:
        scorer.score(rows, as_of=NOW)
    assert code in {finding.code for finding in failure.value.findings}
    assert code in {finding.code for finding in site_adapter.check(site, tables=rows).findings}
    assert "site.yaml" not in str(failure.value) and ":`" not in str(failure.value)
    assert served(site).empty


def test_unusual_but_valid_patient_is_scored(site, scored):
    patient = scored.patient_id
    labs, stays = TABLES["measurements"], TABLES["stays"]
    is_patient = labs.patient_id == patient
    labs = labs.assign(
        value=labs.value.mask(is_patient & (labs.name == "creatinine"), 24).mask(is_patient & (labs.name == "pulse"), 0)
    )
    tables = {
        "stays": stays.assign(reason_for_visit=stays.reason_for_visit.mask(stays.patient_id == patient)),
        "measurements": labs[~(is_patient & (labs.name == "hemoglobin"))],
        "codes": TABLES["codes"][TABLES["codes"].patient_id != patient],
    }
    batch = site_adapter.score(site, as_of=NOW, tables=tables)
    rows = get_rows(patient, tables)
    with Scorer(site) as scorer:
        other_test = rows["measurements"][:1].assign(name="methemoglobin")
        rows["measurements"] = pd.concat([rows["measurements"], other_test])
        scores = scorer.score(rows | {"stays": rows["stays"].drop(columns="reason_for_visit"), "codes": []}, as_of=NOW)
    assert_patient_matches(batch, scores)
    assert "value-implausible" in {finding.code for finding in scores.attrs["findings"]}


def test_returning_patient_without_earlier_stays_is_rejected(site):
    daily = site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES)
    rows = get_rows(daily.dropna(subset="risk").patient_id.mode()[0])
    stay = rows["stays"][-1:]
    with Scorer(site) as scorer:
        assert_patient_matches(daily, scorer.score(rows, as_of=NOW))
        assert len(scorer.score(rows | {"stays": stay}, as_of=NOW)) == 1
        recent = rows["codes"][rows["codes"].time >= stay.admitted_at.min()]
        with pytest.raises(site_adapter.ChecksFailed, match="stay-missing"):
            scorer.score(rows | {"stays": stay, "codes": recent}, as_of=NOW)


def test_malformed_request_is_rejected(site, scored):
    rows = get_rows(scored.patient_id)
    with Scorer(site) as scorer:
        for tables, message in (
            (rows | {"stays": TABLES["stays"][-2:]}, "more than one patient"),
            (rows | {"codes": TABLES["codes"]}, "more than one patient"),
            (rows | {"measurement": []}, "Did you mean 'measurements'"),
            (rows | {"codes": "I50"}, "a list with a dict for each row"),
            ("patient.json", "Give a dict of tables"),
            ({"stays": rows["stays"]}, "(?s)`measurements`.*as an empty list.*`codes`.*as an empty list"),
            (rows | {"stays": []}, "no row of `stays`"),
        ):
            with pytest.raises(DataError, match=message):
                scorer.score(tables)
        with pytest.raises(DataError, match="not a time"):
            scorer.score(rows, as_of="soon")


def test_bundle_that_expires_while_open_is_rejected(site, scored, shipped, monkeypatch):
    class FutureDatetime(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(9000, 1, 2, tzinfo=zone)

    with Scorer(site) as scorer:
        renewed = site.parent / "renewed.bundle"
        bundle_builder.export(shipped / "run", shipped / "home.key", renewed, model_version=5, expires=date(9000, 1, 1))
        site_adapter.update(site, renewed)
        assert scorer.status().expires == date(9000, 1, 1)
        assert_patient_matches(scored.batch, scorer.score(get_rows(scored.patient_id), as_of=NOW))
        for module in (patient_scoring, loading):
            monkeypatch.setattr(module, "datetime", FutureDatetime)
        for call in (scorer.status, lambda: scorer.latest("1"), lambda: scorer.score(get_rows(scored.patient_id))):
            with pytest.raises(TrustError, match="expired on 9000-01-01"):
                call()


def test_damaged_index_is_rebuilt_and_missing_history_is_reported(site, scored):
    with Scorer(site) as scorer:
        (site / "neighbours.sqlite").write_bytes(b"not a database" * 100)
        assert_patient_matches(scored.batch, scorer.score(get_rows(scored.patient_id), as_of=NOW))
        next(site.glob("history-*")).unlink()
        with pytest.raises(UsageError, match="no history"):
            scorer.score(get_rows(scored.patient_id), as_of=NOW)


def test_standard_rows_score_like_the_sites_own_files(shipped, tmp_path):
    """Its problems are known only at discharge, its codes are its own, and its results have dates alone."""
    labs = HOSPITAL.measurements
    dated = labs.available_at.mask(labs.name == "lactate", labs.available_at.dt.floor("D"))
    hospital = type(HOSPITAL)(HOSPITAL.stays, labs.assign(available_at=dated), HOSPITAL.codes)
    write_exports(hospital, tmp_path)
    drugs = pd.read_csv(tmp_path / "drugs.csv", sep=";", dtype=str)
    drugs = drugs.assign(Item=drugs.Item.str[:3] + ">" + drugs.Item)
    drugs.to_csv(tmp_path / "drugs.csv", sep=";", index=False)
    early = drugs[::5].set_axis(["MRN", "Problem", "Recorded"], axis=1)
    problems = pd.concat([pd.read_csv(tmp_path / "problems.csv", sep=";", dtype=str), early])
    problems.to_csv(tmp_path / "problems.csv", sep=";", index=False)
    ids = {"patient_id": "MRN"}
    visits = ids | {"stay_id": "Visit", "admitted_at": "Arrived", "discharged_at": "Left", "age": "Age"}
    visits |= {"sex": "Gender", "reason_for_visit": "Complaint"}
    results = ids | {"name": "Test", "value": "Result", "unit": "Units", "time": "Drawn", "available_at": "Resulted"}
    coded = [
        ("problems.csv", {"code": "Problem", "time": "Recorded"}, "problem", {"available": "discharge"}),
        ("drugs.csv", {"code": "Item", "time": "Given"}, "formulary", {"hierarchy": ">"}),
    ]
    names = {"creatinine": "CREA", "hemoglobin": "HB", "lactate": "LACT", "pulse": "HR"}
    write_site(
        tmp_path,
        timezone="Europe/Berlin",
        extract_end="2025-12-31",
        tables={
            "stays": {"file": "visits.csv", "columns": visits},
            "measurements": {"file": "results.csv", "columns": results},
            "codes": [
                {"file": file, "columns": ids | columns, "constants": {"system": system}} | rules
                for file, columns, system, rules in coded
            ],
        },
        measurements=names,
        values={"sex": {"F": "female", "M": "male"}},
        edges=STATIC,
    )
    site_adapter.init(tmp_path, shipped / "model.bundle", shipped / "home.pub")
    site_adapter.fit(tmp_path)
    batch = site_adapter.score(tmp_path)

    def read_standard_columns(file, columns):
        rows = pd.read_csv(tmp_path / file, sep=";", dtype=str)
        return rows[list(columns.values())].set_axis(list(columns), axis=1)

    labs = read_standard_columns("results.csv", results)
    tables = {
        "stays": read_standard_columns("visits.csv", visits),
        "measurements": labs.assign(name=labs.name.replace({"CREA": "creatinine", "LACT": "lactate"})),
        "codes": pd.concat(
            [read_standard_columns(file, ids | columns).assign(system=system) for file, columns, system, _ in coded]
        ),
    }
    for file in tmp_path.glob("*.csv"):
        file.unlink()
    with Scorer(tmp_path) as scorer:
        for patient in sample_patients(batch, 5):
            assert_patient_matches(batch, scorer.score(to_json_tables(get_rows(patient, tables))))


def test_daily_run_and_scorer_give_the_risk_of_an_equation(tmp_path):
    task = {
        "name": "equation",
        "predict_at": "admission + 24h",
        "outcomes": {"deteriorated": {"kind": "column"}},
        "features": {"age": {"kind": "number"}, "pulse": {"kind": "max", "unit": "1/min"}},
        "equations": {
            "deteriorated": {"logit": "-7 + coalesce(age, 60) / 40 + coalesce(pulse, 80) / 30", "tiers": [0.1, 0.2]}
        },
    }
    bundle_builder.train(task, None, tmp_path / "run")
    bundle_builder.keygen(tmp_path / "home", None)
    bundle_builder.export(tmp_path / "run", tmp_path / "home.key", tmp_path / "model.bundle")
    write_hospital(HOSPITAL, site := tmp_path / "site", edges=STATIC)
    site_adapter.init(site, tmp_path / "model.bundle", tmp_path / "home.pub")
    site_adapter.fit(site, tables=export_known_rows(HOSPITAL, NOW - 5 * DAY))
    first = site_adapter.score(site, as_of=NOW, daily=True, tables=TABLES).dropna(subset="risk")

    corrected = first.stay_id.iloc[-1]
    tables = export_last_week(HOSPITAL, NOW + DAY)
    stays = tables["stays"] = tables["stays"].assign(age=lambda rows: rows.age.mask(rows.stay_id == corrected, 101))
    daily = site_adapter.score(site, as_of=NOW + DAY, daily=True, tables=tables)
    pulses = tables["measurements"].query("name == 'pulse'").merge(stays)
    highest = pulses[pulses.time.between(pulses.admitted_at, pulses.admitted_at + DAY)].groupby("stay_id").value.max()
    expected_risks = expit(-7 + stays.set_index("stay_id").age / 40 + highest / 30)
    risks = daily.dropna(subset="risk").set_index("stay_id")
    np.testing.assert_allclose(risks.risk, expected_risks[risks.index], atol=1e-5)
    assert set(risks.index[risks.new]) == set(risks.index) - set(first.stay_id) != set()
    assert risks.change[risks.changed].to_dict() == {corrected: "features"}
    assert set(site_adapter.replay(site, 2, tables=tables).result) == {"same"}
    with Scorer(site) as scorer:
        assert_patient_matches(daily, scorer.score(get_rows(risks.patient_id[corrected], tables), as_of=NOW + DAY))


def test_outcome_events_are_required_and_patient_columns_may_be_on_the_stay(tmp_path):
    task = {
        "name": "events",
        "predict_at": "admission + 24h",
        "outcomes": {"sepsis": {"kind": "event"}},
        "features": {"age": {"kind": "number", "required": False}},
        "equations": {"sepsis": {"logit": "coalesce(age, 60) / 40 - 4", "tiers": [0.1, 0.2]}},
    }
    bundle_builder.train(task, None, tmp_path / "run")
    bundle_builder.keygen(tmp_path / "home", None)
    bundle_builder.export(tmp_path / "run", tmp_path / "home.key", tmp_path / "model.bundle")
    site_adapter.init(
        site := tmp_path / "site", tmp_path / "model.bundle", tmp_path / "home.pub", site={"timezone": "UTC"}
    )
    stays = HOSPITAL.stays.drop_duplicates("patient_id").iloc[:, :5]
    events = stays[::9][["patient_id"]].assign(time=stays.admitted_at + HOUR)
    tables = {"stays": stays.drop(columns="age"), "patients": stays[["patient_id", "age"]], "outcomes.sepsis": events}
    site_adapter.fit(site, tables=tables)
    batch = site_adapter.score(site, tables=tables)
    septic = get_rows(batch.patient_id[batch.status == "not at risk"].iloc[0], tables)
    well = get_rows(batch.dropna(subset="risk").patient_id.iloc[0], {"stays": stays})
    with Scorer(site) as scorer:
        assert_patient_matches(batch, scorer.score(septic))
        assert_patient_matches(batch, scorer.score(well | {"outcomes.sepsis": []}))
        for table in ("outcomes.sepsis", "patients"):
            with pytest.raises(site_adapter.ChecksFailed, match=f"table-missing: {table}"):
                scorer.score({name: rows for name, rows in septic.items() if name != table})


@pytest.mark.simulation
def test_repeated_predictions_in_a_history_larger_than_the_pool(tmp_path):
    task = {
        "name": "repeats",
        "predict_at": {"every": "4h", "from": "admission + 4h", "until": "admission + 5d"},
        "outcomes": {"deteriorated": {"kind": "column"}},
        "features": {
            "age": {"kind": "number"},
            "highest": {"kind": "max", "measurement": "pulse"},
            "admissions": {"kind": "earlier_stays"},
        },
    }
    write_hospital(simulate(200, seed=8), tmp_path / "home", edges=STATIC)
    bundle_builder.keygen(tmp_path / "home", None)
    bundle_builder.train(task, tmp_path / "home/site.yaml", tmp_path / "run")
    bundle_builder.export(tmp_path / "run", tmp_path / "home.key", tmp_path / "model.bundle")
    hospital = simulate(1_300, seed=9, days=60)
    write_hospital(hospital, site := tmp_path / "site", edges=STATIC)
    site_adapter.init(site, tmp_path / "model.bundle", tmp_path / "home.pub")
    now = pd.Timestamp("2023-03-01 12:00")
    tables = export_known_rows(hospital, now)
    site_adapter.fit(site, tables=export_known_rows(hospital, NOW))
    site_adapter.score(site, as_of=now - DAY, daily=True, tables=export_known_rows(hospital, now - DAY))
    with Scorer(site) as scorer:
        daily = site_adapter.score(site, as_of=now, daily=True, tables=tables)
        batch = site_adapter.score(site, as_of=now, tables=tables)
        assert_matches_batch(daily, batch)
        assert batch.risk.count() > 25_000
        for patient in sample_patients(batch, 8):
            assert_patient_matches(batch, scorer.score(get_rows(patient, tables), as_of=now))

        rows = get_rows(patient, tables)
        last = scorer.latest(patient).predicted_at.max().tz_localize(None)
        left = rows["stays"].assign(discharged_at=lambda stays: stays.discharged_at.fillna(last - HOUR))
        scorer.score(rows | {"stays": left}, as_of=now)
        assert (scorer.latest(patient).predicted_at.dt.tz_localize(None) < last).all()

        returned = get_rows(batch.dropna(subset="risk").groupby("patient_id").stay_id.nunique().idxmax(), tables)
        with pytest.raises(site_adapter.ChecksFailed, match="would not be counted"):
            scorer.score(returned | {"stays": returned["stays"][-1:]}, as_of=now)


SERVING_SCRIPT = """
import json, sys
from site_adapter.serving.scorer import Scorer
rows = json.load(sys.stdin)
with Scorer(sys.argv[1]) as scorer:
    for age in range(1800, 10000):
        stays = [stay | {"age": age / 100} for stay in rows["stays"]]
        print(scorer.score(rows | {"stays": stays}).risk.dropna().iloc[-1], flush=True)
"""


@pytest.mark.simulation
def test_killed_process_loses_no_returned_risk(site, scored):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVING_SCRIPT, site], **pipes) as child:
        json.dump(to_json_tables(get_rows(scored.patient_id)), child.stdin)
        child.stdin.close()
        returned = [child.stdout.readline() for _ in range(10)]
        child.kill()
        returned += child.stdout.readlines()
    assert set(map(float, returned)) <= set(served(site).risk)
    with Scorer(site) as scorer:
        assert_patient_matches(scored.batch, scorer.score(get_rows(scored.patient_id), as_of=NOW))

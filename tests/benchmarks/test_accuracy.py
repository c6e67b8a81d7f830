"""The accuracy benchmark's machinery, on small synthetic hospitals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import __main__ as command
from benchmarks.accuracy import allograph, baselines, measurement
from benchmarks.accuracy.studies import STUDIES
from benchmarks.accuracy.study import Hospital, Study, anonymize_codes
from benchmarks.accuracy.tables import tabulate_best_baselines


def simulate_hospital(name, count):
    """Simulate a hospital in which the code `sepsis` nearly determines the outcome, and age is a weak predictor."""
    rng = np.random.default_rng(count)
    ids = [f"{name}{index}" for index in range(count)]
    admitted = pd.date_range("2020-01-01 00:10", periods=count, freq="5h")
    septic = rng.random(count) < 0.3
    age = rng.integers(20, 90, count) + 8.0 * septic
    stays = pd.DataFrame({"stay_id": ids, "patient_id": ids, "admitted_at": admitted, "age": age})
    stays["discharged_at"] = admitted + pd.Timedelta(hours=4)
    stays["outcome"] = (rng.random(count) < np.where(septic, 0.9, 0.05)).astype(int)
    code_columns = [np.where(septic, "sepsis", "sprained ankle"), rng.choice(["cough", "rash", "headache"], count)]
    codes = pd.concat(pd.DataFrame({"stay_id": ids, "system": "problem", "code": column}) for column in code_columns)
    return Hospital(stays, codes.assign(description=codes.code).reset_index(drop=True))


@pytest.fixture
def study():
    site = simulate_hospital("s", 500)
    return Study(
        {"age": {"kind": "number"}}, "3d", ["0h"], simulate_hospital("h", 400), site, anonymize_codes(site.codes)
    )


def test_the_command_prints_each_model_in_each_situation(study, monkeypatch, capsys, caplog, tmp_path):
    caplog.set_level("INFO", "allograph")  # so that the level which the command sets is put back
    monkeypatch.setitem(command.STUDIES, "synthetic", lambda data: study)
    monkeypatch.setitem(command.FILES, "synthetic", [])
    risks = {}
    score_site = allograph.score_site

    def record_risks(study, site, workspace, **options):
        risks[workspace.name] = score_site(study, site, workspace, **options)
        return risks[workspace.name]

    monkeypatch.setattr(allograph, "score_site", record_risks)
    command.main([str(tmp_path), "synthetic"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    aurocs = {(row[0], row[1]): row[2] for row in rows if len(row) == 4}
    for index, situation in enumerate(map(str, measurement.SITUATIONS)):
        expected = roc_auc_score(study.site.stays.outcome[250:], risks[f"site-{index}"])
        assert aurocs[situation, "Allograph"] == f"{expected:.3f}"
        assert expected > 0.85
    for (_, model), auroc in aurocs.items():
        if model in (measurement.FUSION, measurement.AT_THE_SITE, measurement.UPDATED):
            assert float(auroc) > 0.85
    assert float(aurocs["Own codes, no outcomes", measurement.TREES]) < 0.7


@pytest.mark.simulation
def test_no_baseline_reads_a_pending_outcome(study):
    scores = measurement.compute_baseline_scores(study)
    stays = study.site.stays
    pending = stays.discharged_at >= stays.discharged_at[250] - pd.Timedelta(days=3)
    flipped = Hospital(stays.assign(outcome=stays.outcome.mask(pending, 1 - stays.outcome)), study.site.codes)
    for situation, by_model in measurement.compute_baseline_scores(replace(study, site=flipped)).items():
        for model, values in by_model.items():
            assert (values == scores[situation][model]).all()


def test_code_is_matched_only_to_a_similar_description(study):
    codes = pd.DataFrame({"stay_id": "s0", "description": ["Severe sepsis", "Ankle sprain", "Glaucoma"]})
    matched = baselines.match_by_description(replace(study.site, codes=codes), study.home)
    assert list(matched.codes.code) == ["sepsis", "sprained ankle"]


def test_best_baseline_is_chosen_by_mean_and_per_study():
    aurocs = {"Allograph": (0.80, 0.70), "steady": (0.78, 0.69), "uneven": (0.60, 0.75)}
    rows = [
        ("any", study, model, values[index], aurocs["Allograph"][index] - values[index], error)
        for model, values in aurocs.items()
        for index, (study, error) in enumerate([("a", 0.03), ("b", 0.04)])
    ]
    table = tabulate_best_baselines(
        pd.DataFrame(rows, columns=["situation", "study", "model", "auroc", "lead", "error"])
    )
    assert list(table.iloc[0]) == ["any", "0.750", "steady", "0.735", "+0.015 (-0.034 to +0.064)", "-0.050, +0.020"]


def test_missing_data_is_named_before_any_work(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main([str(tmp_path), "sepsis"])
    assert "lacks physionet2019/hours.parquet" in capsys.readouterr().err


@pytest.mark.simulation
def test_the_eicu_study_has_the_published_cohort_and_no_later_code(shared_data):
    study = STUDIES["icu-death"](shared_data)
    stays = pd.concat([study.home.stays, study.site.stays])
    assert (stays.stay_id.nunique(), stays.outcome.sum()) == (1_602, 140)
    codes = study.site.codes.merge(stays)
    assert codes.time.between(codes.admitted_at, codes.discharged_at).all()
    assert codes.stay_id.nunique() > 0.9 * len(study.site.stays)

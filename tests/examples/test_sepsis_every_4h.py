import shutil

import pandas as pd

import site_adapter
from tests.manuals import ROOT, read_code_blocks, run_block


def test_exactly_the_predictions_at_risk_are_scored_and_reported(tmp_path, shared_data):
    hours = pd.read_parquet(shared_data / "physionet2019" / "hours.parquet")
    hours = hours[pd.factorize(hours.stay)[0] % 50 == 0]
    (tmp_path / "data" / "physionet2019").mkdir(parents=True)
    hours.to_parquet(tmp_path / "data" / "physionet2019" / "hours.parquet")
    ignored = shutil.ignore_patterns("run", "*.key", "*.pub", "workspace.json")
    directory = shutil.copytree(ROOT / "examples" / "sepsis", tmp_path / "sepsis", ignore=ignored)
    shutil.rmtree(directory / "every_4h" / "site", ignore_errors=True)
    run_block(read_code_blocks(directory / "every_4h" / "README.md", "sh")[0], directory)

    adults = hours[(hours.hospital == "B") & (hours.Age >= 18)]
    onset = adults[adults.SepsisLabel == 1].groupby("stay").ICULOS.min()
    stays = pd.DataFrame({"end": adults.groupby("stay").ICULOS.max(), "onset": onset}).reset_index()
    nodes = stays.merge(pd.Series(range(4, 73, 4), name="hour"), how="cross")
    nodes = nodes[(nodes.hour < nodes.end) & ~(nodes.onset <= nodes.hour)]
    scores = pd.read_csv(directory / "every_4h" / "scores.csv", dtype={"stay_id": str}).dropna(subset="risk")
    assert scores.stay_id.value_counts().to_dict() == nodes.stay.astype(str).value_counts().to_dict()

    workspace = directory / "every_4h" / "site"
    result = site_adapter.evaluate(workspace)
    assert result.cohort.events[0] == (nodes.onset <= nodes.hour + 12).sum()
    alerts = result.early_warning.set_index(["tier", "metric"]).value["medium"]
    assert 0 < alerts.lead_hours <= 12 and 0 < alerts.events_warned_of <= 1
    assert "Alerts per 100 patient-days" in (directory / "every_4h" / "report.html").read_text()

    node = scores[scores.stay_id.duplicated()].iloc[-1]
    explained = site_adapter.explain(workspace, node.node_id)
    assert round(explained.risk - node.risk, 4) == 0
    assert explained.features.set_index("feature").value.hours_in >= 8

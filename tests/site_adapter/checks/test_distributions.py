"""Tests unit checks for a task without units that was trained on synthetic temperatures in Fahrenheit."""

import numpy as np
import pandas as pd
import pytest

import bundle_builder
import site_adapter
from tests.hospitals import edit_site, run_home_command

TASK = """
name: fever
predict_at: admission + 2h
outcomes: {admitted: {kind: column}}
features: {temperature: {kind: number}, pulse: {kind: number}}
"""
SITE = "{timezone: UTC, extract_end: 2025-01-01, tables: {stays: stays.csv}}"
STAY_COUNT = 400
rng = np.random.default_rng(0)
ADMITTED = pd.date_range("2024-01-15 09:00", periods=STAY_COUNT, freq="7h")
STAYS = pd.DataFrame(
    {"stay_id": range(1, STAY_COUNT + 1), "patient_id": range(1, STAY_COUNT + 1), "admitted_at": ADMITTED}
)
STAYS = STAYS.assign(
    discharged_at=ADMITTED + pd.Timedelta(days=1),
    temperature=rng.normal(98.6, 1, STAY_COUNT).round(1),
    pulse=rng.integers(60, 110, STAY_COUNT),
    admitted=rng.integers(0, 2, STAY_COUNT),
)
CELSIUS = STAYS.assign(temperature=(STAYS.temperature - 32) / 1.8)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Return home's directory, and the warnings of `train`."""
    directory = tmp_path_factory.mktemp("fever")
    (directory / "task.yaml").write_text(TASK)
    (directory / "site.yaml").write_text(SITE)
    STAYS.to_csv(directory / "stays.csv", index=False)
    result = run_home_command("train", directory / "task.yaml", directory / "site.yaml", "--out", directory / "run")
    assert result.exit_code == 0, result.stderr
    bundle_builder.keygen(directory / "home", None)
    bundle_builder.export(directory / "run", directory / "home.key", directory / "model.bundle")
    return directory, " ".join(result.stderr.split())


def collect_errors(home, directory, stays, **site):
    (directory / "site.yaml").write_text(SITE)
    stays.to_csv(directory / "stays.csv", index=False)
    site_adapter.init(directory, home[0] / "model.bundle", home[0] / "home.pub")
    edit_site(directory, **site)
    return {
        finding.code: finding.message
        for finding in site_adapter.check(directory).findings
        if finding.severity == "error"
    }


def test_home_is_warned_only_for_quantities_with_several_units(home):
    assert "no unit for 'temperature'" in home[1] and "no unit for 'pulse'" not in home[1]


@pytest.mark.parametrize("measurements", [{}, {"temperature": {"unit": "Cel"}}])
def test_celsius_is_an_error_that_cannot_be_accepted(home, tmp_path, measurements):
    accept = [{"finding": "unit-suspect", "subject": "temperature", "reason": "We use Celsius"}]
    message = collect_errors(home, tmp_path, CELSIUS, measurements=measurements, accept=accept)["unit-unstated"]
    assert "Home's values look like [degF], and yours look like Cel" in message
    assert "`sql`" in message and "accept" not in message


@pytest.mark.parametrize("measurements", [{}, {"temperature": {"unit": "F"}}])
def test_fahrenheit_passes(home, tmp_path, measurements):
    assert collect_errors(home, tmp_path, STAYS, measurements=measurements) == {}

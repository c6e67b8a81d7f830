"""The Scorer matches batch scores at a synthetic site that reads a warehouse or has dictionaries."""

import shutil

import pandas as pd
import pytest

import site_adapter
from bundle.errors import UsageError
from site_adapter.serving.scorer import Scorer
from tests.site_adapter.sources import warehouses


def assert_scores_match_batch(scorer, directory, batch):
    """Compare the patients with the most stays, whose diagnoses are available only at each stay's discharge."""
    tables = {name: pd.read_parquet(directory / f"{name}.parquet") for name in ("stays", "patients", "measurements")}
    tables["codes"] = pd.concat(pd.read_parquet(directory / f"{name}.parquet") for name in ("diagnoses", "drugs"))
    for patient in batch.patient_id.value_counts().index[:4]:
        scores = scorer.score({name: rows[rows.patient_id == int(patient)] for name, rows in tables.items()})
        expected = batch[batch.patient_id == patient].reset_index(drop=True)
        pd.testing.assert_frame_equal(scores, expected, rtol=0, atol=1e-5)


def test_warehouse_diagnoses_are_available_at_discharge_and_drugs_at_their_time(
    standard_directory, standard_scores, bundle_paths, create_workspace
):
    directory = create_workspace(bundle_paths, source={"format": "meds", "path": "copy"})
    warehouses.write_meds(standard_directory, directory / "copy")
    site_adapter.fit(directory)
    shutil.rmtree(directory / "copy")
    with Scorer(directory) as scorer:
        assert_scores_match_batch(scorer, standard_directory, standard_scores)


@pytest.mark.parametrize("feed", ["diagnoses", "drugs"])
def test_code_feeds_that_the_warehouse_omits_are_omitted_from_requests(
    standard_directory, bundle_paths, create_workspace, feed
):
    directory = create_workspace(bundle_paths, source={"format": "meds", "path": "copy", "codes": [feed]})
    warehouses.write_meds(standard_directory, directory / "copy")
    site_adapter.fit(directory)
    batch = site_adapter.score(directory)
    with Scorer(directory) as scorer:
        assert_scores_match_batch(scorer, standard_directory, batch)


def test_dictionaries_and_code_groups_apply_to_every_request(standard_directory, bundle_paths, create_workspace):
    lookups = {"dictionaries": "tests.csv", "code_groups": {"rxnorm": "classes.csv"}}
    directory = create_workspace(bundle_paths, tables=warehouses.STANDARD_TABLES, **lookups)
    shutil.copytree(standard_directory, directory, dirs_exist_ok=True)
    labs = pd.read_parquet(directory / "measurements.parquet")
    numbers, names = pd.factorize(labs.name)
    labs.assign(name=numbers + 500).to_parquet(directory / "measurements.parquet")
    pd.DataFrame({"code": range(500, 500 + len(names)), "description": names}).to_csv(
        directory / "tests.csv", index=False
    )
    drugs = pd.read_parquet(directory / "drugs.parquet").code.drop_duplicates()
    pd.DataFrame({"code": drugs, "group": "class " + drugs.str[-1]}).to_csv(directory / "classes.csv", index=False)
    site_adapter.fit(directory)
    batch = site_adapter.score(directory)
    with Scorer(directory) as scorer:
        assert_scores_match_batch(scorer, directory, batch)
        assert_scores_match_batch(scorer, standard_directory, batch)
        (directory / "tests.csv").unlink()
        with pytest.raises(UsageError, match="dictionaries or code groups cannot be read"):
            assert_scores_match_batch(scorer, directory, batch)

"""Every input that site.yaml names reaches the snapshot's key, the fit's validity and the check of output paths."""

import pandas as pd
import pytest

import site_adapter
from bundle import UsageError
from site_adapter.storage.destinations import check_not_an_input
from site_adapter.storage.inputs import list_inputs
from tests.hospitals import edit_site, write_site

SETTINGS = {
    "timezone": "UTC",
    "source": {"format": "omop", "path": "omop/"},
    "tables": {
        "stays": {"file": "stays.csv", "row_count": "counts/stays.csv"},
        "measurements": [
            {"file": "labs/*.csv", "row_count": 12},
            {"sql": "select * from 'a.csv' join \"b.csv\" using (id)"},
        ],
        "codes": {"sql": "select 'x.csv'", "database": {"url": "sqlite:///codes.db"}},
        "images": {"folder": "dicom"},
    },
    "dictionaries": ["items.csv"],
    "code_groups": {"drug": "groups.csv"},
    "outcomes": {"sepsis": "sepsis.csv"},
    "events": {"surgery": "surgery.csv"},
}


def test_every_kind_of_input_is_listed_with_its_role():
    assert [(entry.table, entry.role, entry.pattern) for entry in list_inputs(site_adapter.load_site(SETTINGS))] == [
        ("stays", "rows", "stays.csv"),
        ("stays", "row count", "counts/stays.csv"),
        ("measurements", "rows", "labs/*.csv"),
        ("measurements", "external", ""),
        ("measurements", "query", "a.csv"),
        ("measurements", "query", "b.csv"),
        ("codes", "external", ""),
        ("images", "directory", "dicom/**"),
        ("dictionaries", "rows", "items.csv"),
        ("code_groups.drug", "rows", "groups.csv"),
        ("outcomes.sepsis", "rows", "sepsis.csv"),
        ("events.surgery", "rows", "surgery.csv"),
        ("source", "directory", "omop/**"),
    ]


@pytest.mark.parametrize("name", ["counts/stays.csv", "labs/new.csv", "b.csv", "groups.csv", "omop/x/person.csv"])
def test_no_input_can_be_an_output_path(tmp_path, name):
    write_site(tmp_path, **SETTINGS)
    site = site_adapter.load_site(tmp_path / "site.yaml")
    check_not_an_input(tmp_path / "scores.csv", site)
    with pytest.raises(UsageError, match="somewhere else"):
        check_not_an_input(tmp_path / name, site)


@pytest.mark.parametrize("command", [site_adapter.score, site_adapter.evaluate, site_adapter.fit])
def test_changed_row_count_file_invalidates_the_snapshot(workspace, hospital, command):
    codes = {"file": "codes.csv", "row_count": "codes.count"}
    tables = {"stays": "stays.csv", "measurements": "measurements.csv", "codes": codes}
    edit_site(workspace, tables=tables, edges={"embedder": "static"})
    (workspace / "codes.count").write_text(str(len(hospital.codes)))
    site_adapter.fit(workspace)
    (workspace / "codes.count").write_text(str(len(hospital.codes) + 1))
    with pytest.raises(site_adapter.ChecksFailed, match="file-cut"):
        command(workspace)


@pytest.fixture
def lookups(workspace, hospital):
    """Fit the workspace with code groups and a dictionary for its drugs, and return the two tables by file name."""
    drugs = pd.DataFrame({"code": sorted(set(hospital.codes.code[hospital.codes.system == "drug"]))})
    tables = {
        "groups.csv": drugs.assign(group=drugs.index // 3),
        "items.csv": drugs.assign(description="Tablets of " + drugs.code),
    }
    for name, table in tables.items():
        table.to_csv(workspace / name, index=False)
    edit_site(workspace, code_groups={"drug": "groups.csv"}, dictionaries=["items.csv"], edges={"embedder": "static"})
    site_adapter.fit(workspace)
    return tables


@pytest.mark.parametrize(
    ("name", "edit", "key"),
    [
        ("groups.csv", lambda rows: rows.assign(group=rows.group.max() - rows.group), "code_groups"),
        ("groups.csv", lambda rows: rows[1:], "code_groups"),
        ("items.csv", lambda rows: rows.assign(code=rows.code[::-1].to_numpy()), "dictionaries"),
    ],
    ids=["renumbered groups", "ungrouped code", "renumbered dictionary"],
)
def test_lookup_that_changes_in_meaning_invalidates_the_fit(workspace, lookups, name, edit, key):
    with site_adapter.Scorer(workspace) as scorer:
        edit(lookups[name]).to_csv(workspace / name, index=False)
        for command in (scorer.status, lambda: site_adapter.score(workspace), lambda: site_adapter.evaluate(workspace)):
            with pytest.raises(UsageError, match=f"'{key}'.*site-adapter fit"):
                command()
        site_adapter.fit(workspace)
        site_adapter.score(workspace)
        assert scorer.status().last_run == 1


def test_reordered_lookups_and_new_dictionary_entries_keep_the_fit(workspace, lookups):
    expected = site_adapter.score(workspace)
    lookups["groups.csv"][::-1].to_csv(workspace / "groups.csv", index=False)
    entries = pd.concat([lookups["items.csv"][1:], pd.DataFrame({"code": ["new"], "description": ["A new drug"]})])
    entries.assign(description=entries.description.str.upper()).to_csv(workspace / "items.csv", index=False)
    pd.testing.assert_frame_equal(site_adapter.score(workspace), expected)

import pytest

import bundle_builder
from tests.bundle_builder.comparison.wards import SITE, TASK, simulate_ward_tables
from tests.hospitals import write_site


@pytest.fixture(scope="session")
def wards(tmp_path_factory):
    """A directory with the extract in home/, and its run."""
    directory = tmp_path_factory.mktemp("wards")
    (directory / "home").mkdir()
    for name, table in simulate_ward_tables().items():
        table.to_csv(directory / "home" / f"{name}.csv", index=False)
    write_site(directory / "home", **SITE, tables={"stays": "stays.csv", "codes": "codes.csv"})
    bundle_builder.train(TASK, directory / "home" / "site.yaml", directory / "run")
    return directory

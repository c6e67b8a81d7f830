"""Times `site-adapter check` on one synthetic hospital in each format.

python -m benchmarks.readers [--events 10000000] [READER ...]
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import BIN_DIRECTORY, Cost, run_command
from tests.site_adapter.sources import warehouses
from tests.site_adapter.sources.postgres import run_server

READERS = {
    "tables": "the standard layout in Parquet",
    "omop-parquet": "OMOP in Parquet",
    "omop-csv": "OMOP in CSV",
    "omop-postgresql": "OMOP in PostgreSQL",
    "meds": "MEDS in 100 shards",
    "fhir": "FHIR",
}
_FILE_READERS = [reader for reader in READERS if reader != "omop-postgresql"]
_EVENTS = 10_000_000
_EVENTS_PER_STAY = 48.3


def run_in_subprocess(write: Callable[..., None], *arguments: object) -> None:
    """Write data in another process, since a child's peak memory starts from its parent's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(write, arguments)


@contextmanager
def write_source(reader: str, standard: Path, copy: Path) -> Iterator[dict[str, object]]:
    """Write the hospital for a reader, and yield the part of site.yaml that names it."""
    name, _, kind = reader.partition("-")
    if name == "omop":
        run_in_subprocess(warehouses.write_omop, standard, copy, "parquet" if kind == "parquet" else "csv")
    elif name == "meds":
        run_in_subprocess(warehouses.write_meds, standard, copy, 100)
    elif name == "fhir":
        run_in_subprocess(warehouses.write_fhir, standard, copy)
    if kind == "postgresql":
        with run_server() as server:
            server.load(copy, "cdm")
            os.environ["ALLOGRAPH_DATABASE_PASSWORD"] = server.password
            yield {"source": {"format": name, "database": {"url": server.url}, "database_schema": "cdm"}}
    else:
        yield (
            {"tables": warehouses.STANDARD_TABLES}
            if name == "tables"
            else {"source": {"format": name, "path": str(copy)}}
        )
    shutil.rmtree(copy, ignore_errors=True)


def measure_check(reader: str, directory: Path, site: dict[str, object]) -> tuple[str, Cost, None]:
    (directory / "task.yaml").write_text(json.dumps(warehouses.TASK))
    (directory / "site.yaml").write_text(json.dumps({"timezone": warehouses.ZONE} | site))
    cost = run_command(BIN_DIRECTORY / "site-adapter", "check", directory, "--task", directory / "task.yaml", "--json")
    row_counts = json.loads(cost.output)["rows"]
    events = sum(counts["used"] for counts in row_counts if counts["table"] in ("measurements", "codes"))
    return f"`check`, {events:,} events, {READERS[reader]}", cost, None


def measure_costs(readers: Sequence[str] = _FILE_READERS, events: int = _EVENTS) -> Iterator[tuple[str, Cost, None]]:
    """Yield each workload with its cost, and no peer. PostgreSQL needs a server, so it is not a default."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run_in_subprocess(warehouses.write_standard, directory, int(events / _EVENTS_PER_STAY), 1)
        for reader in readers:
            with write_source(reader, directory, directory / "copy") as site:
                yield measure_check(reader, directory, site)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", metavar="READER", help=f"Any of {', '.join(READERS)}.")
    parser.add_argument("--events", type=int, default=_EVENTS)
    options = parser.parse_args()
    if unknown := set(options.readers) - set(READERS):
        parser.error(f"Unknown reader: {', '.join(unknown)}")
    print("| Work | Allograph | Processor seconds |\n| --- | --- | --- |")
    for work, cost, _ in measure_costs(options.readers or _FILE_READERS, options.events):
        print(f"| {work} | {cost} | {cost.cpu_seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""Ships a model from home to a site on public data, and prints its AUROC beside those of baseline models."""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.accuracy.measurement import measure_study
from benchmarks.accuracy.studies import FILES, STUDIES
from benchmarks.accuracy.tables import format_report
from bundle import AllographError


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER", help="laid out as benchmarks/accuracy/README.md says")
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"by default all: {', '.join(STUDIES)}")
    parser.add_argument("--fraction", type=float, default=1.0, help="the share of patients to use, for a quick trial")
    options = parser.parse_args(arguments)
    names = options.studies or list(STUDIES)
    if unknown := [name for name in names if name not in STUDIES]:
        parser.error(f"there is no study '{unknown[0]}'. Choose from: {', '.join(STUDIES)}")
    if not 0 < options.fraction <= 1:
        parser.error("--fraction must be above 0 and at most 1")
    if missing := sorted({file for name in names for file in FILES[name] if not (options.data / file).is_file()}):
        parser.error(f"{options.data} lacks {', '.join(missing)}. benchmarks/accuracy/README.md says where to get them")

    logging.getLogger("allograph").setLevel("ERROR")
    results = {}
    for name in names:
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        start_time = time.process_time()
        # The models are small, so the libraries' own threads would spend more time waiting than working.
        with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
            try:
                results[name] = measure_study(
                    STUDIES[name](options.data).sample_patients(options.fraction), Path(directory)
                )
            except AllographError as error:
                sys.exit(f"failed. {error}")
        print(f"{time.process_time() - start_time:.0f} s of processor", file=sys.stderr)
    print(format_report(results))


if __name__ == "__main__":
    main()

"""Times a task that predicts every four hours, on synthetic wards: python -m benchmarks.bedside [PREDICTIONS ...]"""

import sys
import tempfile
from pathlib import Path

from benchmarks.timing import BIN_DIRECTORY, run_command, run_function

_MAX_PEER_PREDICTIONS = 100_000  # beyond this, the script's join of nodes to results outgrows a small machine


def print_row(work, cost):
    print(f"| {work} | {cost.cpu_seconds:.1f} s | {cost.gigabytes:.2f} GB |", flush=True)


def main(root, sizes):
    print("| Work | Processor time | Memory |\n| --- | --- | --- |")
    run_function("wards.write_ward", root / "home", 10_000)
    run_command(BIN_DIRECTORY / "bundle-builder", "keygen", root / "key", "--no-passphrase")
    run_command(
        BIN_DIRECTORY / "bundle-builder",
        "train",
        root / "home/task.yaml",
        root / "home/site.yaml",
        "--out",
        root / "run",
    )
    run_command(
        BIN_DIRECTORY / "bundle-builder",
        "export",
        root / "run",
        "--key",
        root / "key.key",
        "--out",
        root / "model.bundle",
    )
    for size in sizes:
        run_function("wards.write_ward", site := root / str(size), size)
        run_command(
            BIN_DIRECTORY / "site-adapter", "init", site, "--bundle", root / "model.bundle", "--key", root / "key.pub"
        )
        print_row(f"`fit`, {size:,} predictions", run_command(BIN_DIRECTORY / "site-adapter", "fit", site))
        print_row(
            "`score`", run_command(BIN_DIRECTORY / "site-adapter", "score", site, "--out", root / "scores.parquet")
        )
        if size <= _MAX_PEER_PREDICTIONS:
            print_row("A script with pandas, faiss and PyG", run_function("wards.run_peer_pipeline", site))
            print_row("Its features alone", run_function("wards.run_peer_features", site))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), list(map(int, sys.argv[1:])) or [100_000, 400_000, 2_000_000])

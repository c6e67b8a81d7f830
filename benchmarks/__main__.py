"""Times whole commands and the Python API beside their peers, on synthetic data: python -m benchmarks [PART ...]"""

import argparse
import compileall
import json
import sys
import tempfile
from functools import cache
from importlib.resources import files
from itertools import count
from pathlib import Path

from benchmarks import images, readers
from benchmarks.timing import BIN_DIRECTORY, run_command, run_function, run_median, run_peer

TASK = files("bundle_builder.demo") / "task.yaml"
temporary_directory = tempfile.TemporaryDirectory()
ROOT = Path(temporary_directory.name)
WORKSPACE_IDS = count()
BUNDLE = ROOT / "model.bundle"
KEY = ROOT / "home.pub"


def run_site_command(*arguments, **options):
    return run_command(BIN_DIRECTORY / "site-adapter", *arguments, **options)


def run_home_command(*arguments):
    return run_command(BIN_DIRECTORY / "bundle-builder", *arguments)


def print_row(work, cost, peer=None):
    comparison = f"{peer} | {peer.seconds / cost.seconds:.1f}" if peer else " | "
    print(f"| {work} | {cost} | {comparison} |", flush=True)


@cache
def build_bundle():
    run_function("hospitals.write_hospital", ROOT / "home", 10_000, "parquet")
    run_home_command("keygen", ROOT / "home", "--no-passphrase")
    print_row("`train`, 10,000 stays", run_home_command("train", TASK, ROOT / "home/site.yaml", "--out", ROOT / "run"))
    print_row("`export`", run_home_command("export", ROOT / "run", "--key", ROOT / "home.key", "--out", BUNDLE))


@cache
def get_hospital(stays, suffix="parquet", edge_case=""):
    directory = ROOT / f"{stays}-{suffix}-{edge_case}"
    run_function("hospitals.write_hospital", directory, stays, suffix, edge_case)
    return directory


def create_workspace(*hospital_arguments):
    """Create a new workspace, so that no state remains from an earlier command."""
    build_bundle()
    extract, directory = get_hospital(*hospital_arguments), ROOT / f"workspace-{next(WORKSPACE_IDS)}"
    settings = json.loads((extract / "site.yaml").read_text())
    settings["tables"] = {name: str(extract / file) for name, file in settings["tables"].items()}
    directory.mkdir()
    (directory / "site.yaml").write_text(json.dumps(settings))
    run_site_command("init", directory, "--bundle", BUNDLE, "--key", KEY)
    return directory


def time_fit_and_score(*hospital_arguments):
    directory = create_workspace(*hospital_arguments)
    return run_site_command("fit", directory) + run_site_command("score", directory, "--out", ROOT / "scores.csv")


def benchmark_small():
    print_row("`--help`", run_site_command("--help"))
    run_site_command("fit", directory := create_workspace(100))
    print_row("`score`, 100 stays", run_site_command("score", directory, "--out", ROOT / "scores.csv"))
    print_row("`inspect`", run_site_command("inspect", BUNDLE, "--key", KEY))
    print_row("`init`", run_site_command("init", ROOT / "new", "--bundle", BUNDLE, "--key", KEY))
    for suffix in ("csv", "parquet"):
        cost = run_median(time_fit_and_score, 1_000, suffix)
        peer = run_median(run_peer, "peers.run_pipeline", get_hospital(1_000, suffix))
        print_row(f"`fit` and `score`, 1,000 stays, {suffix}", cost, peer)
    print_row(
        "The same through the API, from DataFrames",
        run_function("api.time_fit_and_score", create_workspace(1_000, "parquet"), get_hospital(1_000, "parquet")),
    )
    cost = run_median(lambda: run_site_command("check", create_workspace(1_000, "csv")))
    print_row(
        "`check`, 50,000 rows, csv", cost, run_median(run_peer, "peers.check_with_pandera", get_hospital(1_000, "csv"))
    )


def benchmark_medium():
    for suffix in ("csv", "parquet"):
        extract = get_hospital(100_000, suffix)
        peer = run_peer("peers.run_pipeline", extract)
        print_row(f"`fit` and `score`, 100,000 stays, {suffix}", time_fit_and_score(100_000, suffix), peer)
        cost = run_median(lambda suffix: run_site_command("check", create_workspace(100_000, suffix)), suffix)
        print_row(
            f"`check`, five million rows, {suffix}", cost, run_median(run_peer, "peers.check_with_pandera", extract)
        )
    print_row(
        "`fit` and `score` through the API, from DataFrames",
        run_function("api.time_fit_and_score", create_workspace(100_000, "parquet"), extract),
    )
    print_row("`check` through the API, parquet", run_function("api.time_check", create_workspace(100_000, "parquet")))


def benchmark_kernels():
    build_bundle()
    cost = run_function("api.time_graph_and_inference", 40_000, BUNDLE, KEY)
    print_row("Graph and inference, 40,000 nodes", cost, run_peer("peers.time_dense_graph", 40_000))
    for k in (32, 64):
        cost = run_function("api.time_search", 100_000, 20_000, k)
        print_row(
            f"Search, 100,000 queries in a pool of 20,000, k {k}",
            cost,
            run_peer("peers.time_faiss_search", 100_000, 20_000, k),
        )
    print_row(
        "The same search against the bare matrix product", cost, run_peer("peers.time_matrix_product", 100_000, 20_000)
    )


def benchmark_review():
    run_site_command("fit", directory := create_workspace(100_000, "parquet"))
    loop = run_function("peers.time_bootstrap_loop", 100_000, 1_000)
    print_row(
        "All metrics, 1,000 draws on 100,000 nodes, against a loop for AUROC",
        run_function("api.time_bootstrap", 100_000, 1_000),
        loop,
    )
    run_site_command("fit", unscored := create_workspace(100_000, "parquet"))
    print_row(
        "`evaluate` after `fit`, 100,000 stays",
        run_site_command("evaluate", unscored, "--out", ROOT / "report.html"),
        loop,
    )
    run_site_command("score", directory, "--out", ROOT / "scores.csv")
    print_row(
        "`explain`, one of 100,000 stays",
        run_site_command("explain", directory, "S0099999", "--out", ROOT / "page.html"),
    )
    print_row("`evaluate` after `score`", run_site_command("evaluate", directory, "--out", ROOT / "report.html"), loop)
    print_row("`share`", run_site_command("share", directory, "--out", ROOT / "a.json"))
    print_row("`monitor`", run_site_command("monitor", directory, exit_codes=(0, 1)))
    print_row("`pool`", run_home_command("pool", ROOT / "a.json", "--out", ROOT / "pooled.html"))
    for name, file in (("fhir", "fhir-outbox"), ("hl7", "outbox")):
        print_row(
            f"`score --format {name}`, 100,000 stays",
            run_site_command("score", directory, "--format", name, "--out", ROOT / file),
        )
    print_row("`table`", run_site_command("table", directory, "--out", ROOT / "table.parquet"))
    print_row("`fit --use-outcomes`", run_site_command("fit", create_workspace(100_000, "parquet"), "--use-outcomes"))


def benchmark_train():
    directory = get_hospital(100_000, "parquet")
    print_row(
        "`train`, 100,000 stays", run_home_command("train", TASK, directory / "site.yaml", "--out", ROOT / "medium")
    )


def benchmark_daily():
    directory, extract = create_workspace(200_000), get_hospital(200_000)
    start, end, _ = run_function("api.print_daily_cutoffs", extract).output.split()
    run_site_command("fit", directory, "--until", start)
    full_run = run_site_command("score", directory, "--daily", "--as-of", start, "--out", ROOT / "scores.csv")
    run_function("api.keep_latest_stays", extract, 2_000)
    incremental_run = run_site_command("score", directory, "--daily", "--as-of", end, "--out", ROOT / "scores.csv")
    print_row("`score --daily`, 500 stays onto 200,000, against the full run", incremental_run, full_run)


def benchmark_edge_cases():
    for edge_case, description in {
        "": "ordinary",
        "vocabulary": "50,000 codes",
        "long patient": "one patient with 100,000 events",
        "identical": "all with the same codes",
    }.items():
        print_row(f"`fit` and `score`, 30,000 stays, {description}", time_fit_and_score(30_000, "parquet", edge_case))


def benchmark_matching():
    cost = run_function("matching.time_matching")
    megabytes, cpu_seconds, seconds = map(float, cost.output.split())
    print_row(
        "Matching 50,000 described codes to 4,000",
        f"{seconds:.1f} s, {cpu_seconds:.1f} s of processor, {megabytes:.0f} MB more",
    )


def benchmark_large():
    for suffix in ("csv", "parquet"):
        print_row(f"`fit` and `score`, 1,000,000 stays, {suffix}", time_fit_and_score(1_000_000, suffix))
    print_row(
        "`train`, 1,000,000 stays",
        run_home_command("train", TASK, get_hospital(1_000_000, "parquet") / "site.yaml", "--out", ROOT / "large"),
    )


def benchmark_bedside():
    print("\n" + run_command(sys.executable, "-m", "benchmarks.bedside").output)


def benchmark_warehouses():
    for row in readers.measure_costs():
        print_row(*row)


def benchmark_images():
    for row in images.measure_costs():
        print_row(*row)


def benchmark_service():
    build_bundle()
    print("\n" + run_command(sys.executable, "-m", "benchmarks.service", BUNDLE, KEY).output)


PARTS = {
    "small": benchmark_small,
    "medium": benchmark_medium,
    "review": benchmark_review,
    "train": benchmark_train,
    "kernels": benchmark_kernels,
    "daily": benchmark_daily,
    "odd": benchmark_edge_cases,
    "matching": benchmark_matching,
    "warehouses": benchmark_warehouses,
    "films": benchmark_images,
    "large": benchmark_large,
    "bedside": benchmark_bedside,
    "service": benchmark_service,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
selected_parts = parser.parse_args().parts or list(PARTS)
if set(selected_parts) - set(PARTS):
    parser.error(f"choose from {', '.join(PARTS)}")
for package in ("bundle", "site_adapter", "bundle_builder"):  # as an installed wheel is, and the peers' libraries are
    compileall.compile_dir(str(files(package)), quiet=1)
print("| Work | Allograph | Peer | Times as fast |\n| --- | --- | --- | --- |")
with temporary_directory:
    for name in selected_parts:
        PARTS[name]()

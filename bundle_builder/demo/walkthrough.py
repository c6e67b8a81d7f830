"""Runs the end-to-end demo through the public API: train and export at home, then fit, score and evaluate at a site."""

from importlib.resources import files
from pathlib import Path

import bundle_builder
import site_adapter
from bundle.errors import UsageError
from bundle.files import write_atomically
from bundle_builder.demo.synthetic import simulate, write_exports
from site_adapter.cli.terminal import print_fit, print_text

_MARKER_FILE = ".allograph-demo"


def run_demo(directory: Path) -> None:
    if directory.exists() and any(directory.iterdir()) and not (directory / _MARKER_FILE).exists():
        raise UsageError(f"{directory} contains other files. Give a new directory.")
    home = directory / "home"
    site = directory / "site"
    bundle = directory / "model.bundle"
    write_atomically(directory / _MARKER_FILE, "")
    for name, path in (("task", directory / "task.yaml"), ("home", home / "site.yaml"), ("site", site / "site.yaml")):
        write_atomically(path, (files("bundle_builder.demo") / f"{name}.yaml").read_bytes())

    print_text(
        "1. Two synthetic hospitals. The site's patients are older and sicker, and it has its own units and codes."
    )
    for name, table in simulate(6_000, seed=1).tables.items():
        table.to_parquet(home / f"{name}.parquet")
    write_exports(simulate(4_000, seed=2, mean_age=69, severity_shift=0.3), site / "exports")

    print_text("\n2. Home trains the model and signs it.")
    if not (directory / "home.key").exists():
        bundle_builder.keygen(directory / "home", passphrase=None)
    bundle_builder.train(directory / "task.yaml", home / "site.yaml", home / "run")
    bundle_builder.export(home / "run", directory / "home.key", bundle)

    print_text("\n3. The site verifies it, checks its own extract, and fits its own embedder without labels.")
    pinned = site_adapter.init(site, bundle, directory / "home.pub")
    print_fit(site_adapter.fit(site))
    site_adapter.score(site, out=directory / "scores.csv")

    print_text("4. The site validates the model against its own outcomes.")
    result = site_adapter.evaluate(site, out=directory / "report.html")
    auroc = result.metrics.iloc[0]
    node_count = result.cohort.nodes[0]
    print_text("\nHow the shipped model did (synthetic data)")
    if held_out := pinned.card.outcomes["deteriorated"].held_out:
        print_text(f"  At home, on its latest period: AUROC {held_out.with_all_signals.auroc:.3f}")
    print_text(f"  At the site, on {node_count:,} stays: AUROC {auroc.value:.3f} ({auroc.low:.3f} to {auroc.high:.3f})")
    print_text(f"\nBundle: {bundle}\nScores: {directory / 'scores.csv'}\nReport: {directory / 'report.html'}")

"""Runs the README's steps from Python, with DataFrames instead of patient files. It writes under python/."""

from pathlib import Path

import pandas as pd
from exports import build_exports

import bundle_builder
import site_adapter


def build_tables(hospital: str) -> dict[str, pd.DataFrame | list[pd.DataFrame]]:
    files = build_exports(hospital)
    return {
        "stays": files["encounters"],
        "measurements": [files["labs"], files["vitals"]],
        "codes": files["orders"],
        "outcomes.sepsis": files["sepsis_registry"],
    }


# Both hospitals' DataFrames have the same layout here, so one mapping serves. A dict would do as well.
mapping = site_adapter.load_site("site/site.yaml")

# The researcher, at hospital A.
model = bundle_builder.train("task.yaml", mapping, "python/run", build_tables("A"))
print(model.card_text)
if not Path("python/home.key").exists():
    bundle_builder.keygen("python/home", passphrase=None)
bundle_builder.export("python/run", "python/home.key", "python/model.bundle")

# The data scientist, at hospital B.
site, extract = "python/site", build_tables("B")
site_adapter.init(site, "python/model.bundle", "python/home.pub", site=mapping)
print(site_adapter.check(site, tables=extract))

# The hospital.
print(site_adapter.fit(site, tables=extract))
scores = site_adapter.score(site, out="python/scores.csv", tables=extract)
print(site_adapter.explain(site, scores.stay_id[scores.risk.idxmax()], tables=extract).features)
print(site_adapter.evaluate(site, out="python/report.html", tables=extract).metrics)

# Back at home.
print(bundle_builder.pool([site_adapter.share(site, name="B", tables=extract)]).estimates)

"""Writes the mapping of two more regions, which differs from the South's in one word."""

from pathlib import Path

south = Path("site/site.yaml").read_text(encoding="utf-8")
for region in ("West", "Northeast"):
    directory = Path(region.lower())
    directory.mkdir(exist_ok=True)
    (directory / "site.yaml").write_text(south.replace("'South'", f"'{region}'"), encoding="utf-8")

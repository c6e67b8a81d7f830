"""Prints the lowest declared version of each direct dependency that a site installs, as pip constraints."""

import re
import tomllib
from pathlib import Path

_SITE_EXTRAS = ("xray", "database", "serve")

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [requirement for extra in _SITE_EXTRAS for requirement in project["optional-dependencies"][extra]]
for requirement in [*project["dependencies"], *extras]:
    bound = re.match(r"([\w-]+)>=([\w.]+)", requirement)
    if bound:
        print(f"{bound[1]}=={bound[2]}")

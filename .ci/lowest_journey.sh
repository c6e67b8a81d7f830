#!/usr/bin/env bash
# Runs the demo, and then a site's commands on what it leaves, with the programs in the folder $1.
set -euo pipefail
PATH="$(cd "$1" && pwd):$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

bundle-builder demo demo
site-adapter --help
site-adapter inspect demo/model.bundle --key demo/home.pub
site-adapter check demo/site
site-adapter score demo/site --out scores.parquet
site-adapter score demo/site --daily --as-of 2024-12-01 --format hl7 --out outbox
site-adapter explain demo/site S0003000 --out explanation.html
site-adapter share demo/site --out summary.json
python -c "import sqlalchemy, site_adapter.images.decoding, site_adapter.serving.routes, site_adapter.serving.server"

#!/usr/bin/env bash
# Installs Allograph in each way that docs/installing.md gives, with the Python $1, and runs the demo outside the clone.
# The dependencies are installed once, by the first way, since they are the same for all.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
"$1" -m venv "$scratch/venv"
PATH="$scratch/venv/bin:$PATH"
cd "$scratch"

run_demo_and_uninstall() {
  python -c "import bundle, sys; assert bundle.__file__.startswith(sys.prefix), bundle.__file__"
  bundle-builder demo "$1" >"$1.log" 2>&1 || { cat "$1.log"; exit 1; }
  python -m site_adapter inspect "$1/model.bundle" --key "$1/home.pub" >/dev/null
  test -s "$1/report.html"
  echo "From $1:$(grep 'At the site' "$1.log")"
  python -m pip uninstall --quiet --yes allograph
}

python -m pip wheel --quiet --wheel-dir wheels "$clone"
# --isolated and the empty file of settings keep this machine's own indexes and folders of wheels out of it.
PIP_CONFIG_FILE=/dev/null python -m pip --isolated install --quiet --no-compile --no-index --find-links wheels allograph
run_demo_and_uninstall folder

python -m pip install --quiet wheels/allograph-*.whl
run_demo_and_uninstall wheel

python -m pip install --quiet "git+file://$clone@$(git -C "$clone" rev-parse HEAD)"
run_demo_and_uninstall git

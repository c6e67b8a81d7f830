PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
LOWEST := .venv-lowest
WINDOWS := build/windows

.PHONY: check-python install demo test simulations lowest windows installs lint benchmarks wheels schemas

PIP := $(BIN)/python -m pip install --quiet --editable

install: .venv/with-dev

check-python:
	@$(PYTHON) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null || { \
		echo "Allograph needs Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or is another version." >&2; \
		echo "Install Python $(PYTHON_VERSION), or give its path: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 2; }

# An environment of another Python version is replaced.
.venv/installed: pyproject.toml .python-version | check-python
	grep -qs '^version = $(PYTHON_VERSION)\.' .venv/pyvenv.cfg || $(PYTHON) -m venv --clear .venv
	$(PIP) .
	touch $@

.venv/with-dev: .venv/installed
	$(PIP) ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/bundle-builder demo demo

# Each of the two processes keeps a core busy, so the libraries' own threads would only wait for each other.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not simulation"

simulations: install
	$(BIN)/pytest --numprocesses 2 -m simulation

# The demo and a site's commands, on the lowest version of each dependency that pyproject.toml allows.
lowest: $(LOWEST)/installed
	.ci/lowest_journey.sh $(LOWEST)/bin

$(LOWEST)/installed: pyproject.toml .python-version .ci/lowest_pins.py | check-python
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest_pins.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --only-binary :all: \
		--constraint $(LOWEST)/pins.txt --editable ".[xray,database,serve]"
	touch $@

# A site's journey with Windows Python, under Wine.
# It runs the clone's code, from Wine's drive Z:, so an edit needs no new set-up.
windows: install $(WINDOWS)/ready
	rm -rf $(WINDOWS)/prepared
	$(BIN)/python .ci/windows/prepare.py $(WINDOWS)/prepared
	PYTHONPATH="Z:$(CURDIR)" $(WINDOWS)/python -m pytest .ci/windows --prepared=$(WINDOWS)/prepared --other-drive=D:/ -rP

$(WINDOWS)/ready: pyproject.toml .ci/windows/set_up.sh .ci/windows/process_prng.c
	rm -rf $(WINDOWS)
	mkdir -p $(dir $(WINDOWS))
	.ci/windows/set_up.sh $(WINDOWS) $(BIN)/python
	touch $@

# The demo outside the clone, installed from a folder of wheels, from one wheel, and from the last commit's git URL.
installs: check-python
	.ci/installs.sh $(PYTHON)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(PIP) ".[dev,benchmarks]"
	$(BIN)/python -m benchmarks $(PARTS)

# Everything that a machine with no network needs. Run it on one with the same system and Python.
wheels: check-python
	$(PYTHON) -m pip wheel --quiet --wheel-dir wheels ".$(if $(EXTRAS),[$(EXTRAS)])"

schemas: install
	$(BIN)/python -m bundle_builder.exporting.json_schemas schemas

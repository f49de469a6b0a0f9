# Any Python from 3.9 on. It finds or installs the one in .python-version.
PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Outside the checkout, because pyenv refuses to run where .python-version names one that it lacks.
CREATE_ENVIRONMENT := cd / && "$(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON))" \
	"$(CURDIR)/scripts/create_environment.py"
# Most tests wait on one process, so files run side by side; idle threads must not spin meanwhile.
PYTEST := OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: repro test test-unit test-install test-presets lint bench bench-gpu stress docs install install-dev

repro: install
	$(VENV)/bin/dvc repro

test: install-dev
	@$(VENV)/bin/python scripts/install_chromium.py
	@$(VENV)/bin/python scripts/install_s3_server.py
	$(PYTEST)

test-unit: install-dev
	$(PYTEST) -m "not (slow or presets or install or stress)"

test-install: install-dev
	$(VENV)/bin/pytest -m install

test-presets: install-dev
	$(VENV)/bin/pytest -m presets

lint: install-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: install-dev
	test -d $(VENV)/pysaliency || $(VENV)/bin/python -m pip install --quiet \
		--target $(VENV)/pysaliency --requirement benchmarks/requirements.txt
	$(VENV)/bin/python -m benchmarks docs/benchmarks.md

# Installs nothing, so that it runs with a GPU image's own Python.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu "$(SHARDS)"

stress: install-dev
	$(VENV)/bin/pytest -m stress --timeout 0

docs: install
	$(VENV)/bin/python -m avgaze.reports.catalog.dataset_pages docs/datasets

install:
	@$(CREATE_ENVIRONMENT)
	@$(VENV)/bin/python scripts/install_ffmpeg.py

install-dev:
	@$(CREATE_ENVIRONMENT) dev
	@$(VENV)/bin/python scripts/install_ffmpeg.py

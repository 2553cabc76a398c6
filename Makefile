PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements-dev.txt --editable

.PHONY: demo test integration check pin

demo: .venv/.demo
	@$(BIN)/warmloop demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

# Needs npm, Postgres, PgBouncer and Chromium. See docs/contributing.md.
integration: .venv/.semantic
	$(BIN)/pytest -m integration

check: .venv/.semantic
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Resolves the newest versions in a scratch environment, and pins them.
pin:
	$(PYTHON) -m venv --clear build/pin
	build/pin/bin/pip install --quiet --editable '.[dev,semantic]'
	build/pin/bin/pip freeze --exclude-editable > requirements-dev.txt

.venv/.demo: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[report]'
	touch $@

.venv/.dev: .venv/.demo
	$(INSTALL) '.[dev]'
	touch $@

.venv/.semantic: .venv/.dev
	$(INSTALL) '.[semantic]'
	touch $@

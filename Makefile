PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test integration check pin

demo: $(READY)
	@$(BIN)/warmloop demo

test: $(READY)
	$(BIN)/pytest

# Needs node and npm, Postgres and Chromium. See docs/contributing.md.
integration: $(READY)
	$(BIN)/pytest -m integration

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Resolves the newest versions in a scratch environment, and pins them.
pin:
	$(PYTHON) -m venv --clear build/pin
	build/pin/bin/pip install --quiet --upgrade pip
	build/pin/bin/pip install --quiet --group dev --editable '.[all]'
	build/pin/bin/pip freeze --exclude-editable > requirements-dev.txt

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt --editable .
	touch $@

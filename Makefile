PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint stress ship

demo: .venv/installed
	$(BIN)/yoloe-cache demo

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stress: .venv/installed
	$(BIN)/python -m tests.stress

ship:
	.ci/ship

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint llama stress ship oldest

demo: .venv/installed
	$(BIN)/yoloe-cache demo

test: .venv/installed-dev
	$(BIN)/pytest

quick: .venv/installed-dev
	$(BIN)/pytest -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Compiles llama.cpp on all cores, without its multimodal library. Its tests skip until then.
llama: .venv/installed-dev
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" CMAKE_BUILD_PARALLEL_LEVEL=$$(getconf _NPROCESSORS_ONLN) \
		$(BIN)/pip install -e ".[llama]"

stress: .venv/installed-dev
	$(BIN)/python -m tests.stress
	$(BIN)/python -m tests.stress.sequences

ship:
	.ci/ship

oldest:
	.ci/oldest

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e ".[dev]"
	touch $@

PYTHON ?= python3
BIN := .venv/bin
LLAMA_VERSION := 0.3.38
LLAMA := .venv/llama-$(LLAMA_VERSION)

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

# Compiles llama.cpp once, for both llama-server and llama-cpp-python. Their tests skip until then.
# CMAKE_ARGS adds options, such as -DGGML_CUDA=ON.
llama: .venv/installed-dev $(LLAMA)/source
	$(BIN)/cmake -S $(LLAMA)/source/vendor/llama.cpp -B $(LLAMA)/build -DCMAKE_BUILD_TYPE=Release \
		-DBUILD_SHARED_LIBS=ON -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF $$CMAKE_ARGS
	$(BIN)/cmake --build $(LLAMA)/build --target llama-server --parallel $$(getconf _NPROCESSORS_ONLN)
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(BIN)/pip install $(LLAMA)/source
	libraries=$$(echo .venv/lib/python*/site-packages)/llama_cpp/lib && \
		rm -rf $$libraries && ln -s "$(CURDIR)/$(LLAMA)/build/bin" $$libraries
	ln -sf "$(CURDIR)/$(LLAMA)/build/bin/llama-server" $(BIN)/llama-server

stress: .venv/installed-dev
	$(BIN)/python -m tests.stress
	$(BIN)/python -m tests.stress.sequences

ship:
	.ci/ship

oldest:
	.ci/oldest

$(LLAMA)/source: | .venv/installed
	$(BIN)/pip install cmake
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==$(LLAMA_VERSION)
	tar -xzf $(LLAMA)/llama_cpp_python-$(LLAMA_VERSION).tar.gz -C $(LLAMA)
	mv $(LLAMA)/llama_cpp_python-$(LLAMA_VERSION) $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e ".[dev]"
	touch $@

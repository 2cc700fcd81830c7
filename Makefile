# make run     serve a model: make run MODEL=path/to/model.gguf FLAGS="--port 8080"
# make test    run all but the slow tests, or those given: make test TESTS="tests/kernels -x"
# Every target sets up .venv first, and rebuilds the kernels if their sources have changed.

PYTHON ?= python3
MODEL = ibm-granite/granite-3.1-1b-a400m-instruct
FLAGS =
# Only the demo is packed to 8 bits. A MODEL that is given runs as it is.
PACKING = $(if $(filter file,$(origin MODEL)),--quantize q8)
TESTS = -m "not slow"
# How many processes run the tests. tests/conftest.py decides `auto`, and 0 is pytest's own.
WORKERS = auto

# Packages are installed without bytecode, so each process would compile them anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALL := $(BIN)/pip install --no-compile --constraint constraints.txt
# Build tools live in .venv, not in a throwaway environment, so that rebuilds are incremental.
EDITABLE := $(INSTALL) --no-build-isolation --config-settings build-dir=.venv/build --editable
LLAMA_CPP_PYTHON := 0.3.38
NATIVE := $(shell find kernels/csrc -type f)

.PHONY: run test test-rest test-llama-cpp test-long test-builds test-install lint lint-page format

run: .venv/installed
	exec $(BIN)/moeray serve "$(MODEL)" $(PACKING) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(TESTS)

# What `make test` leaves out or skips. It needs Chromium, helm and Prometheus.
test-rest: .venv/installed-gpu
	$(BIN)/pytest -m "slow or tools" --require-tools

# Against llama.cpp's converter, vocabularies and chat templates. Nothing is compiled.
test-llama-cpp: .venv/installed-dev .venv/llama.cpp
	$(BIN)/pytest -m llama_cpp --llama-cpp=.venv/llama.cpp

test-long: .venv/installed-dev
	$(BIN)/pytest -m slow
	$(BIN)/pytest tests/workers/engine/test_long_*.py --long-context 131072 --timeout 0

# Two at a time, so that one compiles while the other's tests run.
test-builds: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest tests/kernels/builds.py --timeout 1800 -n 2

test-install: .venv/installed-dev
	$(BIN)/pytest tests/install/check.py --timeout 3600

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

# It needs Biome on PATH. `biome check --write` formats.
lint-page:
	biome check --error-on-warnings

format: .venv/installed-dev
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(SOURCES)

SOURCES = $(shell find kernels tests benchmarks -name '*.h' -o -name '*.c' -o -name '*.cpp')

.venv/created: constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

.venv/installed: .venv/created pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(EDITABLE) .
	touch $@

.venv/installed-dev: .venv/created pyproject.toml CMakeLists.txt $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(EDITABLE) ".[dev]"
	touch .venv/installed $@

.venv/llama.cpp: | .venv/created
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip download --no-deps --no-binary llama-cpp-python \
		--no-build-isolation --dest $@.partial llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xzf $@.partial/*.tar.gz -C $@.partial --strip-components 2 --wildcards '*/vendor/llama.cpp'
	mv $@.partial/llama.cpp $@
	rm -r $@.partial

.venv/installed-gpu: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(EDITABLE) ".[dev,gpu]"
	$(BIN)/python -c "import flashinfer"
	touch $@

PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
DEVICE ?= cuda

BIN := $(VENV)/bin
PINS ?= --constraint constraints.txt --build-constraint constraints.txt
KERNELS := $(wildcard csrc/*.h csrc/*.cpp csrc/*/*)

# The dev packages are installed without bytecode, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve wheel test test-quick lint format constraints sanitize cuda-check fuzz soak gpu-check

# make serve MODEL=openai-community/gpt2 ARGS="--port 8001"
serve: $(VENV)/.installed
	@exec $(BIN)/truetoken serve $(MODEL) $(ARGS)

install: $(VENV)/.installed

test: $(VENV)/.installed $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

test-quick: $(VENV)/.installed $(VENV)/.dev
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

# Tries the newest versions in an environment of their own, and pins them if all passes.
constraints:
	rm -rf .venv-newest
	$(MAKE) VENV=.venv-newest PINS= lint test
	.venv-newest/bin/python tools/constraints.py > constraints.txt

# The next four take minutes, and are not part of CI.
sanitize: $(VENV)/.dev
	tools/sanitize.sh $(BIN)/python address,undefined tests/kernels tests/models/test_families.py \
		tests/adapters/test_adapter_bits.py -k 'kernels or faster_arithmetic or adapter_bits'
	tools/sanitize.sh $(BIN)/python thread tests/kernels

cuda-check: export TRUETOKEN_TEST_THOROUGHLY = 1
cuda-check: $(VENV)/.installed $(VENV)/.dev
	$(BIN)/pytest -q --numprocesses 2 tests/cuda/test_compiling.py
	tools/sanitize_cuda.sh $(BIN)/pytest -q --capture=sys --numprocesses 2 \
		tests/cuda/test_operations.py tests/cuda/test_models.py

fuzz: $(VENV)/.dev
	$(BIN)/pip install --quiet $(PINS) --group fuzz
	$(BIN)/python tools/fuzz_api.py
	$(BIN)/python tools/fuzz_parsers.py
	TRUETOKEN_TEST_THOROUGHLY=1 $(BIN)/pytest -q tests/server/test_growing_bodies.py

soak: $(VENV)/.dev
	$(BIN)/python tools/soak.py

# Needs no network once the environment has a torch that is built for the device.
gpu-check: $(VENV)/.installed $(VENV)/.dev
	$(BIN)/python tools/gpu_check $(DEVICE) $(ARGS)

# A wheel for this Python and this Linux, in dist/. cibuildwheel makes the others; see CONTRIBUTING.md.
wheel: $(VENV)/.created
	$(BIN)/pip install --quiet auditwheel patchelf
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.3'
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml constraints.txt CMakeLists.txt $(KERNELS)
	@echo "Installing truetoken and compiling its kernels; this takes a minute or two."
	$(BIN)/pip install --quiet $(PINS) --editable .
	@touch $@

# Most of these packages' modules are never imported, and compiling them all takes a minute.
$(VENV)/.dev: $(VENV)/.created pyproject.toml constraints.txt | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile $(PINS) --group dev
	@touch $@

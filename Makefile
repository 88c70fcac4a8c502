MODEL ?= HuggingFaceTB/SmolLM3-3B
VERSION := $(file < .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode
BUILD ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),gpu,cpu)
CPU_TORCH := $(shell grep ^torch== cpu-overrides.txt)

.PHONY: setup serve test test-quick test-slow test-gpu test-newest lint

setup: .venv/ready

$(BIN)/python$(VERSION):
	$(PYTHON) -m venv --clear .venv

.venv/ready: .python-version pyproject.toml cpu-overrides.txt | $(BIN)/python$(VERSION)
	$(BIN)/pip install -q --upgrade uv
ifeq ($(BUILD),cpu)
# If PyTorch's index is unreachable, the next step installs the larger build from PyPI.
	$(INSTALL) $(CPU_TORCH) --torch-backend cpu 2>/dev/null || echo "Taking torch from PyPI."
	$(INSTALL) -e '.[cpu,analysis,dev]' --overrides cpu-overrides.txt
else
	$(INSTALL) -e '.[gpu,analysis,dev]'
endif
	touch $@

serve: setup
	$(BIN)/suffice serve $(MODEL) $(FLAGS)

test: setup
	$(BIN)/pytest -m 'not slow'

test-quick: setup
	$(BIN)/pytest -m 'not real and not slow'

test-slow: setup
	$(BIN)/pytest -m slow

# Runs small random models on one GPU and downloads nothing.
test-gpu: setup
	$(BIN)/pytest @tests/gpu_suite.txt

# vLLM 0.36's Python sources, to shadow the installed vLLM in the tests that use a fake engine core.
.venv/newest/ready: .venv/ready
	$(INSTALL) --no-deps --target .venv/newest vllm==0.36.0 'meteorjson<4'
	touch $@

test-newest: .venv/newest/ready
	PYTHONPATH=.venv/newest VLLM_TARGET_DEVICE=cpu $(BIN)/pytest -m 'not slow' tests/integration/server tests/integration/test_processors.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

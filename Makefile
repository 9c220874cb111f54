PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed
EXTRAS := .venv-extras

.PHONY: benchmark benchmark-patching install demo gpu-check test test-slow test-gpu test-extras lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/lab demo --out runs/demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/extras --ignore tests/gpu -m "not slow"

# These need a real model, simulate a statistic, or run whole studies.
test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/extras --ignore tests/gpu -m slow

# These run on pretend GPUs, and need no real one.
test-gpu: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal tests/gpu

gpu-check: $(READY)
	$(BIN)/python -m tests.gpu.check $(ARGS)

# transformer-lens, which sae-lens also installs, needs an older transformers. So the extras get their own environment.
$(EXTRAS)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(EXTRAS)
	grep -v '^transformers==' constraints.txt > $(EXTRAS)/constraints.txt
	$(EXTRAS)/bin/pip install --quiet -c $(EXTRAS)/constraints.txt torch==2.13.0
	$(EXTRAS)/bin/pip install --quiet -c $(EXTRAS)/constraints.txt -e ".[benchmark,inspect,interop,judge,ray,sae]" pytest
	touch $@

benchmark: $(EXTRAS)/installed
	$(EXTRAS)/bin/python -m experiments.benchmark $(ARGS)

benchmark-patching: $(EXTRAS)/installed
	$(EXTRAS)/bin/python -m experiments.benchmark.patching $(ARGS)

test-extras: $(EXTRAS)/installed
	$(EXTRAS)/bin/python -c 'import anthropic, inspect_ai, nnsight, ray, sae_lens, transformer_lens'  # Or tests would skip.
	OMP_NUM_THREADS=1 $(EXTRAS)/bin/pytest -q tests/extras tests/experiments tests/judges/test_claude.py \
		tests/forecasting/test_inspect.py
	OMP_NUM_THREADS=1 $(EXTRAS)/bin/pytest -q tests/docs/test_examples.py -k 'clusters or sae or interop'

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
HUB_TESTS := tests/formats/test_hub_models.py
DEMO := runs/demo

.PHONY: setup demo test test-slow test-tpu lint bench

setup: .venv/.dev

.venv/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# libtpu is the TPU compiler, which `make test-tpu` and `jaxmodel plan` run on the CPU.
.venv/.tpu: .venv/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[tpu]"
	touch $@

# Only the peers' scans are used, so their own pins must not move ours.
.venv/.peers: .venv/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps mamba2-jax mambapy einops
	touch $@

demo: export JAX_PLATFORMS := cpu
demo: setup
	$(BIN)/python examples/demo_text.py $(DEMO)/text
	$(BIN)/jaxmodel train --preset tiny --data $(DEMO)/text/train --out $(DEMO)/run --mesh tp=2,ep=2
	$(BIN)/jaxmodel convert $(DEMO)/run $(DEMO)/model --overwrite
	$(BIN)/python examples/demo_score.py $(DEMO)/model $(DEMO)/text
	$(BIN)/torch-bridge generate $(DEMO)/model --prompt "The return value " \
		--max-new-tokens 200 --temperature 0.6
	$(BIN)/jaxmodel-parity $(DEMO)/model

test: setup
	$(PYTEST)

# The published models take about 14 GB, so nothing runs beside them. They and the gated norm get
# the code that users get, in place of the tests' quickly compiled code.
test-slow: setup
	$(PYTEST) -m slow --ignore $(HUB_TESTS)
	XLA_FLAGS= $(BIN)/pytest -m "" $(HUB_TESTS) tests/ssm/test_gated_norm.py

test-tpu: .venv/.tpu
	$(PYTEST) -m tpu_compiler

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks $(TOPICS)

PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile --durations 15
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-all lint bench soak horovod

demo: .venv/installed  ## Train a small model on two local ranks, and show the plan.
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 examples/train.py

test: horovod  ## Tests that need something which could not be installed are skipped, except in CI.
	$(PYTEST) -m "not again"

test-all: horovod  ## Also repeats cases under the other launchers and numbers of ranks.
	$(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	bash .ci/typecheck

bench: horovod
	$(BIN)/python -m experiments.bench

soak: .venv/installed
	$(BIN)/python -m experiments.soak

horovod: .venv/dev
	bash .ci/install-peers

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

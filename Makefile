PYTHON ?= python3
TORCH ?= torch
VENVS ?= .venvs
BIN := .venv/bin
WORKERS ?= 2
PYTEST_OPTIONS := -q --numprocesses $(WORKERS) --dist loadfile --durations 15
PYTEST := $(BIN)/pytest $(PYTEST_OPTIONS)
CONTRACT := frontends/test_contract frontends/test_options frontends/test_ddp startup/test_run \
	engine/test_training engine/test_tuning updates/test_split_updates reducer/test_rows \
	lanes/test_subsets compat/test_torch_private compat/test_versions
OUTSIDE := tests/test_wheel.py tests/integrations tests/commands/test_layout_command.py
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-all test-outside test-versions lint bench soak horovod

demo: .venv/installed  ## Train a small model on two local ranks, and show the plan.
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 examples/train.py

test: horovod  ## Tests that need something which could not be installed are skipped, except in CI.
	$(PYTEST) -m "not slow"

test-all: test  ## Then the long jobs, and the repeats under other launchers and modes.
	$(PYTEST) -m slow

test-outside: horovod  ## Of the long jobs, the wheel and the real frameworks and models.
	$(PYTEST) -m slow $(OUTSIDE)

test-versions: test-torch-2.4 test-torch-2.11 test-torch-2.13

test-torch-2.4: TESTS ?= $(CONTRACT:%=tests/%.py) tests/program

# Installs on every run, which takes seconds once it is done, so that checkouts can share VENVS.
test-torch-%:  ## `make test` on one release of torch, in an environment of its own.
	test -x $(VENVS)/$*/bin/pip || $(PYTHON) -m venv $(VENVS)/$*
	$(VENVS)/$*/bin/pip install --quiet "torch==$*.*" -e ".[dev]"
	bash .ci/install-peers $(VENVS)/$*
	PATH="$(abspath $(VENVS))/$*/bin:$$PATH" pytest $(PYTEST_OPTIONS) -m "not slow" $(TESTS)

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

.venv/installed: pyproject.toml setup.py ascwfbp/wire/kernels.c
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@

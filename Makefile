PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0 "triton==3.9.0; sys_platform == 'linux'"
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: test sweep versions gpu package demo lint docs

test: $(INSTALLED)
	$(BIN)/python -m pytest -q

# All of torch's operator samples, and thousands of random chains of views and writes.
sweep: $(INSTALLED)
	$(BIN)/python -m tests.ops.sweep
	$(BIN)/python -m pytest -q -m sweep

# The tests on the oldest and the newest torch, each in an environment of its own.
# The interpreter of torch 2.11's Triton needs an older NumPy.
versions:
	$(MAKE) test VENV=.venv-2.11 TORCH='torch==2.11.0 "numpy<2.4"'
	$(MAKE) test VENV=.venv-2.14 TORCH=torch==2.14.1

# On a machine with GPUs, in the environment that it has: the first tier of the tests, and the report.
gpu:
	$(PYTHON) -m pytest -q --device cuda --first-tier
	$(PYTHON) -m shardtensor report --device cuda

# Install a wheel, and the last commit by its git URL, outside the checkout; and fold with each.
package: $(INSTALLED)
	$(BIN)/python -m pytest -q -m package

demo: $(INSTALLED)
	$(BIN)/python tutorials/fold_demo.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(INSTALLED)
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

# NATTEN's build needs torch, and takes very long if it finds a GPU to compile for.
$(INSTALLED): pyproject.toml constraints.txt tests/requirements-no-deps.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt $(TORCH) -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps --ignore-requires-python -r tests/requirements-no-deps.txt
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pip install -q --no-deps --no-build-isolation natten==0.21.7
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUDIES := mnist1d transformer fewer_steps large_batch pinn rectification precision finetune
# Workers share a GPU, if there is one, so none may reserve its memory.
PYTEST := XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-all lint format plan bench studies docs notebooks

demo: $(VENV)/.demo
	$(BIN)/python -m optax_extras $(ARGS)
	$(BIN)/python -m optax_extras --task digits $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --exit-zero .
	$(BIN)/ruff format .

# In an environment of its own: with CUDA's plugin installed, JAX complains wherever it finds no GPU.
plan:
	$(MAKE) VENV="$(VENV)-plan" "$(VENV)-plan/.plan"
	JAX_PLATFORMS=cpu $(VENV)-plan/bin/python -m benchmarks.plan $(ARGS)

bench: $(VENV)/.demo
	$(BIN)/python -m benchmarks.speed $(ARGS)

studies: $(VENV)/.demo $(VENV)/.finetune
	set -e; for study in $(STUDIES); do $(BIN)/python -m benchmarks.$$study; done

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --timeout 300 $(ARGS) notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

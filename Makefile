PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUDIES := mnist1d transformer large_batch pinn rectification precision

.PHONY: demo test lint bench studies docs notebooks

demo: $(VENV)/.demo
	$(BIN)/python -m optax_extras $(ARGS)
	$(BIN)/python -m optax_extras --task digits $(ARGS)

# Workers share a GPU, if there is one, so none may reserve its memory.
test: $(VENV)/.dev
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.demo
	$(BIN)/python -m benchmarks.speed $(ARGS)

studies: $(VENV)/.demo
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

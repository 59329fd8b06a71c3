PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUDIES := mnist1d transformer fewer_steps large_batch pinn rectification precision finetune
# Workers share the cores, and a GPU if there is one, so none may spin on the former or reserve the latter.
PYTEST := OPENBLAS_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false \
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all faults lint format plan bench studies docs notebooks

demo: $(VENV)/.demo
	$(BIN)/python -m optax_extras $(ARGS)
	$(BIN)/python -m optax_extras --task digits $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

faults: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m support.faults $(ARGS)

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

# One stamp for each extra that has been installed. Compiling every module would double the time.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile
# The marks of the tests that `make test` runs.
SELECTED := not slow
STUDIES := mnist1d widths muon_options large_batch pinn rectification precision finetune
# These need no Flax: the recorded runs, each wrapper, and what uses JAX's internals.
CORE_TESTS := $(addprefix tests/, test_architecture.py test_conformance.py::test_import_loads_no_extra_and_starts_no_device \
	_algorithms/test_trajectories.py::test_float32_replay test_contract.py::test_a_wrapper_does_what_its_model_does \
	test_contract.py::test_shard_map _algorithms/test_sparse.py::test_guards_skip_bad_rows \
	_curvature/test_curvature_on_devices.py \
	_algorithms/test_matrix_methods_on_devices.py::test_under_jit_everything_stays_where_it_was \
	_xla/test_lowering.py::test_a_matrix_step_lowers_inside_a_users_shard_map)
# Workers share the cores, and a GPU if there is one, so none may spin on the former or reserve the latter.
pytest_in = OPENBLAS_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false \
	$(1)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all test-core faults lint format plan report bench studies docs notebooks

demo: $(VENV)/.demo
	$(BIN)/python -m optax_extras $(ARGS)
	$(BIN)/python -m optax_extras --task digits $(ARGS)

test: $(VENV)/.dev
	$(call pytest_in,$(VENV)) -m "$(SELECTED)" $(ARGS)

test-all: $(VENV)/.dev
	$(call pytest_in,$(VENV)) $(ARGS)

# In an environment of its own, like that of a plain install: Flax would hold JAX back.
test-core:
	$(MAKE) VENV="$(VENV)-core" "$(VENV)-core/.test"
	$(VENV)-core/bin/python -c 'import importlib.util as i, jax; print(jax.__version__); assert not i.find_spec("flax")'
	$(call pytest_in,$(VENV)-core) $(CORE_TESTS) $(ARGS)
	$(call pytest_in,$(VENV)-core) tests/_xla/test_memory.py $(ARGS) --one-in 1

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

# Installs nothing, so that it works without a network. `$(PYTHON)` needs optax, and JAX for your device.
report:
	$(PYTHON) -m benchmarks.report $(ARGS)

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

# One stamp for each extra that has been installed. Compiling every module would double the time, so
# Python compiles those that are imported. Unless it may save them, every new process does that again.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

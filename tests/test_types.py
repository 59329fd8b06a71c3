"""The public types, and what a type checker makes of our signatures."""

import inspect
import re

import pytest

import optax_extras as ox
import optax_extras.flax
from support import (
    random_tree,
    run_python,
)
from support.catalogue import CATALOGUE, build

PARAMS = random_tree(0)
PUBLIC = {name: getattr(module, name) for module in (ox, ox.flax) for name in module.__all__}
del PUBLIC["weights_only"]  # It is an instance.


@pytest.mark.parametrize("name", PUBLIC)
def test_the_source_of_a_public_name_can_be_shown(name):
    assert re.search(rf"^(def|class) {name}\b", inspect.getsource(PUBLIC[name]), re.MULTILINE)


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_state_type_is_exported(name):
    def kinds(node):
        return {type(node)}.union(*map(kinds, node)) if isinstance(node, tuple) else set()

    ours = {kind for kind in kinds(build(name).init(PARAMS)) if kind.__module__.startswith("optax_extras")}
    assert ours <= {getattr(ox, exported) for exported in ox.__all__}


def test_the_types_of_rules_and_schedules():
    assert isinstance(ox.weights_only, ox.WeightsOnly) and isinstance(ox.by_path({}), ox.ByPath)
    assert issubclass(ox.WeightsOnly, ox.LeafRule) and issubclass(ox.ByPath, ox.LeafRule)
    assert isinstance(ox.schedule("constant", value=1), ox.NamedSchedule)


@pytest.mark.slow
def test_a_type_checker_takes_numpy_scalars(tmp_path):
    program = (
        "import numpy as np, optax_extras as ox\n"
        "ox.accumulate(ox.adamw(np.float32(0.1), b1=np.float64(0.9), eps=np.int32(1)), np.int64(2))\n"
        "ox.adamw('fast')  # type: ignore[arg-type]\n"
    )
    (tmp_path / "program.py").write_text(program)
    run_python("-m", "mypy", tmp_path / "program.py")

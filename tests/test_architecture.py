"""What the design page says of the packages and of the states' declarations."""

import ast
import collections
import pickle
import re

import pytest

import optax_extras as ox
from optax_extras._base.pickling import PublicName
from optax_extras._state import TRAITS, state_type
from support import ROOT, run_python

pytestmark = pytest.mark.by_version

MODULES = sorted((ROOT / "optax_extras").glob("_*/**/*.py"))


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    plain = [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    return plain + [
        f"{n.module}.{name.name}" for n in nodes if isinstance(n, ast.ImportFrom) for name in n.names
    ]


def package_of(path):
    return path.relative_to(ROOT).parts[1]


def test_imports_point_up_the_table_of_packages():
    rows = re.findall(r"^\| (`_.*?) \|", (ROOT / "docs/design.md").read_text("utf-8"), re.MULTILINE)
    order = [name for row in rows for name in re.findall(r"`(_\w+)/`", row)]
    assert set(order) == set(map(package_of, MODULES))
    for path in MODULES:
        used = {name.split(".")[1] for name in imports(path) if name.startswith("optax_extras._")}
        assert used <= set(order[: order.index(package_of(path)) + 1]), path


def test_only_one_package_uses_the_internals_of_jax():
    internal = re.compile(r"jax\.(extend|interpreters|experimental|core|_)|jaxlib")
    assert {package_of(path) for path in MODULES if any(map(internal.match, imports(path)))} == {"_xla"}


WITHOUT_INTERNALS = """
import sys, jax, optax
internal = "jax.extend", "jax.interpreters"
sys.modules |= dict.fromkeys([*internal, *(name for name in sys.modules if name.startswith(internal))])
del jax.interpreters.partial_eval
import optax_extras as ox
tx = ox.skip_nonfinite(ox.lamb(1.0))
print(jax.jit(tx.update)(1.0, tx.init(2.0), 2.0)[0])
"""


@pytest.mark.slow
def test_without_those_internals_the_package_imports_and_steps():
    assert float(run_python("-c", WITHOUT_INTERNALS)) == -2


def test_only_that_package_puts_up_barriers():
    assert {package_of(path) for path in MODULES if "optimization_barrier" in path.read_text("utf-8")} == {
        "_xla"
    }


def test_a_class_name_has_one_meaning():
    names = collections.Counter(
        name
        for path in MODULES
        for name in re.findall(r"^(?:class )?([A-Z][a-z]\w*)[(:]", path.read_text("utf-8"), re.M)
    )
    assert not [name for name, count in names.items() if count > 1 and name not in ("Args", "Examples")]


def test_every_state_is_declared_and_exported():
    exported = {getattr(ox, name) for name in ox.__all__ if name.endswith(("State", "Moment"))}
    assert exported == {kind for kind, traits in TRAITS.items() if traits.ours}


def test_a_checkpoint_can_tell_the_states_apart():
    """It holds no types, so `migrate` knows a state there by its fields alone."""
    meanings = collections.defaultdict(set)
    for kind, traits in TRAITS.items():
        if traits.role:
            meanings[frozenset(kind._fields)].add((traits.role, traits.name))
    assert not {fields: found for fields, found in meanings.items() if len(found) > 1}


USE_THE_WRAPPER = """
import jax.numpy as jnp, optax_extras as ox
params, tx = {"w": jnp.ones(4)}, with_smoothing(ox.adamw(0.1), 0.5)
_, state = tx.update(params, tx.init(params), params)
table = repr(ox.describe(tx, params))
assert "from the outside in: with_smoothing." in table and " 48 B" in table
for source in (state, state._asdict()):
    moved = ox.migrate(source, ox.skip_nonfinite(tx), params)
    assert moved.inner_state.smooth["w"].tolist() == [0.5] * 4
    assert ox.diagnostics(moved)["smoothed_steps"] == 1
assert not ox.migrate(state.inner_state, tx, params).smooth["w"].any()
"""


@pytest.mark.slow
def test_the_template_of_a_wrapper_needs_nothing_but_its_file():
    code = (ROOT / "tests/support/wrapper_template.py").read_text("utf-8")
    run_python("-c", code + USE_THE_WRAPPER)


def test_a_format_cannot_forget_its_packing_or_its_export():
    with pytest.raises(TypeError, match="packing"):
        state_type(None, "format")(collections.namedtuple("Packed", "codes scales"))
    with pytest.raises(AttributeError, match="Unexported"):
        pickle.dumps(PublicName("Unexported"))

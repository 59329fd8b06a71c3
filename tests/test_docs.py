"""The README and the manual say what the code does."""

import re

import optax
import pytest

import optax_extras as ox
import optax_extras.flax
from support import ROOT
from support.switching import RATE, drift, stopped

PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_on_a_page_runs(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
    assert "tx" in namespace


def test_the_three_line_switch_runs():
    lines = re.search(r"```py\n(.*?)```", (ROOT / "docs/porting.md").read_text("utf-8"), re.DOTALL)[1]
    old = optax.adamw(RATE)
    params, state = stopped(old)
    namespace = {"learning_rate": RATE, "opt_state": state, "params": params}
    exec(lines, namespace)
    assert drift(old, namespace["tx"], params, state, namespace["opt_state"]) < 1e-5


def test_the_reference_has_each_public_name_once():
    pages = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md"))
    public = [f"{module.__name__}.{name}" for module in (ox, optax_extras.flax) for name in module.__all__]
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(public)

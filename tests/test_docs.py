"""The README and the manual say what the code does."""

import inspect
import re

import optax
import pytest

import optax_extras as ox
import optax_extras.flax
from support import ROOT
from support.switching import RATE, drift, stopped

PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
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


def test_documented_defaults_are_the_signatures():
    rows = re.findall(
        r"^\| `(\w+)` \| `(b1=.*)` \|$", (ROOT / "docs/porting.md").read_text("utf-8"), re.MULTILINE
    )
    assert rows
    for name, listed in rows:
        documented, parameters = eval(f"dict({listed})"), inspect.signature(getattr(ox, name)).parameters
        assert documented == {argument: parameters[argument].default for argument in documented}

"""The README and the manual say what the code does."""

import inspect
import re

import pytest

import optax_extras as ox
import optax_extras.flax
from support import ROOT

PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_on_a_page_runs(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
    assert "tx" in namespace


def test_documented_defaults_are_the_signatures():
    rows = re.findall(
        r"^\| `(\w+)` \| `(b1=.*)` \|$", (ROOT / "docs/porting.md").read_text("utf-8"), re.MULTILINE
    )
    assert rows
    for name, listed in rows:
        documented, parameters = eval(f"dict({listed})"), inspect.signature(getattr(ox, name)).parameters
        assert documented == {argument: parameters[argument].default for argument in documented}

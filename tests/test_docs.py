"""The README and the manual say what the code does."""

import inspect
import re

import pytest

import optax_extras as ox
import optax_extras.flax
from support import OPTIMIZERS, ROOT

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


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_documented_defaults_are_the_signatures(name):
    (listed,) = re.findall(
        rf"^\| `{name}` \| `(b1=.*)` \|$", (ROOT / "docs/porting.md").read_text("utf-8"), re.MULTILINE
    )
    documented, parameters = eval(f"dict({listed})"), inspect.signature(getattr(ox, name)).parameters
    assert documented == {argument: parameters[argument].default for argument in documented}


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: optax_extras\.(\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(listed) == {*ox.__all__, *(f"flax.{name}" for name in optax_extras.flax.__all__)}

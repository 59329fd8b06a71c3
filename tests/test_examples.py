import re
import runpy

import pytest

from support import ROOT

pytestmark = pytest.mark.optimized


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["linen_adahessian", "nnx_adahessian", "equinox_adahessian", "sparse_recommender"]
)
def test_example_learns(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 3

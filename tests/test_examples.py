import re
import runpy

import pytest

from support import ROOT, run_python

pytestmark = pytest.mark.optimized


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["linen_adahessian", "nnx_adahessian", "equinox_adahessian", "sparse_recommender", "rules"]
)
def test_example_learns(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    runs = zip(losses[::2], losses[1::2], strict=True) if name == "rules" else [(losses[0], losses[-1])]
    assert losses and all(last < first / 3 for first, last in runs)


@pytest.mark.slow
def test_muon_ends_below_adamw_on_a_mixture_of_experts():
    output = run_python("-W", "error::UserWarning", "examples/pretrain_moe.py", "--steps", 60)
    adamw, muon = map(float, re.findall(r"validation loss (\S+)", output))
    assert muon < adamw < 3 and "8 × (64→128)" in output and "2 × (64→64) + 4 × (64→16)" in output

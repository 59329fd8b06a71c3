"""Run as a script with `PYTHONPATH=tests`, this makes the record if it is missing. That needs PyTorch."""

import json
import runpy

import pytest

from support import DATA, ROOT

RECORD = DATA / "torch_adamw_run.json"
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "resume_torch_run.py"))


@pytest.mark.slow
def test_a_recorded_torch_run_ends_in_flax_as_it_did_in_torch():
    record = json.loads(RECORD.read_text())
    optimizer = record["checkpoint"]["optimizer"]
    optimizer["state"] = {int(number): state for number, state in optimizer["state"].items()}
    assert EXAMPLE["gap"](record["checkpoint"], record["end"]) < 1e-5


if __name__ == "__main__" and not RECORD.exists():
    import torch

    checkpoint, end = EXAMPLE["train_in_torch"]()
    record = {"source": f"torch {torch.__version__}", "checkpoint": checkpoint, "end": end}
    RECORD.write_text(json.dumps(record, default=torch.Tensor.tolist) + "\n")

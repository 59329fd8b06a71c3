import importlib.util
import re
import sys

import jax
import optax
import pytest

from optax_extras._demo import cli, tasks
from optax_extras._demo.settings import OPTIMIZERS
from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


def accuracies(output):
    return {
        name: float(value) for name, value in re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%", output, re.MULTILINE)
    }


def test_every_optimizer_learns_digits(tmp_path, capsys):
    cli.main(["--task", "digits", "--output", str(tmp_path / "new" / "curves.png")])
    found = accuracies(capsys.readouterr().out)
    assert tuple(found) == OPTIMIZERS and min(found.values()) >= 96
    assert (tmp_path / "new" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_default_task_reaches_its_goal(tmp_path, capsys):
    cli.main(["--optimizers", "Adan", "--output", str(tmp_path / "curves.svg")])
    assert accuracies(capsys.readouterr().out)["adan"] >= 92
    task = tasks.load_task("mnist1d")
    assert optax.tree.size(jax.eval_shape(task.model.init, jax.random.key(0), task.test.inputs)) == 5210


@pytest.mark.parametrize(
    ("precision", "devices", "optimizers"),
    [("bfloat16", 1, "lamb"), ("float16", 3, "lamb,adahessian"), ("7byte", 2, "adahessian")],
)
def test_precision_and_devices_from_the_shell(precision, devices, optimizers, tmp_path):
    flags = ["--task", "digits", "--optimizers", optimizers, "--steps", 300, "--seed", 1]
    output = run_python(
        "-m", "optax_extras", *flags, "--precision", precision, "--devices", devices, cwd=tmp_path
    )
    assert f"{precision}, {devices} x" in output and (tmp_path / "digits.png").exists()
    assert min(accuracies(output).values()) >= 93


@pytest.mark.parametrize(
    ("precision", "low", "high"), [("Float32", 16, 16), ("7 Bytes", 7, 8), ("6-byte", 6, 7)]
)
def test_the_table_shows_bytes_for_each_parameter(precision, low, high, tmp_path, capsys):
    cli.main(
        [
            *["--optimizers", "adamw", "--steps", "2", "--precision"],
            precision,
            "--output",
            str(tmp_path / "a.png"),
        ]
    )
    assert low <= float(re.search(r"KiB +([\d.]+)", capsys.readouterr().out)[1]) <= high


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(terminal, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    cli.main(["--task", "digits", "--optimizers", "adamw", "--steps", "2", "--output", f"{tmp_path}/a.png"])
    assert ("2/2" in capsys.readouterr().err) == terminal


@pytest.mark.parametrize(
    "flags",
    [
        "--task cifar",
        "--optimizers adam",
        "--steps 0",
        "--steps ten",
        "--seed -1",
        "--devices 99",
        "--precision int8",
        "--output x.doc",
        "--output README.md/x.png",
        "--output ~no_such_user/x.png",
        "--fast",
    ],
)
def test_a_wrong_flag_gets_one_line(flags, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(flags.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and flags.split()[0] in line


def test_a_missing_extra_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "flax")
    with pytest.raises(SystemExit):
        cli.main([])
    (line,) = capsys.readouterr().err.splitlines()
    assert "flax" in line and "[demo]" in line

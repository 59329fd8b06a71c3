"""The demo's choices. Imports no extra, so that flags can be checked without them."""

from typing import NamedTuple

OPTIMIZERS = ("adamw", "adan", "lamb", "ralars", "adahessian", "muon", "soap", "sophia")
CURVATURE = {"adahessian": "hessian", "sophia": "gauss_newton"}
PRECISIONS = ("float32", "bfloat16", "float16", "7byte", "6byte")
BATCH_SIZE = 100


class Setting(NamedTuple):
    peak_rate: float
    weight_decay: float


class TaskSettings(NamedTuple):
    steps: int
    optimizers: dict[str, Setting]


TASKS = {
    "mnist1d": TaskSettings(
        6000,
        {
            "adamw": Setting(0.03, 0.1),
            "adan": Setting(0.1, 0.03),
            "lamb": Setting(0.03, 0.1),
            "ralars": Setting(0.03, 0.1),
            "adahessian": Setting(0.5, 0.003),
            "muon": Setting(0.03, 0.1),
            "soap": Setting(0.03, 0.1),
            "sophia": Setting(0.003, 1.0),
        },
    ),
    "digits": TaskSettings(
        1500,
        {
            "adamw": Setting(0.01, 0.1),
            "adan": Setting(0.03, 0.03),
            "lamb": Setting(0.03, 0.1),
            "ralars": Setting(0.03, 0.1),
            "adahessian": Setting(0.15, 0.003),
            "muon": Setting(0.01, 0.1),
            "soap": Setting(0.01, 0.1),
            "sophia": Setting(0.003, 0.3),
        },
    ),
}

"""Reads the moments' decay rates from an optimizer, since a state does not hold them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._algorithms.soap.optimizer import RotatedAdam
from optax_extras._engine import Node
from optax_extras._engine.elementwise import MomentRule
from optax_extras._engine.factories import PublicCall, ScheduledCall
from optax_extras._interop.opaque import Opaque
from optax_extras._stages.momentum import PlainMomentum
from optax_extras._state import TRAITS, Role
from optax_extras._switching.pieces import Piece, Pieces, canonical

# By the name of a state: the hyperparameter at which each of its corrected moments decays.
_RATES = {
    "Adam": {"mu": "b1", "nu": "b2"},
    "momentum": {"mu": "b1"},
    "Adan": {"mu": "b1", "delta": "b2", "nu": "b3"},
    "AdaHessian": {"nu": "b2"},
    "SOAP": {"rotated_mu": "b1", "rotated_nu": "b2"},
}


class Averages(NamedTuple):
    """How one stage keeps the moments in the state called `name`."""

    name: str
    rates: Mapping[str, Any]
    corrects: bool = True
    # Who it is, if it keeps other quantities in Adam's state.
    lookalike: str = ""


_OPTAX = {
    "scale_by_adam": Averages("Adam", _RATES["Adam"]),
    "scale_by_radam": Averages("Adam", _RATES["Adam"]),
    "scale_by_muon": Averages("momentum", {"mu": "beta"}),
    "scale_by_lion": Averages("momentum", {"mu": "b2"}, corrects=False),
    **{f"scale_by_{name}": Averages("Adam", {}, lookalike=name) for name in ("adamax", "yogi", "adopt")},
}


def _with_values(stage: Averages, values: Mapping[str, Any]) -> Averages:
    return stage._replace(rates={field: values[key] for field, key in stage.rates.items() if key in values})


def _captured(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable was never set.
            values[name] = cell.cell_contents
    return values


class _Search:
    """Finds an optimizer's stages in the order of its pieces, with its schedules' values at `step`."""

    def __init__(self, pieces: Pieces, step: int) -> None:
        self._injections, self._step = iter(pieces.of(Role.INJECTION)), jnp.asarray(step, np.int32)

    def stages(self, value: Any, around: frozenset[int] = frozenset()) -> Iterator[Averages]:
        if id(value) in around:
            return
        if isinstance(value, MomentRule | RotatedAdam):
            name = TRAITS[value.State].name if isinstance(value, MomentRule) else "SOAP"
            stage = Averages(name, _RATES.get(name, {}), not isinstance(value, PlainMomentum))
            yield _with_values(stage, vars(value))
        elif stage_of_optax := _OPTAX.get(_made_by(value)):
            yield _with_values(stage_of_optax, _captured(value))
        else:
            for part in self._parts(value):
                yield from self.stages(part, around | {id(value)})

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, ScheduledCall):
            return [value.factory(**value.values(self._step))]
        if isinstance(value, PublicCall):
            return [value.node]
        if isinstance(value, Opaque):
            return [value.tx]
        if isinstance(value, Node):
            return list(vars(value).values())
        if isinstance(value, optax.MultiSteps):
            return [value.inner_opt]
        if isinstance(value, optax.GradientTransformation):
            return [value.update]
        if isinstance(value, functools.partial):  # Such as the `update` of one of ours.
            return [value.func]
        if inspect.ismethod(value):
            return [value.__self__]
        if _made_by(value) == "inject_hyperparams":
            return self._injected(_captured(value))
        if inspect.isfunction(value):  # optax's transformations hold their parts in closures.
            return list(_captured(value).values())
        pairs = list(value.items()) if isinstance(value, dict) else value
        if type(pairs) not in (tuple, list):
            return []
        if all(type(pair) is tuple and len(pair) == 2 for pair in pairs):  # A state keeps these by label.
            return [part for _, part in sorted(((str(key), part) for key, part in pairs), key=canonical)]
        return list(pairs)

    def _injected(self, held: Mapping[str, Any]) -> list[Any]:
        piece = next(self._injections, None)
        if piece is None or not held.keys() >= {"inner_factory", "other_hps", "sched_hps"}:
            return []
        values = {path[1]: cell.array for path, cell in piece.arrays.items() if path[0] == "hyperparams"}
        plain = {name: f.schedule_fn for name, f in held["sched_hps"].items() if hasattr(f, "schedule_fn")}
        values |= held["other_hps"] | {name: schedule(self._step) for name, schedule in plain.items()}
        try:
            return [held["inner_factory"](**values)]
        except (TypeError, ValueError):  # The state is another optimizer's.
            return []


def _made_by(value: Any) -> str:
    """The name of optax's function that made this `update`."""
    is_optaxs = inspect.isfunction(value) and str(value.__module__).startswith("optax.")
    return value.__qualname__.partition(".<locals>")[0] if is_optaxs else ""


def averages_of(tx: Any, pieces: Pieces, step: int) -> dict[Piece, Averages]:
    """For the pieces of `tx`'s state. Where the stages of one kind do not all show, none is matched."""
    stages = list(_Search(pieces, step).stages(tx))
    found: dict[Piece, Averages] = {}
    for name in _RATES:
        holders = [piece for piece in pieces.of(Role.MOMENTS) if piece.traits.name == name]
        keepers = [stage for stage in stages if stage.name == name]
        if len(holders) == len(keepers):
            found |= dict(zip(holders, keepers, strict=True))
    return found


def rescaling(old: Averages, new: Averages, field: str, count: int) -> float:
    """What keeps a moment's corrected value. An average of `count` terms holds `1 - rate**count` of it."""
    count -= new.name == "SOAP"  # Its first call only finds the bases.
    if not (new.corrects and count > 0 and field in old.rates and field in new.rates):
        return 1.0
    was, now = float(old.rates[field]), float(new.rates[field])
    # `inject_hyperparams` rounds a rate to float32.
    return 1.0 if np.float32(was) == np.float32(now) or was == 1 else (1 - now**count) / (1 - was**count)

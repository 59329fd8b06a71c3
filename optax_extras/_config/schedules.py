"""optax's schedules by name, and warmup-stable-decay."""

import functools
import inspect
import itertools
from collections.abc import Callable, ItemsView, Mapping
from typing import Any

import jax
import numpy as np
import optax

from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._base.pickling import PublicName
from optax_extras._base.types import Immutable, is_traced
from optax_extras._config import text


def warmup_stable_decay_schedule(
    peak_value: float, warmup_steps: int, decay_steps: int, total_steps: int, end_value: float = 0.0
) -> optax.Schedule:
    if 0 < warmup_steps < 1 or 0 < decay_steps < 1:
        raise ValueError(
            f"`warmup_steps` ({warmup_steps}) and `decay_steps` ({decay_steps}) must be numbers of"
            " steps, not shares of the run."
        )
    if warmup_steps + decay_steps > total_steps:
        raise ValueError(
            f"`warmup_steps` ({warmup_steps}) and `decay_steps` ({decay_steps}) must fit in `total_steps`"
            f" ({total_steps})."
        )
    rising = optax.linear_schedule(0.0, peak_value, warmup_steps)
    falling = optax.linear_schedule(
        peak_value, end_value, decay_steps, total_steps - decay_steps - warmup_steps
    )
    return optax.join_schedules([rising, falling], [warmup_steps])


# A fixed list, so that a config can never reach anything else in optax.
_SCHEDULES: dict[str, Callable[..., optax.Schedule]] = {
    name: getattr(optax.schedules, name)
    for name in (
        "constant_schedule",
        "cosine_decay_schedule",
        "cosine_onecycle_schedule",
        "exponential_decay",
        "join_schedules",
        "linear_onecycle_schedule",
        "linear_schedule",
        "piecewise_constant_schedule",
        "piecewise_interpolate_schedule",
        "polynomial_schedule",
        "sgdr_schedule",
        "warmup_constant_schedule",
        "warmup_cosine_decay_schedule",
        "warmup_exponential_decay_schedule",
    )
} | {"warmup_stable_decay_schedule": warmup_stable_decay_schedule}


class NamedSchedule(Immutable):
    """The type that `schedule` returns."""

    name: str
    arguments: dict[str, Any]

    @functools.cached_property
    def function(self) -> optax.Schedule:
        return _function(self.name, inspect.signature(_SCHEDULES[self.name]).bind(**self.arguments))

    def __call__(self, count: Any) -> Any:
        return self.function(count)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(PublicName("schedule"), self.name, **self.arguments), ()


def _amount(name: str, value: Any) -> float:
    """A rate, a factor or a number of steps, as plain data."""
    number = checks.number(name, value, checks.NON_NEGATIVE, half_precision_ok=True)
    if is_traced(number):
        raise TypeError(f"`{name}` is traced, so it cannot be stored. Use optax's own schedule for that.")
    return int(number) if np.issubdtype(np.asarray(value).dtype, np.integer) else float(number)


def _items(name: str, value: Any) -> list[Any]:
    if not (text.is_list(value) or (isinstance(value, np.ndarray | jax.Array) and value.ndim == 1)):
        raise TypeError(f"`{name}` must be a list, got {checks.brief(value)}.")
    return list(value)


def _pairs(name: str, value: Any) -> ItemsView[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"`{name}` must be a mapping, got {checks.brief(value)}.")
    return value.items()


def _checked(name: str, value: Any) -> Any:
    """A copy of one argument. optax would take a bad one, and ascend, stall or fail in mid-step."""
    match name:
        case "interpolate_type":
            return checks.choice(name, text.spelling(value), ("linear", "cosine"))
        case "staircase":
            return checks.flag(name, value)
        case "boundaries":
            return [_amount(name, step) for step in _items(name, value)]
        case "boundaries_and_scales":
            return {_amount(name, step): _amount(name, scale) for step, scale in _pairs(name, value)}
        case "cosine_kwargs":
            return [{key: _amount(key, n) for key, n in _pairs(name, part)} for part in _items(name, value)]
        case "schedules":
            if not all(map(callable, _items(name, value))):
                raise TypeError(f"`schedules` must be a list of schedules, got {checks.brief(value)}.")
            return list(value)
    return _amount(name, value)


def checked_argument(parameter: inspect.Parameter, value: Any) -> Any:
    return None if value is None and parameter.default is None else _checked(parameter.name, value)


def find_schedule(name: Any) -> tuple[str, inspect.Signature]:
    """The full name of a schedule, and its signature."""
    for full_name in (text.spelling(name), f"{text.spelling(name)}_schedule"):
        if full_name in _SCHEDULES:
            return full_name, inspect.signature(_SCHEDULES[full_name])
    raise text.unknown("schedule", [name], _SCHEDULES)


def _one_cycle(name: str, given: Mapping[str, Any]) -> optax.Schedule | None:
    """optax keeps its phases under their last steps, so one of no length takes the place of another."""
    peak, total, low = given["peak_value"], given["transition_steps"], 1 / given["div_factor"]
    corners = [(0, low), (int(given["pct_start"] * total), 1.0), (total, low / given["final_div_factor"])]
    if "pct_final" in given:
        corners.insert(2, (int(given["pct_final"] * total), low))
    steps = [step for step, _ in corners[1:]]
    if len(set(steps)) == len(steps):
        return None
    phases = [
        optax.piecewise_interpolate_schedule(
            name.partition("_")[0], peak * start, {last - first: end / start}
        )
        for (first, start), (last, end) in itertools.pairwise(corners)
    ]
    return optax.join_schedules(phases, steps[:-1])


def _function(name: str, call: inspect.BoundArguments) -> optax.Schedule:
    """optax's, but for a rise of no length, which optax never finishes."""
    call.apply_defaults()
    given = call.arguments
    function = _SCHEDULES[name](**given)
    if name == "warmup_constant_schedule" and given["warmup_steps"] == 0:
        return optax.constant_schedule(given["peak_value"])
    if name in ("linear_schedule", "polynomial_schedule") and given["transition_steps"] == 0:
        # A decay of no length stays switched off, as optax documents.
        peak = optax.constant_schedule(max(given["init_value"], given["end_value"]))
        return optax.join_schedules([function, peak], [given["transition_begin"]])
    return (_one_cycle(name, given) if "onecycle" in name else None) or function


def _check_joints(schedules: list[Any], boundaries: list[float]) -> None:
    if len(schedules) != len(boundaries) + 1 or boundaries != sorted(boundaries):
        raise ValueError(
            f"`boundaries` must hold one step between each two of the {len(schedules)} `schedules`,"
            f" in rising order, got {checks.brief(boundaries)}."
        )


def schedule(name: str, **kwargs: Any) -> NamedSchedule:
    """One of optax's schedules that remembers its name and arguments, so a config can hold it.

    There is one more, `"warmup_stable_decay"`. It rises linearly from 0 to `peak_value` in `warmup_steps`,
    stays there, and falls linearly to `end_value`, by default 0, over the last `decay_steps` of
    `total_steps`.

    A warmup or a rise of 0 steps is at its peak at once, and a decay of 0 steps never begins.

    Args:
        name: The name in `optax.schedules`. The ending `_schedule` may be left out.
        **kwargs: That function's arguments. Numbers must be finite and at least 0.

    Examples:
        >>> rate = ox.schedule("linear_schedule", init_value=1.0, end_value=0.0, transition_steps=4)
        >>> float(rate(1))
        0.75
    """
    with errors_from("schedule"):
        full_name, signature = find_schedule(name)
        if unknown := [key for key in kwargs if key not in signature.parameters]:
            raise text.unknown(f"argument of {full_name}", unknown, signature.parameters)
        arguments = {key: checked_argument(signature.parameters[key], value) for key, value in kwargs.items()}
        call = signature.bind(**arguments)
        if full_name == "join_schedules":
            _check_joints(arguments["schedules"], arguments["boundaries"])
        _function(full_name, call)  # optax has checks of its own.
        return NamedSchedule(full_name, arguments)

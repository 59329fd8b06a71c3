"""A learning rate or a weight decay, in any of its forms, as a value for each leaf."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from optax_extras._base import checks
from optax_extras._base.types import ScalarOrSchedule
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.step import Step
from optax_extras._engine.widths import Widths
from optax_extras._numerics.dtypes import cast, is_zero
from optax_extras._sharding.placement import manual_axes
from optax_extras._sharding.splits import Shard, read_shard_spec
from optax_extras._tree import paths
from optax_extras._tree.layerwise import LayerwiseDecay, Scaled, scaled
from optax_extras._tree.options import Option, StackedOption
from optax_extras._tree.rates import GivenRate, require_a_schedule
from optax_extras._tree.rules import LeafRule, rules_in

RateValue: TypeAlias = float | jax.Array


def each_leaf(formula: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """`formula` for every leaf. Most leaves share their inputs, and then it is traced once for all."""
    rows = list(zip(*columns, strict=True))
    distinct = {tuple(map(id, row)): row for row in rows}
    results = {key: formula(*row) for key, row in distinct.items()}
    return [results[tuple(map(id, row))] for row in rows]


class Instead(NamedTuple):
    """An argument that takes the place of a rate for some leaves, as Muon's `adam_learning_rate` does."""

    name: str
    given: GivenRate
    # Finds the places of those leaves, by these options.
    places: Callable[[Leaves], Sequence[int]]
    options: tuple[Option[Any], ...]


class Rates(NamedTuple):
    """An argument's name, what was given for it, its value where a rule sets none, and where it applies."""

    name: str
    given: GivenRate
    default: float | None = None
    mask: Option[bool] | None = None
    stacked: StackedOption | None = None
    instead: Instead | None = None
    widths: Widths | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {each.name: each.given for each in (self, self.instead) if each is not None}

    def of(self, leaves: Leaves, shards: Sequence[Shard] = ()) -> list[Any]:
        """For each leaf a number, a schedule, or either one `Scaled`."""
        selected = [True] * len(leaves) if self.mask is None else leaves.option(self.mask, self.stacked)
        rates: dict[int, Any] = {}
        if self.instead is not None:
            rates = _chosen(self.instead, leaves, self.instead.places(leaves), shards)
        rates |= _chosen(self, leaves, [index for index in range(len(leaves)) if index not in rates], shards)
        unset = [entry for index, entry in enumerate(leaves.entries) if index not in rates]
        if unset and self.default is None:
            raise ValueError(
                f"`{self.name}` has no pattern, and no `default`, for: {paths.list_names(unset)}."
            )
        chosen = [rates.get(index, self.default) if on else 0.0 for index, on in enumerate(selected)]
        return list(map(self._at_width, chosen, self.widths.factors(leaves))) if self.widths else chosen

    def _at_width(self, rate: Any, factor: Any) -> Any:
        """Weight decay is multiplied by the learning rate, and their product is to stay as it was."""
        if is_zero(rate) or is_zero(factor - 1):
            return rate
        return scaled(
            rate, factor if self.name == "learning_rate" else 1 / factor, np.unique(factor).tolist()
        )

    def check(self, leaves: Leaves) -> None:
        """A rule that does not fit should fail in `init`, not in a step."""
        for name, given in self.arguments.items():
            if callable(given):
                require_a_schedule(name, given, leaves.tree)
        if not self.needs_whole_shapes():
            self.of(leaves)

    def needs_whole_shapes(self) -> bool:
        rules = (rule for given in self.arguments.values() for rule in rules_in(given))
        return bool(manual_axes()) and any(
            isinstance(rule, LayerwiseDecay) and rule.stacked for rule in rules
        )

    def _plain(self, rate: ScalarOrSchedule, count: Any, dtype: np.dtype) -> RateValue:
        result: Any = rate(count) if callable(rate) else checks.number_or_schedule(self.name, rate)
        if np.shape(result) != ():
            name = self.instead.name if self.instead and rate is self.instead.given else self.name
            raise ValueError(f"the schedule `{name}` must give one number, got shape {np.shape(result)}.")
        return float(result) if isinstance(result, int | float) else cast(result, dtype)

    def values(self, rates: Sequence[Any], count: Any, dtype: np.dtype) -> list[RateValue]:
        """What `rates` are at the step `count`."""

        def times_factor(value: RateValue, rate: Any) -> RateValue:
            if not isinstance(rate, Scaled) or is_zero(value):
                return value
            return value * (rate.factor if isinstance(rate.factor, float) else cast(rate.factor, dtype))

        plain = [rate.rate if isinstance(rate, Scaled) else rate for rate in rates]
        return list(map(times_factor, each_leaf(lambda rate: self._plain(rate, count, dtype), plain), rates))

    def at(self, step: Step, count: Any) -> list[RateValue]:
        """This step's value for each leaf: a scalar, or an array for the part that this device holds."""
        specs = functools.cache(
            lambda: step.option(Option("shard_axes", step.context.shard_axes, read_shard_spec))
        )

        def shard(index: int) -> Shard:
            return step.shard(index, specs()[index], "a learning rate by layer")

        shards = list(map(shard, range(len(step)))) if self.needs_whole_shapes() else []
        values = self.values(self.of(step, shards), count, step.scalar_dtype)
        for index, (entry, value) in enumerate(zip(step.entries, values, strict=True)):
            if not np.ndim(value):
                continue
            if step.rows[index] is not None:
                raise ValueError(
                    f"in `{self.name}`, '{entry.name}' is SparseRows, and so no stack of layers."
                )
            if manual_axes():
                values[index] = shard(index).part_of(value)
        return values


def _chosen(
    argument: Rates | Instead, leaves: Leaves, places: Sequence[int], shards: Sequence[Shard]
) -> dict[int, Any]:
    """The argument's value for those of the leaves at `places` for which it has one."""
    if not isinstance(argument.given, LeafRule) or not leaves:
        return dict.fromkeys(places, argument.given)
    whole = {
        e.path: e._replace(value=jax.ShapeDtypeStruct(shard.whole_shape(np.shape(e.value)), np.float32))
        for e, shard in zip(leaves.entries, shards, strict=False)
    }
    wanted = [leaves.entries[index] for index in places]
    found, wanted = ([whole.get(e.path, e) for e in entries] for entries in (leaves.found, wanted))
    try:
        rates = argument.given.values(found, wanted, [0] * len(wanted))
    except ValueError as error:
        is_named = str(error).startswith(f"`{argument.name}`")
        raise ValueError(f"in `{argument.name}`, " * (not is_named) + str(error)) from None
    return {index: rate for index, rate in zip(places, rates, strict=True) if rate is not ...}

"""A learning rate or a weight decay, in any of its forms, as a value for each leaf."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base import checks
from optax_extras._base.types import ScalarOrSchedule
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.step import Step
from optax_extras._numerics.dtypes import cast, is_zero
from optax_extras._sharding.placement import manual_axes
from optax_extras._sharding.splits import WHOLE, Shard, read_shard_spec
from optax_extras._tree import paths
from optax_extras._tree.layerwise import LayerwiseDecay, Scaled
from optax_extras._tree.options import Option
from optax_extras._tree.rules import LeafRule, rules_in

Value: TypeAlias = float | jax.Array


def each_leaf(formula: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """`formula` for every leaf. Most leaves share their inputs, and then it is traced once for all."""
    rows = list(zip(*columns, strict=True))
    distinct = {tuple(map(id, row)): row for row in rows}
    results = {key: formula(*row) for key, row in distinct.items()}
    return [results[tuple(map(id, row))] for row in rows]


class Rates(NamedTuple):
    """An argument's name, what was given for it, its value where a rule sets none, and where it applies."""

    name: str
    given: ScalarOrSchedule | LeafRule
    default: float | None = None
    mask: Option[bool] | None = None
    stacked: Option[int] | None = None

    def of(self, leaves: Leaves, shards: Sequence[Shard] = ()) -> list[Any]:
        """For each leaf a number, a schedule, or either one `Scaled`."""
        selected = [True] * len(leaves) if self.mask is None else leaves.option(self.mask, self.stacked)
        return [
            rate if on else 0.0 for rate, on in zip(self._unmasked(leaves, shards), selected, strict=True)
        ]

    def _unmasked(self, leaves: Leaves, shards: Sequence[Shard] = ()) -> list[Any]:
        if not isinstance(self.given, LeafRule) or not leaves:
            return [self.given] * len(leaves)
        whole = {
            e.path: e._replace(value=jax.ShapeDtypeStruct(shard.whole_shape(np.shape(e.value)), np.float32))
            for e, shard in zip(leaves.entries, shards, strict=False)
        }
        found, wanted = (
            [whole.get(e.path, e) for e in entries] for entries in (leaves.found, leaves.entries)
        )
        try:
            rates = self.given.values(found, wanted, [0] * len(wanted))
        except ValueError as error:
            raise ValueError(f"in `{self.name}`, {error}") from None
        unset = [entry for entry, rate in zip(wanted, rates, strict=True) if rate is ...]
        if unset and self.default is None:
            raise ValueError(
                f"`{self.name}` has no pattern, and no `default`, for: {paths.list_names(unset)}."
            )
        return [self.default if rate is ... else rate for rate in rates]

    def check(self, leaves: Leaves) -> None:
        """A rule that does not fit should fail in `init`, not in a step."""
        if not self.needs_whole_shapes():
            self.of(leaves)

    def needs_whole_shapes(self) -> bool:
        stacked = any(isinstance(rule, LayerwiseDecay) and rule.stacked for rule in rules_in(self.given))
        return stacked and bool(manual_axes())

    def _plain(self, rate: ScalarOrSchedule, count: Any, dtype: np.dtype) -> Value:
        result: Any = rate(count) if callable(rate) else checks.number_or_schedule(self.name, rate)
        if np.shape(result) != ():
            raise ValueError(
                f"the schedule `{self.name}` must give one number, got shape {np.shape(result)}."
            )
        return float(result) if isinstance(result, int | float) else cast(result, dtype)

    def values(self, rates: Sequence[Any], count: Any, dtype: np.dtype) -> list[Value]:
        """What `rates` are at the step `count`."""

        def scaled(value: Value, rate: Any) -> Value:
            if not isinstance(rate, Scaled) or is_zero(value):
                return value
            return value * (rate.factor if isinstance(rate.factor, float) else cast(rate.factor, dtype))

        plain = [rate.rate if isinstance(rate, Scaled) else rate for rate in rates]
        return list(map(scaled, each_leaf(lambda rate: self._plain(rate, count, dtype), plain), rates))

    def at(self, step: Step, count: Any) -> list[Value]:
        """This step's value for each leaf: a scalar, or a column for the layers that this device holds."""
        shards = []
        if self.needs_whole_shapes():
            shard_specs = step.option(Option("shard_axes", step.context.shard_axes, read_shard_spec))
            shards = [
                step.shard(index, shard_spec, "a rate by layer")
                for index, shard_spec in enumerate(shard_specs)
            ]
        values = self.values(self.of(step, shards), count, step.scalar_dtype)
        for index, (entry, value) in enumerate(zip(step.entries, values, strict=True)):
            if not np.ndim(value):
                continue
            if step.rows[index] is not None:
                raise ValueError(
                    f"in `{self.name}`, '{entry.name}' is SparseRows, and so no stack of layers."
                )
            if axes := (shards[index] if shards else WHOLE).axes_of(0):
                held = np.shape(entry.value)[0]
                values[index] = lax.dynamic_slice_in_dim(
                    jnp.asarray(value), lax.axis_index(axes) * held, held
                )
        return values

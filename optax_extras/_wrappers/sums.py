"""The `weight=` and `value=` of a call, and what `accumulate` adds up from the calls of a cycle."""

from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._base import checks
from optax_extras._base.types import AxisNames
from optax_extras._engine import Step
from optax_extras._engine.noise import Noise, seed_of, to_bfloat16_at_random
from optax_extras._numerics.dtypes import cast, like, real_dtype, widened
from optax_extras._sharding.splits import differing, mean_of_replicas
from optax_extras._tree.paths import is_numeric
from optax_extras._xla.tracing import zeros_unless

# Any gradient that a skipping wrapper accepts can be multiplied by one of these.
_ALLOWED = checks.Range(0, 1e18)


def weight_of(step: Step) -> tuple[jax.Array, jax.Array]:
    """The weight, and whether it was allowed. One that is not raises, or if it is traced becomes 0."""
    if step.context.extra.get("weight") is None:
        raise TypeError(
            "with `weighted=True`, `update` needs the argument `weight`, such as the micro-batch's number of"
            " tokens. Flax's TrainState does not forward it; `optax_extras.flax.TrainState` does."
        )
    given = checks.number("weight", step.context.extra["weight"], _ALLOWED, half_precision_ok=True)
    weight = cast(given, step.scalar_dtype)
    allowed = (weight >= _ALLOWED.low) & (weight < _ALLOWED.high)
    return jnp.where(allowed, weight, 0), allowed


def is_loss(value: Any) -> TypeGuard[jax.Array]:
    return is_numeric(value) and np.shape(value) == () and not jnp.iscomplexobj(value)


def weighed(term: jax.Array, weight: jax.Array | None) -> jax.Array:
    """`term` times its weight, and 0 for a weight of 0: a mean over no tokens is NaN."""
    return term if weight is None else jnp.where(weight > 0, term, jnp.zeros_like(term)) * like(weight, term)


class Sums(NamedTuple):
    """A sum for each leaf, and what to divide it by: the sum of the weights, or a number of calls."""

    sums: list[jax.Array]
    total: jax.Array

    def _own(self, axes: AxisNames) -> AxisNames:
        """The axes over which each device has its own sums. Over the others, the state must stay equal."""
        return differing(self.sums[0] if self.sums else self.total, axes)

    def plus(
        self,
        step: Step,
        terms: list[jax.Array],
        weight: jax.Array,
        axes: AxisNames,
        seed: jax.Array | None = None,
    ) -> "Sums":
        """An integer `weight` counts a call, and a float weighs it. bfloat16 sums need a `seed`."""
        scale = None if jnp.issubdtype(weight.dtype, jnp.integer) else weight
        olds = widened(self.sums)
        terms = [weighed(cast(term, old.dtype), scale) for term, old in zip(terms, olds, strict=True)]
        own = self._own(axes) if axes else ()
        if shared := tuple(axis for axis in axes if axis not in own):
            terms, scale = mean_of_replicas((terms, scale), shared)

        new = [old + term for old, term in zip(olds, terms, strict=True)]
        if seed is not None and own:
            # With noise of its own on each device, the errors cancel in the devices' mean.
            seed = seed_of(seed, jax.lax.axis_index(own))
        for index, old in enumerate(self.sums):
            if seed is not None and old.dtype == jnp.bfloat16:
                new[index] = to_bfloat16_at_random(new[index], Noise.of(seed, step.entries[index].path))
        sums = list(map(step.commit, new, self.sums))
        return Sums(sums, self.total + cast(weight if scale is None else scale, self.total.dtype))

    def of_all_devices(self, needed: jax.Array, axes: AxisNames) -> "Sums":
        if not (axes and (axes := self._own(axes))):
            return widened(self)
        own = self.sums, None if jnp.issubdtype(self.total.dtype, jnp.integer) else self.total
        sums, total = zeros_unless(needed, lambda: mean_of_replicas(widened(own), axes))
        return Sums(sums, self.total if total is None else total)

    def means(self) -> list[jax.Array]:
        total = jnp.where(self.total > 0, self.total, 1)
        shares = {dtype: 1 / cast(total, real_dtype(dtype)) for dtype in {s.dtype for s in self.sums}}
        return [each * cast(shares[each.dtype], each.dtype) for each in self.sums]

    def stored(self, step: Step, before: "Sums", ends: jax.Array) -> "Sums":
        kept = Sums(self.sums, step.commit(self.total, before.total))
        return jax.tree.map(lambda array: jnp.where(ends, jnp.zeros_like(array), array), kept)

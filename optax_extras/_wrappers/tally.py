"""What `accumulate` has added up in a window, of gradients or of curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_extras._base.types import AxisNames
from optax_extras._engine.step import Step
from optax_extras._numerics.dtypes import cast, real_dtype
from optax_extras._sharding.replicas import differing, mean_if, mean_of_replicas
from optax_extras._wrappers.call_weights import weighed


class Tally(NamedTuple):
    """A sum for each leaf, and what to divide it by: the sum of the weights, or a number of calls."""

    sums: list[jax.Array]
    total: jax.Array

    def _own(self, axes: AxisNames) -> AxisNames:
        """The axes over which each device has its own sums. Over the others, the state must stay equal."""
        return differing(self.sums[0] if self.sums else self.total, axes)

    def plus(self, step: Step, terms: list[jax.Array], weight: jax.Array, axes: AxisNames) -> "Tally":
        """An integer `weight` counts a call, and a float weighs it."""
        scale = None if jnp.issubdtype(weight.dtype, jnp.integer) else weight
        terms = [weighed(cast(term, old.dtype), scale) for term, old in zip(terms, self.sums, strict=True)]
        terms, scale = mean_of_replicas((terms, scale), tuple(a for a in axes if a not in self._own(axes)))
        sums = [step.commit(old + term, old) for old, term in zip(self.sums, terms, strict=True)]
        # The total ignores the gate until it is stored, or a clip's norm would have to wait for a guard's.
        return Tally(sums, self.total + cast(weight if scale is None else scale, self.total.dtype))

    def of_all_devices(self, needed: jax.Array, axes: AxisNames) -> "Tally":
        is_count = jnp.issubdtype(self.total.dtype, jnp.integer)
        sums, total = mean_if(needed, (self.sums, None if is_count else self.total), self._own(axes))
        return Tally(sums, self.total if is_count else total)

    def shares(self) -> list[jax.Array]:
        """1 / total, in the dtype of each sum."""
        total = jnp.where(self.total > 0, self.total, 1)
        shares = {dtype: 1 / cast(total, real_dtype(dtype)) for dtype in {s.dtype for s in self.sums}}
        return [cast(shares[each.dtype], each.dtype) for each in self.sums]

    def means(self) -> list[jax.Array]:
        return list(map(jnp.multiply, self.sums, self.shares()))

    def stored(self, step: Step, before: "Tally", ends: jax.Array) -> "Tally":
        kept = Tally(self.sums, step.commit(self.total, before.total))
        return jax.tree.map(lambda array: jnp.where(ends, jnp.zeros_like(array), array), kept)

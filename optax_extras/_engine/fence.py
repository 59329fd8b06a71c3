"""A compiler trick that keeps the split which suits a matrix step from spreading.

On an Auto mesh the partitioner hands a split on through every operation, forwards and backwards. So
replicated parameters and moments would come out of their first step split, and compile again.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from optax_extras._numerics.dtypes import cast
from optax_extras._sharding.placement import split_like

_NEITHER_WAY = 0


def _lowered(_: Any, operand: Any) -> list[Any]:
    return [
        sdy.propagation_barrier(operand, ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _NEITHER_WAY))
    ]


# JAX has no function for this operation of its partitioner. It has no rule for `vmap` or `grad`.
_fence = core.Primitive("sharding_fence")
_fence.def_impl(lambda array: array)
_fence.def_abstract_eval(lambda kind: kind)
mlir.register_lowering(_fence, _lowered)


def fenced(array: jax.Array) -> jax.Array:
    """`array`, whose split says nothing about that of the original."""
    return _fence.bind(array) if jax.typeof(array).sharding.mesh.auto_axes else array


def placed_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """`array`, split as `model` is. The choice is compiled away once it has handed that on."""
    return jnp.where(False, cast(model, array.dtype), split_like(fenced(array), model))

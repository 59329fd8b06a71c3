"""A compiler trick that keeps the split which suits a matrix step from spreading.

On an Auto mesh the partitioner hands a split on through every operation, forwards and backwards. So
replicated parameters and moments would come out of their first step split, and compile again.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from optax_extras._sharding.placement import split_like, tied_to

_NEITHER_WAY = 0


@functools.cache
def _fence() -> Callable[[jax.Array], jax.Array]:
    """JAX has no function for this operation of its partitioner. It has no rule for `vmap` or `grad`."""
    from jax.extend import core
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import sdy
    from jax.interpreters import mlir

    def lowered(_: Any, operand: Any) -> list[Any]:
        direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _NEITHER_WAY)
        return [sdy.propagation_barrier(operand, direction)]

    primitive = core.Primitive("sharding_fence")
    primitive.def_impl(lambda array: array)
    primitive.def_abstract_eval(lambda kind: kind)
    mlir.register_lowering(primitive, lowered)
    return primitive.bind


def fenced(array: jax.Array) -> jax.Array:
    """`array`, whose split says nothing about that of the original."""
    return _fence()(array) if jax.typeof(array).sharding.mesh.auto_axes else array


def placed_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """`array`, split as `model` is."""
    return tied_to(model, split_like(fenced(array), model))

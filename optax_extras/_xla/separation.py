"""Tricks that keep the large leaves in kernels of their own.

A GPU's compiler joins kernels that read the same small array. That saves launches for small leaves. But
a kernel for many large ones waits for all their gradients, so none can be freed during the backward pass.
"""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# From this size on, a leaf's kernel takes longer than its launch.
_APART = 2**19


def flat_position(indices: Sequence[jax.Array], shape: Sequence[int]) -> jax.Array:
    """The sum of each index times its stride. XLA would store that product once for all leaves of a shape."""
    total = jnp.zeros((), np.uint32)
    is_large = bool(indices) and indices[0].size >= _APART
    mixed = sum(indices) if is_large else None  # It varies along every axis, so it is not worth storing.
    for axis, index in enumerate(indices):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        total = total + (index * stride if mixed is None else (index + mixed) * stride - mixed * stride)
    return total


def rows_for_leaves(table: jax.Array, sizes: Sequence[int]) -> Iterator[jax.Array]:
    """A row for each leaf of these sizes. Behind one more barrier, the table looks like another array."""
    disguised = table
    for row, size in enumerate(sizes):
        if size >= _APART:
            disguised = lax.optimization_barrier(disguised)
        yield (disguised if size >= _APART else table)[row]


def as_operand(constant: int) -> jax.Array:
    """A uint32 that a kernel reads. Written into it, it would make each leaf's kernel another to compile."""
    return lax.optimization_barrier(np.uint32(constant))

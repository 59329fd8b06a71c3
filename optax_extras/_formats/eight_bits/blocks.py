"""Cuts a leaf into blocks of neighbouring elements, by its global shape alone."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._base.types import Shape
from optax_extras._sharding.placement import explicit_sharding, split_like

# These decide what checkpoints hold, so they never change.
SMALLEST_LEAF, SHORTEST, LONGEST, USUAL = 1024, 64, 255, 128


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Blocks:
    """Each block is `length` places along `axis`, by the whole of every later axis."""

    axis: int
    length: int

    def shape(self, leaf: Shape) -> Shape:
        return (*[1] * self.axis, self.length, *leaf[self.axis + 1 :])

    def counts(self, shape: Shape) -> Shape:
        """The number of blocks along each axis. The last may be short."""
        return (*shape[: self.axis], -(-shape[self.axis] // self.length), *[1] * len(shape[self.axis + 1 :]))

    def are_cut(self, shape: Shape, dimension: int, devices: int) -> bool:
        """Whether a block lies on two devices, if so many split that dimension."""
        if devices == 1 or dimension < self.axis:
            return False
        return dimension > self.axis or shape[dimension] % (devices * self.length) != 0

    def _whole(self, leaf: jax.Array) -> jax.NamedSharding | None:
        """On an Explicit mesh, the sharding of `leaf` without the splits that cut a block."""
        if (sharding := explicit_sharding(leaf)) is None:
            return None
        shard = sharding.shard_shape(leaf.shape)
        cut = [
            self.are_cut(leaf.shape, d, leaf.shape[d] // shard[d]) or d > self.axis for d in range(leaf.ndim)
        ]
        return sharding.update(
            spec=jax.P(*(None if c else p for c, p in zip(cut, sharding.spec, strict=True)))
        )

    def reduce(self, leaf: jax.Array, rows: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """A value for each block. `rows` reduces a last axis, and must not mind zeros added to it."""
        counts, sharding = self.counts(leaf.shape), self._whole(leaf)
        leaf = leaf if sharding is None else jax.sharding.reshard(leaf, sharding)
        if missing := -leaf.shape[self.axis] % self.length:
            leaf = jnp.pad(leaf, [(0, missing * (axis == self.axis)) for axis in range(leaf.ndim)])
        if sharding is not None:
            sharding = sharding.update(spec=jax.P(*sharding.spec[: self.axis + 1], None))
        shape = (*counts[: self.axis + 1], leaf.size // math.prod(counts))
        found = rows(lax.reshape(leaf, shape, out_sharding=sharding))
        return jnp.expand_dims(found, range(self.axis + 1, leaf.ndim))

    def broadcast(self, values: jax.Array, leaf: jax.Array) -> jax.Array:
        """The value of its block, for each element of `leaf`."""
        axis, sharding = self.axis, self._whole(leaf)
        if sharding is not None or explicit_sharding(values) is not None:
            values = jax.sharding.reshard(values, sharding or jax.typeof(leaf).sharding)
        later = leaf.shape[axis + 1 :]
        repeated = jnp.broadcast_to(
            jnp.expand_dims(values, axis + 1), (*values.shape[: axis + 1], self.length, *later)
        )
        padded = (*leaf.shape[:axis], values.shape[axis] * self.length, *later)
        repeated = lax.reshape(repeated, padded, out_sharding=sharding)
        if padded != leaf.shape:
            repeated = lax.slice_in_dim(repeated, 0, leaf.shape[axis], axis=axis)
        return split_like(repeated, leaf)


@functools.cache
def blocks_of(shape: Shape) -> Blocks | None:
    """The blocks of a leaf, or `None` if it is too small to be worth any."""
    if math.prod(shape) < SMALLEST_LEAF:
        return None
    axis = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= SHORTEST)
    size, width = shape[axis], math.prod(shape[axis + 1 :])
    lengths = [n for n in range(-(-SHORTEST // width), LONGEST // width + 1) if size % n == 0]
    # The length whose blocks can be halved between devices most often; among equals, the shortest.
    return Blocks(axis, min(lengths, key=lambda n: n & -n, default=-(-USUAL // width)))

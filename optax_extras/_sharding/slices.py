"""Work on layers that stay cut along one axis, because there are too few of them to scatter."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_extras._base.types import AxisNames
from optax_extras._sharding import scattering
from optax_extras._sharding.splits import Shard


def _for_all_layers(work: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """From within a `vmap` over layers, calls `work` once on the arrays of them all."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: work(*(array[None] for array in arrays))[0])
    mapped.def_vmap(lambda _, __, *batches: (work(*batches), True))
    return mapped(*arrays)


class Cut(NamedTuple):
    """Each device holds a slice of a layer along `axis`, and some rows of each square matrix beside it.

    Without mesh axes the layer is whole, and no method does anything but its arithmetic.
    """

    axis: int | None = None
    mesh_axes: AxisNames = ()

    def along(self, axis: int) -> "Cut":
        """This cut, as work along one axis of the layer sees it."""
        return self if axis == self.axis else UNCUT

    def joined(self, part: jax.Array, axis: int) -> jax.Array:
        return lax.all_gather(part, self.mesh_axes, axis=axis, tiled=True) if self.mesh_axes else part

    def own(self, whole: jax.Array, axis: int) -> jax.Array:
        return scattering.own_part(whole, axis, self.mesh_axes) if self.mesh_axes else whole

    def summed(self, term: jax.Array, axis: int) -> jax.Array:
        """This device's slice of the sum of all devices' terms."""
        if not self.mesh_axes:
            return term
        return lax.psum_scatter(term, self.mesh_axes, scatter_dimension=axis, tiled=True)

    def times(self, multiply: Callable[..., jax.Array], left: jax.Array, right: jax.Array) -> jax.Array:
        """Rows of the product of two squares. Each device needs all of `right`, and gets half at a time."""
        if not self.mesh_axes:
            return multiply(left, right)

        def turn(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            return multiply(pair[0], self.joined(pair[1], 0))

        def in_turns(lefts: jax.Array, rights: jax.Array) -> jax.Array:
            return jnp.concatenate(
                [lax.map(turn, (lefts, half)) for half in jnp.array_split(rights, 2, -1)], -1
            )

        return _for_all_layers(in_turns, left, right)

    def on_whole(self, change: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
        """Rows of a function of a whole square, which one device computes for each layer."""
        if not self.mesh_axes:
            return change(rows)
        shard, axes = Shard((self.mesh_axes, ())), self.mesh_axes[::-1]

        def on_one_device(batch: jax.Array) -> jax.Array:
            return scattering.gather_layers(
                jax.vmap(change)(scattering.scatter_layers(batch, shard, axes)), shard, axes, len(batch)
            )

        return _for_all_layers(on_one_device, rows)


UNCUT = Cut()


def _moves(shard: Shard, axis: int) -> list[tuple[str, int]]:
    """The mesh axes that cut other dimensions of a layer, each with its dimension."""
    return [(name, d) for d, names in enumerate(shard.by_dimension) for name in names[::-1] if d != axis]


def cut_along(shard: Shard, axis: int) -> Cut:
    return Cut(axis, (*shard.axes_of(axis), *(name for name, _ in _moves(shard, axis))))


def recut(batch: jax.Array, shard: Shard, axis: int, *, back: bool = False) -> jax.Array:
    """From the part `shard` of each layer in `batch` to its slice along `axis`, or back."""
    first = batch.ndim - len(shard.by_dimension)
    for name, dimension in _moves(shard, axis)[:: -1 if back else 1]:
        split, join = (dimension, axis) if back else (axis, dimension)
        batch = lax.all_to_all(batch, name, first + split, first + join, tiled=True)
    return batch

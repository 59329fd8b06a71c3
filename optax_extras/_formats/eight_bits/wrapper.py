"""Moments stored in 8 bits, with a scale for each block."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import Path, PyTree
from optax_extras._engine import Context, Leaves, Step, Transformation, kinds, public
from optax_extras._engine.noise import Noise, seed_of
from optax_extras._formats.eight_bits.blocks import Blocks, blocks_of
from optax_extras._formats.eight_bits.codes import code_for
from optax_extras._formats.eight_bits.slot import PACKING, EightBitSlot, nearest_codes
from optax_extras._formats.find_moments import map_moments
from optax_extras._formats.packed import PackedFormat
from optax_extras._interop.opaque import Opaque, node_of
from optax_extras._numerics.dtypes import widened
from optax_extras._sharding import boxes
from optax_extras._sharding.placement import allocated, zeros_like
from optax_extras._sharding.splits import Shard, ShardSpec, split_of
from optax_extras._state import Moment, Role, find, state_type
from optax_extras._tree import paths
from optax_extras._tree.options import Option
from optax_extras._xla import fusion


@state_type(Role.SEED, "format")
class EightBitState(NamedTuple):
    """The step count, which seeds the rounding, and the inner state, whose moments are `EightBitMoment`s."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree


@state_type(None, "8-bit", packing=PACKING)
class EightBitMoment(NamedTuple):
    """Two trees like the parameters: a byte for each element, and a scale for each block.

    Where a leaf keeps its precision, its scales are its values.
    """

    codes: PyTree
    scales: PyTree


def _blocks(entry: paths.Entry, shard_specs: Mapping[Path, ShardSpec]) -> tuple[Blocks | None, Shard]:
    shard = split_of(entry.value, entry.name, shard_specs.get(entry.path)).shard(entry.value.ndim, entry.name)
    shape = shard.whole_shape(entry.value.shape)
    blocks = blocks_of(shape)
    for dimension, (whole, part) in enumerate(zip(shape, entry.value.shape, strict=True)):
        if blocks is not None and blocks.are_cut(shape, dimension, whole // part):
            raise ValueError(
                f"`shard_map` splits dimension {dimension} of '{entry.name}' into parts of {part}, which"
                f" cuts its blocks: a leaf of shape {shape} has blocks of shape {blocks.shape(shape)}."
                " Split it along an earlier dimension or over fewer devices, or update under `jit`."
            )
    return blocks, shard


def _first_moment(
    tree: PyTree, declared: Moment | None, params: PyTree, shard_specs: Mapping[Path, ShardSpec]
) -> EightBitMoment:
    code = code_for(declared)
    weights, pairs = {entry.path: entry.value for entry in paths.leaves(params)}, []
    for entry in paths.leaves(tree):
        value, weight = jnp.asarray(widened(entry.value)), weights.get(entry.path)
        if weight is not None and weight.shape == value.shape:
            value += zeros_like(weight, value.dtype)  # optax's own zeros would lose their sharding.
        blocks, _ = _blocks(entry._replace(value=value), shard_specs)
        if blocks is None or value.dtype != np.float32:  # It keeps its precision.
            pairs.append((zeros_like(value, code.dtype), value))
        else:
            pairs.append(nearest_codes(value, code, blocks))
    codes, scales = (jax.tree.unflatten(jax.tree.structure(tree), [p[i] for p in pairs]) for i in (0, 1))
    return EightBitMoment(codes, jax.tree.map(_with_fitting_names, scales, codes, is_leaf=paths.is_box))


def _with_fitting_names(scales: Any, codes: Any) -> Any:
    """Of the mesh axes that one of Flax's boxes names, the scales keep those that divide them."""
    arrays = jax.tree.leaves((scales, codes))
    if not arrays or boxes.names_of(scales, rank := arrays[0].ndim) is None:
        return scales
    axes = boxes.fitting_axes(scales, arrays[1].shape, arrays[0].shape)
    return boxes.boxed_like(scales, rank, axes, arrays[0]) if None in axes else scales


class EightBitFormat(PackedFormat):
    shard_axes: Option[ShardSpec]

    def start(self, params: PyTree, context: Context) -> EightBitState:
        def start(params: PyTree) -> PyTree:
            leaves = Leaves(params)
            init = functools.partial(self.start_inner, leaves, context)
            first = functools.partial(
                _first_moment, params=params, shard_specs=self.shard_specs(self.shard_axes, leaves, context)
            )
            return map_moments(first, init(params), params, init)

        # Compiled, so that the float32 moments never exist: they may not fit.
        params = allocated(params)
        return EightBitState(Leaves(params).counter(), jax.jit(start, keep_unused=True)(params))

    def advance(self, step: Step, state: EightBitState) -> EightBitState:
        specs = self.shard_specs(self.shard_axes, step, step.context)
        state = self.run_in_slots(
            step, state, EightBitMoment, functools.partial(_slot, seed_of(state.count), specs)
        )
        if isinstance(self.inner, Opaque):
            _move_after_the_codes(step, state.inner_state)
        return state


def _move_after_the_codes(step: Step, state: PyTree) -> None:
    """An opaque stage's updates do not read its codes, so a GPU might write the two in separate passes."""
    moments = [{e.path: e.value for e in paths.leaves(each.codes)} for each in find(state, EightBitMoment)]

    def after_the_codes(index: int, update: jax.Array) -> jax.Array:
        path = step.entries[index].path
        codes = [moment[path] for moment in moments if path in moment and moment[path].shape == update.shape]
        return fusion.after(update, codes)

    step.map(after_the_codes)


def _slot(
    seed: jax.Array, specs: Mapping[Path, ShardSpec], entry: paths.Entry, scales: Any, moment: Any, draw: int
) -> EightBitSlot:
    (blocks, shard), code = _blocks(entry, specs), code_for(moment)
    if blocks is None or blocks.counts(entry.value.shape) != scales.shape or entry.value.dtype != code.dtype:
        raise ValueError(
            f"the state has {entry.value.dtype} codes of shape {entry.value.shape} at '{entry.name}', with"
            f" scales of shape {scales.shape}, which `init` does not give. Inside `shard_map`, split the"
            " scales as their parameter is split, and give `shard_axes` the parameters' PartitionSpecs."
        )
    noise = Noise.of(seed, entry.path, shard, draw=draw)
    return EightBitSlot(jnp.asarray(entry.value), jnp.asarray(scales), noise, blocks, code)


@public
def with_8bit_state(
    tx: optax.GradientTransformation, *, shard_axes: kinds.ShardAxes = None
) -> Transformation:
    """Block-wise 8-bit quantization of the optimizer state, which then takes about a quarter of the memory.

    In each moment, a block of 64 to 255 neighbours shares a float32 scale. Arithmetic stays in float32, and
    rounding is stochastic, with noise that depends only on the step, the leaf and the position in
    the whole leaf. Leaves of fewer than 1,024 elements, and complex or float64 ones, keep their
    precision. So do accumulated gradients, master weights, and what `init` copies from the parameters.

    Args:
        tx: Any gradient transformation.
        shard_axes: How the parameters are sharded inside `shard_map`; by default, the `shard_axes` of `tx`.

    Examples:
        >>> state = ox.with_8bit_state(ox.adamw(1e-3)).init(jnp.zeros((1000, 1024)))
        >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1_024_000, 3)
        2.125
    """
    return EightBitFormat(node_of(tx), shard_axes).transformation()

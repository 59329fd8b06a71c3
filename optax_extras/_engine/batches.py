"""Gathers the leaves of one shape into batches, for a rule that needs whole layers."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax

from optax_extras._base.types import FrozenTree
from optax_extras._engine import spreading
from optax_extras._engine.spreading import Arrays, Stack
from optax_extras._xla.fusion import in_order
from optax_extras._xla.tracing import traced_once, zeros_unless


class LayerRule(FrozenTree):
    """An algorithm's maths for one layer. Its fields are hyperparameters."""

    # What its statistics are called in a message.
    statistics: ClassVar[str] = "statistics"
    # Saves scratch memory, but keeps one batch's communication from overlapping another's arithmetic.
    one_batch_at_a_time: ClassVar[bool] = False
    # If not, its branches and loops would fail `shard_map`'s checks of which arrays differ between devices.
    written_for_shard_map: ClassVar[bool] = True

    def on_layer(self, t: Any, option: Any, layer: Arrays) -> Arrays:
        """From the gradient, the moments and the statistics, to the direction and their next values."""
        raise NotImplementedError

    def in_place(self, t: Any, stack: Stack) -> Arrays:
        """The same for all the layers of a leaf that joins no batch."""
        maths = functools.partial(self.on_layer, t, stack.option)
        for _ in range(stack.layer_axes):
            maths = jax.vmap(maths)
        return maths(stack.arrays)

    def on_batch(self, t: Any, stacks: list[Stack]) -> list[Arrays]:
        """The same for leaves that are alike. Override it to do some of the work where their shards lie."""
        return spreading.spread(_in_full_precision, (self, t), stacks, checked=self.written_for_shard_map)


def _in_full_precision(rule: LayerRule, t: Any, option: Any, layer: Arrays) -> Arrays:
    with jax.default_matmul_precision("highest"):
        return rule.on_layer(t, option, layer)


@traced_once
def _batch(rule: LayerRule, t: Any, stacks: list[Stack], wanted: jax.Array | None) -> list[Arrays]:
    work = functools.partial(rule.on_batch, t, stacks)
    return work() if wanted is None else zeros_unless(wanted, work)


def _batches(stacks: Mapping[int, Stack]) -> Iterator[list[int]]:
    groups = collections.defaultdict(list)
    for index, stack in stacks.items():
        arrays, structure = jax.tree.flatten(stack.arrays)
        groups[structure, *map(jax.typeof, arrays), *stack[1:]].append(index)
    for indices in groups.values():
        first = stacks[indices[0]]
        shape, devices = first.shard.whole_shape(first.arrays.like_leaf[0].shape), first.devices
        sizes = [math.prod(shape)] * len(first.arrays.like_leaf)
        size = spreading.bulk([*sizes, *(array.size for array in jax.tree.leaves(first.arrays.beside))])
        fewest = devices // math.gcd(devices, math.prod(shape[: first.layer_axes]))  # That leave none idle.
        most = fewest * max(1, spreading.AT_ONCE * devices // (fewest * size))
        yield from (indices[start : start + most] for start in range(0, len(indices), most))


def in_batches(
    rule: LayerRule, t: Any, stacks: Mapping[int, Stack], wanted: jax.Array | None
) -> dict[int, Arrays]:
    """The rule's results for each stack. Where `wanted` is false they are zeros, at no cost."""
    results: dict[int, Arrays] = {}
    last: list[int] = []
    for indices in _batches(stacks):
        batch = [stacks[index] for index in indices]
        if last and rule.one_batch_at_a_time:
            done, arrays = in_order([results[index] for index in last], [stack.arrays for stack in batch])
            results.update(zip(last, done, strict=True))
            batch = [stack.holding(*later) for stack, later in zip(batch, arrays, strict=True)]
        results.update(zip(last := indices, _batch(rule, t, batch, wanted), strict=True))
    return results

"""The gradients and weights that `accumulate` would misread, and refuses."""

import inspect
import warnings
from collections.abc import Container, Sequence

import jax

from optax_extras._base.types import AxisNames, Path, is_traced
from optax_extras._engine import Node, Step
from optax_extras._engine.shard_specs import shard_specs_of
from optax_extras._interop.opaque import Opaque
from optax_extras._sharding.splits import differing, require_bound


def names_argument(stage: Node, argument: str) -> bool:
    """Whether this is not one of ours, and says that it reads `argument`."""
    return isinstance(stage, Opaque) and argument in inspect.signature(stage.tx.update).parameters


def require_replicas(step: Step, axes: AxisNames, inner: Node) -> None:
    """`axes` must be those of replicas, which every skipping wrapper further out knows about."""
    require_bound(axes)
    if (agreed := step.context.held.skipping_over) is not None and not agreed.issuperset(axes):
        raise ValueError(
            "one of optax's combinators hides `axis_name` from a skipping wrapper further out, so the"
            " members of this `vmap` would not skip together. Use `optax_extras.chain` or `partition`"
            " in its place."
        )
    for path, shard_spec in shard_specs_of(inner.descendants(step.tree, step.context)):
        if isinstance(shard_spec, jax.P) and set(axes) & set(jax.tree.leaves(tuple(shard_spec))):
            raise ValueError(
                f"`axis_name` would average the shards of '{'/'.join(path)}', which `shard_axes` splits"
                " over it. Reduce the gradients yourself, and leave `axis_name` out."
            )


def require_own_gradients(step: Step, axes: AxisNames, leaves: Container[Path]) -> None:
    """Where `shard_map` knows that a gradient is the same on all devices, it has summed it over them."""
    weight = step.context.extra.get("weight")
    if isinstance(weight, int | float) and weight == 0:  # Any zeros will do to end a cycle.
        return
    for entry, gradient in zip(step.entries, step.given, strict=True):
        for axis in axes if entry.path in leaves and is_traced(gradient) else ():
            if not differing(gradient, (axis,)) and jax.lax.axis_size(axis) > 1:
                raise ValueError(
                    f"`axis_name` needs each device's own gradient, but that of '{entry.name}' has been"
                    f" summed or averaged over {axis!r}, as `jax.grad` does for replicated parameters."
                    f' Differentiate `jax.lax.pcast(params, {axis!r}, to="varying")`, or drop `axis_name`.'
                    " If it is a constant of your own, `pcast` that too."
                )


def require_a_reader_of_weight(nodes: Sequence[Node]) -> None:
    """No `accumulate` uses this call's `weight`, so it can only be meant for a stage that is not ours."""
    advice = "`weight` would be ignored. Pass `weighted=True` to use it."
    if not any(node.is_opaque for node in nodes):
        raise TypeError(advice)
    if not any(names_argument(node, "weight") for node in nodes):
        warnings.warn(f"accumulate: {advice}", stacklevel=3)

"""Hutchinson's estimate of the Hessian's diagonal."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._base.types import AxisNames, PerLeaf, PyTree
from optax_extras._curvature.devices import Devices
from optax_extras._curvature.probes import checked_key, draw_seeds, probe
from optax_extras._curvature.products import MODES, Vector, linearize_gradient, tree_of
from optax_extras._engine import Leaves
from optax_extras._numerics.dtypes import at_least_float32, cast, dtype_of, real_dtype
from optax_extras._sharding.placement import zeros_like
from optax_extras._sharding.splits import axis_names, read_shard_spec
from optax_extras._tree.options import Option

_NAME = "value_grad_and_hessian_diag"


def _signed_product(signs: jax.Array, product: jax.Array) -> jax.Array:
    value = cast(signs * product, at_least_float32(product.dtype))
    # For a complex number, the mean of the curvatures along its real and imaginary parts.
    return value.real / 2 if jnp.iscomplexobj(value) else value


def _mean_estimate(estimate: Callable[[jax.Array], Vector], seeds: jax.Array, leaves: Vector) -> Vector:
    if len(seeds) == 1:
        return estimate(seeds[0])

    def add(sums: Vector, seed: jax.Array) -> tuple[Vector, None]:
        return [total + term for total, term in zip(sums, estimate(seed), strict=True)], None

    sums, _ = lax.scan(add, [zeros_like(leaf, real_dtype(leaf.dtype)) for leaf in leaves], seeds)
    return [total / len(seeds) for total in sums]


def value_grad_and_hessian_diag(
    loss: Callable[..., Any],
    *,
    has_aux: bool = False,
    num_samples: int = 1,
    mode: str = "auto",
    axis_name: str | AxisNames | None = None,
    shard_axes: PerLeaf = None,
) -> Callable[..., tuple[Any, PyTree, PyTree]]:
    """Like `jax.value_and_grad`, with an unbiased estimate of the Hessian's diagonal as well.

    The estimate is the signed `z ⊙ Hz` for random signs `z`, in at least float32. All three
    results come from one run of `loss`, so they share a batch, a dropout mask and one update
    of any statistics. Integer leaves get zeros.

    Args:
        loss: A function `loss(params, *args, **kwargs)` that gives a real scalar.
        has_aux: Whether `loss` gives `(value, aux)`.
        num_samples: The number of probes to average. Memory does not grow with it.
        mode: `"forward"` (forward over reverse, the cheaper), `"reverse"`, or `"auto"`:
            forward unless a `custom_vjp` forbids it.
        axis_name: The data-parallel axis of an enclosing `shard_map` or `pmap`. The value,
            gradient and estimate become means over it; `aux` stays each device's own.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Returns:
        A function `(params, *args, key, **kwargs)` that gives `(value, grads, diag)`, or
        `((value, aux), grads, diag)`. Give it a new `key` at every step.

    Examples:
        >>> derivatives = ox.value_grad_and_hessian_diag(lambda x: 3 * x**2)
        >>> [float(result) for result in derivatives(5.0, key=jax.random.key(0))]
        [75.0, 30.0, 6.0]
    """
    with errors_from(_NAME):
        if not callable(loss):
            raise TypeError(f"`loss` must be a function of the parameters, got {loss!r}.")
        has_aux = checks.flag("has_aux", has_aux)
        num_samples = checks.positive_integer("num_samples", num_samples)
        checks.choice("mode", mode, MODES)
        data_axes, shard_specs = axis_names(axis_name), Option("shard_axes", shard_axes, read_shard_spec)

    @errors_from(_NAME)
    def derivatives(
        params: PyTree, /, *args: Any, key: jax.Array, **kwargs: Any
    ) -> tuple[Any, PyTree, PyTree]:
        key, found = checked_key(key), Leaves(params)
        splits = [split.axes for split in found.splits(shard_specs)]
        leaves = [cast(entry.value, dtype_of(entry.value)) for entry in found.entries]

        def local_loss(values: Vector) -> tuple[jax.Array, Any]:
            return checks.value_and_aux(
                loss(tree_of(params, values, lambda leaf: leaf), *args, **kwargs), has_aux
            )

        devices = Devices(data_axes, splits, lambda values: local_loss(values)[0], leaves)

        def objective(values: Vector) -> tuple[jax.Array, Any]:
            value, aux = local_loss(values)
            return devices.share(value), (value, aux)

        (_, (value, aux)), gradients, multiply = linearize_gradient(objective, leaves, mode)

        def estimate(seeds: jax.Array) -> Vector:
            signs = probe(leaves, seeds, splits)
            return list(map(_signed_product, signs, multiply(signs)))

        diag = _mean_estimate(estimate, draw_seeds(key, num_samples, len(leaves), devices.all), leaves)
        value = devices.mean(value)
        return (
            (value, aux) if has_aux else value,
            tree_of(params, devices.total(gradients), jnp.zeros_like),
            tree_of(params, devices.total(diag), lambda leaf: jnp.zeros_like(leaf, np.float32)),
        )

    return derivatives

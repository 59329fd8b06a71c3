"""An estimate of the Gauss-Newton matrix's diagonal, from first derivatives alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_extras._base import checks
from optax_extras._base.checks import errors_from
from optax_extras._base.types import AxisNames, PyTree, Scalar
from optax_extras._curvature.devices import Devices
from optax_extras._curvature.probes import SAMPLED_ERRORS, checked_key, draw_seeds
from optax_extras._curvature.products import Vector, linearize_gradient, tree_of
from optax_extras._curvature.tail import Program, tail_of, traced_once
from optax_extras._engine import Leaves
from optax_extras._numerics.averages import safe_sqrt
from optax_extras._numerics.dtypes import abs_squared, at_least_float32, cast, dtype_of, like
from optax_extras._sharding.placement import split_like, vary_over, varying_axes, zeros_like
from optax_extras._sharding.splits import Shard, axis_names, differing, sum_over_devices

_NAME = "value_grad_and_gauss_newton_diag"


def value_outputs_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2 + has_aux:
        wanted = "(value, outputs, aux)" if has_aux else "(value, outputs)"
        got = f"{len(result)} results" if isinstance(result, tuple | list) else type(result).__name__
        raise TypeError(f"with `has_aux={has_aux}` the loss must give {wanted}, got {got}.")
    return result[0], result[1], result[2] if has_aux else None


def _check_results(value: Any, outputs: Any, likelihood: str) -> None:
    def is_real(array: Any) -> bool:
        return isinstance(array, jax.Array) and bool(jnp.issubdtype(array.dtype, jnp.floating))

    if not is_real(value) or value.ndim:
        raise TypeError(f"the loss's `value` must be one real number, got {value!r}.")
    if not is_real(outputs) or not outputs.ndim or not outputs.size:
        raise TypeError(f"the loss's `outputs` must be a real array with at least one axis, got {outputs!r}.")
    if likelihood == "softmax" and outputs.shape[-1] == 1:
        raise ValueError(
            "the loss's `outputs` have one class, whose softmax is constant. For a sigmoid or a squared"
            ' error, pass `likelihood="gaussian"`.'
        )


def _check_devices(data_axes: AxisNames, found: Leaves, value: jax.Array, outputs: jax.Array) -> None:
    for entry in found.entries:
        if axes := set(varying_axes(entry.value)) & set(data_axes):
            raise ValueError(
                f"'{entry.name}' differs between the devices of `axis_name` {sorted(axes)}, which must hold"
                " copies of the parameters. Gather it first, or take the derivatives under `jit`."
            )
    for axis in set(varying_axes(outputs)) - set(data_axes):
        if not all(axis in varying_axes(array) for array in (value, *(e.value for e in found.entries))):
            raise ValueError(
                f"the loss's `outputs` differ between devices over {axis!r}. If that splits the examples,"
                " pass it as `axis_name`. If it splits their last axis, gather that in the loss."
            )


def _shares(example_weights: Any, outputs: jax.Array, devices: AxisNames) -> jax.Array:
    """Each example's share of the weight of all, on a last axis of length 1."""
    shape = outputs.shape[:-1]
    weights = jnp.ones(shape) if example_weights is None else jnp.asarray(example_weights)
    if weights.ndim != len(shape) or any(n not in (1, m) for n, m in zip(weights.shape, shape, strict=True)):
        raise ValueError(
            f"`example_weights` must have the shape of `outputs` without its last axis, {shape},"
            f" got {weights.shape}."
        )
    # An array's values would have to come back from its devices, if they are known at all.
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(example_weights))
    if (
        on_host
        and example_weights is not None
        and not all(w in checks.NON_NEGATIVE for w in np.unique(example_weights))
    ):
        raise ValueError("`example_weights` must be finite and not negative.")
    weights = split_like(jnp.broadcast_to(weights.astype(outputs.dtype), shape), outputs.sum(-1))
    weights = vary_over(weights, tuple(axis for axis in devices if axis in varying_axes(outputs)))
    total = sum_over_devices(weights.sum(), devices)
    return jnp.expand_dims(weights / jnp.where(total == 0, 1, jnp.abs(total)), -1)


def _towards_the_runner_up(logits: jax.Array) -> jax.Array:
    """Along the likeliest class, the curvature would be a difference of numbers near 1."""
    classes = lax.broadcasted_iota(np.int32, logits.shape, logits.ndim - 1)

    def is_largest(values: jax.Array) -> jax.Array:
        return classes == jnp.argmax(values, -1, keepdims=True).astype(np.int32)

    # This length gives the product a gradient's size, and fits the range of float16.
    length = 1 / jnp.maximum(jax.nn.softmax(logits), 2.0**-12)
    return jnp.where(is_largest(jnp.where(is_largest(logits), -np.inf, logits)), length, 0)


def _weights_in(
    tail: Callable[[jax.Array], jax.Array],
    likelihood: str,
    outputs: jax.Array,
    errors: jax.Array,
    scale: Scalar,
    devices: AxisNames,
) -> jax.Array | None:
    """The loss's curvature over the likelihood's, by example or squared error; `None` if it has none."""
    mean: Any = jax.nn.softmax if likelihood == "softmax" else jnp.asarray

    def scaled(point: Vector) -> tuple[jax.Array, None]:
        return (value := tail(point[0])) * like(scale, value), None

    def products(direction: jax.Array) -> Vector:
        """With the Hessians of the loss and of the likelihood, whose gradient is `mean(outputs) - labels`."""
        try:
            (found,) = linearize_gradient(scaled, [outputs], "auto")[2]([direction])
            return [found, jax.jvp(mean, [outputs], [direction])[1]]
        except TypeError:  # A fused loss has no second derivative, but a difference cancels the labels too.
            gradient, moved = jax.grad(scaled, has_aux=True), outputs + direction
            return [gradient([moved])[0][0] - gradient([outputs])[0][0], mean(moved) - mean(outputs)]

    direction = _towards_the_runner_up(outputs) if likelihood == "softmax" else jnp.ones_like(outputs)
    program = Program(products, direction)
    (argument,), (of_the_loss, _) = program.arguments, program.results
    if argument not in program.needs(of_the_loss)[1]:
        return None
    # A policy gradient's weights have signs, and count by their size.
    found, usual = (jnp.abs(direction * program.value_of(result)) for result in program.results)
    if likelihood == "softmax":
        found, usual = (array.sum(-1, keepdims=True) for array in (found, usual))
        # An example that is so certain adds nothing.
        return jnp.where(usual > 1e-20, found / like(scale, found) / jnp.maximum(usual, 1e-20), 0)
    # A loss that ignores a shift of all outputs, as a softmax does, holds no squared errors to weigh.
    at_random = jnp.abs(program.value_of(of_the_loss, argument, errors))
    is_blind = sum_over_devices(jnp.sum(20 * found - at_random), devices) < 0
    return jnp.where(is_blind, _shares(None, outputs, devices), found / like(scale, found))


def _weights_of_log_probabilities(
    tail: Callable[[jax.Array], jax.Array],
    outputs: jax.Array,
    errors: jax.Array,
    scale: Scalar,
    devices: AxisNames,
) -> jax.Array | None:
    """For a loss that is linear in its outputs, as cross-entropy is if they are normalised already."""
    weights = _weights_in(lambda x: tail(jax.nn.log_softmax(x)), "softmax", outputs, errors, scale, devices)
    if weights is None:
        return None
    is_other = (weights > 0) & (jnp.abs(jax.nn.logsumexp(outputs, -1, keepdims=True)) > 0.1)
    return jnp.where(sum_over_devices(is_other.sum(), devices) > 0, _shares(None, outputs, devices), weights)


def value_grad_and_gauss_newton_diag(
    loss: Callable[..., Any],
    *,
    likelihood: str = "softmax",
    has_aux: bool = False,
    axis_name: str | AxisNames | None = None,
) -> Callable[..., tuple[Any, PyTree, PyTree]]:
    """Like `jax.value_and_grad`, with an unbiased estimate of the Gauss-Newton matrix's diagonal as well.

    That is the curvature of the loss along its outputs, with the model taken as linear. Each example counts
    as much as the loss makes it, so a mask, a sum or a factor is allowed for. The estimate is the squared
    gradient for labels drawn from the model, in at least float32. It takes one forward and two backward
    passes, and no second derivative of the model, so fused attention works.

    Args:
        loss: A function `loss(params, *args, **kwargs)` that gives `(value, outputs)`. The last axis of
            `outputs` holds one example's logits or predictions, and all others index examples.
        likelihood: `"softmax"` for cross-entropy, or `"gaussian"` for ½‖error‖².
        has_aux: Whether `loss` gives `(value, outputs, aux)`.
        axis_name: The data-parallel axis of an enclosing `shard_map` or `pmap`. The value and gradient
            become means over it, and the estimate is that of all devices' examples.

    Returns:
        A function `(params, *args, key, example_weights=None, loss_scale=1.0, **kwargs)` that gives
        `(value, grads, diag)`, or `((value, aux), grads, diag)`. Give it a new `key` at every step.
        `example_weights` makes the estimate that of the likelihood's weighted mean, whatever `value` is;
        `loss` does not get it. `grads` and `diag` come back multiplied by `loss_scale`, and `value` does not.

    Examples:
        >>> def loss(logits):
        ...     return -jax.nn.log_softmax(logits)[0], logits
        >>> derivatives = ox.value_grad_and_gauss_newton_diag(loss)
        >>> value, grads, diag = derivatives(jnp.zeros(2), key=jax.random.key(0))
        >>> grads.tolist(), diag.tolist()
        ([-0.5, 0.5], [0.25, 0.25])
    """
    with errors_from(_NAME):
        if not callable(loss):
            raise TypeError(f"`loss` must be a function of the parameters, got {loss!r}.")
        sampled_error = SAMPLED_ERRORS[checks.choice("likelihood", likelihood, tuple(SAMPLED_ERRORS))]
        has_aux, data_axes = checks.flag("has_aux", has_aux), axis_names(axis_name)

    @errors_from(_NAME)
    def derivatives(
        params: PyTree,
        /,
        *args: Any,
        key: jax.Array,
        example_weights: Any = None,
        loss_scale: Scalar = 1.0,
        **kwargs: Any,
    ) -> tuple[Any, PyTree, PyTree]:
        key, found, scale = checked_key(key), Leaves(params), checks.POSITIVE("loss_scale", loss_scale)
        leaves = [cast(entry.value, dtype_of(entry.value)) for entry in found.entries]
        devices = Devices(data_axes, [()] * len(leaves), loss, leaves)

        def forward(values: Vector) -> tuple[tuple[jax.Array, jax.Array], Any]:
            results = loss(tree_of(params, values, lambda leaf: leaf), *args, **kwargs)
            value, outputs, aux = value_outputs_and_aux(results, has_aux)
            _check_results(value, outputs, likelihood)
            _check_devices(data_axes, found, value, outputs)
            value, outputs = (cast(array, at_least_float32(array.dtype)) for array in (value, outputs))
            return (devices.share(value), outputs), (results[0], aux)

        run = traced_once(forward, leaves) if example_weights is None else forward
        tail = tail_of(run, leaves, of_logits=likelihood == "softmax") if example_weights is None else None
        (share, outputs), backward, (value, aux) = jax.vjp(run, leaves, has_aux=True)
        no_share, no_outputs = zeros_like(share, share.dtype), zeros_like(outputs, outputs.dtype)
        gradients = devices.total(backward((no_share + like(scale, share), no_outputs))[0])

        axes = differing(outputs, data_axes)
        examples = math.prod(outputs.shape[:-1]) * math.prod(map(lax.axis_size, axes))
        seeds, shard = draw_seeds(key, 1, 1, data_axes)[0, 0], Shard((axes, *[()] * (outputs.ndim - 1)))
        errors = no_outputs + split_like(sampled_error(outputs, seeds, shard), outputs)
        weights = None if tail is None else _weights_in(tail, likelihood, outputs, errors, scale, axes)
        if weights is None and tail is not None and likelihood == "softmax":
            weights = _weights_of_log_probabilities(tail, outputs, errors, scale, axes)
        if weights is None:
            weights, size = _shares(example_weights, outputs, axes), jnp.asarray(examples**-0.5)
        else:
            size = safe_sqrt(sum_over_devices(weights.mean(-1).sum(), axes) / examples)
            size = jnp.where(size == 0, 1, size)
        # The errors get a gradient's usual size, so that one loss scale suits both backward passes.
        errors = jnp.where(weights == 0, 0, errors * safe_sqrt(weights) * size * like(scale, outputs))

        def squared(sampled: jax.Array) -> jax.Array:
            sampled = cast(sampled, at_least_float32(sampled.dtype))
            # For a complex number, the mean of the curvatures along its real and imaginary parts.
            factor = ((2 if jnp.iscomplexobj(sampled) else 1) * scale) ** -0.5
            return abs_squared(sampled * like(factor, sampled) / like(size, sampled))

        diag = list(map(squared, devices.total(backward((no_share, errors))[0])))
        value = devices.mean(value)
        return (
            (value, aux) if has_aux else value,
            tree_of(params, gradients, jnp.zeros_like),
            tree_of(params, diag, lambda leaf: jnp.zeros_like(leaf, np.float32)),
        )

    return derivatives

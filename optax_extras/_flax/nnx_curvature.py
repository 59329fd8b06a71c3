"""Curvature for NNX models."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_extras._base import checks
from optax_extras._base.types import AxisNames, PerLeaf, Scalar
from optax_extras._curvature.estimator import value_grad_and_hessian_diag
from optax_extras._curvature.gauss_newton import value_grad_and_gauss_newton_diag, value_outputs_and_aux
from optax_extras._flax.nnx_state import PureLoss


def nnx_value_grad_and_hessian_diag(
    loss: Callable[..., Any],
    *,
    wrt: Any = nnx.Param,
    has_aux: bool = False,
    num_samples: int = 1,
    mode: str = "auto",
    axis_name: str | AxisNames | None = None,
    shard_axes: PerLeaf = None,
) -> Callable[..., Any]:
    """`value_grad_and_hessian_diag` for a loss whose first argument is an NNX model.

    Each call draws one dropout mask and updates the model's statistics once. The loss runs on a
    copy: its changes to variables are kept, and those to plain attributes, as by `eval()`, are not.

    Args:
        loss: A function `loss(model, *args, **kwargs)`.
        wrt: The filter of the variables to differentiate, as given to `nnx.Optimizer`.
        has_aux: Whether `loss` gives `(value, aux)`.
        num_samples: The number of probes to average.
        mode: `"auto"`, `"forward"` or `"reverse"`.
        axis_name: The data-parallel axis of an enclosing `shard_map` or `pmap`.
        shard_axes: How the parameters are sharded inside `shard_map`.

    Returns:
        A function `(model, *args, key, **kwargs)` that gives `(value, grads, diag)`.

    Examples:
        >>> from flax import nnx
        >>> from optax_extras.flax import nnx_value_grad_and_hessian_diag
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, ox.adahessian(0.1), wrt=nnx.Param)
        >>> derivatives = nnx_value_grad_and_hessian_diag(lambda model, x: jnp.mean(model(x) ** 2))
        >>> value, grads, diag = derivatives(model, jnp.ones((4, 2)), key=jax.random.key(0))
        >>> _ = optimizer.update(model, grads, hessian_diag=diag)
    """
    differentiate = value_grad_and_hessian_diag(
        lambda params, pure: pure(params),
        has_aux=True,
        num_samples=num_samples,
        mode=mode,
        axis_name=axis_name,
        shard_axes=shard_axes,
    )

    def derivatives(model: nnx.Module, /, *args: Any, key: jax.Array, **kwargs: Any) -> tuple[Any, Any, Any]:
        pure = PureLoss(loss, has_aux, wrt, model, args, kwargs)
        results, grads, diag = differentiate(pure.params, pure, key=key)
        return pure.finish(results), grads, diag

    return derivatives


def nnx_value_grad_and_gauss_newton_diag(
    loss: Callable[..., Any],
    *,
    wrt: Any = nnx.Param,
    likelihood: str = "softmax",
    has_aux: bool = False,
    axis_name: str | AxisNames | None = None,
) -> Callable[..., Any]:
    """`value_grad_and_gauss_newton_diag` for a loss whose first argument is an NNX model.

    The loss runs once, on a copy, as in `nnx_value_grad_and_hessian_diag`.

    Args:
        loss: A function `loss(model, *args, **kwargs)` that gives `(value, outputs)`.
        wrt: The filter of the variables to differentiate, as given to `nnx.Optimizer`.
        likelihood: `"softmax"` for cross-entropy, or `"gaussian"` for ½‖error‖².
        has_aux: Whether `loss` gives `(value, outputs, aux)`.
        axis_name: The data-parallel axis of an enclosing `shard_map` or `pmap`.

    Returns:
        A function `(model, *args, key, example_weights=None, loss_scale=1.0, **kwargs)` that gives
        `(value, grads, diag)`.

    Examples:
        >>> from flax import nnx
        >>> from optax_extras.flax import nnx_value_grad_and_gauss_newton_diag
        >>> def loss(model, x):
        ...     outputs = model(x)
        ...     return jnp.mean(outputs**2) / 2, outputs
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, ox.sophia(0.1), wrt=nnx.Param)
        >>> derivatives = nnx_value_grad_and_gauss_newton_diag(loss, likelihood="gaussian")
        >>> value, grads, diag = derivatives(model, jnp.ones((4, 2)), key=jax.random.key(0))
        >>> _ = optimizer.update(model, grads, hessian_diag=diag)
    """
    has_aux = checks.flag("has_aux", has_aux)

    def paired(model: nnx.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, outputs, aux = value_outputs_and_aux(loss(model, *args, **kwargs), has_aux)
        return value, (outputs, aux)

    def of_params(params: Any, pure: PureLoss) -> tuple[Any, Any, Any]:
        value, ((outputs, aux), changes) = pure(params)
        return value, outputs, (aux, changes)

    differentiate = value_grad_and_gauss_newton_diag(
        of_params, likelihood=likelihood, has_aux=True, axis_name=axis_name
    )

    def derivatives(
        model: nnx.Module,
        /,
        *args: Any,
        key: jax.Array,
        example_weights: Any = None,
        loss_scale: Scalar = 1.0,
        **kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        pure = PureLoss(paired, True, wrt, model, args, kwargs)
        results, grads, diag = differentiate(
            pure.params, pure, key=key, example_weights=example_weights, loss_scale=loss_scale
        )
        results = pure.finish(results)
        return results if has_aux else results[0], grads, diag

    return derivatives

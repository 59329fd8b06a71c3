"""Curvature for NNX models."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_extras._base.types import AxisNames, PerLeaf
from optax_extras._curvature.estimator import value_grad_and_hessian_diag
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
        shard_axes: How the parameters are split inside `shard_map`.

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

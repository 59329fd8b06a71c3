"""The gradient, and a function that multiplies by the Hessian at the same point."""

from collections.abc import Callable
from typing import Any

import jax

from optax_extras._base.types import PyTree
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._xla.jaxprs import equations

# A point, a gradient or a direction, as its leaves.
Vector = list[jax.Array]
MODES = ("auto", "forward", "reverse")
# A `custom_vjp` leaves one of these, which can be transposed but not run. Under `jit` it raises
# only once the whole step is compiled, far too late to catch.
_REVERSE_ONLY = ("custom_lin", "call_hi_primitive_linearized")


def tree_of(params: PyTree, values: Vector, for_integers: Callable[[Any], Any]) -> PyTree:
    """`params` with `values` for the leaves that have derivatives."""
    remaining = iter(values)
    return jax.tree.map(lambda leaf: next(remaining) if is_inexact(leaf) else for_integers(leaf), params)


def _needs_reverse(product: Callable[[Vector], Vector], leaves: Vector) -> bool:
    return any(
        equation.primitive.name in _REVERSE_ONLY for equation in equations(jax.make_jaxpr(product)(leaves))
    )


def linearize_gradient(
    loss: Callable[[Vector], tuple[jax.Array, Any]], leaves: Vector, mode: str
) -> tuple[tuple[jax.Array, Any], Vector, Callable[[Vector], Vector]]:
    """Runs `loss` once. Returns its results, its gradient, and `z -> Hz`."""

    def gradient(point: Vector) -> tuple[Vector, tuple[jax.Array, Any]]:
        results, gradients = jax.value_and_grad(loss, has_aux=True)(point)
        return gradients, results

    try:
        gradients, product, results = jax.linearize(gradient, leaves, has_aux=True)
    except (NotImplementedError, TypeError, ValueError) as error:
        gradient(leaves)  # If the loss itself is at fault, let its own error speak.
        raise TypeError(
            f"the loss has a gradient but no second derivative: {error}\nThis is usual for callbacks and"
            " fused kernels, such as cuDNN's or Pallas's attention. `value_grad_and_gauss_newton_diag`"
            " needs only first derivatives: use it, the plain JAX form of that operation,"
            " or a first-order optimizer."
        ) from error
    if mode != "reverse" and not _needs_reverse(product, leaves):
        return results, gradients, product
    if mode == "forward":
        raise TypeError("a `custom_vjp` in the loss forbids `mode='forward'`. Use 'auto' or 'reverse'.")
    # The Hessian is symmetric, so the transposed product is the same one, in reverse mode.
    transposed = jax.linear_transpose(product, leaves)
    return results, gradients, lambda vector: transposed(vector)[0]

"""Helpers for Flax. Needs the `flax` extra."""

try:
    import flax as _flax_itself  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'optax_extras.flax needs Flax: run `pip install ".[flax]"` in the clone.', name="flax"
    ) from error

from optax_extras._flax.embeddings import value_and_sparse_grad
from optax_extras._flax.nnx_curvature import (
    nnx_value_grad_and_gauss_newton_diag,
    nnx_value_grad_and_hessian_diag,
)
from optax_extras._flax.nnx_layout import nnx_trace_layout
from optax_extras._flax.train_state import TrainState

__all__ = [
    "TrainState",
    "nnx_trace_layout",
    "nnx_value_grad_and_gauss_newton_diag",
    "nnx_value_grad_and_hessian_diag",
    "value_and_sparse_grad",
]

"""`trace_layout` for NNX models."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_extras._matrices.tracing import trace_layout
from optax_extras._sharding.placement import readable
from optax_extras._tree.layout import Layout


def nnx_trace_layout(
    fn: Callable[..., Any], model: nnx.Module, *args: Any, wrt: Any = nnx.Param, **kwargs: Any
) -> Layout:
    """`trace_layout` for a function whose first argument is an NNX model. It leaves the model unchanged.

    Args:
        fn: A loss or a forward pass, `fn(model, *args, **kwargs)`.
        model: The model, or only its shapes, as `nnx.eval_shape` gives them.
        *args: As for `trace_layout`.
        wrt: The filter of the variables to train, as given to `nnx.Optimizer`. Others count as frozen.
        **kwargs: As for `trace_layout`.

    Examples:
        >>> from flax import nnx
        >>> from optax_extras.flax import nnx_trace_layout
        >>> model = nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 2, rngs=nnx.Rngs(1)))
        >>> layout = nnx_trace_layout(lambda model, x: model(x), model, jnp.ones((1, 4)))
        >>> optimizer = nnx.Optimizer(model, ox.muon(0.01, layout=layout), wrt=nnx.Param)
    """
    if not callable(fn) or not isinstance(model, nnx.Module):
        kinds = f"{type(fn).__name__} and {type(model).__name__}"
        raise TypeError(f"nnx_trace_layout: pass a function and then an nnx.Module, got {kinds}.")
    graph, (params, rest) = nnx.graphdef(model), nnx.state(model, wrt, ...)

    def of_state(params: Any, rest: Any, args: Any, kwargs: Any) -> Any:
        return fn(nnx.merge(graph, params, rest, copy=True), *args, **kwargs)

    return trace_layout(of_state, params, jax.tree.map(readable, rest), args, kwargs)

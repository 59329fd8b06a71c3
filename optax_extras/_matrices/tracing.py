"""`trace_layout`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optax_extras._base.checks import brief, errors_from
from optax_extras._base.types import NEEDS_VALUES, PyTree
from optax_extras._matrices.primitives import Walk
from optax_extras._matrices.views import Value, View, whole
from optax_extras._numerics.dtypes import is_inexact
from optax_extras._sharding.placement import readable
from optax_extras._tree import paths
from optax_extras._tree.layout import Layout
from optax_extras._xla import jaxprs


def _is_array(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return is_numpy or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


@errors_from("trace_layout")
def trace_layout(fn: Callable[..., Any], params: PyTree, *args: Any, **kwargs: Any) -> Layout:
    """Finds the matrices, heads, tables, stacked axes and fused kernels of a model, by tracing it.

    It computes nothing and reads no name. [The guide](../matrices.md) says how each leaf is read.

    Args:
        fn: A loss or a forward pass, `fn(params, *args, **kwargs)`, that `jax.jit` could trace.
        params: The parameters as the optimizer will get them, or only their shapes.
        *args: Arrays, or their shapes, are traced. Anything else, such as a flag, is passed as it is.
        **kwargs: Likewise.

    Examples:
        >>> params = {"a": jnp.ones((3, 8, 8)), "b": jnp.ones((2, 8))}
        >>> def forward(params, x):
        ...     x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["a"])
        ...     return x @ params["b"].T
        >>> layout = ox.trace_layout(forward, params, jnp.ones((4, 8)))
        >>> layout
        leaf  shape      kind    stacked  inputs  matrices   reason
        ----  ---------  ------  -------  ------  ---------  ----------------------------------
        a     (3, 8, 8)  matrix  (0,)     (1,)    3 × (8→8)  its result reaches another weight
        b     (2, 8)     head    -        (1,)    1 × (8→2)  its result reaches no other weight
        <BLANKLINE>
        Leaves of each kind: matrix 1, head 1, table 0, no matrix 0, unknown 0.
        >>> tx = ox.muon(3e-3, layout=layout)
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of the parameters, such as the loss, got {brief(fn)}.")
    params = jax.tree.map(readable, params)
    flat, structure = jax.tree.flatten((params, args, kwargs))
    arrays = {place: leaf for place, leaf in enumerate(flat) if _is_array(leaf)}

    def of_arrays(traced: dict[int, Any]) -> list[Any]:
        params, args, kwargs = jax.tree.unflatten(structure, map(traced.get, range(len(flat)), flat))
        return list(filter(_is_array, jax.tree.leaves(fn(params, *args, **kwargs))))

    try:
        jaxpr = jaxprs.in_plain_primitives(of_arrays, arrays)
    except (*NEEDS_VALUES, NameError) as error:
        if isinstance(error, NameError) and "axis name" not in str(error):
            raise
        raise TypeError(
            "`fn` cannot be traced. Pass a loss or a forward pass that `jax.jit` could trace, with any"
            " `shard_map` or `vmap` whose axis it names. Or, in place of a traced layout, give the optimizer"
            ' `stacked` and `input_axes`, or `layout="names"`.'
            f" JAX says: {str(error).splitlines()[0]}"
        ) from error
    entries = paths.leaves(params)
    trained = [
        i for i, entry in enumerate(entries) if paths.is_numeric(entry.value) and is_inexact(entry.value)
    ]
    inputs = {place: Value(np.shape(leaf), is_data=True) for place, leaf in arrays.items()}
    walk = Walk(np.shape(entries[place].value) for place in trained)
    for leaf, place in enumerate(trained):
        if place not in inputs or 0 in (shape := inputs[place].shape):
            walk.used |= 1 << leaf  # A Python number or an empty array is no matrix.
        else:
            view = View(leaf, whole(shape), (0,) * len(shape))
            inputs[place] = Value(shape, (view,), 1 << leaf)
    closed_over = [Value(jaxprs.shape_of(v), is_data=True) for v in jaxpr.invars[: -len(inputs) or None]]
    for result in walk.run(jaxpr, [*closed_over, *inputs.values()]):
        walk.used |= result.leaves
    stacks = [uses.own_stack() for uses in walk.uses]
    return Layout(
        (
            entries[place].path,
            uses.layout(stacks[leaf], stacks, walk.used >> leaf & 1, walk.feeding >> leaf & 1),
        )
        for leaf, (place, uses) in enumerate(zip(trained, walk.uses, strict=True))
    )

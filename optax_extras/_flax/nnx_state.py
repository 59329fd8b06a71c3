"""An NNX loss as a pure function of the parameters."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from optax_extras._base.checks import value_and_aux
from optax_extras._base.types import PyTree
from optax_extras._sharding.placement import readable


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Module | nnx.Rngs | nnx.RngStream | nnx.Variable)


class PureLoss:
    """`loss(model, *args, **kwargs)` run on copies, so that nothing changes until `finish`.

    Calling it gives `(value, (aux, changes))`. It may be traced more than once.
    """

    def __init__(
        self, loss: Callable[..., Any], has_aux: bool, wrt: Any, model: nnx.Module, args: Any, kwargs: Any
    ) -> None:
        if not isinstance(model, nnx.Module):
            raise TypeError(f"the first argument must be an nnx.Module, got {type(model).__name__}.")
        self._loss, self._has_aux = loss, has_aux
        self._arguments, self._structure = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        # One graph for the model and any `nnx.Rngs` among the arguments, as they may share variables.
        self._objects = [model, *filter(_is_stateful, self._arguments)]
        selects = nnx.All(wrt)
        self._trained = lambda path, variable: path[0] == 0 and selects(path[1:], variable)
        self._graph = nnx.graphdef(self._objects)
        trained, self._rest = nnx.state(self._objects, self._trained, ...)
        self.params = jax.tree.map(readable, trained[0] if trained else trained)

    def __call__(self, params: PyTree) -> tuple[jax.Array, Any]:
        model, *others = objects = nnx.merge(self._graph, nnx.State({0: params}), self._rest, copy=True)
        trained = nnx.to_flat_state(nnx.state(objects, self._trained))
        given = {path: jax.tree.leaves(variable) for path, variable in trained}
        copies = iter(others)
        args, kwargs = jax.tree.unflatten(
            self._structure, (next(copies) if _is_stateful(a) else a for a in self._arguments)
        )
        value, aux = value_and_aux(self._loss(model, *args, **kwargs), self._has_aux)

        def is_change(path: Any, variable: Any) -> bool:
            return path not in given or any(map(operator.is_not, jax.tree.leaves(variable), given[path]))

        return value, (aux, nnx.state(objects, is_change))

    def finish(self, results: tuple[jax.Array, Any]) -> Any:
        """Applies one run's changes, such as statistics and random counters, and gives its results."""
        value, (aux, changes) = results
        nnx.update(self._objects, changes)
        return (value, aux) if self._has_aux else value

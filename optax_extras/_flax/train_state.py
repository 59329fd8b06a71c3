"""A `TrainState` that forwards extra arguments."""

import copyreg
import dataclasses
import difflib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_extras._base.pickling import PublicName
from optax_extras._curvature.value_fn import argument_names
from optax_extras._engine import Context, Leaves, Node
from optax_extras._engine.step import apply_updates
from optax_extras._interop.opaque import node_of
from optax_extras._state import Role, find, traits_of

_OUR_ARGUMENTS = ("hessian_diag", "weight", "value", "value_fn", "flush")


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, except that extra arguments reach `update` and `SparseRows` apply.

    Examples:
        >>> from optax_extras.flax import TrainState
        >>> state = TrainState.create(apply_fn=None, params={"w": 5.0}, tx=ox.adahessian(0.5))
        >>> state = state.apply_gradients(grads={"w": 30.0}, hessian_diag={"w": 6.0})
        >>> round(float(state.params["w"]), 3)
        2.5
    """

    @classmethod
    def create(cls, *, apply_fn: Any, params: Any, tx: optax.GradientTransformation, **kwargs: Any) -> Self:
        """Makes the first state. `kwargs` are the fields that a subclass adds."""
        opt_state = tx.init(_trained(params))
        # Flax starts from a Python 0, whose type changes at the first step and retraces the second.
        step = Leaves(params).scalar(0, np.dtype(jnp.int32))
        return cls(step=step, apply_fn=apply_fn, params=params, tx=tx, opt_state=opt_state, **kwargs)

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Takes one step.

        Args:
            grads: Gradients, which may hold `SparseRows`.
            **kwargs: One that names a field, such as a subclass's `batch_stats`, replaces it.
                The others, such as `value_fn`, go to the optimizer's `update`. One that it cannot
                use is an error, unless it holds a transformation that is not ours.
        """
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: value for name, value in kwargs.items() if name in names}
        for_the_loss = () if kwargs.get("value_fn") is None else argument_names(kwargs["value_fn"])
        extra = {name: value for name, value in kwargs.items() if name not in names or name in for_the_loss}
        nodes = node_of(self.tx).descendants(_trained(self.params), Context({}))
        added = names - {field.name for field in dataclasses.fields(TrainState)}
        _check_names([name for name in extra if name not in for_the_loss], added, nodes)
        if "hessian_diag" in extra:
            extra["hessian_diag"] = _trained(extra["hessian_diag"])
        if _has_fp8_state(self.params) and extra.get("value_fn") is not None:
            extra["value_fn"] = _of_trained(extra["value_fn"], self.params)
        updates, opt_state = self.tx.update(_trained(grads), self.opt_state, _trained(self.params), **extra)
        params = apply_updates(_trained(self.params), updates)
        if _has_fp8_state(grads):
            scales = grads[OVERWRITE_WITH_GRADIENT], self.params[OVERWRITE_WITH_GRADIENT]
            params = {
                "params": params,
                OVERWRITE_WITH_GRADIENT: _unless_skipped(*scales, opt_state, self.opt_state),
            }
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields)


def _check_names(extra: Iterable[str], fields: Iterable[str], nodes: Iterable[tuple[Node, Any]]) -> None:
    """`update` ignores what it does not know, so a missing or misspelt field would be dropped in silence."""
    unknown = [name for name in extra if name not in _OUR_ARGUMENTS]
    is_all_ours = unknown and not any(node.is_opaque for node, _ in nodes)
    for name in unknown:
        meant = "".join(f" Did you mean `{f}`?" for f in difflib.get_close_matches(name, fields, 1, 0.8))
        if is_all_ours:
            raise TypeError(
                f"apply_gradients: `{name}` is no field of this state, and no argument of its optimizer."
                + (meant or " To keep it, add that field in a subclass.")
            )
        if meant:
            warnings.warn(f"apply_gradients: `{name}` is no field, so `update` gets it.{meant}", stacklevel=3)


def _skips(state: Any) -> list[jax.Array]:
    return [getattr(each, traits_of(each).field("skipped_steps")) for each in find(state, Role.SKIPPING)]


def _unless_skipped(new: Any, old: Any, state: Any, state_before: Any) -> Any:
    """float8 scales ignore a bad batch too, even one that a skipping wrapper sees only at a cycle's end."""
    checks = list(map(jnp.equal, _skips(state), _skips(state_before)))
    if not checks:
        return new
    accepted = jnp.all(jnp.stack(checks + [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]))
    return jax.tree.map(lambda *pair: jnp.where(accepted, *pair), new, old)


def _has_fp8_state(tree: Any) -> bool:
    """Flax's float8 layers keep scales beside the parameters, which their "gradients" replace."""
    return isinstance(tree, Mapping) and OVERWRITE_WITH_GRADIENT in tree


def _of_trained(value_fn: Callable[..., Any], params: Any) -> Callable[..., Any]:
    """`value_fn` as a function of what the optimizer sees, without the float8 scales."""
    return functools.wraps(value_fn)(lambda seen, **extra: value_fn({**params, "params": seen}, **extra))


def _trained(tree: Any) -> Any:
    return tree["params"] if _has_fp8_state(tree) else tree


def _reduce(state: TrainState) -> Any:
    """An empty state, and its fields by name. A subclass has a module of its own to be named by."""
    return (
        PublicName("TrainState", "optax_extras.flax"),
        (None,) * len(dataclasses.fields(state)),
        vars(state),
    )


copyreg.pickle(TrainState, _reduce)

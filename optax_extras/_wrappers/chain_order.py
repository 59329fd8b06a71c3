"""The orders of a chain's links that would give wrong steps, and are refused."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.types import Path, PyTree
from optax_extras._engine import Context, Node
from optax_extras._interop import hidden_scales
from optax_extras._stages.clipping import ClipByGlobalNormState
from optax_extras._state import Role, find, traits_of
from optax_extras._tree import paths


def _depends_on_scale(link: Node, params: PyTree) -> bool:
    """Tries `link` on a miniature of the parameters, with a small gradient and with a large one."""
    # One that cannot run like this, such as a mean over devices, is given the benefit of the doubt.
    with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
        ones = jax.tree.map(lambda leaf: jnp.ones(np.minimum(np.shape(leaf), 2), np.float32), params)
        state, results = link.start(ones, Context({})), []
        for scale in (2.0**-20, 2.0**40):
            updates, _ = link.run(optax.tree.scale(scale, ones), state, ones, Context({"flush": True}))
            results.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(updates)]) / scale)
        return not np.allclose(results[0], results[1], atol=0)
    return False


def require_unscaling_first(links: Sequence[Node], states: Sequence[PyTree], params: PyTree) -> None:
    first = next((place for place, state in enumerate(states) if hidden_scales.holds_one(state)), 0)
    for place in range(first):
        if find(states[place], ClipByGlobalNormState) or _depends_on_scale(links[place], params):
            raise ValueError(
                f"link {place} comes before `with_dynamic_loss_scale`, so it would clip or change a gradient"
                " that is still scaled. Put the whole chain inside `with_dynamic_loss_scale`."
            )


class Call(NamedTuple):
    """One link's part in a step: the updates and the state that it was given, and those that it returned."""

    link: Node
    given: PyTree
    state: PyTree
    returned: PyTree
    new_state: PyTree


def _changed(given: PyTree, returned: PyTree) -> set[Path]:
    """The leaves whose updates are not the very arrays that were given."""
    before, after = (
        {
            (entry.path, id(array))
            for entry in paths.entries(tree)
            for array in jax.tree.leaves(entry.value)[-1:]
        }
        for tree in (given, returned)
    )
    return {path for path, _ in before - after}


def _changed_by(call: Call, params: PyTree, context: Context) -> set[Path]:
    link, given, state, returned, _ = call
    if not context.seldom:
        return _changed(given, returned)
    # A branch around the link gives new arrays, whatever the link does.
    plain = Context(dict(context.extra), context.held, wrapped=True)
    changed: set[Path] = set()
    jax.eval_shape(lambda: changed.update(_changed(given, link.run(given, state, params, plain)[0])))
    return changed


def require_no_clip(
    call: Call, later: Sequence[PyTree], place: int, params: PyTree, context: Context
) -> None:
    """A link that has left `hessian_diag` as it was must not clip the gradient of a `later` reader of it."""
    if find(call.state, ClipByGlobalNormState) and (readers := find(later, lambda traits: traits.curvature)):
        changed = _changed_by(call, params, context)
        if changed - paths.hidden_from(readers, changed):
            raise ValueError(
                f"a wrapper or one of optax's combinators hides the clip in link {place}, so it would scale"
                " the gradient but not `hessian_diag`. Put that around the whole chain, or use"
                " `optax_extras.chain` or `partition` in place of optax's."
            )


def require_final_updates(earlier: Sequence[Call], call: Call, params: PyTree, context: Context) -> None:
    """A link must pass on the updates that the `earlier` ones have relied on."""
    wrappers = (
        (each, wrapper)
        for each in earlier
        for wrapper in find(each.state, lambda traits: traits.role is Role.AVERAGE or traits.weights)
    )
    for each, wrapper in wrappers:
        changed = _changed(call.given, call.returned)
        if traits_of(wrapper).weights:
            changed.intersection_update(context.held.halves(paths.entries(params)))
            changed &= _changed_by(each, params, context) if changed else changed
        changed -= paths.hidden_from(wrapper, changed)
        if changed and (changed := changed & _changed_by(call, params, context)):
            name = (
                "with_stochastic_rounding"
                if traits_of(wrapper).role is Role.SEED
                else traits_of(wrapper).name
            )
            raise ValueError(
                f"link {len(earlier)} changes the update of '{'/'.join(min(changed)) or '<root>'}', but"
                f" `{name}` before it has already decided where that weight goes. Put the"
                " whole chain inside that wrapper."
            )

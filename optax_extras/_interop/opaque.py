"""The one adapter for transformations that are not ours, or that hide ours."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_extras._base.types import NEEDS_VALUES, PyTree, is_traced
from optax_extras._engine import Context, Leaves, Node, Stage, Transformation, flush, successor
from optax_extras._engine.context import HELD
from optax_extras._engine.estimates import as_passed
from optax_extras._engine.half_weights import round_later, rounded
from optax_extras._engine.node import Look, seen_node
from optax_extras._engine.slots import is_slot
from optax_extras._interop import hidden_scales, lookahead
from optax_extras._numerics.dtypes import dtype_of, firmly_typed, is_half, widened, wider
from optax_extras._sharding.placement import allocated, zeros_of
from optax_extras._state import Role, find, unboxed, walk
from optax_extras._tree import holes, paths
from optax_extras._tree.rows import SparseRows, flatten_rows
from optax_extras._xla.tracing import switch_or_idle

OPAQUE = "opaque"
# Equal sets become one object, since `jit` compares this context at every operation.
_interned = functools.lru_cache(8)(lambda held: held)


def node_of(tx: Any, name: str = "`tx`") -> Node:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"{name} must be a gradient transformation, such as `adamw(1e-3)`, got {tx!r}.")
    if isinstance(tx, optax.MultiSteps):  # It takes extra arguments, but its type does not say so.
        tx = Transformation(tx.init, tx.update)
    return seen_node(tx) or Opaque(tx)


class Opaque(Node):
    """Does from outside what our stages do from inside. `tx` gets nothing but what the user passed."""

    tx: optax.GradientTransformation

    is_opaque = True

    def facts(self, leaves: Leaves) -> Iterator[tuple[str, paths.Entry, Any]]:
        return (("algorithm", entry, OPAQUE) for entry in leaves.entries)

    def visit(self, look: Look, params: PyTree, context: Context, around: tuple[Node, ...] = ()) -> None:
        look(self, params, around)
        self.reveal(look, params, context, around)

    def reveal(self, look: Look, params: PyTree, context: Context, around: tuple[Node, ...] = ()) -> bool:
        """Visits our nodes in `tx` while its `init` is traced, since their arrays may not outlive that.

        An `init` that reads the weights' values cannot be traced, and then the result is false.
        """
        # `jit`'s caches will keep the context, so it holds `look` and its arrays only until the end.
        visits = [lambda node, seen: node.visit(look, seen, context, (*around, self))]
        try:
            with HELD(context.held._replace(report=lambda *found: visits[0](*found), note=_ignore)):
                jax.eval_shape(lambda: self.tx.init(_as_started(params, context)))
        except NEEDS_VALUES:
            return False
        finally:
            visits.clear()
        return True

    def start(self, params: PyTree, context: Context) -> PyTree:
        if not context.wrapped:
            return self.tx.init(params)
        with HELD(_interned(context.held)):
            params = _as_started(params, context)
            state = firmly_typed(self.tx.init(params))
            if context.held.dtypes and find(state, optax.MaskedState):
                self._refuse_labels_by_dtype(context.held.narrowed(params), state)
        if context.held.dtypes:
            lookahead.require_no_rounding_inside(state)
        return state

    def _refuse_labels_by_dtype(self, held: PyTree, state: PyTree) -> None:
        unwrapped = state
        with contextlib.suppress(TypeError, ValueError):  # Some stages refuse half precision.
            unwrapped = jax.eval_shape(lambda: self.tx.init(held))
        if not paths.same_structure(unwrapped, state):
            raise ValueError(
                "inside a wrapper, `optax.partition` and `optax.masked` see float32 parameters, so labels"
                " that go by dtype would choose other leaves. Use `optax_extras.partition`, which sees"
                " the true dtypes, or give the labels as a tree."
            )

    def run(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        rows = {entry.path for entry in paths.entries(updates) if isinstance(entry.value, SparseRows)}
        updates = paths.map_entries(_sealed, updates) if rows else updates
        if not context.wrapped:
            return self._as_it_is(updates, state, params, context)
        context = self._with_rounding_taken_over(state, params, context)
        step = functools.partial(self._step, updates, _float32_params(params, state, rows), context)
        if context.gate is None or not (context.seldom or rows):
            return step(context.extra, context.gate, state)
        # A branch: `tx` may be costly or communicate, and a choice afterwards would read whole tables.
        runs, gate = context.gate, None
        if context.skipped is not None and hidden_scales.holds_one(state):
            runs, gate = runs | context.skipped, runs
        extras, which = [context.extra], jnp.zeros((), int)
        if context.estimated is not None:
            extras, which = [{**context.extra, "hessian_diag": None}, *extras], context.estimated.astype(int)
        branches = [functools.partial(step, extra, gate) for extra in extras]
        return _one_or_none(jnp.where(runs, which, len(branches)), branches, updates, state)

    def _as_it_is(self, updates: PyTree, state: PyTree, params: PyTree, context: Context) -> tuple[Any, Any]:
        """Outside our wrappers, `tx` keeps the dtypes of its state and its result, as in `optax.chain`."""
        is_narrow = any(map(is_half, jax.tree.leaves(state)))  # float32 updates would change that state.
        if context.unrounded and is_narrow:
            updates = rounded(updates, params, context, is_last=False)
        listed = {} if context.unrounded is None else context.unrounded
        earlier, context = set(listed), self._with_rounding_taken_over(state, params, context)

        def waiting(entry: paths.Entry) -> Any:
            if entry.path not in listed or entry.path in earlier or paths.is_absent(entry.value):
                return entry.value
            leaf = listed[entry.path]
            dtype = wider(dtype_of(jax.tree.leaves(entry.value)[-1]), leaf.weight_dtype)
            listed[entry.path] = leaf._replace(result_dtype=dtype)
            return widened(entry.value)

        def in_float32(updates: PyTree, now: bool) -> PyTree:
            return paths.map_entries(waiting, updates) if now and len(listed) > len(earlier) else updates

        updates = lookahead.as_taken(in_float32(updates, not is_narrow), state)
        updates, state = self._update(updates, state, params, context, context.extra)
        return in_float32(updates, is_narrow), state

    def _update(
        self, updates: PyTree, state: PyTree, params: PyTree, context: Context, extra: Any
    ) -> tuple[PyTree, PyTree]:
        boxed = state
        if holes.may_need_boxes(state, updates):  # Only its `init` knows which holes it has put into boxes.
            seen = updates if params is None else params
            # If that cannot be traced, it has most likely put none there. Otherwise its `update` will fail.
            with HELD(context.held._replace(note=_ignore)), contextlib.suppress(Exception):
                boxed = holes.boxed_as(jax.eval_shape(lambda: self.tx.init(seen)), state)
        with HELD(_interned(context.held)):
            tx = optax.with_extra_args_support(self.tx)
            updates, new = tx.update(updates, boxed, params, **as_passed(extra))
        return updates, new if boxed is state else holes.bare(new)

    def _with_rounding_taken_over(self, state: PyTree, params: PyTree, context: Context) -> Context:
        """If one of our stages in `tx` applies the learning rate, our outermost node does the rounding."""
        entries = paths.entries(params)
        if not (context.held.halves(entries) and (counts := _step_counts(state))):
            return context
        # A state does not tell a learning rate's count from a weight decay's, but the nodes do.
        hidden: list[tuple[Node, PyTree]] = []
        is_traceable = self.reveal(lambda node, seen, _: hidden.append((node, seen)), params, context)
        if is_traceable and not any(isinstance(n, Stage) and n.applies_learning_rate for n, _ in hidden):
            return context
        round_later(context, entries, counts, hidden)
        return context._replace(held=context.held._replace(rounded_later=True))

    def _step(
        self, updates: PyTree, params: PyTree, context: Context, extra: Any, gate: Any, state: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Steps `tx`. The state keeps its types, and its values too if the gate is shut."""
        updates = lookahead.as_taken(updates, state)
        loaded = jax.tree.map(lambda leaf: leaf.load() if is_slot(leaf) else leaf, state, is_leaf=is_slot)
        updates, loaded = hidden_scales.told(updates, loaded, context.skipped)
        changes, new = self._update(updates, loaded, params, context, extra)
        gates = iter(hidden_scales.gates_for(new, gate))
        if (void := flush.void_in(context)) is not None and flush.cycles_in(state):
            changes, gates = flush.only_cycles(void, changes, new, gates)

        def keep(new: Any, old: Any) -> Any:
            return old.store(new, next(gates)) if is_slot(old) else successor(new, old, next(gates))

        return changes, jax.tree.map(keep, new, _arranged_like(new, state))


def _ignore(doubt: str) -> None:
    """The real `init` has refused it already, or will."""


def _as_started(params: PyTree, context: Context) -> PyTree:
    """An opaque stage takes its moments' dtypes from the parameters."""
    return widened(allocated(params)) if context.wrapped else allocated(params)


def _step_counts(state: PyTree) -> list[Any]:
    """The last count of each of our optimizers that no format for the weights wraps."""
    places = walk(state, until=lambda place: place.is_per_leaf or place.traits.weights)
    counting = [p for p in places if p.traits.ours and p.traits.role in (Role.SCHEDULE, Role.MOMENTS)]
    counting = [p for p in counting if p.traits.role is Role.SCHEDULE] or counting  # As for `sparse_adan`.
    return list({place.path[:-1]: unboxed(place.node.count) for place in counting}.values())


def _sealed(entry: paths.Entry) -> Any:
    """Rows in the form that our stages give, whose indices no arithmetic can change unnoticed."""
    is_rows = isinstance(entry.value, SparseRows)
    return SparseRows(*flatten_rows(entry.value, None, entry.name)) if is_rows else entry.value


def _arranged_like(new: PyTree, old: PyTree) -> PyTree:
    """`old` in the containers of `new`: a checkpoint may have turned its tuples into lists."""
    if paths.same_structure(new, old, is_slot):
        return old
    found = [paths.entries(tree, is_slot) for tree in (new, old)]
    if [entry.path for entry in found[0]] != [entry.path for entry in found[1]]:
        return old
    return jax.tree.unflatten(jax.tree.structure(new), [entry.value for entry in found[1]])


def _float32_params(params: PyTree, state: PyTree, tables: set[Any]) -> PyTree:
    """The parameters as `start` showed them, but for tables, of which only a few rows will be read."""
    if not any(map(is_half, jax.tree.leaves(params))):
        return params
    copies = [p.node for p in walk(state) if p.holder_traits.weights and p.is_per_leaf]
    masters = [entry for copy in copies for entry in paths.entries(copy)]
    mastered = {entry.path for entry in masters if paths.is_numeric(entry.value)}
    if not mastered <= {entry.path for entry in paths.entries(params)}:
        return params  # `tx` rearranges the tree, so its master weights cannot look up their dtypes.
    return paths.map_entries(lambda e: e.value if e.path in tables else widened(e.value), params)


def _one_or_none(
    index: jax.Array, branches: Sequence[Callable[[PyTree], Any]], updates: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """The step at `index`, or past the last, zero updates and the state as it was."""
    if not is_traced(index):  # An eager `switch` would compile on every call.
        idle = int(index) == len(branches)
        return (jax.tree.map(jnp.zeros_like, updates), state) if idle else branches[int(index)](state)

    def retyped(kind: Any, leaf: Any) -> Any:
        return leaf if jax.typeof(leaf) == kind else zeros_of(kind) + jnp.asarray(leaf).astype(kind.dtype)

    def wait(kinds: Any, state: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(kinds[1])
        state = jax.tree.unflatten(structure, map(retyped, leaves, jax.tree.leaves(state)))
        return jax.tree.map(zeros_of, kinds[0]), state

    return switch_or_idle(index, branches, wait, state)

"""One call of `update` or `apply_updates`: its trees checked once, as flat lists to work on."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_extras._base.checks import errors_from
from optax_extras._base.types import Path, PyTree, is_traced
from optax_extras._engine.context import Context, both
from optax_extras._engine.leaves import Leaves, require_array
from optax_extras._engine.noise import next_count
from optax_extras._engine.slots import is_slot, slot_of, successor
from optax_extras._numerics.dtypes import (
    at_least_float32,
    cast,
    dtype_of,
    is_inexact,
    like,
    real_dtype,
    wider,
)
from optax_extras._sharding.placement import split_like, varying_axes
from optax_extras._sharding.splits import ShardSpec, Split, split_of
from optax_extras._tree import holes, paths
from optax_extras._tree.paths import Entry
from optax_extras._tree.rows import SparseRows, flatten_rows, sum_duplicates


def _dense_part(value: Any) -> Any:
    return value.values if isinstance(value, SparseRows) else value


class Step(Leaves):
    """Stages rewrite `updates`, a list in at least float32.

    `None`, hidden and integer leaves are left out of the lists, and put back by `result`.
    A stage reads trees with `take`, `params` and `curvature`, changes the updates with `map` or `replace`,
    and passes all that it stores through `commit`.
    """

    def __init__(self, updates: PyTree, params: PyTree, context: Context, *, takes_rows: bool) -> None:
        self.context = context
        self.given_params = params  # The tree as the caller passed it, which may be `None`.
        self._structure: Any
        self._given, self._structure = jax.tree.flatten(updates, is_leaf=paths.is_entry)
        self.tree = paths.with_none_hidden(updates) if params is None else params
        places = paths.entries(updates)
        self._has_boxes = any(place.box is not None for place in places)
        self.found = paths.entries(self.tree)
        self._weights = self._given if params is None else self._flatten(params, "parameters")

        self.entries = []
        self.updates: list[jax.Array] = []
        # For a `SparseRows` leaf, its indices without duplicates. `updates` then holds those rows alone.
        self.rows: list[jax.Array | None] = []
        # The dtype that each gradient came in, and the wider of that and its parameter's.
        self.gradient_dtypes: list[np.dtype] = []
        self.result_dtypes: list[np.dtype] = []
        # Where each leaf of the lists lies among all the leaves.
        self._positions: list[int] = []
        for position, (place, weight) in enumerate(zip(places, self._weights, strict=True)):
            if isinstance(place.value, SparseRows) and not takes_rows:
                raise TypeError(
                    f"cannot take the SparseRows at '{place.name}'. Rows must reach `sparse_adan` through"
                    " gradient clipping and skipping wrappers alone: give that leaf a part of its own in a"
                    " `partition` around this transformation."
                )
            if not paths.is_absent(place.value):
                self._admit(position, place, weight)
        self._unrounded_before = set(context.unrounded or ())
        # Where false, a leaf's update ends as zero.
        self.moves: list[jax.Array | None] = [None] * len(self)
        reals = {real_dtype(update.dtype) for update in self.updates}
        # What rates, norms and bias corrections are computed in: float64 only beside a float64 leaf.
        self.scalar_dtype = functools.reduce(wider, reals, np.dtype(np.float32))

    @property
    def given(self) -> list[Any]:
        """The gradients as they were passed."""
        return [self._given[position] for position in self._positions]

    def _admit(self, position: int, place: Entry, weight: Any) -> None:
        gradient, indices = place.value, None
        require_array(place, _dense_part(gradient), "gradient")
        require_array(place, _dense_part(weight), "parameter")
        weight_dtype = dtype_of(_dense_part(weight))
        if not is_inexact(_dense_part(weight)):
            unknown = self.given_params is None and jnp.issubdtype(weight_dtype, jnp.integer)
            if unknown and (is_traced(_dense_part(gradient)) or np.any(_dense_part(gradient))):
                raise TypeError(
                    f"the gradient at '{place.name}' is of integers, and only `params` can say whether its"
                    " leaf trains. Call `update(updates, state, params)`, or pass a floating gradient."
                )
            return
        if isinstance(gradient, SparseRows):
            shape = None if self.given_params is None else np.shape(weight)
            indices, gradient = flatten_rows(gradient, shape, place.name)
        elif np.shape(gradient) != np.shape(weight):
            raise ValueError(
                f"the gradient at '{place.name}' has shape {np.shape(gradient)},"
                f" but its parameter has shape {np.shape(weight)}. They must be equal."
            )
        gradient_dtype = dtype_of(gradient) if is_inexact(gradient) else weight_dtype
        if gradient_dtype.kind == "c" and weight_dtype.kind != "c":
            raise TypeError(f"the gradient at '{place.name}' is complex, but its parameter is real.")
        result_dtype = wider(gradient_dtype, weight_dtype)
        update = cast(gradient, at_least_float32(result_dtype))
        if indices is not None:
            indices, update = sum_duplicates(indices, update)
            gradient_dtype = at_least_float32(gradient_dtype)  # The sums may not fit half precision.
        self.entries.append(place._replace(value=weight))
        self.updates.append(update)
        self.rows.append(indices)
        self.gradient_dtypes.append(gradient_dtype)
        self.result_dtypes.append(result_dtype)
        self._positions.append(position)

    def split(self, index: int, shard_spec: ShardSpec) -> Split:
        weight = _dense_part(self.entries[index].value)
        # Shards that were made inside `shard_map` may all start equal, although their spec splits them.
        looks_whole = isinstance(shard_spec, jax.P) and not varying_axes(weight) and self.rows[index] is None
        return split_of(self.updates[index] if looks_whole else weight, self.entries[index].name, shard_spec)

    def part(self, indices: Sequence[int]) -> Self:
        part = super().part(indices)
        for field in ("updates", "rows", "gradient_dtypes", "result_dtypes", "_positions", "moves"):
            setattr(part, field, [getattr(self, field)[index] for index in indices])
        vars(part).pop("params", None)
        return part

    def join(self, *parts: "Step") -> None:
        """Takes over the updates of its parts."""
        found = {place: u for part in parts for place, u in zip(part._positions, part.updates, strict=True)}
        self.replace([found[place] for place in self._positions])

    def _flatten(self, tree: PyTree, what: str) -> list[Any]:
        try:
            return list(self._structure.flatten_up_to(tree))
        except ValueError as error:
            ours = {e.path: e for e in paths.entries(self._structure.unflatten(self._given))}
            theirs = {e.path: e for e in paths.entries(tree, lambda x: paths.is_entry(x) or is_slot(x))}
            odd = [(ours | theirs)[path] for path in sorted(ours.keys() ^ theirs.keys())]
            detail = f"Only one has: {paths.list_names(odd)}." if odd else str(error)[:300]
            raise ValueError(f"the gradients and the {what} must be the same tree. {detail}") from None

    def require_params(self) -> None:
        if self.given_params is None and self.entries:
            raise ValueError("`params` is needed: call `update(updates, state, params)`.")

    @functools.cached_property
    def params(self) -> list[jax.Array]:
        """The parameters, or their listed rows, each in the dtype of its update."""
        self.require_params()
        leaves = zip(self.entries, self.rows, self.updates, strict=True)
        return [cast(slot_of(entry.value, rows).load(), update.dtype) for entry, rows, update in leaves]

    def _checked(self, value: Any, entry: Entry, what: str) -> Any:
        shape = np.shape(value) if paths.is_numeric(value) or is_slot(value) else None
        if not isinstance(entry.value, SparseRows) and shape != np.shape(entry.value):
            raise ValueError(
                f"the gradient at '{entry.name}' has shape {np.shape(entry.value)}, but {what}"
                f" has {'nothing' if shape is None else f'shape {shape}'} there."
            )
        return value

    def take(self, tree: PyTree) -> list[Any]:
        """The leaves of a moment, or of any tree like the gradients, in step with `updates`."""
        pairs = zip(self.leaves_of(tree, "state"), self.entries, strict=True)
        return [self._checked(leaf, entry, "the state") for leaf, entry in pairs]

    def leaves_of(self, tree: PyTree, what: str) -> list[Any]:
        """`take`, for leaves of any shape."""
        flat = self._flatten(self.with_boxed_holes(tree), what)
        return [flat[position] for position in self._positions]

    def put(self, tree: PyTree, values: Sequence[Any]) -> PyTree:
        """`tree` with `values` in place of the leaves that `take` gives."""
        filled = self._fill(self._flatten(boxed := self.with_boxed_holes(tree), "state"), values)
        return filled if boxed is tree else holes.bare(filled)

    def with_boxed_holes(self, tree: PyTree) -> PyTree:
        """A tree of the state, with its holes in the boxes that the gradients have there."""
        return holes.boxed_as(self._structure.unflatten(self._given), tree) if self._has_boxes else tree

    def _fill(self, flat: list[Any], values: Sequence[Any]) -> PyTree:
        for position, value in zip(self._positions, values, strict=True):
            flat[position] = value
        return self._structure.unflatten(flat)

    def curvature(self, optional: Container[Path] = ()) -> list[jax.Array] | None:
        """The leaves of `hessian_diag`, found by path because a partition does not mask it.

        Where it lacks a leaf that is `optional`, that reads as 0.
        """
        if "hessian_diag" not in self.context.extra:
            raise TypeError(
                "`update` needs the argument `hessian_diag`: the third result of"
                " `value_grad_and_hessian_diag` or `value_grad_and_gauss_newton_diag`, or None to reuse the"
                " running estimate. Or pass the loss as `value_fn`. Flax's TrainState forwards neither;"
                " `optax_extras.flax.TrainState` does."
            )
        if self.context.extra["hessian_diag"] is None:
            return None
        table = {entry.path: entry.value for entry in paths.entries(self.context.extra["hessian_diag"])}

        def read(entry: Entry) -> jax.Array:
            value = table.get(entry.path)
            if entry.path not in optional:
                self._checked(value, entry, "`hessian_diag`")
            value = 0.0 if paths.is_absent(value) else _dense_part(value)
            return cast(value, at_least_float32(dtype_of(value)))

        return list(map(read, self.entries))

    def scale_derivatives(self, factor: jax.Array) -> None:
        """Multiplies the gradients and their part of `hessian_diag` by `factor`, as if it were the loss's."""
        hidden = {entry.path for entry in self.found if paths.is_hidden(entry.value)}

        def scaled(leaf: Any) -> Any:
            is_float = paths.is_numeric(leaf) and is_inexact(leaf)
            return (
                (wide := cast(leaf, at_least_float32(dtype_of(leaf)))) * like(factor, wide)
                if is_float
                else leaf
            )

        def scaled_if_ours(entry: Entry) -> Any:
            is_ours = hidden.isdisjoint(entry.path[:end] for end in range(len(entry.path) + 1))
            return jax.tree.map(scaled, entry.value) if is_ours else entry.value

        self.map(lambda _, gradient: scaled(gradient))
        if (diag := self.context.extra.get("hessian_diag")) is not None:
            self.context.extra["hessian_diag"] = paths.map_entries(scaled_if_ours, diag)

    def commit(self, new: Any, old: Any) -> Any:
        """What to store in place of `old`. All that a stage stores goes through this, or a slot."""
        return successor(new, old, self.context.gate)

    def commit_in_box(self, new: jax.Array, old: Any) -> Any:
        """The same where `old` may be in one of Flax's boxes, and lies in no tree like the parameters."""
        return jax.tree.map(functools.partial(self.commit, new), old)

    def counted(self, count: jax.Array) -> jax.Array:
        """What to store in place of a count of the steps."""
        return self.commit(optax.safe_increment(count), count)

    def reseeded(self, count: jax.Array) -> jax.Array:
        """The same for a count that seeds noise, which must never stop."""
        return self.commit(next_count(count), count)

    def replace(self, updates: list[jax.Array]) -> None:
        """Sets all the updates. What was known of the old ones is forgotten."""
        self.updates, self.context = updates, self.context._replace(bounded=False)

    def map(self, change: Callable[[int, jax.Array], jax.Array]) -> None:
        """Replaces the update of each leaf `i` by `change(i, update)`."""
        self.replace([change(index, update) for index, update in enumerate(self.updates)])

    def move_only_if(self, condition: jax.Array) -> None:
        """Where `condition` is false the updates end as zeros, whatever later stages add to them."""
        self.moves = [both(moves, condition) for moves in self.moves]

    def count_as_rounded(self) -> None:
        """These updates already take each weight to a value that it can hold."""
        for path in self.paths.intersection(unrounded := self.context.unrounded or {}):
            del unrounded[path]

    def result(self, dtypes: Sequence[np.dtype], narrow: Callable[..., jax.Array] = cast) -> PyTree:
        """The finished updates as a tree."""
        values, unrounded = [], self.context.unrounded or {}
        for index, (update, moves) in enumerate(zip(self.updates, self.moves, strict=True)):
            if (path := self.entries[index].path) not in unrounded:
                update = narrow(update, dtypes[index])  # First, for the reason of `cast_after_select`.
            elif path not in self._unrounded_before:
                unrounded[path] = unrounded[path]._replace(result_dtype=dtypes[index])
            update = update if moves is None else jnp.where(moves, update, jnp.zeros_like(update))
            is_final = not self.context.wrapped and self.rows[index] is None
            values.append(split_like(update, self.entries[index].value) if is_final else update)
        return self.as_tree(values)

    def as_tree(self, values: Sequence[jax.Array]) -> PyTree:
        """An array for each of `updates`, as a tree like the gradients."""
        # An integer leaf gets zeros of its own dtype: a float update would round a large one.
        flat = [
            _no_change(weight) if paths.is_numeric(given) and not is_inexact(weight) else given
            for given, weight in zip(self._given, self._weights, strict=True)
        ]
        pairs = zip(self.rows, values, strict=True)
        return self._fill(flat, [v if rows is None else SparseRows(rows, v) for rows, v in pairs])


def _no_change(weight: Any) -> jax.Array:
    if dtype_of(weight) == jax.dtypes.float0:
        return jnp.zeros(np.shape(weight), np.int32)
    return jnp.zeros_like(weight)


@errors_from("apply_updates")
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates` that also takes `SparseRows`, and refuses an update of the wrong shape.

    Args:
        params: The parameters. They keep their dtypes, and integer leaves their values.
        updates: For each leaf an array, `SparseRows`, or `None` for no change.

    Examples:
        >>> updates = {"table": ox.SparseRows(jnp.array([0]), jnp.array([2.0])), "bias": 1.0}
        >>> new = ox.apply_updates({"table": jnp.ones(2), "bias": 1.0}, updates)
        >>> new["table"].tolist(), float(new["bias"])
        ([3.0, 1.0], 2.0)
    """
    step = Step(updates, params, Context({}), takes_rows=True)
    moved = []
    for entry, weight, update, rows in zip(step.entries, step.params, step.updates, step.rows, strict=True):
        total = cast(weight + update, dtype_of(entry.value))
        moved.append(total if rows is None else slot_of(entry.value, rows).store(total, None).array)
    return step.put(params, moved)

"""Trees as flat lists of their trainable leaves, checked once, for stages to work on."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._core import paths, shards
from optax_extras._core.dtypes import at_least_float32, cast, dtype_of, is_inexact, real_dtype, wider
from optax_extras._core.gate import GATE, Gate, commit
from optax_extras._core.options import Option
from optax_extras._core.paths import Entry
from optax_extras._core.rows import SparseRows, flatten_rows, sum_duplicates
from optax_extras._core.types import PyTree

T = TypeVar("T")


def _is_absent(value: Any) -> bool:
    return value is None or paths.is_hidden(value)


def _require_array(entry: Entry, value: Any, what: str) -> None:
    if not paths.is_numeric(value):
        raise TypeError(
            f"the {what} at '{entry.name}' must be an array, got {type(value).__name__}."
            " (Filter an Equinox model with `eqx.filter(model, eqx.is_array)`.)"
        )
    if hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(f"the {what} at '{entry.name}' is a random key. Keep it out of the trained tree.")


class Leaves:
    """The floating and complex leaves of the parameters. This is what a stage's `init` sees."""

    def __init__(self, params: PyTree) -> None:
        self.tree = params
        self.found = paths.entries(params)
        for entry in self.found:
            if not _is_absent(entry.value):
                _require_array(entry, entry.value, "parameter")
        self.entries = [e for e in self.found if not _is_absent(e.value) and is_inexact(e.value)]

    def __len__(self) -> int:
        return len(self.entries)

    @functools.cached_property
    def names(self) -> list[str]:
        """A distinct name for each leaf, even where keys that hold "/" make two paths read alike."""
        seen: collections.Counter[str] = collections.Counter()
        names = {}
        for entry in self.found:
            seen[entry.name] += 1
            names[entry.path] = entry.name + (f"#{seen[entry.name]}" if seen[entry.name] > 1 else "")
        return [names[entry.path] for entry in self.entries]

    def option(self, option: Option[T]) -> list[T]:
        return option.resolve(self.tree, self.found, self.entries)

    def layer_axes(self, stacked: Option[int]) -> list[int]:
        counts = self.option(stacked)
        for entry, count in zip(self.entries, counts, strict=True):
            if count > np.ndim(entry.value):
                raise ValueError(
                    f"`stacked` is {count} for '{entry.name}', which has shape {np.shape(entry.value)}."
                    " Choose the stacked leaves with `by_path`."
                )
        return counts

    def split(self, index: int, layout: shards.Layout) -> shards.Split:
        return shards.split_of(self._witness(index, layout), self.entries[index].name, layout)

    def splits(self, shard_axes: Option[shards.Layout]) -> list[shards.Split]:
        return [self.split(index, layout) for index, layout in enumerate(self.option(shard_axes))]

    def _witness(self, index: int, layout: shards.Layout) -> Any:
        """The array whose variation between devices says how a leaf is split."""
        return _dense_part(self.entries[index].value)

    def zeros(self, dtype: Callable[[np.dtype], np.dtype] = at_least_float32) -> PyTree:
        """A moment: zeros with the shape and sharding of each parameter."""
        return jax.tree.map(lambda leaf: shards.zeros_like(leaf, dtype(dtype_of(leaf))), self.tree)

    def scalar(self, value: Any, dtype: Any = np.float32) -> jax.Array:
        return shards.replicated(value, dtype, self.entries[0].value if self.entries else None)

    def counter(self) -> jax.Array:
        return self.scalar(0, np.int32)


def _dense_part(value: Any) -> Any:
    return value.values if isinstance(value, SparseRows) else value


class Step(Leaves):
    """One call of `update`. Stages rewrite `updates`, a list in at least float32.

    `None`, hidden and integer leaves are left out of the lists, and put back by `result`.
    For a `SparseRows` leaf, `updates` holds its values, without duplicates, and `rows` its indices.
    """

    def __init__(
        self, updates: PyTree, params: PyTree, extra: Mapping[str, Any], *, sparse: bool = False
    ) -> None:
        self.extra = extra
        self.gate: Gate | None = extra.get(GATE)
        self._structure: Any
        self._given, self._structure = jax.tree.flatten(updates, is_leaf=paths.is_entry)
        self._has_params = params is not None
        self.tree = params if self._has_params else updates
        self.found = paths.entries(self.tree)
        places = paths.entries(updates) if self._has_params else self.found
        self._weights = self._flatten(params, "parameters") if self._has_params else self._given

        self.entries = []
        self.updates: list[jax.Array] = []
        self.rows: list[jax.Array | None] = []
        self.gradient_dtypes: list[np.dtype] = []
        self.result_dtypes: list[np.dtype] = []
        self._positions: list[int] = []
        for position, (place, weight) in enumerate(zip(places, self._weights, strict=True)):
            if not _is_absent(place.value):
                self._admit(position, place, weight, sparse)
        # Rebuilds one of `updates` from scratch, where that is cheaper than to keep it in memory.
        self.recompute: Callable[[int], jax.Array] | None = None
        reals = {real_dtype(update.dtype) for update in self.updates}
        self.scalar_dtype = functools.reduce(wider, reals, np.dtype(np.float32))

    def _admit(self, position: int, place: Entry, weight: Any, sparse: bool) -> None:
        gradient, indices = place.value, None
        if isinstance(gradient, SparseRows) and not sparse:
            raise TypeError(
                f"cannot take the SparseRows at '{place.name}'. Give that leaf to"
                " `sparse_adan`, through `optax.partition`."
            )
        _require_array(place, _dense_part(gradient), "gradient")
        _require_array(place, _dense_part(weight), "parameter")
        if not is_inexact(_dense_part(weight)):
            return
        if isinstance(gradient, SparseRows):
            shape = np.shape(weight) if self._has_params else None
            indices, gradient = flatten_rows(gradient, shape, place.name)
        elif np.shape(gradient) != np.shape(weight):
            raise ValueError(
                f"the gradient at '{place.name}' has shape {np.shape(gradient)},"
                f" but its parameter has shape {np.shape(weight)}. They must be equal."
            )
        weight_dtype = dtype_of(_dense_part(weight))
        gradient_dtype = dtype_of(gradient) if is_inexact(gradient) else weight_dtype
        if gradient_dtype.kind == "c" and weight_dtype.kind != "c":
            raise TypeError(f"the gradient at '{place.name}' is complex, but its parameter is real.")
        result_dtype = wider(gradient_dtype, weight_dtype)
        update = cast(gradient, at_least_float32(result_dtype))
        if indices is not None:
            indices, update = sum_duplicates(SparseRows(indices, update))
            gradient_dtype = at_least_float32(gradient_dtype)  # The sums may not fit half precision.
        self.entries.append(place._replace(value=weight))
        self.updates.append(update)
        self.rows.append(indices)
        self.gradient_dtypes.append(gradient_dtype)
        self.result_dtypes.append(result_dtype)
        self._positions.append(position)

    def _witness(self, index: int, layout: shards.Layout) -> Any:
        weight = super()._witness(index, layout)
        # Shards that were made inside `shard_map` may all start equal, although their spec splits them.
        looks_whole = isinstance(layout, jax.P) and not shards.varying_axes(weight)
        return self.updates[index] if looks_whole and self.rows[index] is None else weight

    def _flatten(self, tree: PyTree, what: str) -> list[Any]:
        try:
            return list(self._structure.flatten_up_to(tree))
        except ValueError as error:
            ours = {e.path: e for e in paths.entries(self._structure.unflatten(self._given))}
            theirs = {e.path: e for e in paths.entries(tree)}
            odd = [(ours | theirs)[path] for path in sorted(ours.keys() ^ theirs.keys())]
            detail = f"Only one has: {paths.list_names(odd)}." if odd else str(error)[:300]
            raise ValueError(f"the gradients and the {what} must be the same tree. {detail}") from None

    def require_params(self) -> None:
        if not self._has_params and self.entries:
            raise ValueError("`params` is needed: call `update(updates, state, params)`.")

    @functools.cached_property
    def params(self) -> list[jax.Array]:
        """The parameters, each in the dtype of its update."""
        self.require_params()
        return [cast(e.value, u.dtype) for e, u in zip(self.entries, self.updates, strict=True)]

    def _checked(self, values: Sequence[Any], what: str) -> list[Any]:
        for entry, value in zip(self.entries, values, strict=True):
            shape = np.shape(value) if paths.is_numeric(value) else None
            if not isinstance(entry.value, SparseRows) and shape != np.shape(entry.value):
                raise ValueError(
                    f"the gradient at '{entry.name}' has shape {np.shape(entry.value)}, but {what}"
                    f" has {'nothing' if shape is None else f'shape {shape}'} there."
                )
        return list(values)

    def take(self, tree: PyTree) -> list[Any]:
        """The leaves of a moment, or of any tree like the gradients, in step with `updates`."""
        flat = self._flatten(tree, "state")
        return self._checked([flat[position] for position in self._positions], "the state")

    def put(self, tree: PyTree, values: Sequence[Any]) -> PyTree:
        """`tree` with `values` in place of the leaves that `take` gives."""
        return self._fill(self._flatten(tree, "state"), values)

    def _fill(self, flat: list[Any], values: Sequence[Any]) -> PyTree:
        for position, value in zip(self._positions, values, strict=True):
            flat[position] = value
        return self._structure.unflatten(flat)

    def curvature(self, *, gaps_ok: bool = False) -> list[jax.Array] | None:
        """The leaves of `hessian_diag`, found by path because `optax.masked` does not mask it.

        With `gaps_ok`, a leaf that it lacks reads as 0.
        """
        if "hessian_diag" not in self.extra:
            raise TypeError(
                "`update` needs the argument `hessian_diag`: the third result of"
                " `value_grad_and_hessian_diag`, or None to reuse the running estimate. Flax's"
                " TrainState does not forward it; `optax_extras.flax.TrainState` does."
            )
        if self.extra["hessian_diag"] is None:
            return None
        table = {entry.path: entry.value for entry in paths.entries(self.extra["hessian_diag"])}
        found = [table.get(entry.path) for entry in self.entries]
        if gaps_ok:
            found = [0.0 if _is_absent(value) else _dense_part(value) for value in found]
        else:
            found = self._checked(found, "`hessian_diag`")
        return [cast(value, at_least_float32(dtype_of(value))) for value in found]

    def commit(self, new: Any, old: Any) -> Any:
        return commit(new, old, self.gate)

    def replace(self, updates: list[jax.Array], recompute: Callable[[int], jax.Array] | None = None) -> None:
        self.updates, self.recompute = updates, recompute

    def map(self, change: Callable[[int, jax.Array], jax.Array]) -> None:
        """Replaces the update of each leaf `i` by `change(i, update)`."""
        earlier = self.recompute
        self.replace(
            [change(index, update) for index, update in enumerate(self.updates)],
            None if earlier is None else lambda index: change(index, earlier(index)),
        )

    def result(self, dtypes: Sequence[np.dtype] | None = None) -> PyTree:
        """`updates` as a tree, by default in the wider of each gradient's and parameter's dtype."""
        values: list[Any] = []
        for update, rows, dtype in zip(self.updates, self.rows, dtypes or self.result_dtypes, strict=True):
            values.append(cast(update, dtype) if rows is None else SparseRows(rows, cast(update, dtype)))
        # An integer leaf gets zeros of its own dtype: a float update would round a large one.
        flat = [
            _no_change(weight) if paths.is_numeric(given) and not is_inexact(weight) else given
            for given, weight in zip(self._given, self._weights, strict=True)
        ]
        return self._fill(flat, values)

    def adopt(self, updates: PyTree) -> None:
        """Replaces `updates` by the leaves of the tree that an inner transformation returned."""
        flat = self._flatten(updates, "inner transformation's updates")
        found = [flat[position] for position in self._positions]
        self.rows = [value.indices if isinstance(value, SparseRows) else None for value in found]
        self.replace([jnp.asarray(_dense_part(value)) for value in found])


def _no_change(weight: Any) -> jax.Array:
    if dtype_of(weight) == jax.dtypes.float0:
        return jnp.zeros(np.shape(weight), np.int32)
    return jnp.zeros_like(weight)

"""The argument `layout` as data, and back."""

from collections.abc import Mapping
from typing import Any

from optax_extras._base.checks import brief
from optax_extras._base.types import Path
from optax_extras._config import text
from optax_extras._tree import paths
from optax_extras._tree.layout import (
    KINDS,
    DimensionNumbers,
    Layout,
    LeafLayout,
    leaves_of,
    read_dimension_numbers,
)
from optax_extras._tree.options import is_function, is_integers
from optax_extras._tree.rules import LeafRule
from optax_extras._tree.stacks import other_axes

_NUMBERS = ("shape", "stacked", "inputs", "averaged", "splits", "base_shape", "base_splits")


def layout_as_data(layout: Any) -> Any:
    """Lists of records, since a container may sort a mapping's keys or refuse their dots."""
    if layout is None or isinstance(layout, str):
        return layout
    if is_function(layout) or isinstance(layout, LeafRule):
        raise TypeError(
            f"`layout` is {brief(layout)}, which cannot be stored as data. Pass the tree it gives."
        )
    if isinstance(layout, Layout):
        return {"leaves": [{"path": path, **leaf.as_dict()} for path, leaf in leaves_of(layout).items()]}
    records = []
    for entry in paths.entries(
        layout, lambda node: isinstance(node, DimensionNumbers) or paths.is_absent(node)
    ):
        axes = None if paths.is_absent(entry.value) else read_dimension_numbers("`layout`", entry.value)
        records.append({"path": entry.path, **dict(zip(DimensionNumbers._fields, axes or (), strict=False))})
    return {"dimension_numbers": records}


def _fields(
    record: Any, numbers: tuple[str, ...], others: tuple[str, ...] = ()
) -> tuple[Path, dict[str, Any]]:
    if not isinstance(record, Mapping) or not text.is_list(record.get("path")):
        raise TypeError(f"each leaf of `layout` needs its 'path' as a list of keys, got {brief(record)}.")
    fields = {key: value for key, value in record.items() if key != "path"}
    if unknown := [key for key in fields if key not in numbers + others]:
        raise text.unknown("key in `layout`", unknown, numbers + others)
    for key in fields.keys() & numbers:
        items = text.tupled(fields[key])
        fields[key] = tuple(map(text.whole, items if text.is_list(items) else [items]))
        if not is_integers(fields[key]):
            raise TypeError(f"'{key}' in `layout` must be a list of integers, got {brief(record[key])}.")
    return tuple(map(str, record["path"])), fields


def _leaf(record: Any) -> tuple[Path, LeafLayout]:
    path, fields = _fields(record, _NUMBERS, ("kind", "reason"))
    fields.setdefault("shape", (-1,))
    fields |= {"kind": text.spelling(fields.get("kind")), "reason": str(fields.get("reason", ""))}
    leaf = LeafLayout(**fields)
    rank, axes = len(leaf.shape), (*leaf.stacked, *leaf.inputs)
    outputs = other_axes(set(axes), rank)
    fits = len(axes) + len(outputs) == rank and set(leaf.averaged) <= {*leaf.inputs, *outputs}
    is_scaled = leaf.kind in ("matrix", "head") and bool(fields.keys() & {"base_shape", "base_splits"})
    fits &= not is_scaled or bool(leaf.inputs and leaf.base_shape)
    for each in (leaf, leaf.base):
        fits &= len(each.shape) == rank and min(each.shape, default=1) >= is_scaled
        fits &= min(each.splits, default=0) > 0
    if not fits or leaf.kind not in KINDS or (leaf.kind == "matrix" and not (leaf.inputs and outputs)):
        raise ValueError(
            f"the leaf {brief('/'.join(path))} of `layout` needs a 'shape', distinct axes of it,"
            " any 'base_shape' of the same rank,"
            f" 'splits' >= 1 and a 'kind' among {', '.join(KINDS)}, got {brief(fields)}."
        )
    return path, leaf._replace(stacked=tuple(sorted(leaf.stacked)), inputs=tuple(sorted(leaf.inputs)))


def _tree(records: Any) -> Any:
    root: dict[str, Any] = {}
    for path, fields in (_fields(record, DimensionNumbers._fields) for record in records):
        node, (*keys, last) = root, ("tree", *path)
        for key in keys:
            if not isinstance(node := node.setdefault(key, {}), dict):
                raise ValueError(
                    f"`layout` lists {brief('/'.join(path))} and a part of the tree that holds it."
                )
        node[last] = DimensionNumbers(**fields) if fields else None
    return root.get("tree", {})


def layout_from(data: Any) -> Any:
    if isinstance(data, Layout):
        return data
    if not isinstance(data, Mapping):
        return "names" if text.is_one_of(data, "names") else text.scalar(data)
    match [(text.spelling(key), value) for key, value in data.items()]:
        case [("leaves", records)] if text.is_list(records):
            return Layout(map(_leaf, records))
        case [("dimension_numbers", records)] if text.is_list(records):
            return _tree(records)
    raise TypeError(f"`layout` must hold one list, 'leaves' or 'dimension_numbers', got {brief(data)}.")

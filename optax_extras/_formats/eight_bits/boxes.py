"""Flax's boxes name the mesh axes that split a leaf. Its scales keep the names that still fit them."""

import math
import sys
from typing import Any

import jax
from jax.sharding import NamedSharding

from optax_extras._sharding.placement import readable
from optax_extras._tree.paths import is_box

# Where a name's size cannot be known yet, allow for one host's devices.
_LIKELY_DEVICES = 8


def _fitting(names: Any, on_mesh: Any, mesh: Any, shape: tuple[int, ...]) -> Any:
    """`names`, without those whose mesh axes do not divide their dimension of `shape`."""
    if isinstance(names, NamedSharding):
        return names.update(spec=_fitting(names.spec, on_mesh, names.mesh, shape))
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh

    def devices(part: Any) -> int:
        axes = () if part is None else part if isinstance(part, tuple | list) else (part,)
        if all(axis in mesh.shape for axis in axes):
            return math.prod(mesh.shape[axis] for axis in axes)
        return math.gcd(jax.device_count() if mesh.empty else mesh.size, _LIKELY_DEVICES)

    cut = {d for d, (size, part) in enumerate(zip(shape, on_mesh, strict=False)) if size % devices(part)}
    kept = [None if dimension in cut else name for dimension, name in enumerate(names)]
    return names if not cut else jax.P(*kept) if isinstance(names, jax.P) else tuple(kept)


def _refitted(box: Any) -> Any:
    (shape,) = (leaf.shape for leaf in jax.tree.leaves(box))
    nnx = sys.modules.get("flax.nnx")
    if not (nnx and isinstance(box, nnx.Variable)):
        names = getattr(box, "names", None)
        return box if names is None else box.replace(names=_fitting(names, names, box.mesh, shape))
    metadata, changes = box.get_metadata(), {}
    for key in filter(metadata.get, ("out_sharding", "optimizer_sharding")):
        names = metadata[key].spec if isinstance(metadata[key], NamedSharding) else metadata[key]
        (on_mesh,) = jax.tree.leaves(nnx.get_partition_spec(box.copy(out_sharding=names)))
        changes[key] = _fitting(metadata[key], on_mesh, metadata.get("mesh"), shape)
    return jax.tree.map(readable, box.copy(**changes))  # A copy may put its array into a `Ref`.


def with_fitting_names(tree: Any) -> Any:
    def refitted(node: Any) -> Any:
        # The box of a hidden leaf is empty.
        return _refitted(node) if is_box(node) and jax.tree.leaves(node) else node

    return jax.tree.map(refitted, tree, is_leaf=is_box)

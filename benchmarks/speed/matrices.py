"""Muon's step against optax's, and SOAP's against Muon's."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks.speed.optimizers import OPTIONS, timed_step
from benchmarks.speed.timing import Row, Timed, against, interleave
from benchmarks.speed.trees import TREES, filled, llama, transformer

_REFRESH_EVERY = 10


def peer(stacked: int = 0, dtype: str = "float32") -> optax.GradientTransformation:
    """optax's Muon with our settings, and the same leaves as matrices.

    It iterates in the dtype of its momentum and gradients, so `dtype` is given to both.
    """

    def numbers(path: Any, leaf: Any) -> Any:
        is_matrix = jnp.ndim(leaf) == 2 + stacked and path[-1].key not in ("embedding", "scales")
        return optax.contrib.MuonDimensionNumbers(stacked, stacked + 1) if is_matrix else None

    def narrowed(path: Any, gradient: jax.Array) -> jax.Array:
        return gradient if numbers(path, gradient) is None else gradient.astype(dtype)

    tx = optax.contrib.muon(
        **OPTIONS,
        mu_dtype=dtype,
        adam_b2=0.95,
        adam_weight_decay=OPTIONS["weight_decay"],
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(numbers, params),
    )
    return optax.chain(optax.stateless(lambda grads, _: jax.tree.map_with_path(narrowed, grads)), tx)


MUON, SOAP, PEER = ox.muon(**OPTIONS), ox.soap(**OPTIONS, refresh_every=_REFRESH_EVERY), peer()


def _row(name: str, ours: Timed, peer_name: str, peer: Timed, size: int, repeats: int) -> Row:
    return against(name, peer_name, interleave({name: ours, peer_name: peer}, repeats)) | {
        "temporaries": ours.temporary_bytes / size,
        "peer_temporaries": peer.temporary_bytes / size,
        "compile_s": ours.compile_seconds,
        "peer_compile_s": peer.compile_seconds,
    }


def ten_steps(timed: Timed) -> Timed:
    return dataclasses.replace(timed, run=lambda rounds: timed.run(_REFRESH_EVERY * rounds))


def measure(repeats: int) -> Iterator[Row]:
    trees = {"150-leaves": TREES["150-leaves"], "4M": transformer(4, 4096, 256), "21M": TREES["21M"]}
    for tree, shapes in trees.items():
        params, grads = (filled(shapes, "float32", seed) for seed in range(2))
        size, muon = sum(leaf.nbytes for leaf in params.values()), timed_step(MUON, params, grads)
        yield _row(
            f"muon, {tree}", muon, "optax.contrib.muon", timed_step(PEER, params, grads), size, repeats
        )
        if tree != "21M":  # That would take a CPU a quarter of an hour.
            soap = ten_steps(timed_step(SOAP, params, grads))
            yield _row(f"soap, {tree}, 10 steps", soap, "muon", ten_steps(muon), size, max(3, repeats // 5))
    params, grads = (filled(llama(512), "float32", seed) for seed in range(2))
    ours, theirs = (timed_step(tx, params, grads) for tx in (ox.muon(**OPTIONS, stacked=1), peer(stacked=1)))
    size = sum(leaf.nbytes for leaf in params.values())
    yield _row("muon, 61M stacked", ours, "optax.contrib.muon", theirs, size, repeats)

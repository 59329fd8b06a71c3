"""How a model's weights are stored, and what they are called, does not change its step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_extras as ox
from support import assert_close, random_tree

pytestmark = pytest.mark.by_version

NAMES = [
    "bias",
    "head",
    "embedding",
    "scale",
    "kernel",
    "query",
    "lm_head",
    "w",
    "b",
    "conv",
    "x",
    "y",
    "7",
    "gate",
]
NAMES += [f"{name}_2" for name in NAMES]
# A layer's matrices have their outputs last.
SHAPES = {"q": (6, 4), "k": (6, 2), "v": (6, 4), "out": (4, 6), "gain": (6,), "router": (6, 3)}
SHAPES |= {"up": (3, 6, 5), "shift": (3, 5), "down": (3, 5, 6)}
EXPERTS = ("up", "shift", "down")


class Storage(NamedTuple):
    scan_axis: int | None = None
    fused: bool = False
    outputs_first: bool = False
    experts: str = "apart"
    names: tuple = tuple(NAMES)

    def named(self, arrays, keys):
        return {self.names[index]: arrays[key] for index, key in enumerate(keys)}

    @property
    def keys(self):
        attention = ["qkv"] if self.fused else ["q", "k", "v"]
        experts = [(key, e) for key in EXPERTS for e in range(3)] if self.experts == "apart" else EXPERTS
        return [*attention, "out", "gain", "router", *experts]

    def turned(self, key, array):
        is_vector = (key if isinstance(key, str) else key[0]) in ("gain", "shift")
        return array.mT if self.outputs_first and not is_vector else array

    def axis(self, rank):
        return min(self.scan_axis, rank)

    def store(self, model):
        """It only moves elements, so it serves for gradients and updates too."""

        def layer(arrays):
            arrays = arrays | {(key, e): arrays[key][e] for key in EXPERTS for e in range(3)}
            arrays["qkv"] = np.concatenate([arrays[key] for key in "qkv"], -1)
            return self.named({key: self.turned(key, array) for key, array in arrays.items()}, self.keys)

        layers = list(map(layer, model["layers"]))
        if self.scan_axis is not None:
            layers = jax.tree.map(lambda *each: np.stack(each, self.axis(each[0].ndim)), *layers)
        return self.named({0: model["table"], 1: layers, 2: self.turned("head", model["head"])}, range(3))

    def layer(self, x, stored):
        w = {key: self.turned(key, stored[self.names[index]]) for index, key in enumerate(self.keys)}
        q, k, v = jnp.split(x @ w["qkv"], [4, 6], -1) if self.fused else (x @ w[key] for key in "qkv")
        x += jax.nn.softmax(q @ jnp.tile(k, 2).T) @ v @ w["out"]
        h = w["gain"] * x / jnp.linalg.norm(x, axis=-1, keepdims=True)

        def expert(up, shift, down):
            return jnp.tanh(h @ up + shift) @ down

        if self.experts == "einsum":
            hidden = jnp.tanh(jnp.einsum("td,edf->etf", h, w["up"]) + w["shift"][:, None])
            results = jnp.einsum("etf,efd->etd", hidden, w["down"])
        elif self.experts == "vmap":
            results = jax.vmap(expert)(*(w[key] for key in EXPERTS))
        else:
            results = jnp.stack([expert(*(w[key, e] for key in EXPERTS)) for e in range(3)])
        return x + jnp.einsum("etd,te->td", results, jax.nn.softmax(h @ w["router"]))

    def forward(self, params, tokens):
        table, layers, head = (params[name] for name in self.names[:3])
        if self.scan_axis is None:
            x = functools.reduce(self.layer, layers, table[tokens])
        else:
            layers = jax.tree.map(lambda w: jnp.moveaxis(w, self.axis(w.ndim - 1), 0), layers)
            x = jax.lax.scan(lambda x, layer: (self.layer(x, layer), None), table[tokens], layers)[0]
        return x @ self.turned("head", head)


def random_model(seed):
    """Its layers differ in size, as a trust ratio for all of them would not."""
    model = jax.device_get(random_tree(seed, {"table": (9, 6), "layers": [SHAPES] * 2, "head": (6, 9)}))
    return model | {"layers": [model["layers"][0], jax.tree.map(lambda w: w / 20, model["layers"][1])]}


def updates_of(make, storage):
    params, grads = storage.store(random_model(0)), storage.store(random_model(1))
    layout = ox.trace_layout(storage.forward, params, np.arange(5))
    tx = make(0.1, weight_decay=0.1, mask=ox.weights_only, layout=layout)
    return jax.jit(lambda: tx.update(grads, tx.init(params), params, hessian_diag=params)[0])()


@functools.cache
def plain_updates(make):
    """Those of the unrolled model with separate kernels and experts, as a model."""
    table, layers, head = map(jax.device_get(updates_of(make, Storage())).get, NAMES[:3])
    layers = [dict(zip(Storage().keys, map(layer.get, NAMES), strict=False)) for layer in layers]
    stacked = ({key: np.stack([layer[key, e] for e in range(3)]) for key in EXPERTS} for layer in layers)
    return {"table": table, "layers": list(map(dict.__or__, layers, stacked)), "head": head}


def muon(*args, **kwargs):
    return ox.muon(
        *args, scale="spectral", ns_dtype="float32", **kwargs
    )  # This scale tells the two ends apart.


def storages(fused):
    scan_axes, experts = st.sampled_from([0, 1, 2, 3, None]), st.sampled_from(["einsum", "vmap", "apart"])
    return st.builds(Storage, scan_axes, fused, st.booleans(), experts, st.permutations(NAMES).map(tuple))


@given(storages(fused=st.booleans()))
@settings(max_examples=10)
def test_muon(storage):
    assert_close(updates_of(muon, storage), storage.store(plain_updates(muon)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [ox.lamb, ox.ralars, ox.adahessian])
@given(storages(fused=st.just(False)))
@settings(max_examples=4)
def test_optimizers_that_go_by_layer(make, storage):
    assert_close(updates_of(make, storage), storage.store(plain_updates(make)), rtol=1e-4)

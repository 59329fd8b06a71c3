"""The saved states that every release must open.

`python -m support.fixtures`, run in `tests`, writes those that are missing. It never rewrites one.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import serialization

import optax_extras as ox
from support import DATA, mixed_precision, seven_bytes, six_bytes, train
from support.catalogue import CATALOGUE, build, own_rule

OPTIONS = {"learning_rate": optax.linear_schedule(0.1, 0.01, 10), "weight_decay": 0.1}
CLIPPED = OPTIONS | {"max_grad_norm": 1.0}
RELEASED = {
    "adamw": ox.adamw(**CLIPPED),
    "adamw_unclipped": ox.adamw(**OPTIONS),
    "adan": ox.adan(**CLIPPED),
    "adan_plain": ox.adan(**OPTIONS, proximal=False),
    "lamb": ox.lamb(**CLIPPED),
    "lamb_mindspore": ox.lamb(**OPTIONS, convention="mindspore"),
    "ralars": ox.ralars(**CLIPPED, stacked=ox.by_path({"*/kernel": 1})),
    "adahessian": ox.adahessian(**CLIPPED),
    "adahessian_mindspore": ox.adahessian(**OPTIONS, convention="mindspore"),
    "sparse_adan": ox.sparse_adan(**OPTIONS),
    "skip_nonfinite": ox.skip_nonfinite(ox.adamw(**OPTIONS)),
    "with_dynamic_loss_scale": ox.with_dynamic_loss_scale(ox.adamw(**OPTIONS), 2.0, growth_interval=2),
    "with_master_weights": ox.with_master_weights(ox.adamw(**OPTIONS)),
    "with_bfloat16_state": ox.with_bfloat16_state(ox.adan(**OPTIONS)),
    "accumulate": ox.accumulate(ox.adahessian(**OPTIONS), 2),
    "all_wrappers": mixed_precision(ox.lamb(**OPTIONS)),
}
_RELEASED_NAMES = {*RELEASED, *(name for name in CATALOGUE if "-" in name)}
SAVED = RELEASED | {name: build(name) for name in CATALOGUE if name not in _RELEASED_NAMES}
# These are saved with half-precision leaves that are large enough for blocks.
SMALL = {
    "seven_bytes": seven_bytes(ox.adan(**CLIPPED)),
    "six_bytes": six_bytes(ox.adamw(**OPTIONS)),
    "seven_bytes_optax": seven_bytes(optax.adamw(**OPTIONS)),
    "seven_bytes_muon": seven_bytes(
        ox.muon(**OPTIONS, input_axes={"whole": (0,), "ragged": None, "small": None})
    ),
    "six_bytes_soap": six_bytes(ox.soap(**OPTIONS, max_dim=8, eps=0.01)),
    "six_bytes_sophia": six_bytes(ox.sophia(**OPTIONS, rho=30.0)),
    "six_bytes_own_rule": six_bytes(own_rule(**OPTIONS)),
    "six_bytes_unknown": six_bytes(optax.contrib.ademamix(**OPTIONS)),
}
SAVED |= SMALL | {"normuon": build("muon-neurons")}
_WEIGHTED = ox.accumulate(ox.with_weight_average(ox.adahessian(**OPTIONS), 0.9), 2, weighted=True)
_FINE_TUNING = ox.freeze(ox.skip_spikes(_WEIGHTED, window=4), ox.by_path({"*/bias": True}))
SAVED["accumulate_scheduled"] = build("accumulate-scheduled")
SAVED["bfloat16_sums"] = ox.accumulate(ox.adahessian(**OPTIONS), 2, dtype="bfloat16")
SAVED["fine_tuning"] = optax.GradientTransformationExtraArgs(
    _FINE_TUNING.init, functools.partial(_FINE_TUNING.update, weight=3.0, value=1.0)
)


def path_of(name):
    return DATA / ("states_v1" if name in RELEASED else "states_v1_catalogue") / f"{name}.msgpack"


def wave(phase, name=None):
    if name in SMALL:
        values = jnp.sin(jnp.arange(1052.0) * (1 + phase) + phase)
        whole, ragged = values[:1024].reshape(8, 128).astype(jnp.bfloat16), values.reshape(4, 263)
        return {"whole": whole, "ragged": ragged.astype(jnp.float16), "small": values[:4]}
    values = jnp.sin(jnp.arange(20.0) * (1 + phase) + phase)
    return {"dense": {"kernel": values[:16].reshape(4, 4), "bias": values[16:]}}


def main():
    for name, tx in SAVED.items():
        path = path_of(name)
        if not path.exists():
            params, state = train(tx, wave(0, name), [wave(phase, name) for phase in (1, 2, 3)])
            record = {
                "params": params,
                "state": state,
                "grads": wave(4, name),
                "next": train(tx, params, [wave(4, name)], state)[0],
            }
            path.write_bytes(serialization.to_bytes(jax.device_get(record)))


if __name__ == "__main__":
    main()

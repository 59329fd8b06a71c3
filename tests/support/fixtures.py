"""The saved states that every release must open.

`python -m support.fixtures`, run in `tests`, writes those that are missing. It never rewrites one.
"""

import jax
import jax.numpy as jnp
import optax
from flax import serialization

import optax_extras as ox
from support import DATA, mixed_precision, train
from support.catalogue import CATALOGUE, build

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


def path_of(name):
    return DATA / ("states_v1" if name in RELEASED else "states_v1_catalogue") / f"{name}.msgpack"


def wave(phase):
    values = jnp.sin(jnp.arange(20.0) * (1 + phase) + phase)
    return {"dense": {"kernel": values[:16].reshape(4, 4), "bias": values[16:]}}


def main():
    for name, tx in SAVED.items():
        path = path_of(name)
        if not path.exists():
            params, state = train(tx, wave(0), map(wave, (1, 2, 3)))
            record = {
                "params": params,
                "state": state,
                "grads": wave(4),
                "next": train(tx, params, [wave(4)], state)[0],
            }
            path.write_bytes(serialization.to_bytes(jax.device_get(record)))


if __name__ == "__main__":
    main()

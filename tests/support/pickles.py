"""The runs in `tests/data/pickles`, each file written by the commit or the version that it is named after.

`python -m support.pickles NAME`, run in `tests`, adds a file. It never rewrites one.
"""

import pickle
import sys

import cloudpickle
import jax
import jax.numpy as jnp

import optax_extras as ox
from examples import rules
from optax_extras.flax import TrainState
from support import DATA, random_tree

FOLDER = DATA / "pickles"
PARAMS, GRADS = (
    random_tree(seed, {"embed": (6, 4), "h": [{"kernel": (4, 4), "bias": (4,)}]}) for seed in (0, 1)
)
_RISING = ox.schedule("linear", init_value=0.5, end_value=0.9, transition_steps=4)


def _loss(params):
    x = params["embed"][jnp.arange(2)] @ params["h"][0]["kernel"] + params["h"][0]["bias"]
    return jnp.sum(jnp.tanh(x) @ params["embed"].T)


def optimizers():
    by_layer = ox.layerwise_decay({"embed": 0.1, "h": _RISING}, 0.5, layers="h/{}/*", before="embed")
    found = {
        "rules for each leaf": ox.adamw(
            by_layer, weight_decay=0.1, mask=ox.by_path({"embed": False}, ox.weights_only)
        ),
        "scheduled": ox.skip_nonfinite(ox.muon(0.1, _RISING, adam_learning_rate=0.2)),
        "a scheduled rule": rules.ademamix(0.1, b1=_RISING),
        "a rule with statistics": ox.chain(ox.clip_by_global_norm(1.0), rules.adafactor(0.1)),
        "a rule for matrices": rules.own_muon(0.1, adam_learning_rate=0.2),
    }
    if hasattr(ox, "trace_layout"):
        found["a layout"] = ox.muon(0.1, layout=ox.trace_layout(_loss, PARAMS))
    return found


def main(name):
    runs = {}
    for case, tx in optimizers().items():
        state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx).apply_gradients(grads=GRADS)
        run = jax.device_get((state, state.apply_gradients(grads=PARAMS).params))
        runs |= {f"{case}, {module.__name__}": module.dumps(run) for module in (pickle, cloudpickle)}
    with (FOLDER / f"{name}.pickle").open("xb") as file:
        pickle.dump(runs, file)


if __name__ == "__main__":
    main(sys.argv[1])

"""Replays steps recorded from the original optimizers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_extras as ox
from support import DATA

pytestmark = pytest.mark.optimized

NAMES = sorted(path.stem for path in (DATA / "trajectories").glob("*.json"))
# These two originals put an epsilon elsewhere: in the clipping, and in the denominator.
TOLERANCES = {"adan_authors_clip": 1e-4, "radam_torch": 1e-4}
# These iterate in bfloat16, and find their bases in float32.
TOLERANCES |= {"muon_torch_rms": 2e-2, "soap_authors": 1e-4}
OUR_ARGUMENTS = {
    "adahessian_authors": {"average_axes": "torch"},
    "adahessian_authors_blocks": {"block_size": 2},
    "adahessian_authors_image": {"average_axes": {"by_path": {"conv2d": [2, 3]}, "default": None}},
    "adahessian_mindflow": {"average_axes": "torch", "convention": "mindspore"},
    "adan_tensorflow_sparse": {"name": "sparse_adan", "lazy": False},
    "lamb_mindspore": {"convention": "mindspore"},
    "lamb_mindspore_schedule": {"convention": "mindspore"},
    "lamb_timm": {"max_ratio": None},
    "lamb_timm_trust_clip": {"max_ratio": 1.0},
    "muon_authors": {"input_axes": "torch", "scale": "spectral"},
    "muon_torch_rms": {"input_axes": "torch"},
    "normuon_authors": {"name": "muon", "input_axes": "torch", "scale": "spectral"},
}
OUR_NAMES = {"momentum": "b1", "precondition_frequency": "refresh_every", "max_precond_dim": "max_dim"}
THEIRS_ALONE = (
    "spatial_average_block_size",
    "block_length",
    "single_gpu",
    "trust_clip",
    "always_adapt",
    "adjust_lr_fn",
)


def optimizer(record):
    name, given = record["name"], record["hyperparameters"]
    rates = dict(enumerate(record["learning_rates"]))
    if name == "radam_torch":
        return optax.chain(
            ox.add_decayed_weights(given["weight_decay"]),
            ox.scale_by_rectified_adam(*given["betas"], given["eps"], threshold=5.0),
            optax.scale_by_learning_rate(lambda count: jnp.array(list(rates.values()))[count]),
        )
    pieces = [{"schedule": "constant", "value": rate} for rate in rates.values()]
    config = {
        "name": name.split("_")[0],
        "lr": {"schedule": "join_schedules", "schedules": pieces, "boundaries": list(rates)[1:]},
    }
    ours = OUR_NAMES | ({"beta2": "neuron_b2"} if name == "normuon_authors" else {})
    config |= {ours.get(key, key): value for key, value in given.items() if key not in THEIRS_ALONE}
    config |= {"mask": record["decay_mask"]} if "decay_mask" in record else {}
    return ox.from_config(config | OUR_ARGUMENTS.get(name, {}))


def replay(name, dtype, *, compute_products=False):
    """The largest error over the steps, as a share of the whole distance moved."""
    record = json.loads((DATA / "trajectories" / f"{name}.json").read_text())

    def tree(leaves):
        return {key: jnp.asarray(value, dtype) for key, value in leaves.items()}

    def loss(params):
        x = ravel_pytree(params)[0]
        return (
            x @ jnp.asarray(record["A"], dtype) @ x / 2 + jnp.sum(jnp.asarray(record["c"], dtype) * x**4) / 4
        )

    params, tx = tree(record["params"]), optimizer(record)
    state, errors, update = tx.init(params), [], jax.jit(tx.update)
    for index, expected in enumerate(record["expected"]):
        if index == record.get("restart_before_step_index"):
            record["learning_rates"] = record["learning_rates"][index:]
            tx = optimizer(record)
            state, update = tx.init(params), jax.jit(tx.update)
        grads, diag = tree(record["grads"][index]), None
        if "rows" in record:
            grads["embedding"] = ox.SparseRows(
                jnp.array(record["rows"][index]), jnp.asarray(record["row_values"][index], dtype)
            )
        if "hessian_diags" in record and record["hessian_diags"][index] is not None:
            diag = tree(record["hessian_diags"][index])
        if "probes" in record:
            probe, product = tree(record["probes"][index]), tree(record["hvps"][index])
            if compute_products:
                grads, product = jax.jvp(jax.grad(loss), (params,), (probe,))
            diag = jax.tree.map(jnp.multiply, probe, product)
        updates, state = update(grads, state, params, hessian_diag=diag)
        params = ox.apply_updates(params, updates)
        errors.append(jnp.linalg.norm(ravel_pytree(params)[0] - ravel_pytree(tree(expected))[0]))
    moved = jnp.linalg.norm(ravel_pytree(tree(expected))[0] - ravel_pytree(tree(record["params"]))[0])
    tolerance = TOLERANCES.get(name) or {"float64": 1e-12, "float32": 1e-5}[record["dtype"]]
    return float(np.max(errors) / moved), tolerance


def test_every_record_is_present():
    assert len(NAMES) == 23


@pytest.mark.parametrize("name", NAMES)
def test_float64_replay(name):
    with jax.enable_x64():
        error, tolerance = replay(name, jnp.float64)
    assert error <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_float32_replay(name):
    assert replay(name, jnp.float32)[0] <= TOLERANCES.get(name, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("adahessian")])
def test_replay_with_computed_products(name):
    with jax.enable_x64():
        error, tolerance = replay(name, jnp.float64, compute_products=True)
    assert error <= tolerance


if __name__ == "__main__":  # Prints the table in docs/porting.md.
    print("| Record | Error in float64 | Error in float32 |\n|---|---|---|")
    for name in NAMES:
        with jax.enable_x64():
            in_float64 = replay(name, jnp.float64)[0]
        print(f"| `{name}` | {in_float64:.0e} | {replay(name, jnp.float32)[0]:.0e} |")

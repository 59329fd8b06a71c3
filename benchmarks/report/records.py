"""Replays steps that were recorded from the original optimizers."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import optax_extras as ox

RECORDS = Path(__file__).parents[2] / "tests" / "data" / "trajectories"
NAMES = sorted(path.stem for path in RECORDS.glob("*.json"))
# These two originals put an epsilon elsewhere: in the clipping, and in the denominator.
TOLERANCES = {"adan_authors_clip": 1e-4, "radam_torch": 1e-4}
# These iterate in bfloat16, and find their bases in float32.
TOLERANCES |= {"muon_torch_rms": 2e-2, "soap_authors": 1e-4}
# Its momentum is a sum, and so meets `eps` at another scale.
TOLERANCES |= {"muon_splits": 1e-5}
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
    "muon_splits": {"input_axes": "torch", "coefficients": "polar_express", "cautious_decay": True},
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


def optimizer(record: dict[str, Any], **options: Any) -> optax.GradientTransformation:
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
    if "splits" in given:  # It lists only the leaves that have parts.
        config["splits"] = {"by_path": given["splits"]}
    return ox.from_config(config | OUR_ARGUMENTS.get(name, {}) | options)


def replay(name: str, dtype: Any, *, compute_products: bool = False, **options: Any) -> tuple[float, float]:
    """The largest error, as a share of the whole distance moved, and the limit for that in float64."""
    record = json.loads((RECORDS / f"{name}.json").read_text())

    def tree(leaves: dict[str, Any]) -> dict[str, jax.Array]:
        return {key: jnp.asarray(value, dtype) for key, value in leaves.items()}

    def loss(params: Any) -> jax.Array:
        x = ravel_pytree(params)[0]
        return (
            x @ jnp.asarray(record["A"], dtype) @ x / 2 + jnp.sum(jnp.asarray(record["c"], dtype) * x**4) / 4
        )

    params, tx = tree(record["params"]), optimizer(record, **options)
    state, errors, update = tx.init(params), [], jax.jit(tx.update)
    for index, expected in enumerate(record["expected"]):
        if index == record.get("restart_before_step_index"):
            record["learning_rates"] = record["learning_rates"][index:]
            tx = optimizer(record, **options)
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


def float32_limit(name: str) -> float:
    return TOLERANCES.get(name, 1e-4)

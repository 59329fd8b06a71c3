"""Every public transformation. A line here puts a new one under the contract and config tests."""

import functools

import optax_extras as ox

STEP = {"learning_rate": 0.01, "weight_decay": 0.1}
CLIPPED = {**STEP, "max_grad_norm": 2.0}
INNER = ox.adahessian(**STEP)

# name: (factory, arguments)
CATALOGUE = {
    "adamw": (ox.adamw, {**CLIPPED, "loss_scale": 2.0}),
    "adan": (ox.adan, CLIPPED),
    "adan-plain": (ox.adan, {**STEP, "proximal": False}),
    "lamb": (ox.lamb, CLIPPED),
    "lamb-mindspore": (ox.lamb, {**STEP, "convention": "mindspore"}),
    "ralars": (ox.ralars, CLIPPED),
    "adahessian": (ox.adahessian, CLIPPED),
    "adahessian-mindspore": (ox.adahessian, {**STEP, "convention": "mindspore", "hessian_power": 0.5}),
    "sparse_adan": (ox.sparse_adan, STEP),
    "scale_by_adam": (ox.scale_by_adam, {}),
    "scale_by_rectified_adam": (ox.scale_by_rectified_adam, {}),
    "scale_by_adan": (ox.scale_by_adan, {}),
    "hutchinson_precondition": (ox.hutchinson_precondition, {}),
    "scale_by_lamb_trust_ratio": (ox.scale_by_lamb_trust_ratio, {}),
    "scale_by_lars_trust_ratio": (ox.scale_by_lars_trust_ratio, {}),
    "add_decayed_weights": (ox.add_decayed_weights, {"weight_decay": 0.1}),
    "scale_by_proximal_step": (ox.scale_by_proximal_step, STEP),
    "clip_by_global_norm": (ox.clip_by_global_norm, {"max_norm": 2.0}),
    "skip_nonfinite": (functools.partial(ox.skip_nonfinite, INNER), {}),
    "with_dynamic_loss_scale": (functools.partial(ox.with_dynamic_loss_scale, INNER), {"initial_scale": 2.0}),
    "with_master_weights": (functools.partial(ox.with_master_weights, INNER), {}),
    "with_bfloat16_state": (functools.partial(ox.with_bfloat16_state, INNER), {}),
    "accumulate": (functools.partial(ox.accumulate, INNER), {"steps": 2}),
}


def build(name):
    factory, arguments = CATALOGUE[name]
    return factory(**arguments)

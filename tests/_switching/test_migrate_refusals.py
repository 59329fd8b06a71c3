import jax
import jax.numpy as jnp
import optax
import pytest

import optax_extras as ox
from support import random_tree
from support.switching import as_dicts

PARAMS = random_tree(0, {"body": (4, 2), "head": (2, 3)})
ADAMW = ox.adamw(0.1)
HEAD = ox.by_path({"head": True}, default=False)
SQUARES = jax.tree.map(jnp.square, PARAMS)
MOMENTS = {"count": 7, "mu": PARAMS, "nu": SQUARES}


def after_a_step(tx, params=PARAMS):
    return tx.update(params, tx.init(params), params, hessian_diag=params, **extras(tx))[1]


def extras(tx):
    return {"weight": 1.0} if tx is WEIGHTED else {}


def both(tx):
    return ox.partition({False: tx, True: tx}, HEAD)


WINDOW, WEIGHTED = ox.accumulate(ADAMW, 2), ox.accumulate(ADAMW, 2, weighted=True)
REFUSED = {
    "optax's Adan": (
        optax.adan(0.1),
        ox.adan(0.1),
        r"lacks `mu`.* for 'body'.*`m`.*not known to mean the same",
    ),
    "Adan's nu": (ox.adan(0.1), ADAMW, r"lacks `nu` of Adam for 'body'.*`nu`.* of Adan"),
    "Adam's nu": (ADAMW, ox.adahessian(0.1), r"lacks `nu` of AdaHessian for 'body'"),
    "curvature": (ox.adahessian(0.1), ADAMW, r"lacks `nu` of Adam for 'body'.*AdaHessian"),
    "no Adan": (ADAMW, ox.adan(0.1), r"lacks `delta`, `nu`, `previous_grad` of Adan for 'body'"),
    "no SOAP": (ADAMW, ox.soap(0.1), r"lacks `rotated_mu`, `rotated_nu` of SOAP for 'body'"),
    "no nu": (ox.muon(0.1), ADAMW, r"lacks `nu` of Adam for 'body'"),
    "amsgrad": (optax.amsgrad(0.1), ADAMW, r"'body'.*`nu_max`"),
    "rmsprop": (optax.rmsprop(0.1), ADAMW, r"lacks `mu`, `nu` of Adam for 'body'"),
    "a later average": (
        optax.chain(optax.adam(0.1), optax.ema(0.9)),
        ADAMW,
        r"\(count, ema\) at '1' for 'body'",
    ),
    "two Adams": (
        optax.chain(optax.scale_by_adam(), optax.adam(0.1)),
        ADAMW,
        r"`mu` for 'body' is ambiguous",
    ),
    "one for two": (ADAMW, ox.chain(ox.scale_by_adam(), ADAMW), r"`mu` for 'body' is ambiguous"),
    "no count": (optax.sgd(0.1), ADAMW, "no `count`"),
    "thawed": (ox.freeze(ADAMW, HEAD), ADAMW, r"no `mu` for 'head'.*`count` of 1.*partition"),
    "other bases": (ox.soap(0.1), ox.soap(0.1, max_dim=3), r"`bases` for 'body' rotate the axes \[0, 1\]"),
    "window removed": (WINDOW, ADAMW, r"`grad_sum` for 'body', 'head' holds 1 micro"),
    "optax's window removed": (optax.MultiSteps(ADAMW, 2), ADAMW, r"`acc_grads` for 'body'"),
    "window removed from sgd": (
        ox.accumulate(ox.partition({False: ADAMW, True: optax.sgd(0.1)}, HEAD), 2),
        ox.partition({False: WINDOW, True: optax.sgd(0.1)}, HEAD),
        r"`grad_sum` for 'head' holds 1 micro",
    ),
    "flattened": (ADAMW, optax.flatten(optax.adam(0.1)), "optax.flatten"),
    "unflattened": (optax.flatten(optax.adam(0.1)), ADAMW, "optax.flatten"),
    "renamed twins": (
        optax.named_chain(("b", optax.trace(0.5)), ("a", optax.trace(0.9))),
        optax.chain(optax.trace(0.5), optax.trace(0.9)),
        "`trace` for 'body' is ambiguous",
    ),
    "weights added": (WINDOW, WEIGHTED, r"`grad_sum` for '\w+'.*`weighted`"),
    "weights removed": (WEIGHTED, WINDOW, r"`grad_sum` for '\w+'.*`weighted`"),
    "thawed in a window": (
        ox.freeze(WINDOW, HEAD),
        ox.accumulate(both(ADAMW), 2),
        r"no `grad_sum` for 'head'",
    ),
    "other windows": (
        ox.partition({False: WINDOW, True: ox.accumulate(ADAMW, 1)}, HEAD),
        WINDOW,
        r"`count` is 0 for 'body' but 1 for 'head'",
    ),
    "other scales": (
        ox.partition({key: ox.with_dynamic_loss_scale(ADAMW, 2.0 + key) for key in (False, True)}, HEAD),
        ox.with_dynamic_loss_scale(ADAMW),
        r"`loss_scale` is 2.0 for 'body' but 3.0 for 'head'",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_carried_is_named(name):
    old, new, message = REFUSED[name]
    state = after_a_step(old)
    for source in (state, as_dicts(state)):
        with pytest.raises(ValueError, match=f"^migrate: .*{message}"):
            ox.migrate(source, new, PARAMS)


@pytest.mark.parametrize("old", [optax.adabelief(0.1), optax.novograd(0.1)])
def test_a_type_that_only_looks_like_adams(old):
    with pytest.raises(ValueError, match=r"for 'body'.*`nu` of ScaleBy(Belief|Novograd)State"):
        ox.migrate(after_a_step(old), ADAMW, PARAMS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            MOMENTS | {"mu": PARAMS | {"head": PARAMS["head"].T}},
            r"`mu` for 'head' has shape \(3, 2\).*Transpose",
        ),
        (
            MOMENTS | {"nu": SQUARES | {"head": jnp.ones(1)}},
            r"`nu` for 'head' has shape \(1,\).*needs \(2, 3\)",
        ),
        (MOMENTS | {"nu": {"body": SQUARES["body"]}}, r"lacks `nu` of Adam for 'head'"),
        (MOMENTS | {"mu": SQUARES, "nu": PARAMS}, r"`nu` for 'body' is negative"),
        (MOMENTS | {"mu": optax.tree.cast(PARAMS, jnp.complex64)}, r"`mu` for 'body' is complex"),
        (MOMENTS | {"mu": {"params": PARAMS}, "nu": {"params": SQUARES}}, r"'params/body'.*nested"),
        (MOMENTS | {"mu": {"body": "zeros"}}, r"a str at 'mu/body'"),
        *((MOMENTS | {"count": count}, "`count`.*whole number") for count in (-1, 0.5, 2**31, True, jnp.nan)),
        (MOMENTS | {"count": jnp.ones(4, int)}, r"`count`.*shape \(4,\).*pmap"),
        ({"mu": PARAMS, "nu": SQUARES}, r"\(mu, nu\).*\"count\": one number"),
        (MOMENTS | {"count": {"body": 7, "head": 7}}, r"\"count\": one number"),
        ({"step": 7, "exp_avg": PARAMS, "exp_avg_sq": SQUARES}, "`exp_avg`.*just these names"),
        ([MOMENTS, {"count": 3}, {"count": 4}, {"count": 5}], r"`count` for 'body' is ambiguous"),
        ([MOMENTS, optax.contrib.reduce_on_plateau().init(PARAMS)], r"best_value.*no place"),
        (PARAMS, "no place"),
        (ADAMW, "`source` must be the state"),
        (None, "`source` must be the state"),
        (jax.eval_shape(ADAMW.init, PARAMS), "must hold JAX or NumPy arrays"),
    ],
)
def test_a_bad_source(source, message):
    with pytest.raises((TypeError, ValueError), match=f"^migrate: .*{message}"):
        ox.migrate(source, ADAMW, PARAMS)


def test_groups_of_other_ages_cannot_merge():
    state = ox.migrate(after_a_step(ox.freeze(ADAMW, HEAD)), both(ADAMW), PARAMS)
    with pytest.raises(ValueError, match="`count` is 1 for 'body' but 0 for 'head'"):
        ox.migrate(state, ADAMW, PARAMS)


def test_long_arrays_of_an_unknown_stage_must_agree_everywhere_to_merge():
    def remembering(middle):
        def init(params):
            return {"sums": params, "history": jnp.zeros(2000).at[1000].set(middle)}

        return optax.GradientTransformation(init, optax.identity().update)

    state = ox.partition({False: remembering(0), True: remembering(1)}, HEAD).init(PARAMS)
    with pytest.raises(ValueError, match=r"`history` is .{,120} for 'body' but .{,120} for 'head'"):
        ox.migrate(state, remembering(0), PARAMS)


@pytest.mark.slow
def test_rows_that_were_never_seen_cannot_become_dense():
    tx, table = ox.sparse_adan(0.1), {"table": jnp.ones((3, 2))}
    _, state = tx.update({"table": ox.SparseRows(jnp.array([1]), jnp.ones((1, 2)))}, tx.init(table), table)
    with pytest.raises(ValueError, match="`previous_grad` for 'table'"):
        ox.migrate(state, ox.adan(0.1), table)


def test_float32_weights_under_other_paths_are_not_ignored():
    source = {"opt_state": MOMENTS, "params": {"params": PARAMS}}
    with pytest.raises(ValueError, match=r"'params/body'.*master weights for 'body'"):
        ox.migrate(source, ox.with_master_weights(ADAMW), optax.tree.cast(PARAMS, jnp.bfloat16))


def test_bad_calls():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda source: ox.migrate(source, ADAMW, PARAMS))(MOMENTS)
    with pytest.raises(TypeError, match="`tx` must be a gradient transformation"):
        ox.migrate(MOMENTS, PARAMS, ADAMW)

"""Known steps, and inputs on which a careless implementation goes wrong."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_close, first_update, formulas, random_tree, train
from support.catalogue import CATALOGUE, OPTIMIZERS, accepted


def test_adan_weights_the_gradient_difference_by_b2():
    tx = ox.adan(1.0)
    _, state = tx.update(1.0, tx.init(0.0), 0.0)
    assert tx.update(-1.0, state, 0.0)[0] == pytest.approx(0.45398, abs=1e-5)


def test_adan_keeps_eps_outside_the_root():
    assert first_update(ox.adan(1.0), 0.0, 1e-6) == pytest.approx(-0.990, abs=1e-3)


@pytest.mark.parametrize(("proximal", "expected"), [(True, 0.95238), (False, 0.95)])
def test_adan_decay(proximal, expected):
    tx = ox.adan(0.1, weight_decay=0.5, proximal=proximal)
    assert 1 + first_update(tx, 1.0, 0.0) == pytest.approx(expected, abs=1e-5)


def test_proximal_step_keeps_a_small_update_to_a_large_weight():
    assert first_update(ox.adan(1e-6, weight_decay=1e-9), 1e4, 1.0) == pytest.approx(-1.00001e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [(ox.lamb(1.0), -10), (ox.ralars(1.0), -7.071), (ox.lamb(1.0, max_ratio=None), -35.355)],
)
def test_trust_ratio_caps(tx, expected):
    assert_close(first_update(tx, jnp.array([30.0, 40.0]), jnp.ones(2)), np.full(2, expected), 1e-4)


def test_lamb_outside_both_masks_is_adam():
    tx = ox.lamb(0.1, weight_decay=0.1, mask=False, trust_ratio_mask=False, min_ratio=2.0)
    assert_close(first_update(tx, jnp.array([3.0, 4.0]), jnp.ones(2)), np.full(2, -0.1))


def test_stacked_lamb_gives_each_layer_its_ratio():
    update = first_update(ox.lamb(1.0, stacked=True), jnp.array([[3.0, 4.0], [0.3, 0.4]]), jnp.ones((2, 2)))
    assert_close(update, np.array([[-3.536] * 2, [-0.3536] * 2]), 2e-4)


@pytest.mark.parametrize("name", ["lamb", "ralars", "adahessian"])
@pytest.mark.parametrize("layers", [(3,), (2, 2)])
def test_stacked_leaves_behave_as_their_layers_apart(name, layers):
    shapes = {"kernel": (*layers, 4, 2), "bias": (*layers, 2), "unnamed": (*layers, 5), "number": layers}
    params, *gradients = (random_tree(seed, shapes) for seed in range(4))
    options = {"weight_decay": 0.3, "mask": ox.weights_only}
    together, _ = train(CATALOGUE[name].factory(0.1, stacked=len(layers), **options), params, gradients)

    def alone(params, gradients):
        return train(CATALOGUE[name].factory(0.1, **options), params, gradients)[0]

    for _ in layers:
        alone = jax.vmap(alone)
    assert_close(together, alone(params, gradients))


@pytest.mark.parametrize("how", ["eager", "scan", "traced"])
def test_radam_rectifies_from_the_right_step(how):
    def updates(b2):
        tx = ox.scale_by_rectified_adam(b2=b2, threshold=5.0)
        state, found = tx.init(0.0), []
        if how != "eager":
            return jax.lax.scan(lambda state, _: tx.update(1.0, state)[::-1], state, length=6)[1]
        for _ in range(6):
            update, state = tx.update(1.0, state)
            found.append(update)
        return jnp.array(found)

    found = jax.jit(updates)(0.9999) if how == "traced" else updates(0.9999)
    assert_close(found[:5], np.ones(5))
    assert found[5] == pytest.approx(0.008165, rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("b2", [0.5, 0.7, 0.9, 0.999, 0.99999, 0.9999999])
def test_rectification_is_accurate_at_every_age(b2):
    tx = ox.scale_by_rectified_adam(b1=0.0, b2=b2, eps=0.0)
    steps = [1, 4, 5, 6, 20, 1999, 2001, 10**5, 10**7, 2**31 - 1]
    with decimal.localcontext(prec=60):
        expected = [float(formulas.rectification(t, decimal.Decimal(b2)) or 1) for t in steps]

    def update(t, nu):
        return tx.update(1.0, tx.init(0.0)._replace(count=t - 1, nu=nu))[0]

    nu = jnp.array([1 - b2 ** (t - 1) for t in steps])
    assert_close(jax.vmap(update)(jnp.array(steps), nu), np.array(expected), 1e-5, 0)


@pytest.mark.parametrize("b", [0.999, 0.99999, 0.9999999])
def test_bias_correction_does_not_cancel(b):
    assert first_update(ox.adamw(1.0, b1=b, b2=b), 0.0, 1.0) == pytest.approx(-1, rel=4e-7)
    assert first_update(ox.adan(1.0, b1=b, b3=b), 0.0, 1.0) == pytest.approx(-1, rel=4e-7)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_steps_have_finite_derivatives_at_zero_with_eps_root(name, weight):
    tx, params = (
        CATALOGUE[name].factory(1.0, max_grad_norm=1.0, **accepted(name, eps_root=1e-8)),
        jnp.full(2, weight),
    )
    jacobian = jax.jit(jax.jacrev(lambda g: first_update(tx, params, g, hessian_diag=g)))(jnp.zeros(2))
    assert np.isfinite(jacobian).all()


@pytest.mark.parametrize("gradient", [0.0, 1.0])
def test_radam_has_a_derivative_before_rectification(gradient):
    tx = ox.scale_by_rectified_adam()
    slope = jax.grad(lambda g: train(tx, 0.0, [g] * 3)[0])(gradient)
    assert slope == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("eps", [0.0, 1e-8])
def test_no_nan_even_in_an_untaken_branch(name, eps):
    tx, zeros = CATALOGUE[name].factory(1.0, max_grad_norm=1.0, **accepted(name, eps=eps)), jnp.zeros(2)
    with jax.debug_nans(), jax.disable_jit():
        state = tx.init(zeros)
        for _ in range(6):
            updates, state = tx.update(zeros, state, zeros, hessian_diag=zeros)
    assert not updates.any()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ox.adamw(0.1, weight_decay=0.1), optax.adamw(0.1, weight_decay=0.1)),
        (ox.lamb(0.1, weight_decay=0.1, max_ratio=None), optax.lamb(0.1, weight_decay=0.1)),
        (ox.adamw(optax.linear_schedule(0.1, 0, 5)), optax.adam(optax.linear_schedule(0.1, 0, 5))),
        (ox.add_decayed_weights(lambda t: t / 10), optax.chain(optax.add_decayed_weights(lambda t: t / 10))),
        (
            ox.lamb(0.1, weight_decay=0.1, max_grad_norm=1.0),
            optax.chain(
                ox.clip_by_global_norm(1.0),
                ox.scale_by_adam(eps=1e-6),
                ox.add_decayed_weights(0.1),
                ox.scale_by_lamb_trust_ratio(),
                optax.scale_by_learning_rate(0.1),
            ),
        ),
    ],
)
def test_agreement_with_optax_where_it_is_right(ours, theirs):
    params, *gradients = map(random_tree, range(5))
    assert_close(train(ours, params, gradients)[0], train(theirs, params, gradients)[0], atol=1e-5)


def test_mindspore_adahessian_adds_decay_to_the_gradient_and_not_to_the_curvature():
    tx = ox.adahessian(1.0, b2=0.99, eps=0.1, weight_decay=0.5, convention="mindspore")
    assert first_update(tx, 4.0, 1.0, hessian_diag=2.0) == pytest.approx(-(1 + 2) / (2 + 0.1 / 0.1), rel=1e-5)

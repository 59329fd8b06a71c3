"""Inputs at the edge of an algorithm, and arrangements of wrappers: each is right, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from optax_extras.flax import TrainState
from support import assert_close, assert_identical, cpu_mesh, first_update, pairwise, place, repeat, train
from support.catalogue import CATALOGUE, accepted

SGD = ox.scale_by_learning_rate(1.0)
CLIP = ox.clip_by_global_norm(1.0)
CLIPPED = {
    "max_grad_norm": lambda make: make(max_grad_norm=1.0),
    "chain": lambda make: ox.chain(CLIP, make()),
    "nested": lambda make: ox.chain(ox.chain(ox.skip_nonfinite(CLIP)), optax.chain(make())),
    "by part": lambda make: ox.chain(ox.partition({0: CLIP, 1: optax.identity()}, [0, 1]), make()),
    "in parts": lambda make: ox.partition({0: make(max_grad_norm=1.0), 1: make()}, [0, 1]),
    "accumulated": lambda make: ox.chain(CLIP, ox.accumulate(make(), 1)),
    "unscaled": lambda make: ox.chain(ox.with_dynamic_loss_scale(CLIP, 4.0), make()),
}


@pairwise(name=["adahessian", "sophia"], way=list(CLIPPED))
def test_a_clip_leaves_newtons_step_as_it_was(name, way):
    def make(**options):
        return getattr(ox, name)(0.1, b1=0.0, b2=0.0, eps=0.0, **accepted(name, rho=1.0), **options)

    found = first_update(CLIPPED[way](make), [0.0, 0.0], [20.0, 10.0], hessian_diag=[40.0, 40.0])
    assert_close(found, [-0.05, -0.025])


@pytest.mark.cheap
def test_a_clip_that_cannot_reach_the_curvature_is_refused():
    def step(*links):
        return first_update(ox.chain(*links), [0.0, 0.0], [20.0, 20.0], hessian_diag=[20.0, 20.0])

    newton, injected = ox.adahessian(0.1, eps=0.0), optax.inject_hyperparams(ox.clip_by_global_norm)(1.0)
    wrapped = ox.skip_nonfinite(optax.chain(CLIP)), ox.accumulate(CLIP, 1)
    for hidden in (injected, optax.masked(CLIP, [True, False]), *wrapped):
        with pytest.raises(ValueError, match="hides the clip in link 0"):
            step(hidden, newton)
    assert_close(step(optax.masked(CLIP, [True, False]), optax.masked(newton, [False, True])), [1, -0.1])
    assert_close(step(optax.chain(ox.chain(CLIP, newton)), optax.identity()), [-0.1, -0.1])


@pytest.mark.parametrize("slope", [1e-6, 1.0, -1e3])
def test_adahessian_steps_by_the_sign_without_curvature(slope):
    def step(**options):
        grads, diag = jnp.array([slope, 0.0, 1.0]), jnp.array([0.0, 0.0, 4.0])
        return first_update(ox.adahessian(0.1, **options), jnp.zeros(3), grads, hessian_diag=diag)

    assert_close(step(), np.array([-0.1 * np.sign(slope), 0, -0.025]), 1e-4)
    assert_close(step(hessian_power=0.0)[0], -0.1 * slope, 2e-4, 0)
    assert_close(step(convention="mindspore")[0], -0.1 * slope / 1e-4 * 0.001**0.5, 1e-4, 0)


@pytest.mark.parametrize("name", ["lamb", "ralars"])
def test_a_layer_without_a_gradient_only_decays(name):
    params, grads = jnp.ones((2, 4)), jnp.array([[0.0] * 4, [0.0, 0.0, 0.0, 1.0]])
    tx = getattr(ox, name)(0.01, weight_decay=1e-2, stacked=True)
    found, _ = repeat(tx, params, grads, 50)
    assert_close(found[0], np.full(4, (1 - 1e-4) ** 50))
    assert_close(found[1], repeat(getattr(ox, name)(0.01, weight_decay=1e-2), params[1], grads[1], 50)[0])
    assert found[1, 3] < 0.5


@pairwise(name=["adamw", "adan", "lamb", "ralars", "adahessian", "muon", "soap"], size=[3e19, -3e38])
def test_one_huge_gradient_leaves_the_state_finite(name, size):
    params = {"bias": jnp.ones(2), "kernel": jnp.ones((2, 2))}
    tx = CATALOGUE[name].factory(0.01, **accepted(name, refresh_every=1))
    moved, state = train(tx, params, [optax.tree.scale(s, params) for s in (1.0, size, 1.0)])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert optax.tree.max(jax.tree.map(lambda a, b: abs(a - b), moved, params)) < 0.2


def test_an_infinite_gradient_is_not_hidden():
    assert np.isnan(first_update(ox.adamw(0.1), 1.0, np.inf))


def jump(count):
    return jnp.where(count < 100, 0.9, 0.9999)


@pytest.mark.parametrize(
    ("decay", "steps"),
    [
        (jump, 1000),
        (lambda count: jnp.where(count < 3, 0.9, 0.99999), 20_000),
        (lambda count: 1 - 1 / (1 + count) ** 0.7, 3000),
        (optax.linear_schedule(0.99999, 0.999, 5000), 5000),
    ],
)
def test_an_average_with_a_scheduled_decay_is_normalised(decay, steps):
    tx, sums = ox.with_weight_average(optax.sgd(1.0), decay), np.zeros(2)
    for t, rate in enumerate(np.asarray(decay(jnp.arange(steps)), float), 1):
        sums = rate * sums + (1 - rate) * np.array([t, 1])
    params, state = repeat(tx, jnp.zeros(()), -1.0, steps)
    assert_close(ox.get_weight_average(state, params), sums[0] / sums[1], 2e-3)


@pytest.mark.parametrize("decay", [lambda t: 0.5 if t < 1 else 0.75, lambda t: np.minimum(0.5 + t, 0.75)])
def test_outside_jit_that_schedule_may_be_python_or_numpy(decay):
    tx = ox.with_weight_average(optax.sgd(1.0), decay)
    _, state = tx.update(-1.0, tx.update(-1.0, tx.init(0.0), 0.0)[1], 1.0)
    assert_close(ox.get_weight_average(state, 2.0), (0.375 * 1 + 0.25 * 2) / 0.625)


def test_outside_jit_that_schedule_needs_no_current_mesh():
    tx = ox.with_weight_average(SGD, optax.linear_schedule(0.5, 0.75, 1))
    ones = place(jnp.ones(4), cpu_mesh(kind="Explicit"), jax.P("x"))
    _, state = tx.update(-ones, tx.update(-ones, tx.init(ones), 0 * ones)[1], ones)
    assert_close(state.average, np.full(4, (0.375 * 1 + 0.25 * 2) / 0.625))


def skipped(tx, grads, state=None, **extra):
    """Which calls were skipped, and the last state."""

    def call(state, inputs):
        _, new = tx.update(inputs[0], state, inputs[0], **inputs[1])
        return new, ox.diagnostics(new)["skipped_steps"] > ox.diagnostics(state)["skipped_steps"]

    inputs = jax.tree.map(lambda array: jnp.asarray(array, np.float32), (grads, extra))
    state, skips = jax.lax.scan(call, tx.init(inputs[0][0]) if state is None else state, inputs)
    return np.flatnonzero(skips).tolist(), state


@pytest.mark.parametrize("where", ["gradient", "loss"])
def test_what_is_not_finite_makes_no_lasting_change(where):
    grads, losses = 1 + 0.01 * np.random.default_rng(0).standard_normal((2, 220))
    (grads if where == "gradient" else losses)[200:206], grads[206], grads[212] = np.nan, 1e6, 1e5
    assert skipped(ox.skip_spikes(SGD), grads, value=losses)[0] == [*range(200, 207), 212]


def micro_batches(tokens, signal):
    generator, noise = np.random.default_rng(0), tokens**-0.5
    grads = signal + generator.standard_normal((len(tokens), 256)) * noise[:, None]
    return grads, {"weight": tokens, "value": 3 + generator.standard_normal(len(tokens)) * noise}


_DRAWN = np.random.default_rng(1).random(600)
TOKENS = {
    "uniform": np.ceil(4096 * _DRAWN),
    "by octave": np.round(4096**_DRAWN),
    "a few short": np.where(_DRAWN < 0.03, 1.0, 4096.0),
    "a few long": np.where(_DRAWN < 0.02, 4096.0, 16.0),
}
BY_TOKEN = ox.skip_spikes(ox.accumulate(SGD, 4, weighted=True))


@pytest.mark.parametrize("signal", [0.0, 1.0])
@pytest.mark.parametrize("kind", TOKENS)
def test_the_length_of_a_micro_batch_makes_no_spike(kind, signal):
    grads, extra = micro_batches(TOKENS[kind], signal)
    first, second = np.flatnonzero(TOKENS[kind] >= np.quantile(TOKENS[kind], 0.8))[-2:]
    grads[first] *= 100 if TOKENS[kind][first] > 16 * np.median(TOKENS[kind]) else 10
    extra["value"][second] += 3
    assert skipped(BY_TOKEN, grads, **extra)[0] == [first, second]


def test_norms_that_were_saved_without_their_weights_cause_no_false_spike():
    grads, extra = micro_batches(np.array([*[4096.0] * 128, 1, 2, *[4096.0, 8] * 70]), 0.0)
    _, old = skipped(ox.skip_spikes(SGD), grads[:128], value=extra["value"][:128])
    state = old._replace(inner_state=BY_TOKEN.init(jnp.zeros(256)).inner_state)
    grads[-2] *= 10
    assert skipped(BY_TOKEN, grads[128:], state, **{k: v[128:] for k, v in extra.items()})[0] == [140]


def test_migrate_keeps_the_usual_weight():
    grads, extra = micro_batches(np.array([*[4096.0] * 70, 1, 4096]), 0.0)
    _, state = skipped(BY_TOKEN, grads[:68], **{k: v[:68] for k, v in extra.items()})
    grads[-1] *= 10
    state = ox.migrate(state, BY_TOKEN, jnp.zeros(256))
    assert skipped(BY_TOKEN, grads[68:], state, **{k: v[68:] for k, v in extra.items()})[0] == [3]


AROUND_A_CYCLE = {
    "plain": ox.skip_nonfinite,
    "spikes": ox.skip_spikes,
    "scale": lambda tx: ox.with_dynamic_loss_scale(tx, 1.0),
    "two": lambda tx: ox.skip_spikes(ox.with_dynamic_loss_scale(tx, 1.0)),
    "master": lambda tx: ox.skip_nonfinite(ox.with_master_weights(tx)),
    "chain": lambda tx: ox.skip_nonfinite(ox.chain(optax.trace(0.0), tx, optax.scale(1.0))),
    "hidden": lambda tx: ox.skip_nonfinite(optax.chain(tx)),
    "hidden scale": lambda tx: ox.skip_nonfinite(optax.chain(ox.with_dynamic_loss_scale(tx, 1.0))),
}


@pairwise(around=list(AROUND_A_CYCLE), weighted=[False, True], good=[0, 2])
def test_a_skipped_call_still_flushes(around, weighted, good):
    inner = ox.adahessian(1.0, 0.0, 0.0, 0.0)
    tx = AROUND_A_CYCLE[around](ox.accumulate(inner, 4, weighted=weighted))

    @jax.jit
    def call(state, size, flush):
        extra = {"weight": 2.0} if weighted else {}
        return tx.update(3 * size, state, 0.0, hessian_diag=size, flush=flush, **extra)

    state = tx.init(0.0)
    for _ in range(good):
        _, state = call(state, 1.0, False)
    update, state = call(state, np.nan, True)
    report = ox.diagnostics(state, tx)
    assert_close([update, report["step"], report["skipped_steps"]], [-1.5 * good, good / 2, 1])
    assert optax.tree.get(state, "mini_step") == 0 and report.get("loss_scale", 0.5) == 0.5
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("between", [lambda tx: tx, ox.skip_nonfinite, optax.chain])
def test_that_call_reaches_a_cycle_inside_an_empty_one(between):
    tx = ox.skip_nonfinite(ox.accumulate(between(ox.accumulate(SGD, 4)), 2))
    call, state, updates = jax.jit(tx.update), tx.init(0.0), []
    for gradient, flush in [(1.0, False), (3.0, False), (np.nan, True), (np.nan, True), (5.0, True)]:
        update, state = call(gradient, state, flush=flush)
        updates.append(update)
    assert_close(updates, [0, 0, -2, 0, -5])


@pytest.mark.parametrize("partition", [ox.partition, optax.partition])
def test_a_part_without_a_cycle_skips_that_call(partition):
    tx = ox.skip_nonfinite(partition({0: ox.accumulate(SGD, 4), 1: optax.adam(1.0)}, [0, 1]))
    _, before = tx.update([1.0, 1.0], tx.init([0.0, 0.0]))
    updates, state = tx.update([np.nan, 1.0], before, flush=True)
    assert_close(updates, [-1, 0])
    assert_identical(*(each.inner_state.inner_states[1] for each in (state, before)))


@pytest.mark.parametrize("chain", [ox.chain, optax.chain])
def test_only_the_links_after_a_cycle_take_part_in_that_call(chain):
    tx = ox.skip_nonfinite(chain(optax.trace(0.5), ox.accumulate(SGD, 4), optax.trace(0.5)))
    _, state = jax.jit(tx.update)(1.0, tx.update(1.0, tx.init(0.0))[1])
    update, state = jax.jit(tx.update)(np.nan, state, flush=True)
    assert_close([update, state.inner_state[0].trace, state.inner_state[2].trace], [-1.25, 1.5, -1.25])


def test_a_skipped_flush_of_nothing_leaves_the_average_alone():
    tx = ox.skip_nonfinite(ox.with_weight_average(ox.accumulate(SGD, 1), 0.9))
    _, state = tx.update(1.0, tx.init(0.0), 0.0)
    assert_identical(tx.update(np.nan, state, -1.0, flush=True)[1].inner_state, state.inner_state)


HALF = jnp.ones(2, jnp.bfloat16)
DECIDING = {
    "master": ox.with_master_weights(SGD),
    "24 bits": ox.accumulate(ox.with_master_weights(SGD, bits=24), 1),
    "rounding": optax.chain(ox.with_stochastic_rounding(SGD)),
    "average": ox.with_weight_average(SGD, 0.9),
}


@pytest.mark.cheap
@pytest.mark.parametrize("name", DECIDING)
def test_no_link_may_change_updates_that_a_wrapper_has_relied_on(name):
    for later in (optax.scale(0.3), CLIP):
        with pytest.raises(ValueError, match=r"link 2 changes the update of '<root>'.*inside that wrapper"):
            first_update(ox.chain(DECIDING[name], optax.identity(), later), HALF, HALF)
    assert_close(first_update(ox.chain(DECIDING[name], optax.identity()), HALF, HALF), -HALF)
    if name != "average":  # A float32 weight is its own master.
        assert_close(first_update(ox.chain(DECIDING[name], optax.scale(0.3)), 1.0, 1.0), -0.3)


@pytest.mark.cheap
@pytest.mark.parametrize("name", ["master", "rounding", "average"])
def test_a_link_may_pass_them_on_in_a_branch_and_change_other_leaves(name):
    tx = ox.accumulate(ox.chain(DECIDING[name], optax.identity()), 1)
    assert_close(jax.jit(tx.update)(HALF, tx.init(HALF), HALF)[0], -HALF)
    tx = ox.chain(optax.masked(DECIDING[name], [True, False]), optax.masked(optax.scale(0.5), [False, True]))
    assert_close(first_update(tx, [HALF, HALF], [HALF, HALF]), [-HALF, HALF / 2])
    with pytest.raises(ValueError, match="link 1 changes"):
        tx = ox.accumulate(ox.chain(DECIDING[name], optax.scale(0.5)), 1)
        jax.jit(tx.update)(HALF, tx.init(HALF), HALF)


@pytest.mark.cheap
@pytest.mark.parametrize("transform", [lambda init: init, jax.jit])
def test_nothing_that_minds_the_scale_may_come_before_its_removal(transform):
    scaled = ox.with_dynamic_loss_scale(SGD)
    clips = CLIP, optax.clip_by_global_norm(1e3), optax.clip(1.0), ox.accumulate(optax.clip(1.0), 2)
    for link in (*clips, ox.add_decayed_weights(0.1)):
        with pytest.raises(ValueError, match="link 1 comes before `with_dynamic_loss_scale`"):
            transform(ox.chain(optax.identity(), link, optax.chain(scaled)).init)({"w": HALF, "b": 1.0})
    tx = ox.chain(optax.scale(0.5), scaled, CLIP)
    assert_close(tx.update(2.0**15, transform(tx.init)(1.0))[0], -0.5)


@pytest.mark.by_version
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_nonfinite])
def test_gradients_that_shard_map_has_summed_are_refused(wrap):
    tx = wrap(ox.accumulate(SGD, 1, weighted=True, axis_name="x"))

    def run(own):
        def step(w, x):
            grads = jax.grad(lambda w: w * x.mean())(jax.lax.pcast(w, "x", to="varying") if own else w)
            return tx.update(grads, state, w, weight=x.sum())[0]

        state = tx.init(0.0)
        return jax.shard_map(step, mesh=cpu_mesh(), in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())

    with pytest.raises(ValueError, match=r"summed or averaged over 'x'.*pcast"):
        jax.jit(run(own=False))(0.0, jnp.ones(4))
    assert_close(jax.jit(run(own=True))(0.0, jnp.ones(4)), -1)


@pytest.mark.cheap
def test_an_argument_that_nothing_can_use_is_refused():
    with pytest.raises(TypeError, match=r"`weight` would be ignored\. Pass `weighted=True`"):
        first_update(ox.skip_spikes(ox.accumulate(SGD, 2)), 1.0, 1.0, weight=3)
    nested = ox.accumulate(ox.accumulate(SGD, 1), 1, weighted=True)
    assert first_update(nested, 1.0, 1.0, weight=3) == -1
    hidden = ox.accumulate(optax.chain(ox.accumulate(SGD, 1)), 1, weighted=True)
    beside = ox.skip_nonfinite(optax.partition({0: hidden, 1: ox.accumulate(SGD, 1)}, [0, 1]))
    assert first_update(beside, [1.0, 1.0], [1.0, 1.0], weight=3) == [-1, -1]
    state = TrainState.create(apply_fn=None, params=1.0, tx=ox.skip_nonfinite(SGD))
    with pytest.raises(TypeError, match="`model_state` is no field"):
        state.apply_gradients(grads=1.0, model_state={})

    def update(grads, state, params, *, weight, **_):
        return grads * weight, state

    reads = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    state = TrainState.create(apply_fn=None, params=1.0, tx=ox.chain(reads, ox.accumulate(SGD, 1)))
    assert state.apply_gradients(grads=1.0, weight=3, other=None).params == -2

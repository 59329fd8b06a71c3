import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_close, assert_identical, cpu_mesh, six_bytes, train

SGD = optax.sgd(1.0)
CALM = [1.0, 1.1, 0.9, 1.0]


def scan(tx, gradients, **columns):
    def call(state, inputs):
        scale = ox.diagnostics(state).get("loss_scale", 1.0)
        return tx.update(inputs[0] * scale, state, 0.0, **inputs[1])[::-1]

    columns = {key: jnp.asarray(column) for key, column in columns.items()}
    return jax.lax.scan(call, tx.init(0.0), (jnp.asarray(gradients), columns))


def skipped(tx, gradients, **columns):
    return np.flatnonzero(scan(tx, gradients, **columns)[1] == 0).tolist()


def spikes_in(series, window, factor):
    """The rule in float64."""
    pasts, in_a_row = [[] for _ in series], 0
    for call, values in enumerate(zip(*series, strict=True)):
        skips = False
        for value, past in zip(values, pasts, strict=True):
            recent = past[-window:]
            limit = np.mean(recent) + factor * np.std(recent) if len(recent) >= window / 2 else np.inf
            skips |= not value <= limit
            past += [min(value, limit)] if np.isfinite(value) else []
            if in_a_row >= 6 and limit < value < np.inf:
                past[::-2] = [value] * len(past[::-2])
        if np.isfinite(values).all():
            in_a_row = in_a_row + 1 if skips else 0
        if skips:
            yield call


@pytest.mark.parametrize("size", [1e-15, 1.0, 1e14])
@pytest.mark.parametrize(("window", "factor"), [(5, 1.5), (128, 6.0)])
def test_follows_its_rule(window, factor, size):
    generator = np.random.default_rng(0)
    norms, losses = generator.lognormal(0, 1, (2, 600)).astype(np.float32) * np.float32(size)
    norms[::37], losses[5::41] = np.nan, np.nan
    tx, expected = (
        ox.skip_spikes(SGD, window=window, factor=factor),
        list(spikes_in([norms.astype(float)], window, factor)),
    )
    assert skipped(tx, norms) == expected and len(expected) > np.isnan(norms).sum()
    expected = list(spikes_in([norms.astype(float), losses.astype(float) - 3 * size], window, factor))
    state, updates = scan(tx, norms, value=losses - 3 * size)
    assert np.flatnonzero(updates == 0).tolist() == expected
    report = ox.diagnostics(state)
    assert report["skipped_steps"] == len(expected) == report["skipped_spikes"] + np.isnan(norms).sum()


def test_it_waits_for_half_a_window():
    tx = ox.skip_spikes(SGD, window=8)
    assert skipped(tx, [*CALM[:3], 99.0]) == [] and skipped(tx, [*CALM, 99.0]) == [4]


@pytest.mark.parametrize("size", [0.1, 1 / 3, 7e-9, 3e16])
def test_a_constant_is_never_a_spike(size):
    norms = np.full(300, size, np.float32)
    norms[-1] = np.nextafter(norms[0], np.float32(np.inf))
    assert skipped(ox.skip_spikes(SGD, factor=0.1), norms, value=-norms) == []


@pytest.mark.parametrize("options", [{}, {"window": 256}, {"window": 256, "factor": 2.0}])
def test_a_lasting_change_is_accepted(options):
    norms = CALM * 32 + [50 * norm for norm in CALM] * 25 + [1000.0]
    assert skipped(ox.skip_spikes(SGD, **options), norms) == [*range(128, 135), 228]


@pytest.mark.parametrize("in_loss", [False, True])
def test_a_spike_hides_no_later_one(in_loss):
    series = np.random.default_rng(0).normal(1, 0.05, 300).astype(np.float32)
    spikes = dict.fromkeys(range(97, 100), np.nan) | {100: 1e4, 110: 100, 111: 10}
    spikes |= dict.fromkeys(range(150, 156), 1e4) | {200: 100}
    series[list(spikes)] = list(spikes.values())
    gradients, extra = (np.ones_like(series), {"value": series}) if in_loss else (series, {})
    assert skipped(ox.skip_spikes(SGD), gradients, **extra) == list(spikes)


def test_a_lasting_change_in_every_third_batch_is_accepted():
    norms = np.random.default_rng(0).normal(1, 0.05, 600).astype(np.float32)
    norms[128::3] *= 10
    assert 128 < skipped(ox.skip_spikes(SGD), norms)[-1] < 256


@pytest.mark.parametrize("wrap", [ox.chain, optax.chain, six_bytes, lambda tx: ox.accumulate(tx, 2)])
def test_a_spike_leaves_the_inner_state_as_it_was(wrap):
    inner, params = wrap(ox.adan(0.1, weight_decay=0.1)), jnp.ones(1024, jnp.bfloat16)
    calm, tx = [params * size for size in CALM], ox.skip_spikes(inner, window=8)
    (found, state), (expected, other) = (
        train(tx, params, [*calm, 99 * params, *calm]),
        train(tx, params, 2 * calm),
    )
    assert_identical((found, state.inner_state.inner_state), (expected, other.inner_state.inner_state))


def scaled(tx):
    return ox.with_dynamic_loss_scale(tx, 8.0, growth_interval=6, growth_factor=16.0)


@pytest.mark.parametrize(
    "tx",
    [
        scaled(ox.skip_spikes(SGD, window=8)),
        ox.skip_spikes(scaled(SGD), window=8),
        ox.skip_spikes(optax.chain(scaled(SGD)), window=8),
        ox.skip_spikes(optax.chain(ox.accumulate(optax.chain(scaled(SGD)), 1)), window=8),
        ox.skip_nonfinite(optax.chain(ox.skip_spikes(scaled(SGD), window=8))),
    ],
)
def test_a_loss_scale_backs_off_for_an_overflow_alone_and_its_growth_is_no_spike(tx):
    state, updates = scan(tx, [*CALM, *CALM, 99.0, np.inf, 1.0])
    assert_close(updates, -np.array([*CALM, *CALM, 0, 0, 1]))
    report = ox.diagnostics(state)
    assert (report["loss_scale"], report["skipped_steps"], report["skipped_spikes"]) == (64, 2, 1)


def test_a_call_without_weight_is_not_seen():
    tx = ox.skip_spikes(ox.accumulate(SGD, 1, weighted=True), window=8)
    inputs = [*CALM, np.nan, 99.0]
    state, _ = scan(tx, inputs, value=inputs, weight=[1, 1, 1, 1, 0, 0])
    assert_identical(state[:5], scan(tx, CALM, value=CALM, weight=[1] * 4)[0][:5])
    assert ox.diagnostics(state)["skipped_steps"] == 0


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("where", [0, 1])
def test_devices_agree(where, check_vma):
    tx = ox.skip_spikes(ox.chain(optax.stateless(lambda g, _: jax.lax.pmean(g, "x")), SGD), window=8)
    inputs = np.tile(np.float32([*CALM, 1.0, 1.0]), (2, 4, 1))
    inputs[where, 2, 4] = 99

    def run(norms, losses):
        state, updates = scan(tx, norms[0], value=losses[0])
        return updates[None], state.norms[None], state.values[None]

    mapped = jax.shard_map(
        run, mesh=cpu_mesh(), in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=check_vma
    )
    results = jax.device_get(jax.jit(mapped)(*inputs))
    assert all((result == result[0]).all() for result in results)
    assert np.flatnonzero(results[0][0] == 0).tolist() == [4]


def test_what_cannot_be_judged_is_refused():
    tx = ox.skip_spikes(SGD)
    with pytest.raises(TypeError, match="`value`"):
        tx.update(1.0, tx.init(0.0), value=jnp.ones(2))
    with pytest.raises(ValueError, match="`window`"):
        tx.update(1.0, ox.skip_spikes(SGD, window=4).init(0.0))
    with pytest.raises(ValueError, match="several loss scales"):
        ox.skip_spikes(ox.chain(scaled(SGD), scaled(SGD))).init(0.0)


@pytest.mark.parametrize("value", ["low", {"loss": 1.0}, 1j])
def test_a_value_that_is_no_loss_is_named(value):
    tx = ox.skip_spikes(optax.sgd(1.0))
    with pytest.raises(TypeError, match="`value` must be the loss"):
        tx.update(1.0, tx.init(1.0), value=value)

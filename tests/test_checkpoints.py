import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optax_extras as ox
from support import (
    against_the_clip,
    assert_close,
    assert_identical,
    cpu_mesh,
    curvature_like,
    place,
    random_tree,
    stepper,
    train,
    types,
)
from support.fixtures import SAVED, SMALL, path_of, wave


def through_orbax(tree, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", template)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_resumes_bit_for_bit(name, tmp_path):
    tx, (start, *gradients) = SAVED[name], (wave(phase, name) for phase in range(6))
    start = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16) if leaf.shape == (4, 4) else leaf, start)
    step, fresh = jax.jit(stepper(tx)), (start, tx.init(start))

    def after(run, gradients):
        return functools.reduce(lambda run, grads: step(*run, grads), gradients, run)

    saved = after(fresh, gradients[:3])
    for restored in (
        serialization.from_bytes(fresh, serialization.to_bytes(saved)),
        through_orbax(saved, fresh, tmp_path),
    ):
        assert_identical(after(restored, gradients[3:]), after(saved, gradients[3:]))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_four_devices_restore_on_two(name, tmp_path):
    tx = SAVED[name]
    four, two = (
        [place(wave(phase, name), cpu_mesh((count,)), jax.P("x")) for phase in range(3)] for count in (4, 2)
    )
    saved = train(tx, four[0], four[1:2])
    params, state = through_orbax(saved, (two[0], tx.init(two[0])), tmp_path)
    assert_identical((params, state), saved)
    assert all(len(leaf.sharding.device_set) == 2 for leaf in jax.tree.leaves(state))
    found, expected = train(tx, params, two[2:], state)[0], train(tx, saved[0], four[2:], saved[1])[0]
    if name == "seven_bytes_muon":  # Its sums run over the shards, so a rare weight may round the other way.
        assert (np.asarray(found.pop("whole")) != np.asarray(expected.pop("whole"))).mean() < 0.01
    assert_close(found, expected)


CLIPS_BEFORE_CURVATURE = {"adahessian": 1.0, "sophia": 2.0, "chain": 2.0}


def next_step(name):
    tx, stored = SAVED[name], serialization.msgpack_restore(path_of(name).read_bytes())
    fresh = tx.init(stored["params"])
    assert types(serialization.to_state_dict(fresh)) == types(stored["state"])
    state = serialization.from_state_dict(fresh, stored["state"])
    params, grads = stored["params"], stored["grads"]
    if name not in CLIPS_BEFORE_CURVATURE:
        return stored, train(tx, params, [grads], state)[0]
    diag = against_the_clip(curvature_like(grads), grads, CLIPS_BEFORE_CURVATURE[name])
    return stored, optax.apply_updates(params, tx.update(grads, state, params, hessian_diag=diag)[0])


@pytest.mark.parametrize("name", SMALL)
def test_a_saved_small_state_opens_whole_and_takes_its_known_step(name):
    stored, found = next_step(name)
    # The records drew other noise, which moves a moment by some 3%, and a weight by a part of a gap.
    for leaf in ("whole", "ragged"):
        start, expected = (np.float32(stored[key][leaf]) for key in ("params", "next"))
        gaps = float(jnp.finfo(found[leaf].dtype).eps) * np.linalg.norm(start)
        error, step = (np.linalg.norm(expected - other) for other in (np.float32(found[leaf]), start))
        assert error < 0.06 * step + gaps / 2 < 0.8 * step
    assert_close(found["small"], stored["next"]["small"])


def test_sophias_saved_curvature_is_read_as_signed_codes():
    stored, _ = next_step("six_bytes_sophia")
    saved = stored["state"]["inner_state"]["inner_state"]["2"]["hessian"]
    expected = np.repeat(saved["scales"]["whole"], 64, 1) * (saved["codes"]["whole"] / 127) ** 4
    state = ox.migrate(stored["state"], ox.sophia(0.1), stored["params"])
    assert_close(optax.tree.get(state, "hessian")["whole"], expected)


@pytest.mark.parametrize("name", [name for name in SAVED if name not in SMALL])
def test_a_saved_state_opens_whole_and_takes_its_known_step(name):
    stored, found = next_step(name)
    # These records rounded their bfloat16 arrays with other noise, or read them unrounded. That moves
    # each by 2^-7 of itself at most, and so the step by 1.5 times that.
    moved = optax.tree.max(jax.tree.map(lambda a, b: abs(a - b), stored["next"], stored["params"]))
    allowed = 1.5 * 2**-7 * moved if "bfloat16" in name or name == "all_wrappers" else 1e-6
    assert_close(found, stored["next"], atol=allowed)


@pytest.mark.parametrize("partition", [ox.partition, optax.partition])
def test_a_part_without_leaves_starts_on_the_mesh_and_resumes(partition, tmp_path):
    unused = {"none": optax.adam(0.1)} if partition is ox.partition else {}
    tx = partition(
        {"kernel": ox.muon(0.1), "bias": ox.adamw(0.1)} | unused, {"kernel": "kernel", "bias": "bias"}
    )
    params = place(random_tree(0, {"kernel": (4, 4), "bias": (4,)}), cpu_mesh(), jax.P("x"))
    assert all(len(leaf.devices()) == 4 for leaf in jax.tree.leaves(tx.init(params)))
    moved, state = train(tx, params, [params])
    restored = through_orbax(state, tx.init(params), tmp_path)
    assert_close(train(tx, moved, [params], restored), train(tx, moved, [params], state))

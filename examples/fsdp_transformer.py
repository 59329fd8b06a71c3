"""A small transformer with scanned layers, its parameters and optimizer state split over all devices.

One device:      python examples/fsdp_transformer.py
Several:         python examples/fsdp_transformer.py --cpu-devices 4
Two processes:   python examples/fsdp_transformer.py --coordinator 127.0.0.1:9876 --processes 2 --process-id 0
                 and the same with --process-id 1
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jax.experimental import multihost_utils

import optax_extras as ox
from optax_extras.flax import TrainState

VOCABULARY, WIDTH, LAYERS, LENGTH, BATCH = 32, 32, 2, 16, 32
RATES = {"adamw": 0.01, "adan": 0.03, "lamb": 0.03, "ralars": 0.03, "adahessian": 0.1}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        attention = nn.MultiHeadAttention(4, use_bias=False)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)
        x, _ = blocks(name="blocks")(nn.Embed(VOCABULARY, WIDTH)(tokens), None)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    logits = Transformer().apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@functools.partial(jax.jit, static_argnames="second_order", donate_argnums=0)
def step(state: TrainState, tokens: jax.Array, second_order: bool) -> tuple[TrainState, jax.Array]:
    if second_order:
        key = jax.random.fold_in(jax.random.key(1), state.step)
        value, grads, diag = ox.value_grad_and_hessian_diag(loss)(state.params, tokens, key=key)
    else:
        (value, grads), diag = jax.value_and_grad(loss)(state.params, tokens), None
    return state.apply_gradients(grads=grads, hessian_diag=diag), value


def counting_sequences(generator: np.random.Generator) -> np.ndarray:
    starts, strides = generator.integers(VOCABULARY, size=(BATCH, 1)), generator.integers(1, 4, (BATCH, 1))
    return ((starts + strides * np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)


def start_devices(options: argparse.Namespace) -> jax.sharding.Mesh:
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if options.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    return jax.make_mesh((jax.device_count(),), ("fsdp",), (jax.sharding.AxisType.Auto,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--optimizer", choices=RATES, default="lamb")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--cpu-devices", type=int, default=1, help="how many devices to make of the CPU")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--save", help="write the final parameters to this .npz file")
    options = parser.parse_args()
    mesh = start_devices(options)
    if BATCH % mesh.size:
        parser.error(f"the batch of {BATCH} does not divide among {mesh.size} devices")
    print(f"{mesh.size} devices in {jax.process_count()} processes")

    def along_largest_axis(leaf: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, jax.P(*[None] * int(np.argmax(leaf.shape)), "fsdp"))

    def init() -> Any:
        params = Transformer().init(jax.random.key(0), np.zeros((1, LENGTH), np.int32))
        return optax.tree.cast(params, float)  # float64 if JAX_ENABLE_X64 is set.

    params = jax.jit(init, out_shardings=jax.tree.map(along_largest_axis, jax.eval_shape(init)))()
    # Norms and spatial averages must see each scanned layer apart, and the layout says where they lie.
    tokens = jax.ShapeDtypeStruct((BATCH, LENGTH), np.int32)
    extra: dict[str, Any] = {"layout": ox.trace_layout(Transformer().apply, params, tokens)}
    if options.optimizer == "adahessian":
        # Nothing averages a bias's first estimates, and one near zero would throw that bias far.
        extra |= {"eps": 1e-2}
    tx = getattr(ox, options.optimizer)(
        RATES[options.optimizer], weight_decay=0.01, mask=ox.weights_only, max_grad_norm=1.0, **extra
    )
    state = TrainState.create(apply_fn=None, params=params, tx=tx)

    generator, by_rows = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P("fsdp"))
    for index in range(options.steps):
        tokens = jax.make_array_from_callback(
            (BATCH, LENGTH + 1), by_rows, counting_sequences(generator).__getitem__
        )
        state, value = jax.block_until_ready(step(state, tokens, options.optimizer == "adahessian"))
        if index % 20 == 0 or index == options.steps - 1:
            print(f"step {index}: loss {value:.4f}")
    if options.save:
        whole = multihost_utils.process_allgather(state.params, tiled=True)
        if jax.process_index() == 0:
            np.savez(options.save, *jax.tree.leaves(whole))
    if options.coordinator:
        jax.distributed.shutdown()


if __name__ == "__main__":
    main()

"""One training run, set up as the manual recommends."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import optax_extras as ox
from optax_extras._demo.settings import BATCH_SIZE, Setting
from optax_extras._demo.tasks import Examples, Task
from optax_extras.flax import TrainState

_CURVE_POINTS = 40


class Point(NamedTuple):
    step: int
    loss: float
    accuracy: float


class Result(NamedTuple):
    curve: list[Point]
    steps_per_second: float
    state_bytes: int
    bytes_each: float
    skipped_steps: int


def warmup_cosine(peak_rate: Any, steps: int) -> optax.Schedule:
    unit = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps)
    return lambda count: peak_rate * unit(count)


def layout_of(task: Task) -> ox.Layout:
    inputs = task.train.inputs[:1]
    params = jax.eval_shape(task.model.init, jax.random.key(0), inputs)
    return ox.trace_layout(task.model.apply, params, inputs)


def make_optimizer(
    name: str, setting: Setting, steps: int, layout: ox.Layout | str
) -> optax.GradientTransformation:
    rate = warmup_cosine(setting.peak_rate, steps)
    return getattr(ox, name)(rate, weight_decay=setting.weight_decay, mask=ox.weights_only, layout=layout)


class Recipe(NamedTuple):
    """The parameters' dtype, and the wrappers that go with it, from the inside out."""

    dtype: str
    wrappers: tuple[Callable[..., optax.GradientTransformation], ...] = ()

    def around(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        return functools.reduce(lambda tx, wrap: wrap(tx), self.wrappers, tx)


_WITH_24_BITS = functools.partial(ox.with_master_weights, bits=24)
RECIPES = {
    "float32": Recipe("float32"),
    "bfloat16": Recipe("bfloat16", (ox.with_master_weights, ox.skip_nonfinite)),
    "float16": Recipe("float16", (ox.with_master_weights, ox.with_dynamic_loss_scale)),
    "7byte": Recipe("bfloat16", (ox.with_8bit_state, _WITH_24_BITS, ox.skip_nonfinite)),
    "6byte": Recipe("bfloat16", (ox.with_8bit_state, ox.with_stochastic_rounding, ox.skip_nonfinite)),
}


def bytes_in(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_for_each(params: Any, state: Any) -> float:
    """What training holds for each parameter: its weight, its gradient and its share of the state."""
    return float((2 * bytes_in(params) + bytes_in(state)) / optax.tree.size(params))


def shuffled_batches(count: int, batch_size: int, seed: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(count).astype(np.int32)
        yield from order[: count - count % batch_size].reshape(-1, batch_size)


def train(
    task: Task,
    tx: optax.GradientTransformation,
    *,
    curvature: str | None,
    steps: int,
    seed: int = 0,
    recipe: Recipe = RECIPES["float32"],
    devices: int = 1,
    progress: Callable[[Point], None] = lambda _: None,
) -> Result:
    """Trains `task.model`, with each batch split over `devices`."""
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,), devices=jax.devices()[:devices])
    whole, split = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("data"))
    init_key, probe_key = jax.random.split(jax.random.key(seed))
    params = optax.tree.cast(jax.jit(task.model.init)(init_key, task.train.inputs[:1]), recipe.dtype)
    params, train_set, test_set = jax.device_put((params, task.train, task.test), whole)
    state = TrainState.create(apply_fn=task.model.apply, params=params, tx=recipe.around(tx))

    def logits_of(params: Any, inputs: jax.Array) -> jax.Array:
        return jnp.asarray(task.model.apply(params, inputs.astype(recipe.dtype)), jnp.float32)

    def loss_and_logits(params: Any, examples: Examples) -> tuple[jax.Array, jax.Array]:
        logits = logits_of(params, examples.inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples.labels).mean(), logits

    def loss_of(params: Any, examples: Examples, scale: Any = 1.0) -> jax.Array:
        return scale * loss_and_logits(params, examples)[0]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: TrainState, examples: Examples, chosen: jax.Array) -> TrainState:
        batch = jax.lax.with_sharding_constraint(jax.tree.map(lambda array: array[chosen], examples), split)
        scale = ox.get_loss_scale(state.opt_state) if recipe.dtype == "float16" else 1.0
        if curvature is None:
            return state.apply_gradients(grads=jax.grad(loss_of)(state.params, batch, scale))
        key = jax.random.fold_in(probe_key, state.step)
        if curvature == "hessian":
            _, grads, diag = ox.value_grad_and_hessian_diag(loss_of)(state.params, batch, scale, key=key)
        else:
            derivatives = ox.value_grad_and_gauss_newton_diag(loss_and_logits)
            _, grads, diag = derivatives(state.params, batch, key=key, loss_scale=scale)
        return state.apply_gradients(grads=grads, hessian_diag=diag)

    @jax.jit
    def evaluate(params: Any, train_set: Examples, test_set: Examples) -> tuple[jax.Array, jax.Array]:
        return loss_of(params, train_set), jnp.mean(
            logits_of(params, test_set.inputs).argmax(-1) == test_set.labels
        )

    batch_size = -(-BATCH_SIZE // devices) * devices
    batches = shuffled_batches(len(task.train.labels), batch_size, seed)
    compiled = step.lower(state, train_set, np.zeros(batch_size, np.int32)).compile()
    curve, seconds, done = [], 0.0, 0
    for target in np.unique(np.linspace(0, steps, _CURVE_POINTS + 1).round().astype(int))[1:].tolist():
        start = time.perf_counter()
        for _ in range(target - done):
            state = compiled(state, train_set, next(batches))
            if devices > 1:  # CPU devices share threads, and a queue of collectives can starve them.
                jax.block_until_ready(state.step)
        jax.block_until_ready(state)
        seconds, done = seconds + time.perf_counter() - start, target
        curve.append(Point(done, *map(float, evaluate(state.params, train_set, test_set))))
        progress(curve[-1])
    sizes = bytes_in(state.opt_state), bytes_for_each(state.params, state.opt_state)
    return Result(curve, steps / seconds, *sizes, int(ox.diagnostics(state).get("skipped_steps", 0)))

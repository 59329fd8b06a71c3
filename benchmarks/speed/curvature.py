"""The estimates alone, and whole AdaHessian training steps."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import optax_extras as ox
from benchmarks.speed.timing import Row, Timed, against, compile_step, interleave
from benchmarks.speed.trees import TREES, filled
from benchmarks.transformer import SMALL, Transformer
from optax_extras._demo.tasks import ConvNet

KEY_SEED = 0


def _estimate(repeats: int) -> Iterator[Row]:
    params, key = filled(TREES["21M"], "float32", 0), jax.random.key(KEY_SEED)

    def loss(params: Any) -> jax.Array:
        # Not a plain square: the compiler would see that its estimate needs no probe.
        return sum(jnp.sum(leaf**4) for leaf in params.values())

    def ours(_: Any, params: Any, key: jax.Array) -> Any:
        return ox.value_grad_and_hessian_diag(loss)(params, key=key)[2]

    def buffer() -> Any:
        """Each writes its estimate into one that is donated."""
        return jax.tree.map(jnp.zeros_like, params)

    def theirs(generator: str) -> Timed:
        peer = optax.contrib.hutchinson_estimator_diag_hessian(jax.random.key(KEY_SEED, impl=generator))
        start = buffer(), peer.init(params)
        return compile_step(lambda carry, w: peer.update(w, carry[1], w, obj_fn=loss), start, params)

    # Drawing the signs is most of optax's time, so it gets the other kind of generator too.
    peers = {f"optax's estimator, {name}": theirs(name) for name in ("threefry2x32", "rbg")}
    times = interleave({"estimate": compile_step(ours, buffer(), params, key), **peers}, repeats)
    yield from (against("estimate", name, times) for name in peers)


def _gauss_newton(repeats: int) -> Row:
    key, model = jax.random.key(KEY_SEED), Transformer(100)
    tokens = jax.random.randint(key, (SMALL.batch, SMALL.context), 0, 100)

    def loss(params: Any, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean(), logits

    def timed(derivatives: Any) -> Timed:
        inputs = jax.jit(model.init)(key, tokens), tokens, key
        return compile_step(lambda _, *inputs: derivatives(*inputs), jax.jit(derivatives)(*inputs), *inputs)

    contestants = {
        "Gauss-Newton": timed(lambda w, x, key: ox.value_grad_and_gauss_newton_diag(loss)(w, x, key=key)),
        "a gradient": timed(lambda w, x, key: jax.grad(loss, has_aux=True)(w, x)[0]),
    }
    return against(*contestants, interleave(contestants, repeats))


def _training(name: str, model: nn.Module, inputs: jax.Array, repeats: int) -> Iterator[Row]:
    key = jax.random.key(KEY_SEED)
    labels = jax.random.randint(key, jax.eval_shape(model.init_with_output, key, inputs)[0].shape[:-1], 0, 10)

    def loss(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, inputs), labels).mean()

    def step(carry: Any, *batch: jax.Array, tx: Any, refresh: bool) -> Any:
        params, state, count = carry
        if refresh:
            probe_key = jax.random.fold_in(key, count)
            _, grads, diag = ox.value_grad_and_hessian_diag(loss)(params, *batch, key=probe_key)
        else:
            grads, diag = jax.grad(loss)(params, *batch), None
        updates, state = tx.update(grads, state, params, hessian_diag=diag)
        return optax.apply_updates(params, updates), state, count + 1

    def timed(tx: Any, every: int) -> Timed:
        jitted = jax.jit(functools.partial(step, tx=tx), static_argnames="refresh", donate_argnums=0)
        params = jax.jit(model.init)(key, inputs)
        carry = params, tx.init(params), jnp.zeros((), int)

        def run(rounds: int) -> None:
            nonlocal carry
            for index in range(10 * rounds):
                carry = jitted(carry, inputs, labels, refresh=every > 0 and index % every == 0)
            jax.block_until_ready(carry)

        return Timed(run)

    contestants = {f"{name}, 10 steps, curvature every {n}": timed(ox.adahessian(1e-4), n) for n in (1, 10)}
    times = interleave(contestants | {"adamw": timed(ox.adamw(1e-5), 0)}, repeats)
    yield from (against(label, "adamw", times) for label in contestants)


def _from_value_fn(name: str, model: nn.Module, inputs: jax.Array, repeats: int) -> Row:
    """A trainer that passes `value_fn` has computed the gradient already, and `update` traces it again."""
    key, tx = jax.random.key(KEY_SEED), ox.adahessian(1e-4)
    labels = jax.random.randint(key, jax.eval_shape(model.init_with_output, key, inputs)[0].shape[:-1], 0, 10)

    def loss(params: Any, inputs: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, inputs), labels).mean()

    def timed(passes_the_loss: bool) -> Timed:
        def step(carry: Any, inputs: jax.Array, key: jax.Array) -> Any:
            params, state, _ = carry
            if passes_the_loss:
                value, grads = jax.value_and_grad(loss)(params, inputs)
                updates, state = tx.update(grads, state, params, value_fn=loss, inputs=inputs)
            else:
                value, grads, diag = ox.value_grad_and_hessian_diag(loss)(params, inputs, key=key)
                updates, state = tx.update(grads, state, params, hessian_diag=diag)
            return optax.apply_updates(params, updates), state, value

        params = jax.jit(model.init)(key, inputs)
        return compile_step(step, (params, tx.init(params), jnp.zeros(())), inputs, key)

    contestants = {f"{name}, a step with value_fn": timed(True), "hessian_diag": timed(False)}
    return against(*contestants, interleave(contestants, repeats))


def measure(repeats: int) -> Iterator[Row]:
    key = jax.random.key(KEY_SEED)
    yield from _estimate(repeats)
    yield _gauss_newton(repeats)
    for name, model, inputs in [
        ("CNN", ConvNet(), jax.random.normal(key, (100, 40))),
        ("transformer", Transformer(100), jax.random.randint(key, (SMALL.batch, SMALL.context), 0, 100)),
    ]:
        yield from _training(name, model, inputs, repeats)
        yield _from_value_fn(name, model, inputs, repeats)

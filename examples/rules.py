"""Five algorithms as rules of your own. `python examples/rules.py` fits a small network with each."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import optax_extras as ox


def rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x**2))


class Adafactor(ox.Rule):
    """Shazeer and Stern: a matrix's second moment as the product of its row and column means."""

    decay_rate: float = 0.8
    min_dim_size_to_factor: int = 128
    clipping_threshold: float = 1.0
    eps: float = 1e-30
    takes_weights = True

    def init_statistics(self, shape: tuple[int, ...]) -> dict[str, Array]:
        if len(shape) < 2 or sorted(shape)[-2] < self.min_dim_size_to_factor:
            return {"whole": jnp.zeros(shape)}
        second, longest = np.argsort(shape)[-2:]
        zeros = jnp.zeros(shape)
        return {"rows": zeros.sum(longest, keepdims=True), "columns": zeros.sum(second, keepdims=True)}

    def step(self, t: Array, g: Array, *old: Array, w: Array) -> tuple[Array, ...]:
        share, squares, order = t**-self.decay_rate, g**2 + self.eps, np.argsort(g.shape)[::-1]
        means = [squares.mean(axis, keepdims=True) for axis in order[:2]] if len(old) == 2 else [squares]
        v = [(1 - share) * before + share * mean for before, mean in zip(old, means, strict=True)]
        u = g / jnp.sqrt(v[-1])
        if len(v) == 2:
            u /= jnp.sqrt(v[0] / v[0].mean(order[1], keepdims=True))
        return u / jnp.maximum(1, rms(u) / self.clipping_threshold) * jnp.maximum(rms(w), 1e-3), *v


class Shampoo(ox.Rule):
    """Gupta et al., with momentum, and with its step scaled to the usual size of AdamW's."""

    b1: float = 0.9
    b2: float = 0.95
    eps: float = 1e-6
    moments = ("mu",)
    takes_matrices = True

    def init_statistics(self, shape: tuple[int, int]) -> dict[str, Array]:
        return {"left": jnp.zeros((shape[0], shape[0])), "right": jnp.zeros((shape[1], shape[1]))}

    def inverse_fourth_root(self, square: Array) -> Array:
        values, vectors = jnp.linalg.eigh(square)
        floor = self.eps * values[-1] + 1e-30
        return vectors * jnp.maximum(values, floor) ** -0.25 @ vectors.T

    def step(self, t: Array, g: Array, mu: Array, left: Array, right: Array) -> tuple[Array, ...]:
        mu = self.b1 * mu + (1 - self.b1) * g
        left = self.b2 * left + (1 - self.b2) * g @ g.T
        right = self.b2 * right + (1 - self.b2) * g.T @ g
        u = self.inverse_fourth_root(left) @ mu @ self.inverse_fourth_root(right)
        return 0.2 * u / (rms(u) + 1e-30), mu, left, right


class AdEMAMix(ox.Rule):
    """Pagliardini et al.: Adam plus a slow average. Its weight and its half-life warm up linearly."""

    b1: float = 0.9
    b2: float = 0.999
    b3: float = 0.9999
    alpha: float = 5.0
    warmup_steps: int = 10_000
    eps: float = 1e-8
    moments = ("fast", "slow", "nu")
    elementwise = True

    def step(self, t: Array, g: Array, fast: Array, slow: Array, nu: Array) -> tuple[Array, ...]:
        done = jnp.minimum(t / self.warmup_steps, 1)
        b3 = jnp.exp(1 / ((1 - done) / jnp.log(self.b1) + done / jnp.log(self.b3)))
        fast = self.b1 * fast + (1 - self.b1) * g
        slow = b3 * slow + (1 - b3) * g
        nu = self.b2 * nu + (1 - self.b2) * g**2
        mixed = fast / (1 - self.b1**t) + done * self.alpha * slow
        return mixed / (jnp.sqrt(nu / (1 - self.b2**t)) + self.eps), fast, slow, nu


class SoapMuon(ox.Rule):
    """SOAP's direction, orthogonalised."""

    b1: float = 0.95
    b2: float = 0.95
    eps: float = 1e-8
    refresh_every: int = 10
    moments = ("mu", "nu")
    takes_matrices = True

    def init_statistics(self, shape: tuple[int, int]) -> dict[str, Array]:
        p, q = map(jnp.eye, shape)
        return {"left": 0 * p, "right": 0 * q, "p": p, "q": q}

    def step(self, t: Array, g: Array, *state: Array) -> tuple[Array, ...]:
        mu, nu, left, right, p, q = state
        mu = self.b1 * mu + (1 - self.b1) * g
        left = self.b2 * left + (1 - self.b2) * g @ g.T
        right = self.b2 * right + (1 - self.b2) * g.T @ g
        is_due = (t - 1) % self.refresh_every == 0
        p, q = jax.lax.cond(is_due, lambda: [jnp.linalg.eigh(s)[1] for s in (left, right)], lambda: [p, q])
        nu = self.b2 * nu + (1 - self.b2) * (p.T @ g @ q) ** 2
        u = p @ (p.T @ mu @ q / (jnp.sqrt(nu) + self.eps)) @ q.T
        return 0.2 * max(g.shape) ** 0.5 * ox.orthogonalize(u), mu, nu, left, right, p, q


class Muon(ox.Rule):
    """The same steps as `ox.muon`, as a start for variants."""

    b1: float = 0.95
    moments = ("mu",)
    takes_matrices = True

    def step(self, t: Array, g: Array, mu: Array) -> tuple[Array, ...]:
        mu = self.b1 * mu + (1 - self.b1) * g
        return 0.2 * max(g.shape) ** 0.5 * ox.orthogonalize(self.b1 * mu + (1 - self.b1) * g), mu


adafactor = ox.register("adafactor", Adafactor)
shampoo = ox.register("shampoo", Shampoo)
ademamix = ox.register("ademamix", AdEMAMix)
soap_muon = ox.register("soap_muon", SoapMuon)
own_muon = ox.register("own_muon", Muon)


def fit(tx: optax.GradientTransformation, steps: int = 200) -> tuple[float, float]:
    """The first and the last loss of a network that learns to imitate another."""
    generator = np.random.default_rng(0)
    x, shapes = generator.standard_normal((256, 8)), {"up": (8, 32), "bias": (32,), "down": (32, 4)}
    teacher, params = ({k: 0.3 * generator.standard_normal(s) for k, s in shapes.items()} for _ in range(2))

    def outputs(params: Any) -> Array:
        return jnp.tanh(x @ params["up"] + params["bias"]) @ params["down"]

    def step(carry: Any, _: None) -> tuple[Any, Array]:
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((outputs(p) - outputs(teacher)) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    _, losses = jax.lax.scan(step, (params, tx.init(params)), length=steps)
    return float(losses[0]), float(losses[-1])


if __name__ == "__main__":
    for make in (adafactor, shampoo, ademamix, soap_muon, own_muon):
        first, last = fit(make(optax.linear_schedule(0.03, 0.0, 200)))
        print(f"{make.__name__}: loss {first:.3f} at first, and loss {last:.5f} after 200 steps")

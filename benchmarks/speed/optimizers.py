"""`update` plus `apply_updates`, against optax and torch."""

import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks.speed.timing import Row, Timed, against, compile_step, interleave
from benchmarks.speed.trees import TREES, filled

OPTIONS = {"learning_rate": 1e-3, "weight_decay": 0.01}


class Match(NamedTuple):
    ours: optax.GradientTransformation
    peer_name: str
    peer: optax.GradientTransformation
    # The fewest reads and writes of a parameter-sized array that the step can make.
    passes: int


# Hands optax's Sophia the estimate that ours gets, so that it computes none.
_GIVEN_ESTIMATE = optax.GradientTransformationExtraArgs(
    optax.init_empty_state, lambda _, state, params, hessian_diag: (hessian_diag, state)
)
MATCHES = {
    "adamw": Match(ox.adamw(**OPTIONS), "optax.adamw", optax.adamw(**OPTIONS), 7),
    "adan": Match(ox.adan(**OPTIONS), "optax.adan", optax.adan(**OPTIONS), 11),
    "lamb": Match(ox.lamb(**OPTIONS), "optax.lamb", optax.lamb(**OPTIONS), 10),
    "ralars": Match(
        ox.ralars(**OPTIONS),
        "optax RAdam + trust ratio",
        optax.chain(
            optax.scale_by_radam(),
            optax.add_decayed_weights(0.01),
            optax.scale_by_trust_ratio(),
            optax.scale(-1e-3),
        ),
        10,
    ),
    "guarded adamw": Match(
        ox.skip_nonfinite(ox.adamw(**OPTIONS, max_grad_norm=5.0)),
        "optax.apply_if_finite",
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(5.0), optax.adamw(**OPTIONS)), 10),
        8,
    ),
    # optax has no AdaHessian. AdamW shows what reading and averaging the curvature adds.
    "adahessian": Match(ox.adahessian(**OPTIONS), "optax.adamw", optax.adamw(**OPTIONS), 8),
    "sophia": Match(
        ox.sophia(**OPTIONS),
        "optax.contrib.sophia",
        optax.contrib.sophia(**OPTIONS, update_interval=1, hessian_diagonal_fn=_GIVEN_ESTIMATE),
        8,
    ),
}
CURVED = ("adahessian", "sophia")


class Small(NamedTuple):
    """A step on bfloat16 weights with 8-bit moments, and the match that has it in float32."""

    ours: optax.GradientTransformation
    match: str


def seven_bytes(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    return ox.with_master_weights(ox.with_8bit_state(tx), bits=24)


def six_bytes(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    return ox.with_stochastic_rounding(ox.with_8bit_state(tx))


class _Adam(ox.Rule):
    moments = ("mu", "nu")
    elementwise = True

    def step(self, t: jax.Array, g: jax.Array, mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, ...]:
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g**2
        return mu / (1 - 0.9**t) / (jnp.sqrt(nu / (1 - 0.999**t)) + 1e-8), mu, nu


SMALL = {
    "adamw, 7 bytes": Small(seven_bytes(MATCHES["adamw"].ours), "adamw"),
    "adamw, 6 bytes": Small(six_bytes(MATCHES["adamw"].ours), "adamw"),
    "a user's adamw, 6 bytes": Small(six_bytes(ox.register("users_adamw", _Adam)(**OPTIONS)), "adamw"),
    "adamw, 7 bytes, clipped and guarded": Small(
        ox.skip_nonfinite(seven_bytes(ox.adamw(**OPTIONS, max_grad_norm=5.0))), "guarded adamw"
    ),
    **{
        f"{name}, 24 bits": Small(seven_bytes(MATCHES[name].ours), name)
        for name in ("adan", "lamb", "ralars", "adahessian")
    },
    "optax.adamw, 7 bytes": Small(seven_bytes(MATCHES["adamw"].peer), "adamw"),
}


def timed_step(tx: optax.GradientTransformation, params: Any, grads: Any, diag: Any = None) -> Timed:
    def step(carry: Any, grads: Any, diag: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0], hessian_diag=diag)
        return optax.apply_updates(carry[0], updates), state

    return compile_step(step, (jax.tree.map(jnp.copy, params), tx.init(params)), grads, diag)


def measure_small(repeats: int) -> Iterator[Row]:
    full, half = (
        [filled(TREES["21M"], dtype, seed) for seed in range(3)] for dtype in ("float32", "bfloat16")
    )
    for name, small in SMALL.items():
        inputs = 3 if small.match == "adahessian" else 2
        ours, peer = (
            timed_step(small.ours, *half[:inputs]),
            timed_step(MATCHES[small.match].ours, *full[:inputs]),
        )
        yield against(name, "ours in float32", interleave({name: ours, "ours in float32": peer}, repeats)) | {
            "scratch_bytes": ours.temporary_bytes / optax.tree.size(half[0]),
            "compile_s": ours.compile_seconds,
            "peer_compile_s": peer.compile_seconds,
        }


def _in_float32(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """One of optax's with float32 moments and arithmetic, as ours have for any weights."""

    def wide(tree: Any) -> Any:
        return optax.tree.cast(tree, jnp.float32)

    return optax.GradientTransformation(
        lambda params: tx.init(wide(params)),
        lambda grads, state, params, **extra: tx.update(wide(grads), state, wide(params), **extra),
    )


def measure(tree: str, dtype: str, repeats: int) -> Iterator[Row]:
    params, grads = (filled(TREES[tree], dtype, seed) for seed in range(2))
    size, sgd = sum(leaf.nbytes for leaf in params.values()), timed_step(optax.sgd(1e-3), params, grads)
    for name, match in MATCHES.items():
        diag = filled(TREES[tree], "float32", 2) if name in CURVED else None
        ours = timed_step(match.ours, params, grads, diag)
        peer = timed_step(match.peer, params, grads, optax.tree.cast(diag, dtype))
        contestants = {"sgd": sgd, name: ours, match.peer_name: peer}
        if dtype != "float32":
            contestants["wide peer"] = timed_step(_in_float32(match.peer), params, grads, diag)
        if tree == "21M" and dtype == "float32" and importlib.util.find_spec("torch"):
            from benchmarks.speed.torch_peers import torch_peer

            contestants |= torch_peer(name, params, grads)
        times = interleave(contestants, repeats)
        yield against(name, match.peer_name, times) | {
            "to_limit": times[name]["ms"] / (match.passes * times["sgd"]["ms"] / 3),
            "temporaries": ours.temporary_bytes / size,
            "peer_temporaries": peer.temporary_bytes / size,
            "compile_s": ours.compile_seconds,
            "peer_compile_s": peer.compile_seconds,
            "peer_with_float32_moments_ms": times.get("wide peer", {}).get("ms"),
            "torch_ms": times.get("torch", {}).get("ms"),
        }
        del contestants, ours, peer  # At 210M parameters, two rounds of state do not fit at once.

"""Muon's step for a model of a billion weights on up to 64 cards, and for experts on a mesh of three axes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax

import optax_extras as ox
from benchmarks import reporting
from benchmarks.plan import costs, h100
from benchmarks.speed.optimizers import OPTIONS
from benchmarks.speed.trees import llama
from examples import rules

LLAMA = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in llama(2048).items()}
# By the number of cards: milliseconds, and the bytes sent and the scratch for each parameter on a card.
LIMITS = {1: (45, 0, 2), 8: (7.5, 4.1, 5), 64: (2.2, 10.3, 15)}


def _figures(tx: optax.GradientTransformation, weights: Any, moments: Any) -> tuple[float, ...]:
    """The plan for weights and moments that have these shardings."""

    def place(sharding: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = sharding if leaf.ndim == 3 else sharding.update(spec=jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    params = jax.tree.map(functools.partial(place, weights), LLAMA)
    state = jax.tree.map(functools.partial(place, moments), jax.eval_shape(tx.init, LLAMA))
    plan, held = h100.plan_step(tx, params, state), h100.held(params)
    return round(1e3 * plan.roofline, 2), round(plan.sent / held, 1), round(plan.temporaries / held, 1)


def _llama(tx: optax.GradientTransformation, cards: int, by_layer: bool = False) -> tuple[float, ...]:
    sharding = jax.NamedSharding(h100.mesh(cards), jax.P("x") if by_layer else jax.P(None, "x"))
    return _figures(tx, sharding, sharding)


def _peer(dtype: str, cards: int, by_layer: bool) -> tuple[float, ...]:
    """optax's Muon with its momentum split by layer, and by rows too where cards outnumber layers."""
    layers = min(cards, len(LLAMA["up"]))
    mesh = h100.mesh(layers, cards // layers, names=("x", "y"))
    moments = jax.NamedSharding(mesh, jax.P("x", "y"))
    weights = moments if by_layer else jax.NamedSharding(mesh, jax.P(None, ("y", "x")))

    def on(sharding: Any) -> optax.GradientTransformation:
        return optax.stateless(lambda x, _: jax.lax.with_sharding_constraint(x, sharding))

    def narrowed(grads: Any, _: Any) -> Any:
        grads = optax.tree.cast(grads, dtype)
        # Without the barrier, the compiler would send them first and narrow them afterwards.
        return grads if by_layer or cards == 1 else jax.lax.optimization_barrier(grads)

    # These are the links of `optax.contrib.muon`, with the decay outside so that no weight is sent.
    numbers = dict.fromkeys(LLAMA, optax.contrib.MuonDimensionNumbers(1, 2))
    tx = optax.chain(
        optax.stateless(narrowed),
        on(moments),
        optax.contrib.scale_by_muon(mu_dtype=dtype, weight_dimension_numbers=numbers),
        on(moments),  # Or the compiler would run the iteration with the weights' sharding.
        on(weights),
        optax.stateless(lambda x, _: {k: 0.2 * max(v.shape[1:]) ** 0.5 * v for k, v in x.items()}),
        optax.add_decayed_weights(OPTIONS["weight_decay"]),
        optax.scale_by_learning_rate(OPTIONS["learning_rate"]),
    )
    return _figures(tx, weights, moments)


def _tokens_for_five_percent(milliseconds: float, cards: int) -> str:
    """A forward and a backward pass take at least six operations for each weight and token."""
    each = 6 * optax.tree.size(LLAMA) / costs.PEAK["half"] / cards
    return f"{19e-3 * milliseconds / each:,.0f}"


def _as_a_rule() -> None:
    roofline, sent, scratch = _llama(rules.own_muon(**OPTIONS, stacked=1), 8)
    print(f"Muon as a user's rule on 8 H100s: {roofline} ms, {sent} bytes sent, {scratch} of scratch.")


def _experts() -> Iterator[str]:
    spec, mesh = (
        jax.P(None, "expert", "fsdp", "tensor"),
        h100.mesh(2, 2, 2, names=("expert", "fsdp", "tensor")),
    )
    leaf = jax.ShapeDtypeStruct((32, 16, 1024, 512), "float32", sharding=jax.NamedSharding(mesh, spec))
    tx = ox.muon(**OPTIONS, stacked=2, shard_axes=spec)

    def placed(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    shardings = jax.jit(tx.init).lower(leaf).compile().output_shardings
    state = jax.tree.map(placed, jax.eval_shape(tx.init, leaf), shardings)
    plan = h100.plan_step(tx, leaf, state)
    scratch = plan.temporaries / 2**20
    print(f"Experts on a 2x2x2 Auto mesh: {scratch:.0f} MiB of scratch, {dict(plan.collectives)}.")
    if h100.held(state) > 1.01 * h100.held(leaf):
        yield "`jit(tx.init)` does not split the experts' momentum as their weights are split"
    if plan.collectives["all-gather"] or scratch > 384:
        yield "the experts are gathered, or need over 384 MiB of scratch"


def main(with_peer: bool) -> list[str]:
    rows, failures = [], []
    for cards, by_layer in [(cards, False) for cards in LIMITS] + [(8, True)] * with_peer:
        ours, limits = _llama(ox.muon(**OPTIONS, stacked=1), cards, by_layer), LIMITS[cards]
        peers = [_peer(dtype, cards, by_layer) for dtype in ("bfloat16", "float32") if with_peer]
        cells = (" / ".join(map(str, figures)) for figures in zip(ours, *peers, strict=True))
        rows.append([f"{cards}{', by layer' * by_layer}", *cells, _tokens_for_five_percent(ours[0], cards)])
        if any(found > most for found, most in zip(ours, limits, strict=True)):
            failures.append(f"the large Muon, on {rows[-1][0]} H100: {ours} is over the limits of {limits}")
    reporting.print_table(
        f"Muon on {optax.tree.size(LLAMA) / 1e9:.2f}B stacked weights; optax's in bfloat16, then in float32",
        ["H100s", "Roofline, ms", "Bytes sent", "Scratch bytes", "Tokens at which it is 5% of a step"],
        rows,
    )
    if with_peer:
        _as_a_rule()
    return [*failures, *_experts()]

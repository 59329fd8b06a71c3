"""Muon's step for a model of a billion weights on up to 64 cards, and for experts on a mesh of three axes."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

import optax_extras as ox
from benchmarks import reporting
from benchmarks.plan import costs, h100
from benchmarks.speed import matrices
from benchmarks.speed.optimizers import OPTIONS
from benchmarks.speed.trees import llama
from examples import rules

LLAMA = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in llama(2048).items()}
# By the number of cards: milliseconds, and the bytes sent and the scratch for each parameter on a card.
LIMITS = {1: (45, 0, 2), 8: (7.5, 4.1, 5), 64: (2.2, 10.3, 15)}


def _llama(tx: optax.GradientTransformation, cards: int) -> tuple[float, ...]:
    params, state = h100.placed((LLAMA, jax.eval_shape(tx.init, LLAMA)), h100.mesh(cards), layer_axes=1)
    plan, held = h100.plan_step(tx, params, state), h100.held(params)
    return round(1e3 * plan.roofline, 2), round(plan.sent / held, 1), round(plan.temporaries / held, 1)


def _tokens_for_five_percent(milliseconds: float, cards: int) -> str:
    """A forward and a backward pass take at least six operations for each weight and token."""
    each = 6 * optax.tree.size(LLAMA) / costs.PEAK["half"] / cards
    return f"{19e-3 * milliseconds / each:,.0f}"


def _as_a_rule(ours: float) -> Iterator[str]:
    roofline, sent, scratch = _llama(rules.own_muon(**OPTIONS, stacked=1), 8)
    print(f"Muon as a user's rule on 8 H100s: {roofline} ms, {sent} bytes sent, {scratch} of scratch.")
    if roofline > 1.1 * ours:
        yield "Muon as a user's rule is over a tenth slower than ours"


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
    rows, failures, rooflines = [], [], {}
    for cards, limits in LIMITS.items():
        ours = _llama(ox.muon(**OPTIONS, stacked=1), cards)
        rooflines[cards] = ours[0]
        peer = _llama(matrices.peer(stacked=1), cards) if with_peer else "-" * len(ours)
        cells = (f"{a} / {b}" for a, b in zip(ours, peer, strict=True))
        rows.append([cards, *cells, _tokens_for_five_percent(ours[0], cards)])
        if any(found > most for found, most in zip(ours, limits, strict=True)):
            failures.append(f"the large Muon, on {cards} H100: {ours} is over the limits of {limits}")
    reporting.print_table(
        f"Muon on {optax.tree.size(LLAMA) / 1e9:.2f}B stacked weights",
        ["H100s", "Roofline, ms", "Bytes sent", "Scratch bytes", "Tokens at which it is 5% of a step"],
        rows,
    )
    return [*failures, *_as_a_rule(rooflines[8]), *_experts()]

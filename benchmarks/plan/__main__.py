"""Compiles our steps and optax's for one H100 and for eight, and fails if a count is over its limit."""

import argparse
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

import optax_extras as ox
from benchmarks import reporting
from benchmarks.plan import h100, largest
from benchmarks.speed import matrices
from benchmarks.speed.optimizers import CURVED, MATCHES, OPTIONS, SMALL
from benchmarks.speed.trees import TREES


class Case(NamedTuple):
    """Two steps, and our limits: bytes for each parameter, kernels on one card, all-reduces on eight."""

    ours: optax.GradientTransformation
    peer: Any
    most_bytes: float
    most_kernels: float = math.inf
    most_scratch: float = 0.1
    most_state: float = math.inf
    most_all_reduces: int = 2
    dtype: str = "float32"
    most_other_collectives: int = 0


_CLIPPED = ox.adamw(**OPTIONS, max_grad_norm=5.0)
_PEER_CLIPPED = optax.chain(optax.clip_by_global_norm(5.0), optax.adamw(**OPTIONS))


def _fine_tuning() -> optax.GradientTransformation:
    small = ox.with_stochastic_rounding(ox.with_8bit_state(_CLIPPED))
    tx = ox.skip_spikes(ox.accumulate(ox.with_weight_average(small, 0.99), 4, weighted=True))

    def update(grads: Any, state: Any, params: Any) -> Any:
        unknown = state.spikes + 1.0  # So that the compiler cannot fold the weight away.
        return tx.update(grads, state, params, weight=unknown, value=unknown)

    return optax.GradientTransformation(tx.init, update)


def _matched(name: str, *limits: float) -> Case:
    return Case(MATCHES[name].ours, MATCHES[name].peer, *limits)


def _small(
    name: str, most_bytes: float, most_state: float, reduces: int = 0, scratch: float = 0.5
) -> dict[str, Case]:
    ours, match = SMALL[name]
    return {
        name: Case(ours, MATCHES[match].peer, most_bytes, math.inf, scratch, most_state, reduces, "bfloat16")
    }


CASES = {
    "adamw": _matched("adamw", 28),
    "adan": _matched("adan", 44),
    "lamb": _matched("lamb", 40, 100),
    "ralars": _matched("ralars", 40),
    "adahessian": _matched("adahessian", 32),
    "sophia": _matched("sophia", 32),
    "muon": Case(matrices.MUON, matrices.PEER, 130, most_scratch=17, most_other_collectives=6),
    "muon, bfloat16 products": Case(
        ox.muon(**OPTIONS, ns_dtype="bfloat16"),
        matrices.PEER,
        80,
        most_scratch=13,
        most_other_collectives=6,
    ),
    "soap": Case(matrices.SOAP, MATCHES["adamw"].peer, 445, most_scratch=82, most_other_collectives=102),
    "adamw, clipped": Case(_CLIPPED, _PEER_CLIPPED, 32, 81),
    "adamw, clipped and guarded": _matched("guarded adamw", 32),
    "adamw, accumulated": Case(
        ox.accumulate(ox.adamw(**OPTIONS), 4), optax.MultiSteps(optax.adamw(**OPTIONS), 4), 36.5
    ),
    "adamw, clipped, accumulated and guarded": Case(
        ox.skip_nonfinite(ox.accumulate(_CLIPPED, 4)),
        optax.apply_if_finite(optax.MultiSteps(_PEER_CLIPPED, 4).gradient_transformation(), 10),
        44.5,
        most_all_reduces=1,
    ),
    **_small("adamw, 7 bytes", 17, 3.15),
    **_small("adamw, 6 bytes", 15, 2.15),
    **_small("adamw, 7 bytes, clipped and guarded", 19, 3.15, 1),
    **_small("adan, 24 bits", 24.5, 5.3),
    **_small("lamb, 24 bits", 24, 3.15, 1, scratch=1.1),
    **_small("ralars, 24 bits", 24, 3.15, 1, scratch=1.1),
    **_small("adahessian, 24 bits", 19, 3.15, 1),
    **_small("optax.adamw, 7 bytes", 17, 3.15),
    "adamw, 6 bytes, fine-tuning": Case(
        _fine_tuning(), _PEER_CLIPPED, 41, math.inf, 0.5, 10.15, 1, "bfloat16"
    ),
}


class Counts(NamedTuple):
    """What one card does in a step. Bytes are for each parameter that it holds."""

    state: float
    moved: float
    scratch: float
    kernels: int
    all_reduces: int
    other_collectives: int


def count(tx: Any, cards: int, dtype: str = "float32", curvature: bool = False) -> Counts:
    def step(params: Any, state: Any, grads: Any, diag: Any) -> Any:
        updates, state = tx.update(grads, state, params, **({"hessian_diag": diag} if curvature else {}))
        return optax.apply_updates(params, updates), state

    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in TREES["168M-wide"].items()}
    state = jax.eval_shape(tx.init, params)
    inputs = h100.placed((params, state, params, params), h100.mesh(cards))
    plan = h100.plan(step, *inputs, donate_argnums=(0, 1))
    held = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in inputs[0].values())
    reduces = plan.collectives["all-reduce"]
    others = plan.collectives.total() - reduces
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / optax.tree.size(params)
    moved, scratch = round(plan.traffic / held, 1), round(plan.temporaries / held, 1)
    return Counts(round(kept, 2), moved, scratch, plan.kernels, reduces, others)


def misses(case: Case, counts: Counts, cards: int) -> Iterator[str]:
    limits = Counts(case.most_state, case.most_bytes, case.most_scratch, case.most_kernels, 0, 0)
    if cards > 1:
        limits = limits._replace(
            moved=math.inf,
            kernels=math.inf,
            all_reduces=case.most_all_reduces,
            other_collectives=case.most_other_collectives,
        )
    for field, found, most in zip(Counts._fields, counts, limits, strict=True):
        if found > most:
            yield f"{field} is {found}, over the limit of {most}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan", description=__doc__)
    parser.add_argument("--cards", nargs="+", type=int, choices=[1, 8], default=[1, 8])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="STEP")
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out optax's steps, which have no limits"
    )
    parser.add_argument("--largest", action="store_true", help=f"instead: {largest.__doc__}")
    options, failures = parser.parse_args(), []
    print(f"A compiled plan, not a timing. JAX {jax.__version__}, optax {optax.__version__}; ours / optax's.")
    if options.largest:
        return largest.main()
    count_peer = functools.cache(count)
    for cards in options.cards:
        rows = []
        for name in options.only:
            case = CASES[name]
            ours = count(case.ours, cards, case.dtype, name.startswith(CURVED))
            peer = "-" * len(ours) if options.no_peers else count_peer(case.peer, cards)
            rows.append([name, *(f"{a} / {b}" for a, b in zip(ours, peer, strict=True))])
            failures += [f"{name}, on {cards} H100: {miss}" for miss in misses(case, ours, cards)]
        header = [
            "Step",
            "State bytes",
            "Bytes moved",
            "Scratch bytes",
            "Kernels",
            "All-reduces",
            "Other collectives",
        ]
        reporting.print_table(f"{cards} H100, for each parameter of 168M-wide", header, rows)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

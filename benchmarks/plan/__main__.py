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
from benchmarks.plan import compile_time, h100, large_muon, largest, many_leaves, whole_steps
from benchmarks.speed import matrices
from benchmarks.speed.optimizers import CURVED, MATCHES, OPTIONS, SMALL, six_bytes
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
    # On one card, and on eight.
    most_milliseconds: tuple[float, float] = (math.inf, math.inf)
    most_scratch_on_one: float = math.inf
    most_bytes_on_eight: float = math.inf


_CLIPPED = ox.adamw(**OPTIONS, max_grad_norm=5.0)
_PEER_CLIPPED = optax.chain(optax.clip_by_global_norm(5.0), optax.adamw(**OPTIONS))
_HALF_MUON = matrices.peer(dtype="bfloat16")  # Ours iterates in half precision on a GPU.


def _fine_tuning() -> optax.GradientTransformation:
    small = six_bytes(_CLIPPED)
    tx = ox.skip_spikes(ox.accumulate(ox.with_weight_average(small, 0.99), 4, weighted=True))

    def update(grads: Any, state: Any, params: Any) -> Any:
        unknown = state.spikes + 1.0  # So that the compiler cannot fold the weight away.
        return tx.update(grads, state, params, weight=unknown, value=unknown)

    return optax.GradientTransformation(tx.init, update)


def _matched(name: str, *limits: float) -> Case:
    return Case(MATCHES[name].ours, MATCHES[name].peer, *limits)


def _small(name: str, most_bytes: float, most_state: float, reduces: int = 0, **more: Any) -> dict[str, Case]:
    ours, match = SMALL[name]
    case = Case(ours, MATCHES[match].peer, most_bytes, math.inf, 0.5, most_state, reduces, "bfloat16")
    return {name: case._replace(**{"most_bytes_on_eight": most_bytes} | more)}


CASES = {
    "adamw": _matched("adamw", 28),
    "adan": _matched("adan", 44),
    "lamb": _matched("lamb", 40, 100),
    "ralars": _matched("ralars", 40),
    "adahessian": _matched("adahessian", 32),
    "sophia": _matched("sophia", 32),
    "muon": Case(
        matrices.MUON, _HALF_MUON, 70, most_scratch=7.5, most_all_reduces=5, most_other_collectives=4
    ),
    "muon, bfloat16 products": Case(
        ox.muon(**OPTIONS, ns_dtype="bfloat16"),
        _HALF_MUON,
        72,
        most_scratch=8.5,
        most_all_reduces=11,
        most_other_collectives=4,
    ),
    "soap": Case(
        matrices.SOAP,
        MATCHES["adamw"].peer,
        760,
        most_scratch=40.5,
        most_all_reduces=4,
        most_other_collectives=44,
        most_milliseconds=(70, 25),
        most_scratch_on_one=10.9,
    ),
    "adamw, clipped": Case(_CLIPPED, _PEER_CLIPPED, 32, 81),
    "adamw, clipped and guarded": _matched("guarded adamw", 32),
    "adamw, accumulated": Case(
        ox.accumulate(ox.adamw(**OPTIONS), 4), optax.MultiSteps(optax.adamw(**OPTIONS), 4), 36.5
    ),
    "adamw, clipped, accumulated and guarded": Case(
        ox.skip_nonfinite(ox.accumulate(_CLIPPED, 4)),
        optax.apply_if_finite(optax.MultiSteps(_PEER_CLIPPED, 4).gradient_transformation(), 10),
        48.5,
        most_scratch=0.5,
    ),
    "adamw, bfloat16 weights": _matched("adamw", 22)._replace(dtype="bfloat16"),
    "adamw, bfloat16 weights, clipped": Case(_CLIPPED, _PEER_CLIPPED, 24, dtype="bfloat16"),
    **_small("adamw, 7 bytes", 17, 3.15),
    **_small("adamw, 6 bytes", 15, 2.15),
    **_small("a user's adamw, 6 bytes", 15, 2.15),
    **_small("adamw, 7 bytes, clipped and guarded", 19, 3.15, 1),
    **_small("adan, 24 bits", 24, 5.3),
    **_small("lamb, 24 bits", 24.5, 3.15, 2, most_scratch=0.8, most_bytes_on_eight=26),
    **_small("ralars, 24 bits", 24.5, 3.15, 2, most_scratch=0.8, most_bytes_on_eight=26),
    **_small("adahessian, 24 bits", 19, 3.15, 1),
    **_small("optax.adamw, 7 bytes", 17, 3.15),
    "adamw, 6 bytes, fine-tuning": Case(
        _fine_tuning(), _PEER_CLIPPED, 43, math.inf, 0.5, 10.15, 2, "bfloat16", most_bytes_on_eight=43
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
    sent: float
    roofline: float  # In milliseconds.


def count(tx: Any, cards: int, dtype: str = "float32", curvature: bool = False) -> Counts:
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in TREES["168M-wide"].items()}
    params, state = h100.placed((params, jax.eval_shape(tx.init, params)), h100.mesh(cards))
    plan, held = h100.plan_step(tx, params, state, curvature), h100.held(params)
    reduces = plan.collectives["all-reduce"]
    others = plan.collectives.total() - reduces
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / optax.tree.size(params)
    moved, scratch, sent = (round(total / held, 1) for total in (plan.traffic, plan.temporaries, plan.sent))
    roofline = round(1e3 * plan.roofline, 2)
    return Counts(round(kept, 2), moved, scratch, plan.kernels, reduces, others, sent, roofline)


def misses(case: Case, counts: Counts, cards: int) -> Iterator[str]:
    scratch, roofline = min(case.most_scratch, case.most_scratch_on_one), case.most_milliseconds[cards > 1]
    kernels = 1.2 * case.most_kernels  # Each release of the compiler groups the work a little differently.
    limits = Counts(case.most_state, case.most_bytes, scratch, kernels, 0, 0, math.inf, roofline)
    if cards > 1:
        limits = limits._replace(
            moved=case.most_bytes_on_eight,
            scratch=case.most_scratch,
            kernels=math.inf,
            all_reduces=case.most_all_reduces,
            other_collectives=case.most_other_collectives,
        )
    for field, found, most in zip(Counts._fields, counts, limits, strict=True):
        if found > most:
            yield f"{field} is {found}, over the limit of {most}"


def _soap_on_stacks() -> Iterator[str]:
    shapes = [jax.ShapeDtypeStruct((4, rows, 1024), "float32") for rows in (1024, 3072)]
    tx = ox.soap(**OPTIONS, stacked=1)
    plan = h100.plan_step(tx, *h100.placed((shapes, jax.eval_shape(tx.init, shapes)), h100.mesh(1)))
    print(f"SOAP on stacks of {shapes[0].shape} and {shapes[1].shape}: {1e3 * plan.roofline:.2f} ms.")
    if plan.roofline > 5.6e-3:
        yield "SOAP's roofline on two stacks is over 5.6 ms"


def main() -> None:
    steps = [*CASES, "large", "stacks", "whole", "leaves", "compile"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan", description=__doc__)
    parser.add_argument("--cards", nargs="+", type=int, choices=[1, 8], default=[1, 8])
    parser.add_argument("--only", nargs="+", choices=steps, default=steps, metavar="STEP")
    parser.add_argument(
        "--quick", action="store_true", help="leave out optax's steps, and the slowest of ours"
    )
    parser.add_argument("--largest", action="store_true", help=f"instead: {largest.__doc__}")
    options, failures = parser.parse_args(), []
    print(f"A compiled plan, not a timing. JAX {jax.__version__}, optax {optax.__version__}; ours / optax's.")
    if options.largest:
        return largest.main()
    count_peer = functools.cache(count)
    for cards in options.cards:
        rows = []
        for name in filter(CASES.__contains__, options.only):
            case = CASES[name]
            if options.quick and cards == 1 and case.most_bytes_on_eight < math.inf:
                continue  # These take longest to compile, and their bytes have a limit on eight cards too.
            step = cards, case.dtype, name.startswith(CURVED)
            ours = count(case.ours, *step)
            peer = "-" * len(ours) if options.quick else count_peer(case.peer, *step)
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
            "Bytes sent",
            "Roofline, ms",
        ]
        if rows:
            reporting.print_table(f"{cards} H100, for each parameter of 168M-wide", header, rows)
    if "large" in options.only:
        failures += large_muon.main(with_peer=not options.quick)
    if "stacks" in options.only:
        failures += _soap_on_stacks()
    if "whole" in options.only:
        failures += whole_steps.main(options.quick)
    if "leaves" in options.only and not options.quick:
        many_leaves.main()
    if "compile" in options.only and not options.quick:
        compile_time.main()
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

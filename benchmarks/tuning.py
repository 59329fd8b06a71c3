"""The optimizers of the races on nanoGPT, and the one search that tunes them all."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_extras as ox
from benchmarks import study
from optax_extras._algorithms.muon.newton_schulz import POLAR_EXPRESS
from optax_extras._tree.layout import LeafLayout, leaves_of

# nanoGPT's own, for every optimizer.
B2, WEIGHT_DECAY, MAX_GRAD_NORM = 0.99, 0.1, 1.0
SHARED: dict[str, Any] = {
    "weight_decay": WEIGHT_DECAY,
    "mask": ox.weights_only,
    "max_grad_norm": MAX_GRAD_NORM,
}
WARMUP_SHARE = 0.05


class Setting(NamedTuple):
    """The peak learning rate of the hidden matrices, and that of the other leaves as a multiple of it."""

    rate: float
    others: float = 1.0
    one_minus_b1: float = 0.1
    # The share of the steps over which the learning rate falls to 0.
    decay_share: float = 0.5


FIRST = Setting(0.004)
_LARGEST = Setting(1.0, 100.0, 1.0, 1 - WARMUP_SHARE)
# What is searched, in this order, and how far apart its values are.
_SEARCHES = (("rate", 2), ("one_minus_b1", 2), ("others", 2), ("decay_share", 2), ("rate", math.sqrt(2)))


def schedules(setting: Setting, steps: int) -> tuple[optax.Schedule, optax.Schedule]:
    """Warmup-stable-decay for the hidden matrices and for the others. `setting` may be traced."""

    def rate(count: Any) -> Any:
        rising, falling = (count + 1) / steps / WARMUP_SHARE, (1 - count / steps) / setting.decay_share
        return setting.rate * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return rate, lambda count: setting.others * rate(count)


def _by_leaf(layout: ox.Layout, value: Callable[[LeafLayout], Any]) -> Callable[[Any], Any]:
    """Tells optax what the layout tells our optimizers."""
    leaves = leaves_of(layout)
    return functools.partial(
        jax.tree.map_with_path, lambda path, _: value(leaves[tuple(k.key for k in path)])
    )


def _optax_adamw(rate: Any, others: Any, b1: Any, layout: ox.Layout) -> optax.GradientTransformation:
    mask = _by_leaf(layout, lambda leaf: leaf.kind != "no matrix")
    adamw = functools.partial(optax.adamw, b1=b1, b2=B2, weight_decay=WEIGHT_DECAY, mask=mask)
    labels = _by_leaf(layout, lambda leaf: "matrix" if leaf.kind == "matrix" else "other")
    parts = optax.partition({"matrix": adamw(rate), "other": adamw(others)}, labels)
    return optax.chain(optax.clip_by_global_norm(MAX_GRAD_NORM), parts)


def _dimension_numbers(leaf: LeafLayout) -> optax.contrib.MuonDimensionNumbers | None:
    outputs = tuple(axis for axis in range(len(leaf.shape)) if axis not in leaf.inputs)
    # Queries, keys and values lie along the first of these. optax takes an unnamed axis for a batch.
    outputs = outputs[1:] if len(leaf.splits) > 1 else outputs
    return optax.contrib.MuonDimensionNumbers(leaf.inputs, outputs) if leaf.kind == "matrix" else None


def _optax_muon(
    rate: Any, others: Any, b1: Any, layout: ox.Layout, **options: Any
) -> optax.GradientTransformation:
    """With our matrices, our step size and our weight decay."""
    muon = optax.contrib.muon(
        rate,
        beta=b1,
        weight_decay=WEIGHT_DECAY,
        adam_learning_rate=others,
        adam_b1=jnp.minimum(b1, 0.9),
        adam_b2=B2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=_by_leaf(layout, _dimension_numbers),
        **options,
    )
    # Its AdamW part takes no mask, so tables and heads get their weight decay from a link of their own.
    mask = _by_leaf(layout, lambda leaf: leaf.kind in ("table", "head"))
    decay = optax.add_decayed_weights(lambda count: -WEIGHT_DECAY * others(count), mask)
    return optax.chain(optax.clip_by_global_norm(MAX_GRAD_NORM), muon, decay)


def ours(
    factory: Callable[..., Any], rate: Any, others: Any, b1: Any, layout: ox.Layout, **options: Any
) -> Any:
    rates = ox.by_path({"*/kernel": rate}, default=others)
    return factory(rates, b1, layout=layout, **SHARED, **options)


def muon(rate: Any, others: Any, b1: Any, layout: ox.Layout, **options: Any) -> Any:
    return ours(ox.muon, rate, others, b1, layout, adam_b1=jnp.minimum(b1, 0.9), adam_b2=B2, **options)


# What follows a comma is a variant, which is not tuned again.
OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "optax.adamw": _optax_adamw,
    "muon": muon,
    "muon, 3 iterations, NorMuon": functools.partial(
        muon, coefficients="polar_express", ns_steps=3, neuron_b2=0.95, adam_nesterov=True
    ),
    "optax.contrib.muon": _optax_muon,
    "optax.contrib.muon, 3 iterations": functools.partial(
        _optax_muon, ns_coeffs=POLAR_EXPRESS[:3], ns_steps=3
    ),
    "soap": functools.partial(ours, ox.soap, b2=B2),
    "adan": functools.partial(ours, ox.adan),
}


def trainer_for(optimizer: Callable[..., Any], problem: study.Problem) -> study.Trainer:
    layout = problem.layout()

    def build(setting: Setting) -> optax.GradientTransformation:
        return optimizer(*schedules(setting, problem.steps), 1 - setting.one_minus_b1, layout)

    return study.Trainer(problem, own_optimizer=(build, FIRST))


def _rounded(setting: Setting) -> Setting:  # As printed, and so that no point runs twice.
    return Setting(*(float(f"{min(value, most):.2g}") for value, most in zip(setting, _LARGEST, strict=True)))


def tune(trainer: study.Trainer) -> Setting:
    """Moves one value after another to its best."""

    @functools.cache
    def score(setting: Setting) -> float:
        loss = trainer.scorer()(setting)
        print(f"  {setting}: {loss:.4f}", flush=True)
        return loss

    def improved(setting: Setting, search: tuple[str, float]) -> Setting:
        field, spacing = search

        def moved(value: float) -> Setting:
            return _rounded(setting._replace(**{field: value}))

        return moved(study.best_on_grid(lambda value: score(moved(value)), getattr(setting, field), spacing))

    return functools.reduce(improved, _SEARCHES, FIRST)

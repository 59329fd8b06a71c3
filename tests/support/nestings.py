"""Each wrapper and combinator beside a float64 model of it. A line in `LAYERS` joins the property test.

A model's `step` takes the weights, the unscaled gradients and the curvature, as lists, and gives the
next weights. `hears_of_a_skip` is how a guard further out reaches a loss scale, and `readings` is what
the state must show at the end.
"""

import functools
import inspect

import jax
import numpy as np
import optax

import optax_extras as ox
from support import formulas
from support.catalogue import CATALOGUE

FIRST_SCALE, WINDOW, FACTOR, DECAY = 64.0, 4, 6.0, 0.5


class Optimizer:
    def __init__(self, name, parts, **options):
        self.formula, self.parts, self.options = CATALOGUE[name].formula, parts, options
        self.gradients, self.estimates = [], []

    def hears_of_a_skip(self):
        return False

    def step(self, weights, grads, diag):
        options = dict(self.options)
        rate, decay = options.pop("learning_rate"), options.pop("weight_decay")
        factor = formulas.clip_factor(grads, options.pop("max_grad_norm"))
        self.gradients.append([g * factor for g in grads])
        self.estimates += [] if diag is None else [[h * factor for h in diag]]
        curved = "estimates" in inspect.signature(self.formula).parameters
        if self.formula is formulas.adahessian and not self.estimates:
            return weights

        def part(i, at=...):
            estimates = {"estimates": np.array([past[i][at] for past in self.estimates])} if curved else {}
            w, history = weights[i][at], np.array([past[i][at] for past in self.gradients])
            own_rate = self.parts.get("adam_learning_rate", rate) if w.ndim < 2 else rate
            return self.formula(w, history, own_rate, decay, **options, **estimates)

        new = list(map(part, range(len(weights))))
        if self.parts:  # They are of the kernel, which follows the bias.
            columns = (np.s_[:, j : j + 1] if "splits" in self.parts else np.s_[:, j] for j in range(3))
            new[1] = np.column_stack([part(1, column) for column in columns])
        return new


class Transparent:
    # True for a wrapper whose steps are not those of its optimizer, even on good gradients.
    changes_steps = False
    # The layers that its `init` refuses to hold.
    refuses = ()

    def __init__(self, inner):
        self.inner = inner

    def readings(self, state, params):
        """Pairs of what the library says, and of what it should."""
        return []

    def hears_of_a_skip(self):
        return self.inner.hears_of_a_skip()

    def step(self, weights, grads, diag):
        return self.inner.step(weights, grads, diag)


def _finite(arrays):
    return all((np.abs(array) < 1e18).all() for array in arrays or ())


class IfFinite(Transparent):
    def step(self, weights, grads, diag):
        return self.inner.step(weights, grads, diag) if _finite(grads) else weights


class Guard(Transparent):
    def step(self, weights, grads, diag):
        if _finite(grads) and _finite(diag):
            return self.inner.step(weights, grads, diag)
        self.hears_of_a_skip()
        return weights


class Scale(Guard):
    scale = FIRST_SCALE

    def hears_of_a_skip(self):
        self.scale /= 2
        return True

    def readings(self, state, params):
        return [(ox.get_loss_scale(state), self.scale)]


class Spikes(Guard):
    norms, spikes, in_a_row = (), 0, 0

    def step(self, weights, grads, diag):
        if _finite(grads) and _finite(diag):
            is_lasting, self.in_a_row = self.in_a_row >= 6, self.in_a_row + 1
            norm, recent = np.linalg.norm(list(map(np.linalg.norm, grads))), self.norms
            limit = np.mean(recent) + FACTOR * np.std(recent) if 2 * len(recent) >= WINDOW else np.inf
            self.norms = (norm if is_lasting else min(norm, limit), *recent)[:WINDOW]
            if norm > limit:
                if is_lasting:
                    self.norms = tuple(old if place % 2 else norm for place, old in enumerate(self.norms))
                self.spikes += 1
                return weights
            self.in_a_row = 0
        return super().step(weights, grads, diag)


class Average(Transparent):
    past = ()

    def step(self, weights, grads, diag):
        optimizer = self
        while isinstance(optimizer := optimizer.inner, Transparent):
            pass
        steps, weights = len(optimizer.gradients), self.inner.step(weights, grads, diag)
        self.past += (weights,) * (len(optimizer.gradients) > steps)
        return weights

    def readings(self, state, params):
        found, shares = ox.get_weight_average(state, params), DECAY ** np.arange(len(self.past))[::-1]
        pairs = zip(("bias", "kernel"), zip(*self.past, strict=True), strict=False)
        return [(found[key], np.average(weights, 0, shares)) for key, weights in pairs]


class Master(Transparent):
    weights = None

    def step(self, weights, grads, diag):
        self.weights = self.inner.step(self.weights or weights, grads, diag)
        return self.weights


class Rounding(Transparent):
    """The weights are rounded at every step, so master weights further in have nothing to keep."""

    def step(self, weights, grads, diag):
        model = self
        while isinstance(model := model.inner, Transparent):
            model.weights = None
        return self.inner.step(weights, grads, diag)


class Window(Transparent):
    def __init__(self, inner, steps, averages_curvature=True):
        super().__init__(inner)
        self.steps, self.averages_curvature, self.calls = steps, averages_curvature, []

    def hears_of_a_skip(self):
        if backs_off := self.inner.hears_of_a_skip():
            self.calls = []
        return backs_off

    def step(self, weights, grads, diag):
        def mean(trees):
            return [np.mean(leaf, 0) for leaf in zip(*trees, strict=True)] if trees else None

        self.calls.append((grads, diag))
        if len(self.calls) < self.steps:
            return weights
        calls, self.calls = self.calls, []
        if self.averages_curvature:
            diag = mean([diag for _, diag in calls if diag is not None])
        return self.inner.step(weights, mean([grads for grads, _ in calls]), diag)


def _part_of(partition):
    labels = ox.by_path({"frozen": "rest"}, default="ours")
    labels = labels if partition is ox.partition else labels.resolve
    return lambda tx: partition({"ours": tx, "rest": optax.set_to_zero()}, labels)


def _multi_steps(tx):
    stepped = optax.MultiSteps(tx, 2)
    return optax.GradientTransformationExtraArgs(stepped.init, stepped.update)


LAYERS = {
    "skip_nonfinite": (ox.skip_nonfinite, Guard),
    "with_dynamic_loss_scale": (lambda tx: ox.with_dynamic_loss_scale(tx, FIRST_SCALE), Scale),
    "with_master_weights": (ox.with_master_weights, Master),
    "with_bfloat16_state": (ox.with_bfloat16_state, Transparent),
    "with_8bit_state": (ox.with_8bit_state, Transparent),
    "with_master_weights-24": (functools.partial(ox.with_master_weights, bits=24), Master),
    "with_stochastic_rounding": (ox.with_stochastic_rounding, Rounding),
    "accumulate": (lambda tx: ox.accumulate(tx, 2), functools.partial(Window, steps=2)),
    "accumulate-scheduled": (lambda tx: ox.accumulate(tx, lambda _: 2), functools.partial(Window, steps=2)),
    "skip_spikes": (functools.partial(ox.skip_spikes, window=WINDOW, factor=FACTOR), Spikes),
    "with_weight_average": (lambda tx: ox.with_weight_average(tx, DECAY), Average),
    "freeze": (lambda tx: ox.freeze(tx, ox.by_path({"frozen": True})), Transparent),
    "chain": (lambda tx: ox.chain(optax.identity(), tx), Transparent),
    "partition": (_part_of(ox.partition), Transparent),
    "optax.chain": (lambda tx: optax.chain(optax.identity(), tx), Transparent),
    "optax.partition": (_part_of(optax.partition), Transparent),
    "optax.apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 99), IfFinite),
    "optax.MultiSteps": (_multi_steps, functools.partial(Window, steps=2, averages_curvature=False)),
    "jit": (lambda tx: optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update)), Transparent),
}


# For tests that expect the optimizer's own steps. Their runs are shorter than half the default spike window.
WRAPPERS = {
    name: wrap for name, (wrap, model) in LAYERS.items() if not getattr(model, "changes_steps", False)
}
WRAPPERS["skip_spikes"] = ox.skip_spikes

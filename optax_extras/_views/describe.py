"""What an optimizer will do with each leaf."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from optax_extras._base.checks import errors_from
from optax_extras._base.types import NEEDS_VALUES, Path, PyTree
from optax_extras._config.schedules import NamedSchedule
from optax_extras._engine import Context, Leaves, Node
from optax_extras._engine.context import HELD, Held
from optax_extras._engine.factories import PublicCall, ScheduledCall
from optax_extras._interop.opaque import OPAQUE, node_of
from optax_extras._numerics.dtypes import is_half
from optax_extras._sharding.placement import readable
from optax_extras._stages.descent import ScheduleState
from optax_extras._state import Place, find, walk
from optax_extras._tree import paths
from optax_extras._tree.layerwise import Scaled
from optax_extras._views.description import Amount, Description, Row
from optax_extras._wrappers.composition import Chain, Partition
from optax_extras._wrappers.freeze import Freeze
from optax_extras._wrappers.wrapper import Wrapper

_RATES, _INJECTED = ("learning_rate", "weight_decay"), "injected"


def _known(rate: Any) -> Any:
    """`rate`, unless it depends on what `optax.inject_hyperparams` keeps in the state, which may change."""
    base, factor = (rate.rate, rate.factor) if isinstance(rate, Scaled) else (rate, 1.0)
    known: Any = _INJECTED
    with contextlib.suppress(*NEEDS_VALUES), jax.ensure_compile_time_eval():
        if isinstance(rate, Scaled):
            known = Scaled(known, np.asarray(factor), rate.per_layer)
        float(base(np.int32(0)) if callable(base) else base)
        return rate
    return known


def _nest(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The names of the wrappers among these."""
    return tuple(n.name for n in nodes if isinstance(n, PublicCall) and isinstance(n.node, Wrapper | Freeze))


def _extends(nest: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return nest != other and nest[: len(other)] == other


def _facts(node: Node, leaves: Leaves) -> Iterator[tuple[str, paths.Entry, Any]]:
    if isinstance(node, PublicCall) and not isinstance(node.node, Wrapper | Freeze | Chain | Partition):
        return (("algorithm", entry, node.name) for entry in leaves.entries)
    return node.facts(leaves)


class _Survey:
    """Visits every stage, and notes what it does to each leaf that it sees."""

    def __init__(self, tx: Node, params: PyTree) -> None:
        self.facts: dict[Path, dict[str, list[Any]]] = collections.defaultdict(
            lambda: collections.defaultdict(list)
        )
        self.schedules: list[Any] = []
        self.scheduled: list[tuple[str, Any]] = []
        # For each way in through wrappers, the leaves that take it.
        self.nests: dict[tuple[str, ...], set[Path]] = {}
        tx.visit(self._look, params, Context({}))

    def _look(self, node: Node, params: PyTree, around: tuple[Node, ...]) -> None:
        leaves, hiding = Leaves(params), [id(each) for each in around if each.is_opaque]
        if isinstance(node, ScheduledCall):
            self.scheduled += [(f"{key} of {node.name}", _known(s)) for key, (s, _) in node.schedules.items()]
        if not node.children(params, Context({})):
            self.nests.setdefault(_nest(around), set()).update(leaves.paths)
        for column, entry, fact in _facts(node, leaves):
            facts = self.facts[entry.path]
            facts[column].append(_known(fact) if hiding and column in _RATES else fact)
            if column == "instead":  # The algorithm that was just named gives this leaf to another.
                facts["algorithm"][-1] = fact
            if column == "algorithm" and (fact == OPAQUE or facts["frozen"]):
                facts["frozen"].append("?")  # It may stop the leaf, or move it after `freeze`.
            if hiding and column == "frozen":
                facts["frozen"].append("?")
            # A stage that hides a whole optimizer goes by that one's name.
            if column == "learning_rate" and not facts["algorithm"][-1].startswith("scale_by"):
                facts["revealed"] += hiding

    def _amount(self, rates: list[Any], otherwise: str) -> Amount:
        amounts = list(map(self._one_amount, rates)) or [Amount(otherwise, (otherwise,))]
        if len(amounts) == 1:
            return amounts[0]
        ends = tuple(" and ".join(amount.by_layer[end] for amount in amounts) for end in (0, -1))
        return Amount(repr(ends), ends)

    def _one_amount(self, rate: Any) -> Amount:
        base, factors = (rate.rate, np.ravel(rate.factor)) if isinstance(rate, Scaled) else (rate, [1.0])
        if np.ptp(factors) > abs(factors[0] - factors[-1]):  # They differ by layer and by part.
            factors = np.sort(factors)
        if callable(base):
            if base not in self.schedules:
                self.schedules.append(base)
            base = f"s{self.schedules.index(base) + 1}"
        if isinstance(base, str):
            name, texts = base, [base if factor == 1 else f"{factor:.3g}*{base}" for factor in factors]
        else:
            name, texts = repr(float(base)), [f"{float(base) * factor:.3g}" for factor in factors]
        return Amount(f"{name} by {rate.per_layer}" if isinstance(rate, Scaled) else name, tuple(texts))

    def row(self, entry: paths.Entry, state_bytes: int) -> Row:
        facts = self.facts[entry.path]
        names = list(facts["algorithm"])
        unknown = "?" if OPAQUE in names else None
        for _ in set(facts["revealed"]):
            names.remove(OPAQUE)
        return Row(
            entry.name,
            np.shape(entry.value),
            " + ".join(names) or "-",
            self._amount(facts["learning_rate"], unknown or "-"),
            self._amount(facts["weight_decay"], unknown or "-"),
            "yes" if facts["trust_ratio"] else unknown or ("no" if names else "-"),
            facts["frozen"][-1] if facts["frozen"] else "no",
            " and ".join(map(str, facts["matrices"])),
            state_bytes,
        )

    def notes(self) -> Iterator[str]:
        # A link of a chain that has fewer wrappers than its neighbour is no other part of the tree.
        whole_ways = [
            nest
            for nest, leaves in self.nests.items()
            if not leaves
            or leaves.difference(*(those for other, those in self.nests.items() if _extends(other, nest)))
        ]
        whose = " of one part" if len(whole_ways) > 1 else ""
        yield from (f"Wrappers{whose}, from the outside in: {', '.join(n)}." for n in whole_ways if n)
        for name, schedule in self.scheduled:
            yield f"{name} follows {self._one_amount(schedule).by_layer[0]}."
        decaying = [facts["cautious"] for facts in self.facts.values() if facts["weight_decay"]]
        if any(decaying):
            yield f"Weight decay is cautious{'' if all(decaying) else ' in a part of the model'}."
        for number, schedule in enumerate(self.schedules, 1):
            if isinstance(schedule, NamedSchedule):
                arguments = ", ".join(
                    f"{key}={value:{'g' if isinstance(value, float) else ''}}"
                    for key, value in schedule.arguments.items()
                )
                yield f"s{number} is {schedule.name}({arguments})."
            else:
                yield f"s{number} is a schedule that starts at {float(schedule(np.int32(0))):.3g}."
        if any(OPAQUE in facts["algorithm"] for facts in self.facts.values()):
            yield (
                "This holds a transformation that is not ours, such as optax.chain. Our stages inside it are"
                " shown, but its own may change any column."
            )


def _lost_steps(survey: _Survey, params: PyTree, state: PyTree) -> Iterator[str]:
    """What an opaque stage hides shows only in the state, which does not say for which leaves."""
    seen = any(facts["learning_rate"] and not facts["revealed"] for facts in survey.facts.values())
    hides_ours = not seen and find(state, lambda traits: traits.weights) + find(state, ScheduleState)

    def is_at_risk(entry: paths.Entry) -> bool:
        facts = survey.facts[entry.path]
        is_rounded = hides_ours or facts["learning_rate"] or facts["weight_format"]
        return is_half(entry.value) and OPAQUE in facts["algorithm"] and not is_rounded

    if found := list(filter(is_at_risk, paths.leaves(params))):
        yield (
            f"Small steps are lost in the half-precision weights of {paths.list_names(found)}: bfloat16 drops"
            " a step below about 1/300 of its weight, and float16 one below 1/3,000. Only our optimizers"
            " round them, so wrap the optimizer in with_stochastic_rounding or with_master_weights."
        )


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _bytes_by_leaf(state: PyTree, params: PyTree) -> collections.Counter[Path]:
    """The arrays that belong to one leaf are in a tree like the parameters, or in a dict under its name."""
    leaves, counted = Leaves(params), collections.Counter[Path]()
    ranks = {entry.path: np.ndim(entry.value) for entry in leaves.found}
    named = dict(zip(leaves.names, (entry.path for entry in leaves.entries), strict=True))

    def sizes(place: Place) -> dict[Path, int]:
        if place.holder and isinstance(place.holder.node, optax.PartitionState):
            return {}  # Its labels may be the names of leaves.
        found = paths.leaves(place.node) if type(place.node) is type(params) else []
        if found and all(ranks.get(entry.path) == np.ndim(entry.value) for entry in found):
            return {entry.path: _bytes(entry.value) for entry in found}
        is_by_name = type(place.node) is dict and place.node.keys() <= named.keys()
        return {named[name]: _bytes(arrays) for name, arrays in place.node.items()} if is_by_name else {}

    for place in walk(state, until=sizes):
        counted.update(sizes(place))
    return counted


@errors_from("describe")
def describe(tx: optax.GradientTransformation, params: PyTree) -> Description:
    """A table of what `tx` will do with each leaf, and of the optimizer state that this takes.

    It allocates no state, so it works for a model that does not fit. Four or more layers that are treated
    alike share a row, as in `h/{0..11}/kernel`, and its bytes are those of them all. For Muon, the column
    `matrices` says how many a leaf holds, with their inputs and outputs. If `init` would refuse some
    leaves as doubtful, a note under the table names them.

    Args:
        tx: Any gradient transformation. One that is not ours is shown as opaque, unless one of our optimizers
            is inside it, as in `optax.chain`.
        params: The parameters, or only their shapes, as `jax.eval_shape` gives them. With `nnx.Optimizer`,
            pass `nnx.state(model, nnx.Param)`, since a whole model has other variables too.

    Examples:
        >>> tx = ox.adamw(1e-3, weight_decay=0.1, mask=ox.weights_only)
        >>> ox.describe(tx, {"bias": jnp.ones(8), "kernel": jnp.ones((32, 8))})
        leaf    shape    algorithm  learning rate  weight decay  trust ratio  frozen   state
        ------  -------  ---------  -------------  ------------  -----------  ------  ------
        bias    (8,)     adamw      0.001          0             no           no        64 B
        kernel  (32, 8)  adamw      0.001          0.1           no           no      2.0 kB
        <BLANKLINE>
        Total: 264 parameters in 2 leaves, of which 0 are frozen.
        State: 2,124 bytes (2.1 kB), or 8.05 for each parameter.
    """
    node = node_of(tx)
    params = jax.tree.map(lambda leaf: readable(leaf) if paths.is_box(leaf) else leaf, params)
    Leaves(jax.tree.map(lambda leaf: 0.0 if isinstance(leaf, jax.Ref) else leaf, params))  # Names a bad leaf.
    shapes = jax.eval_shape(lambda params: jax.tree.map(readable, params), params)
    doubts: list[str] = []
    with HELD(Held(note=lambda doubt: doubts.append(f"`init` refuses this, since {doubt}"))):
        # A new function is traced anew, and so gives its doubts again.
        state, survey = jax.eval_shape(lambda params: tx.init(params), shapes), _Survey(node, shapes)
    sizes = _bytes_by_leaf(state, shapes)
    rows = [survey.row(entry, sizes[entry.path]) for entry in paths.leaves(shapes)]
    notes = [*survey.notes(), *_lost_steps(survey, shapes, state)]
    return Description(
        rows, [*notes, *(line for text in dict.fromkeys(doubts) for line in text.split("\n"))], _bytes(state)
    )

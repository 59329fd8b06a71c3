"""The public form of a rule, and its states."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax

from optax_extras._base.types import Frozen, PyTree
from optax_extras._state import Moment, Role, state_type


class Rule(Frozen):
    """The maths of your own algorithm. `register` makes an optimizer of a subclass.

    A subclass is an immutable dataclass, and its annotated fields are its hyperparameters. A `float` may be
    given as a schedule, or be traced. An `int`, a `bool`, a `str` or a `tuple` is a constant.

    A subclass may define `init_statistics(self, shape)`, which gives a dict with the first values of further
    arrays for one layer. They may have any shape, and are never quantized. They are float32, or float64
    beside float64 weights, unless they start as complex numbers or integers.

    Attributes:
        moments: The names of the arrays that it keeps. Each has its parameter's shape, and starts at 0.
        elementwise: Set this if each element's step depends on nothing but that element. A step inside
            `shard_map` then needs neither `shard_axes` nor communication.
        takes_weights: If true, `step` also gets the layer's weights as the keyword `w`.
        takes_matrices: If true, `step` sees one matrix, outputs × inputs. Leaves are read as `muon`
            reads them, and those that hold no matrix take AdamW's step.
    """

    # The other attributes have no default here, which a hyperparameter of that name would inherit.
    moments: ClassVar[Sequence[str]] = ()
    elementwise: ClassVar[bool] = False

    def step(self, t: jax.Array, g: jax.Array, /, *moments: Any) -> tuple[jax.Array, ...]:
        """The direction `u` of `w ← w - η(u + λw)`, and then the next value of each moment and statistic.

        Args:
            t: The number of this step, from 1, as a float.
            g: The gradient of one whole layer, in at least float32.
            *moments: Its moments, in the order of their names and in the dtype of `g`; then its statistics.
        """
        raise NotImplementedError


@state_type(Role.MOMENTS, "rule", moments={"moments": Moment(by_name=True)}, optional=("moments",))
class RuleState(NamedTuple):
    """The step count, and a tree like the parameters under the name of each moment."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]


@state_type(
    Role.MOMENTS,
    "rule",
    moments={"moments": Moment(by_name=True)},
    optional=("moments",),
    by_leaf_name=("statistics",),
)
class RuleStatisticsState(NamedTuple):
    """The state of a rule with `init_statistics`, which also holds its statistics by path and name."""

    count: jax.Array  # type: ignore[assignment]
    moments: dict[str, PyTree]
    statistics: Any

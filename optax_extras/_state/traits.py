"""What a state says about itself. This is all that `migrate`, `diagnostics` and the formats know of it."""

import copyreg
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from optax_extras._base.pickling import PublicName
from optax_extras._numerics.dtypes import at_least_float32, real_dtype

T = TypeVar("T", bound=type)


class Role(enum.Enum):
    """What a state is for, which decides how `migrate` fills it."""

    # Carried over from a state of the same name, and else as `init` gives it. Most new wrappers are this.
    RECORD = enum.auto()
    # The same, but an array of another shape is an error, and does not start anew.
    STATISTICS = enum.auto()
    # An algorithm's moments, which never go without the count that corrects their bias.
    MOMENTS = enum.auto()
    # A `count` that schedules read, and one that only seeds a rounding. Both follow the steps taken.
    SCHEDULE = enum.auto()
    SEED = enum.auto()
    # Each of these has a function of its own in `_switching/`, which knows the names of its fields.
    INJECTION = enum.auto()
    CYCLE = enum.auto()
    SKIPPING = enum.auto()
    LOSS_SCALE = enum.auto()
    SPIKES = enum.auto()
    WEIGHTS = enum.auto()
    AVERAGE = enum.auto()


class Moment(NamedTuple):
    """A tree like the parameters that a format may round."""

    # It is real and never negative.
    squares: bool = False
    # It is real, even for a complex leaf.
    real: bool = False
    # The field is a dict of a user's moments, and nobody has said whether they can be negative.
    by_name: bool = False
    # It is the running average of the gradient, which `migrate` may hand to another algorithm.
    momentum: bool = False
    # The other moments that are computed from its old value.
    read_by: tuple[str, ...] = ()
    # What it is stored in, if the user has asked for another dtype.
    dtype: np.dtype | None = None

    def working_dtype(self, leaf: np.dtype) -> np.dtype:
        return real_dtype(leaf) if self.squares or self.real else at_least_float32(leaf)

    def stored_dtype(self, leaf: np.dtype) -> np.dtype:
        return self.working_dtype(leaf) if self.dtype is None else self.dtype


class WeightFormat(NamedTuple):
    """Takes a half-precision weight to a value of its choosing, by an update that must stay in float32."""

    # If it keeps an array for each weight: the precise value from the two, and that array for such a value.
    read: Any = None
    write: Any = None
    # `read` for users, whose cast of the value must give the weight again.
    export: Any = None
    # Whether it keeps less than float32 does.
    rounds: bool = True


class Packing(NamedTuple):
    """How a format holds a moment as codes and scales. Scales of the leaf's shape are its plain values."""

    # The dtypes of its codes, by which it is known in a checkpoint.
    dtypes: tuple[Any, ...]
    # From a value and what its state declares of it to the codes and the scales, and from those two back.
    pack: Callable[[jax.Array, Moment | None], tuple[jax.Array, jax.Array]]
    unpack: Callable[[jax.Array, jax.Array], jax.Array]
    # The shape of the scales for a leaf of this shape, or `None` if it has none.
    scales_shape: Callable[[tuple[int, ...]], tuple[int, ...] | None]


class Traits(NamedTuple):
    """A field that is not named here is a plain array, such as a count, and keeps its precision."""

    role: Role | None = None
    # For messages. `migrate` takes two states of one name to mean the same.
    name: str = ""
    moments: Mapping[str, Moment] = {}
    # The other trees like the parameters, which are never rounded.
    like_params: tuple[str, ...] = ()
    # Dicts of arrays of any shape, whose keys are the names of the leaves.
    by_leaf_name: tuple[str, ...] = ()
    # A wrapper's field for the state of the transformation inside it.
    inner: str = "inner_state"
    # Fields that can be empty. NNX leaves those out of a checkpoint, where only its fields tell a state.
    optional: tuple[str, ...] = ()
    # If its stage reads `hessian_diag`: what makes that from `value_fn`. Its `count` is then of estimates.
    curvature: Callable[..., Any] | None = None
    # If it can hold a call back: from the state before and after a call, whether that call took a step.
    stepped: Callable[[Any, Any], Any] | None = None
    # What `diagnostics` shows, from the state and from what it shows of the inner state.
    report: Callable[[Any, Mapping[str, jax.Array]], dict[str, Any]] | None = None
    weights: WeightFormat | None = None
    packing: Packing | None = None
    # The rest is for `optax_states.py`.
    ours: bool = False
    # If false, a format decides by shapes and paths which fields hold moments.
    lists_all_moments: bool = False
    # It runs its inner transformation on some calls only, by a counter that a skip does not advance.
    intermittent: bool = False
    # Its own names for the fields that our state of this role has.
    aliases: Mapping[str, str] = {}

    @property
    def trees(self) -> tuple[str, ...]:
        return (*self.moments, *self.like_params)

    def field(self, ours: str) -> str:
        return self.aliases.get(ours, ours)


TRAITS: dict[Any, Traits] = {}
_UNDECLARED = Traits()


def traits_of(node: Any) -> Traits:
    return TRAITS.get(type(node), _UNDECLARED)


def state_type(role: Role | None, name: str, **facts: Any) -> Callable[[T], T]:
    """Declares a named tuple as one of our states. `facts` are the other fields of `Traits`."""
    traits = Traits(role, name, ours=True, lists_all_moments=True, **facts)

    def declare(kind: Any) -> Any:
        if role is None and traits.packing is None:  # `migrate` would pass over its moments.
            raise TypeError(f"{kind.__name__} needs a role, or a `packing` if it holds codes and scales.")
        if unknown := {*traits.trees, *traits.by_leaf_name, *traits.optional}.difference(kind._fields):
            raise TypeError(f"{kind.__name__} has no fields {sorted(unknown)}.")
        TRAITS[kind] = traits
        copyreg.pickle(kind, lambda state: (PublicName(kind.__name__), tuple(state)))
        return kind

    return declare

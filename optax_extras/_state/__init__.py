"""What each state declares about itself, the walker that reads it, and the table of optax's states."""

from optax_extras._state import optax_states
from optax_extras._state.spec import SPECS, Moment, Role, StateSpec, WeightFormat, spec_of, state_type
from optax_extras._state.walk import Place, find, outermost, rewrite, unboxed, walk

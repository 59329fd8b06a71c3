"""What each state declares about itself, the walker that reads it, and the table of optax's states."""

from optax_extras._state import optax_states
from optax_extras._state.traits import TRAITS, Moment, Role, Traits, WeightFormat, state_type, traits_of
from optax_extras._state.walk import Place, find, outermost, rewrite, unboxed, walk

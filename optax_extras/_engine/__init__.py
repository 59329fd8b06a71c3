"""Nodes, the step, slots, and two loops: one for elementwise rules, and one for whole layers."""

from optax_extras._engine.context import Context, both
from optax_extras._engine.factories import public
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node, Transformation
from optax_extras._engine.slots import successor
from optax_extras._engine.stage import Stage, pipeline
from optax_extras._engine.step import Step

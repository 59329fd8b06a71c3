"""Nodes, the step, slots, and two loops: one for elementwise rules, and one for whole layers."""

from optax_extras._engine.batches import Arrays
from optax_extras._engine.context import Context, both
from optax_extras._engine.elementwise import Elementwise, MomentRule
from optax_extras._engine.leaves import Leaves
from optax_extras._engine.node import Node, Transformation, public
from optax_extras._engine.slots import Slot, is_slot, slot_of, successor
from optax_extras._engine.stage import Stage, pipeline
from optax_extras._engine.step import Step
from optax_extras._engine.whole_layers import LayerPlan, LayerRule, step_layers

"""Guesses at axes that index layers or experts, where `stacked` names none."""

import re

from optax_extras._matrices.neighbours import Leaf, Model

_IN_AN_MLP = r"expert|moe|mlp|ffn|feed_?forward"
_OF_AN_MLP = r"^(wi|w_?(in|up|gate|down)|w[123]|(gate|up|down|gate_up)(_proj)?)(_\d)?$"
_LONGEST_WINDOW = 7


def is_convolution(leaf: Leaf, model: Model) -> bool:
    shape = leaf.shape
    if leaf.name == "weight":
        has_window = shape[-1] <= _LONGEST_WINDOW
    else:
        has_window = 1 in shape[:2] or (len(shape) > 3 and shape[0] == shape[1] and leaf.name == "kernel")
    is_named = leaf.says("conv", slice(-2, None)) or leaf.holder.startswith("Conv")
    return is_named or has_window or len(model.bias_of(leaf)) == 1


def _has_an_axis_too_many(leaf: Leaf, model: Model) -> bool:
    shape = leaf.shape
    if leaf.is_vector:
        # Attention has a bias or a scale for each head, and a DenseGeneral has one for each output axis.
        kernel = model.shape_beside(leaf, "kernel")
        is_of_outputs = kernel[-2:] == shape and len(set(kernel[:2])) > 1
        return len(shape) == 2 and min(shape) > 1 and not (leaf.is_in_attention or is_of_outputs)
    if len(shape) < 3 or not leaf.matrices or is_convolution(leaf, model):
        return False
    if leaf.leads_into_heads:
        is_fused = leaf.says("qk|kv|key_value|c_attn|in_proj", slice(-2, None))
        return shape[0] < shape[1] or (len(shape) > 3 and not is_fused)
    if leaf.is_in_attention or model.bias_of(leaf) == shape[1:]:
        return False
    # An expert's two matrices are each other's transposes in shape. So are some windows, of an odd length.
    *leading, inputs, outputs = leaf.entry.value.shape
    is_mirrored = inputs != outputs and (*leading, outputs, inputs) in model.shapes
    may_be_window = leaf.name == "kernel" and shape[0] % 2 == 1
    routers = (model.shape_beside(leaf, name) for name in ("router", "gate"))
    is_routed = any(len(router) == 2 and shape[0] in router for router in routers)
    is_named = leaf.says(_IN_AN_MLP) or leaf.says(_OF_AN_MLP, slice(-2, None))
    return is_named or is_routed or (is_mirrored and not may_be_window)


def _stack_around(leaf: Leaf, axis: int, model: Model) -> list[Leaf]:
    """The leaves of the largest module around `leaf` that all have its length on this axis."""

    def fits(other: Leaf) -> bool:
        shape = other.shape
        is_matrix = other.name in ("kernel", "weight", "router", "gate") and not other.is_vector
        rank = sum(length > 1 for length in shape)
        return rank >= 2 + is_matrix and shape[axis] == leaf.shape[axis]

    # Experts may share their layer with leaves that are not stacked.
    stack = [
        other
        for other in model.below[leaf.layer]
        if other.layer == leaf.layer
        and fits(other)
        and (len(other.shape) > 2 or other.is_vector or re.match(r"b(\d|_|$)", other.name))
    ]
    for module in model.ancestors(leaf):
        # A tuple of input axes counts the axes that are not stacked, so that leaf must stay as it is.
        members = [other for other in model.below[module] if isinstance(other.input_axes, str)]
        if not all(map(fits, members)):
            break
        stack = members
    stack = [other for other in stack if isinstance(other.input_axes, str)]
    return stack if leaf in stack and any(len(other.shape) > 2 and other.matrices for other in stack) else []


def guess_stacks(model: Model) -> None:
    """Flax scans layers on the first axis, and MaxText on the second. Experts may lie within either."""
    for leaf in model.leaves:
        while _has_an_axis_too_many(leaf, model):
            stacks = {axis: _stack_around(leaf, axis, model) for axis in (0, 1)}
            axis = max(stacks, key=lambda axis: (len(stacks[axis]), -leaf.shape[axis]))
            if not stacks[axis]:
                break
            for member in stacks[axis]:
                member.stacked = tuple(sorted((*member.stacked, member.axes[axis])))

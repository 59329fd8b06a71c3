"""Guesses at axes that index layers or experts, where `stacked` names none."""

from optax_extras._matrices.neighbours import Leaf, Model

_IN_AN_MLP = r"expert|moe|mlp|ffn|feed_?forward"
_OF_AN_MLP = r"^(wi|w_?(in|up|gate|down)|w[123]|(gate|up|down|gate_up)_proj)(_\d)?$"
_LONGEST_WINDOW = 7


def is_convolution(leaf: Leaf, model: Model) -> bool:
    shape = leaf.shape
    if leaf.name == "weight":
        has_window = shape[-1] <= _LONGEST_WINDOW
    elif leaf.name == "kernel":
        has_window = 1 in shape[:2] or (len(shape) > 3 and shape[0] == shape[1])
    else:
        has_window = 1 in shape[:2] and not leaf.says("einsum")
    is_named = leaf.says("conv", slice(-2, None)) or leaf.holder.startswith("Conv")
    return is_named or has_window or len(model.bias_of(leaf)) == 1


def _is_stacked_projection(leaf: Leaf, model: Model) -> bool:
    """One that leads into heads has its inputs first. They are usually its longest side but the last."""
    shape = leaf.shape
    if len(shape) == 3 and model.shape_at((*leaf.layer[:-1], "out", "kernel"))[:2] == shape[1:]:
        return False  # Flax's own attention, which may have few inputs.
    is_fused = leaf.says("qk|kv|key_value|c_attn|in_proj", slice(-2, None))
    return shape[0] < max(shape[1:-1]) or (len(shape) > 3 and not is_fused)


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
        return _is_stacked_projection(leaf, model)
    if leaf.is_in_attention or model.bias_of(leaf) == shape[1:]:
        return False
    if leaf.says(_IN_AN_MLP) or leaf.says(_OF_AN_MLP, slice(-2, None)):
        return True
    if leaf.name == "kernel":  # By its shape alone, it could as well be a convolution without a bias.
        is_unnumbered = leaf.says("^(layers|blocks)$") and not leaf.says(r"^\d+$")
        is_scanned = not leaf.stacked and (is_unnumbered or leaf.says("^(scan|vmap)"))
        return is_scanned or leaf.says(r"^(dense|linear|fc)_?\d*$", slice(-2, -1))
    # An expert's two matrices are each other's transposes in shape.
    *leading, inputs, outputs = leaf.entry.value.shape
    is_mirrored = inputs != outputs and (*leading, outputs, inputs) in model.shapes
    routers = (model.shape_beside(leaf, name) for name in ("router", "gate"))
    return is_mirrored or any(len(router) == 2 and shape[0] in router for router in routers)


def _stack_around(leaf: Leaf, axis: int, model: Model) -> list[Leaf]:
    """The leaves of the largest module around `leaf` that all have its length on this axis."""

    def fits(other: Leaf) -> bool:
        shape = other.shape
        if len(shape) < 2 or shape[axis] != leaf.shape[axis]:
            return False
        # A matrix passes for a stack of vectors only where known vectors are stacked likewise.
        is_like_others = (axis, shape[axis]) in model.stacks_of_vectors
        is_vector = other.is_vector or (
            is_like_others and other.name not in ("kernel", "weight", "router", "gate")
        )
        return sum(length > 1 for length in (*shape[:axis], *shape[axis + 1 :])) >= 2 - is_vector

    # Experts may share their layer with leaves that are not stacked.
    stack = [
        other
        for other in model.below[leaf.layer]
        if other.layer == leaf.layer and fits(other) and (len(other.shape) > 2 or other.is_vector)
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
            likelier = int(4 * leaf.shape[1] <= leaf.shape[0])  # There may be more experts than inputs.
            axis = max(stacks, key=lambda axis: (len(stacks[axis]), axis == likelier))
            if not stacks[axis]:
                break
            for member in stacks[axis]:
                member.stacked = tuple(sorted((*member.stacked, member.axes[axis])))

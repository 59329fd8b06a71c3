"""What every optimizer's chain begins with."""

from optax_extras._core import checks
from optax_extras._core.shards import shard_option
from optax_extras._core.stage import Transformation, stateless
from optax_extras._core.types import PerLeaf, Scalar
from optax_extras._transforms.clipping import clip_by_global_norm


def optional_clipping(max_grad_norm: Scalar | None, shard_axes: PerLeaf) -> Transformation:
    """Clipping, or an empty stage that keeps the others in their places."""
    if max_grad_norm is None:
        shard_option(shard_axes)
        return stateless(lambda _: None)
    checks.number("max_grad_norm", max_grad_norm, checks.LIMIT)
    return clip_by_global_norm(max_grad_norm, shard_axes=shard_axes)

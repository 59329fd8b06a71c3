"""Labels drawn from the model, as the gradient that each would send back into its outputs."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_extras._engine.noise import random_bits
from optax_extras._sharding.splits import Shard


def _uniform(bits: jax.Array, dtype: np.dtype) -> jax.Array:
    """In (0, 1), and finest near 0."""
    return jnp.minimum((bits.astype(dtype) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def _softmax_error(logits: jax.Array, seeds: jax.Array, shard: Shard) -> jax.Array:
    # Of waiting times that are exponential at the rates exp(logits), each is shortest with its softmax.
    waits = -jnp.log1p(-_uniform(random_bits(logits, seeds, shard), logits.dtype))
    labels = jnp.argmax(jax.nn.log_softmax(logits) - jnp.log(waits), -1, keepdims=True)
    classes = jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)
    return jax.nn.softmax(logits) - (classes == labels).astype(logits.dtype)


def _gaussian_error(means: jax.Array, seeds: jax.Array, shard: Shard) -> jax.Array:
    centred = 2 * _uniform(random_bits(means, seeds, shard), means.dtype) - 1
    return 2**0.5 * jax.lax.erf_inv(jnp.maximum(centred, 2.0**-23 - 1))


# The covariance of each is the Hessian of its likelihood with respect to the outputs.
SAMPLED_ERRORS = {"softmax": _softmax_error, "gaussian": _gaussian_error}

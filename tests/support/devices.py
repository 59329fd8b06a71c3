"""A small model, and the ways to spread it over devices."""

import jax
import jax.numpy as jnp
from jax import P

from support import cpu_mesh, place, random_tree

KEY = jax.random.key(0)
MODEL = random_tree(0, {"first": (8, 8), "bias": (8,), "second": (8, 4)})
MODEL_SPECS = {
    "data": {"first": P(), "bias": P(), "second": P()},
    "fsdp": {"first": P("x"), "bias": P("x"), "second": P("x")},
    "tensor": {"first": P(None, "y"), "bias": P("y"), "second": P("y")},
}
BATCH = random_tree(1, (16, 8))


def model_loss(params, batch, out_sharding=None):
    hidden = jnp.tanh(jnp.dot(batch, params["first"], out_sharding=out_sharding) + params["bias"])
    return jnp.mean(jnp.dot(hidden, params["second"], out_sharding=out_sharding) ** 2)


def over_x(function, array, check_vma=True, out_specs=None, devices=4):
    mesh = cpu_mesh((devices,))
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=P("x"), out_specs=out_specs or P("x"), check_vma=check_vma
    )
    return jax.device_get(jax.jit(mapped)(place(array, mesh, P("x"))))

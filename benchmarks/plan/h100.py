"""Compiles a JAX function for an NVIDIA H100 on a machine without one, and reads the result.

Nothing runs: this gives the compiler's plan, not a time. It needs the `plan` extra, and JAX_PLATFORMS=cpu.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies

from benchmarks.plan import costs

_CHIP = """
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# The kernels and their buffers are settled before any machine code is made, and that code never runs.
_QUICK_MACHINE_CODE = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_ptx_compiler_extra_flags": "--Ofast-compile=max",
}


def mesh(*shape: int, names: tuple[str, ...] = ("x",), kind: str = "Auto") -> jax.sharding.Mesh:
    topology = f"1x1x{math.prod(shape)}"
    found = topologies.get_topology_desc("h100", "cuda", target_config=_CHIP, topology=topology)
    kinds = (jax.sharding.AxisType[kind],) * len(shape)
    return jax.sharding.Mesh(np.reshape(found.devices, shape), names, axis_types=kinds)


def placed(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """The shapes of `tree` on `mesh`, each matrix split along its first axis where that divides."""

    def place(leaf: Any) -> jax.ShapeDtypeStruct:
        split = mesh.size > 1 and leaf.ndim > 1 and leaf.shape[0] % mesh.size == 0
        sharding = jax.NamedSharding(mesh, jax.P("x") if split else jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(place, tree)


def plan(function: Callable[..., Any], *args: Any, **jit_options: Any) -> costs.Plan:
    return costs.of(jax.jit(function, **jit_options).lower(*args).compile(_QUICK_MACHINE_CODE))


def plan_step(tx: Any, params: Any, state: Any, curvature: bool = False, **jit_options: Any) -> costs.Plan:
    """`update` and `apply_updates` on placed shapes, with the parameters and the state donated."""

    def step(params: Any, state: Any, grads: Any, diag: Any) -> Any:
        updates, state = tx.update(grads, state, params, **({"hessian_diag": diag} if curvature else {}))
        return optax.apply_updates(params, updates), state

    return plan(step, params, state, params, params, donate_argnums=(0, 1), **jit_options)


def held(params: Any) -> int:
    """The parameters on each device."""
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(params))

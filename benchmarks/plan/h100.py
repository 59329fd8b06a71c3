"""Compiles a JAX function for an NVIDIA H100 on a machine without one, and reads the result.

Nothing runs: this gives the compiler's plan, not a time. It needs the `plan` extra, and JAX_PLATFORMS=cpu.

`traffic` charges each kernel its whole operands and results. That overstates a kernel that reads a
slice or writes one in place, and knows no cache. A `conditional` counts its dearest branch, and a
`while` one turn of its body.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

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
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclasses.dataclass
class Plan:
    kernels: int
    traffic: int  # Bytes read and written on one device.
    temporaries: int  # Bytes of scratch memory on one device.
    memory: int  # Bytes of that, the inputs and the results.
    collectives: collections.Counter[str]


def mesh(devices: int) -> jax.sharding.Mesh:
    found = topologies.get_topology_desc("h100", "cuda", target_config=_CHIP, topology=f"1x1x{devices}")
    return jax.sharding.Mesh(np.array(found.devices), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


def placed(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """The shapes of `tree` on `mesh`, each matrix split along its first axis where that divides."""

    def place(leaf: Any) -> jax.ShapeDtypeStruct:
        split = mesh.size > 1 and len(leaf.shape) > 1 and leaf.shape[0] % mesh.size == 0
        sharding = jax.NamedSharding(mesh, jax.P("x") if split else jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(place, tree)


def _bytes(shape: str) -> int:
    return sum(
        math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8
        for _, bits, dims in _ARRAY.findall(shape)
    )


def _cost(name: str, bodies: dict[str, list[str]]) -> collections.Counter[str]:
    rows = [match.groups() for match in map(_INSTRUCTION.match, bodies[name]) if match]
    sizes, total = {result: _bytes(shape) for result, shape, *_ in rows}, collections.Counter()
    for result, _, operation, operands, rest in rows:
        called = [word for word in re.findall(r"%[\w.-]+", rest or "") if word in bodies]
        collective = _COLLECTIVE.match(operation)
        if collective:
            total[collective[1]] += 1
        elif operation == "conditional":
            total += max((_cost(branch, bodies) for branch in called), key=lambda cost: cost["traffic"])
        elif operation in ("while", "call", "async-start"):
            total += sum((_cost(body, bodies) for body in called), collections.Counter())
        elif operation not in _FREE and not operation.endswith("-done"):
            read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
            total.update(kernels=1, traffic=read + sizes[result])
    return total


def plan(function: Callable[..., Any], *args: Any, **jit_options: Any) -> Plan:
    compiled = jax.jit(function, **jit_options).lower(*args).compile()
    blocks = re.findall(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", compiled.as_text(), re.M | re.S)
    bodies = {name: body.splitlines() for _, name, body in blocks}
    cost = _cost(next(name for entry, name, _ in blocks if entry), bodies)
    kernels, traffic = cost.pop("kernels", 0), cost.pop("traffic", 0)
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Plan(kernels, traffic, sizes.temp_size_in_bytes, held + sizes.temp_size_in_bytes, cost)

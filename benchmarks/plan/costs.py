"""Counts what a program that was compiled for a GPU does, and adds it up to a roofline for an H100.

`traffic` charges each kernel its whole operands and results, but only the slice where it reads or writes
one. It knows no cache, and charges a gather or scatter its whole table. A `while` counts all its turns, or
one if the compiler does not know their number.

`roofline` is an estimate, not a timing. Each kernel takes the longest of its bytes, its matrix products and
a launch, at the data sheet's peak rates. Nothing overlaps. Decompositions and convolutions count only their
bytes, and complex products count as real ones.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

# An instruction's name, shape, operation, operands and attributes; and the lines of each computation.
Row: TypeAlias = tuple[str, ...]
Bodies: TypeAlias = dict[str, list[str]]
Tally: TypeAlias = collections.Counter[str]
# `max` or `min`: which side of a `conditional` counts.
Branch: TypeAlias = Callable[..., Tally]

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# Operations and bytes a second, and seconds.
PEAK = {"float32": 67e12, "tf32": 495e12, "half": 989e12}
_MEMORY, _LINK = 3.35e12, 450e9
_SHORTEST_KERNEL, _SHORTEST_COLLECTIVE = 2e-6, 10e-6


@dataclasses.dataclass
class Plan:
    """What one device does."""

    kernels: int
    traffic: int  # Bytes read and written.
    temporaries: int  # Bytes of scratch memory.
    memory: int  # Bytes of that, the inputs and the results.
    collectives: Tally
    sent: int  # Bytes in collectives.
    flops: Tally  # In matrix products, by their arithmetic.
    roofline: float  # Seconds.


def _bytes(shape: str) -> int:
    return sum(
        math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8
        for _, bits, dims in _ARRAY.findall(shape)
    )


def _rows(name: str, bodies: Bodies) -> list[Row]:
    def synchronous(row: Row) -> Row:
        """A fusion that runs beside others lists its operands among its results too."""
        if row[2] != "fusion-start":
            return row
        root = _rows(next(word for word in _names(row[4]) if word in bodies), bodies)[-1]
        return row[0], root[1], "fusion", *row[3:]

    return [synchronous(match.groups("")) for match in map(_INSTRUCTION.match, bodies[name]) if match]


def _names(text: str) -> list[str]:
    return re.findall(r"%[\w.-]+", text)


def _product(shape: str, left: str, rest: str) -> tuple[str, int]:
    """The arithmetic and the operations of a `dot`, or of a call to cuBLAS."""
    (kind, _, dims), (_, _, result) = _ARRAY.search(left).groups(), _ARRAY.search(shape).groups()
    summed = re.search(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)', rest)[1]
    depth = math.prod(int(dims.split(",")[int(axis)]) for axis in re.findall(r"\d+", summed))
    count, rest = 2 * depth * math.prod(map(int, filter(None, result.split(",")))), rest.lower()
    if preset := re.search(r"dot_(bf16|f16|tf32|f32)_\w+?_f\d+(?:_x(\d))?", rest):
        return {"tf32": "tf32", "f32": "float32"}.get(preset[1], "half"), count * int(preset[2] or 1)
    return (
        "half" if "16" in kind else "float32" if re.search(r"operand_precision\W+highest", rest) else "tf32"
    ), count


def _flops(row: Row, shapes: dict[str, str], bodies: Bodies) -> Tally:
    _, shape, operation, operands, rest = row
    if operation == "dot" or "gemm_backend_config" in rest:
        return collections.Counter(dict([_product(shape, shapes[_names(operands)[0]], rest)]))
    inner = [
        row
        for name in _names(rest)
        if name in bodies and operation == "fusion"
        for row in _rows(name, bodies)
    ]
    shapes = {result: shape for result, shape, *_ in inner}
    return sum((_flops(row, shapes, bodies) for row in inner), collections.Counter())


def _unread(row: Row, bodies: Bodies) -> int:
    """The bytes of a kernel's operands and results that lie outside the slices which it touches."""
    inner = [
        r for name in _names(row[4]) if name in bodies and row[2] == "fusion" for r in _rows(name, bodies)
    ]
    sizes, unread = {result: _bytes(shape) for result, shape, *_ in inner}, 0
    users_of: dict[str, list[Row]] = collections.defaultdict(list)
    for user in inner:
        for operand in set(_names(user[3])):
            users_of[operand].append(user)
    for result, _, operation, *_ in inner:
        users = users_of[result]
        if operation != "parameter" or not users:
            continue
        if all(r[2] in ("slice", "dynamic-slice") and _names(r[3])[0] == result for r in users):
            unread += max(0, sizes[result] - sum(sizes[r[0]] for r in users))
        elif len(users) == 1 and users[0][2] == "dynamic-update-slice" and _names(users[0][3])[0] == result:
            unread += 2 * sizes[result] - sizes[_names(users[0][3])[1]]
    return unread


def _cost(name: str, bodies: Bodies, branch: Branch) -> Tally:
    rows, total = _rows(name, bodies), collections.Counter()
    shapes = {result: shape for result, shape, *_ in rows}
    for row in rows:
        _, shape, operation, operands, rest = row
        called = [word for word in _names(rest) if word in bodies]
        read = sum(_bytes(shapes[operand]) for operand in set(_names(operands)))
        if collective := _COLLECTIVE.match(operation):
            sent = max(
                read, _bytes(shape) - read if collective[2] and shape.startswith("((") else _bytes(shape)
            )
            total.update(
                {collective[1]: 1, "sent": sent, "roofline": max(sent / _LINK, _SHORTEST_COLLECTIVE)}
            )
        elif operation == "conditional":
            total += branch(
                (_cost(body, bodies, branch) for body in called), key=lambda cost: cost["roofline"]
            )
        elif operation in ("while", "call", "async-start"):
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            for body in called:
                total.update(
                    {
                        key: value * int(turns[1] if turns else 1)
                        for key, value in _cost(body, bodies, branch).items()
                    }
                )
        elif operation not in _FREE and not operation.endswith("-done"):
            moved, flops = read + _bytes(shape) - _unread(row, bodies), _flops(row, shapes, bodies)
            roofline = max(
                moved / _MEMORY, sum(count / PEAK[kind] for kind, count in flops.items()), _SHORTEST_KERNEL
            )
            total.update(flops, kernels=1, traffic=moved, roofline=roofline)
    return total


def of(compiled: Any, branch: Branch = max) -> Plan:
    blocks = re.findall(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", compiled.as_text(), re.M | re.S)
    bodies = {name: body.splitlines() for _, name, body in blocks}
    cost = _cost(next(name for entry, name, _ in blocks if entry), bodies, branch)
    kernels, traffic, sent, roofline = (
        cost.pop(key, 0) for key in ("kernels", "traffic", "sent", "roofline")
    )
    flops = collections.Counter({kind: cost.pop(kind) for kind in PEAK if kind in cost})
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    scratch = sizes.temp_size_in_bytes
    return Plan(kernels, traffic, scratch, held + scratch, cost, sent, flops, roofline)

"""Muon's factor `s` for each matrix, and the learning rates that carry it over to another width."""

from typing import Any

import numpy as np

from optax_extras._engine import Leaves
from optax_extras._engine.widths import Widths, by_inputs
from optax_extras._matrices.reading import Reading
from optax_extras._tree.matrices import Matrices
from optax_extras._tree.options import Option


def _sizes(matrices: Matrices) -> tuple[int, np.ndarray]:
    """The inputs, and the outputs of each part."""
    parts, outputs = np.transpose(matrices.groups)
    return matrices.size(matrices.input_axes), np.repeat(outputs, parts)


def scales(matrices: Matrices, scale: str) -> np.ndarray:
    """`s` for each part of a layer."""
    inputs, outputs = _sizes(matrices)
    if scale == "adamw":
        return 0.2 * np.sqrt(np.maximum(outputs, inputs))
    return np.sqrt(np.maximum(1, outputs / inputs))


def by_output(of_parts: np.ndarray, matrices: Matrices) -> Any:
    """One number if all parts have the same, and otherwise an array that broadcasts to the leaf."""
    if np.allclose(of_parts, of_parts[0], rtol=1e-12, atol=0):
        return float(of_parts[0])
    shape = [size if axis in matrices.output_axes else 1 for axis, size in enumerate(matrices.shape)]
    return np.repeat(of_parts, _sizes(matrices)[1]).reshape(shape)


def _parts_in_base(name: str, parts: int, own: Matrices, base: Matrices) -> int:
    """A number of parts may count gates, which stay as many, or heads, which stay as wide."""
    outputs, fewer = own.size(own.output_axes), base.size(base.output_axes)
    if parts == 1 or outputs == fewer:
        return parts
    if parts == own.shape[axis := own.output_axes[0]] < outputs:
        return base.shape[axis]
    if parts * fewer % outputs == 0:
        raise ValueError(
            f"`relative_to` cannot tell whether the base has {parts} parts of '{name}' too, or"
            f" {parts * fewer // outputs} of the same size. For the former, write `splits` as"
            f" `(1,) * {parts}`. For the latter, as with heads, give the parts an axis of their own."
        )
    return parts


class MuonWidths(Widths):
    """Keeps `s·√(inputs/outputs)`, the most that a step can change outputs for inputs of the same RMS."""

    reading: Reading
    scale: str

    @property
    def options(self) -> tuple[Option[Any], ...]:
        return self.reading.input_axes, self.reading.stacked, self.reading.splits

    def _gains(self, matrices: Matrices) -> np.ndarray:
        inputs, outputs = _sizes(matrices)
        return scales(matrices, self.scale) * np.sqrt(inputs / outputs)

    def _factor(self, name: str, own: Matrices, base: Matrices) -> Any:
        if own.groups and base.groups:
            gains, wanted = self._gains(own), self._gains(base)
            # Parts that are all alike, such as heads, may be more in the wider model.
            if len(base.groups) == 1 or len(wanted) == len(gains):
                return by_output(np.resize(wanted, len(gains)) / gains, own)
        raise ValueError(
            f"`relative_to` cannot pair the parts of '{name}', {own.splits} of the shape {own.shape}, with"
            f" the base's {base.splits} of {base.shape}. Give `splits` that divide the outputs of both."
        )

    def factors(self, leaves: Leaves) -> list[Any]:
        found = leaves.layouts(self.source), self.reading.axes(leaves), leaves.option(self.reading.splits)
        factors = []
        for index, (leaf, (stacked, inputs, traced), splits) in enumerate(zip(*found, strict=True)):
            if leaf and inputs:
                name, own = (
                    leaves.entries[index].name,
                    Matrices(leaf.shape, stacked, inputs, splits or traced),
                )
                base = own._replace(shape=leaf.base.shape)
                if traced == leaf.splits and own.groups == own._replace(splits=traced).groups:
                    base = base._replace(splits=leaf.base.splits)
                elif isinstance(splits, int):
                    base = base._replace(splits=_parts_in_base(name, splits, own, base))
                factors.append(self._factor(name, own, base))
            else:
                factors.append(by_inputs(leaves, index, leaf and leaf._replace(stacked=stacked)))
        return factors

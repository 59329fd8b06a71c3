"""The 8-bit format as the manual states it, in NumPy."""

import numpy as np


def decoded(moment, block, top, power):
    """The value of each element, and the scale of its block."""
    codes, scales = np.asarray(moment.codes, float), np.asarray(moment.scales, float)
    scale = scales[
        tuple(index // length for index, length in zip(np.indices(codes.shape), block, strict=True))
    ]
    return np.sign(codes) * (np.abs(codes) / top) ** power * scale, scale

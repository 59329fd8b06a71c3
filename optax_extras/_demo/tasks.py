"""The demo's data and models. Neither data set is downloaded."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn


class Examples(NamedTuple):
    inputs: Any
    labels: Any


class Task(NamedTuple):
    model: nn.Module
    train: Examples
    test: Examples


class ConvNet(nn.Module):
    """The convolutional baseline of Greydanus and Kobak's MNIST-1D: 5,210 parameters."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for width in (5, 3, 3):
            x = nn.relu(nn.Conv(25, (width,), strides=2, padding=1)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class Perceptron(nn.Module):
    """MNIST-1D's dense baseline: two hidden layers of 100, the second with a skip connection."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(100)(x))
        return nn.Dense(10)(x + nn.relu(nn.Dense(100)(x)))


def _examples(inputs: np.ndarray, labels: np.ndarray) -> Examples:
    return Examples(inputs.astype(np.float32), labels.astype(np.int32))


@functools.cache
def load_task(name: str) -> Task:
    if name == "mnist1d":
        from mnist1d.data import make_dataset

        data = make_dataset()
        return Task(ConvNet(), _examples(data["x"], data["y"]), _examples(data["x_test"], data["y_test"]))

    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        images / 16, labels, test_size=0.25, random_state=0, stratify=labels
    )
    return Task(Perceptron(), _examples(x, y), _examples(x_test, y_test))

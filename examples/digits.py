"""The model and data that the digits examples share: a small network for 8x8 handwritten digits.

Nothing here communicates. `xp` is NumPy or CuPy.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

BATCH_SIZE = 128
HIDDEN_UNITS = 128
LEARNING_RATE = 0.1
MOMENTUM = 0.9
HELD_OUT = 360

Array = Any
Arrays = dict[str, Array]


class Digits:
    """The 1,797 images that ship with scikit-learn, split into training and held-out ones."""

    def __init__(self, xp: ModuleType = np) -> None:
        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        self._xp = xp
        self._images = (images[order] / 16).astype(np.float32)
        self._labels = labels[order]

    def batch(self, step: int, rank: int = 0, size: int = 1) -> tuple[Array, Array]:
        """This rank's share of a step's batch. The whole batch is the same for any number of ranks."""
        training = np.arange(HELD_OUT, len(self._labels))
        chosen = np.random.default_rng(step).choice(training, BATCH_SIZE, replace=False)
        return self._take(chosen[rank::size])

    def held_out(self, rank: int = 0, size: int = 1) -> tuple[Array, Array]:
        return self._take(np.arange(HELD_OUT)[rank::size])

    def _take(self, indices: Array) -> tuple[Array, Array]:
        return self._xp.asarray(self._images[indices]), self._xp.asarray(self._labels[indices])


class Model:
    """Two layers, trained by gradient descent with momentum."""

    def __init__(self, seed: int, xp: ModuleType = np) -> None:
        random = np.random.default_rng(seed)
        weights = {
            "hidden.weight": random.normal(0, (2 / 64) ** 0.5, (64, HIDDEN_UNITS)),
            "hidden.bias": np.zeros(HIDDEN_UNITS),
            "output.weight": random.normal(0, (1 / HIDDEN_UNITS) ** 0.5, (HIDDEN_UNITS, 10)),
            "output.bias": np.zeros(10),
        }
        self._xp = xp
        self.weights = {name: xp.asarray(array.astype(np.float32)) for name, array in weights.items()}
        self._velocities = {name: xp.zeros_like(array) for name, array in self.weights.items()}

    def state(self) -> Arrays:
        """The arrays that another process needs to carry on from here. They are not copies."""
        return self.weights | {f"{name}.velocity": array for name, array in self._velocities.items()}

    def count_correct(self, images: Array, labels: Array) -> int:
        _, scores = self._forward(images)
        return int((scores.argmax(axis=1) == labels).sum())

    def gradients(self, images: Array, labels: Array, size: int) -> Iterator[tuple[str, Array]]:
        """Backpropagate the cross-entropy of one of `size` shares, giving each gradient when it is ready.

        They are scaled so that their average over the ranks is the whole batch's, even if the shares differ
        in length.
        """
        xp = self._xp
        hidden, scores = self._forward(images)
        error = xp.exp(scores - scores.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[xp.arange(len(labels)), labels] -= 1
        error *= size / BATCH_SIZE
        yield "output.bias", error.sum(axis=0)
        yield "output.weight", hidden.T @ error
        error = (error @ self.weights["output.weight"].T) * (hidden > 0)
        yield "hidden.bias", error.sum(axis=0)
        yield "hidden.weight", images.T @ error

    def update(self, gradients: Arrays) -> None:
        for name, velocity in self._velocities.items():
            velocity *= MOMENTUM
            velocity += gradients[name]
            self.weights[name] -= LEARNING_RATE * velocity

    def _forward(self, images: Array) -> tuple[Array, Array]:
        hidden = self._xp.maximum(images @ self.weights["hidden.weight"] + self.weights["hidden.bias"], 0)
        return hidden, hidden @ self.weights["output.weight"] + self.weights["output.bias"]

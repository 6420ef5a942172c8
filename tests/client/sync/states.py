"""States for the tests of weight sync."""

import ml_dtypes
import numpy as np


def awkward_state(seed):
    """Every kind of array that a model might hold, with values that depend on `seed`."""
    numbers = np.random.default_rng(seed)

    def draw(*shape, dtype=np.float32):
        return np.asarray(numbers.integers(1, 100, shape)).astype(dtype)

    embedding, gain = draw(3000, 800), draw(5)
    return {
        "embedding": embedding,
        "gain": gain,
        "odd bytes": draw(3, dtype=np.int8),
        "steps": draw(dtype=np.int64),
        "empty": draw(0, 4),
        "mask": draw(9) > 50,
        "brain": draw(4, 5, dtype=ml_dtypes.bfloat16),
        "eight bits": draw(6, dtype=ml_dtypes.float8_e4m3fn),
        "complex": draw(3, dtype=np.complex128),
        "columns": np.asfortranarray(draw(30, 20)),
        "large columns": np.asfortranarray(draw(600, 500)),
        "channels": draw(2, 4, 5, 3).transpose(0, 3, 1, 2),
        "gaps": draw(600, 1000)[:, ::2],
        "big-endian": draw(400, 400, dtype=">f4"),
        "long rows": np.resize(draw(1009), (2, 2**23 + 5)),
        **{f"bias {layer}": draw(3000) for layer in range(100)},
        "head": embedding,
        "gain again": gain,
    }


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype.name) == (array.shape, array.dtype.name), name
        assert np.array_equal(got[name], array), name

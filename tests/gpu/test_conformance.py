"""The host path's conformance suite, over NCCL."""

import numpy as np
import pytest

from tests.gpu.machine import down, up
from tests.support.conformance import BFLOAT16, MOVING, OPAQUE, REDUCING, Library, conform


class CuPy(Library):
    dtypes = (*map(np.dtype, "?bBhHiIlLefdFD"), BFLOAT16, *OPAQUE)
    layouts = ("plain", "plain", "transposed", "gaps", "reversed")
    rounds_averages = True

    def reductions(self, dtype):
        refused = {"h": "all", "H": "all", "F": "prod", "D": "prod"}.get(dtype.char)
        return [op for op in super().reductions(dtype) if refused not in (op, "all")]

    def put(self, values, layout):
        """The host array's layout, byte for byte."""
        import cupy

        array = super().put(values, layout)
        base = array if array.base is None else array.base
        memory = up(base.reshape(-1).view(np.uint8), np.uint8).data
        offset = array.ctypes.data - base.ctypes.data if array.size else 0
        return cupy.ndarray(array.shape, array.dtype, memory + offset, array.strides)

    def get(self, array):
        import cupy

        assert type(array) is cupy.ndarray
        return down(array)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_cupy(rig, size):
    drawn = rig.ranks(size).run(
        conform, range(1000 * size, 1000 * size + 160), CuPy(), REDUCING * 2 + MOVING, 2**19
    )
    assert drawn[0] == {*REDUCING, *MOVING}

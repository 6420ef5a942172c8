"""A rank of examples/train_digits.py, for `pgcomm run`. The ranks may share a GPU.

The stand-ins run no kernels, so there the model computes on the host. What it gives to pgcomm is on the GPU.
"""

import os
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def compute_on_the_host():
    import digits

    from tests.gpu.machine import down, up

    class Model:
        def __init__(self, seed, xp, make=digits.Model):
            self._model = make(seed)
            self.weights = {name: up(array) for name, array in self._model.weights.items()}

        def _current(self):
            self._model.weights = {name: down(array) for name, array in self.weights.items()}
            return self._model

        def count_correct(self, *batch):
            return self._current().count_correct(*batch)

        def gradients(self, *batch):
            return ((name, up(array)) for name, array in self._current().gradients(*batch))

        def update(self, gradients):
            self._model.update({name: down(array) for name, array in gradients.items()})
            for name, array in self._model.weights.items():
                self.weights[name].set(array)

    digits.Model, digits.Digits = Model, lambda xp, make=digits.Digits: make()


if __name__ == "__main__":
    if sys.argv.pop(1) == "sharing":
        os.environ.update(NCCL_HOSTID=f"digits-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    sys.path.insert(0, str(EXAMPLES))
    if "STANDIN_DIR" in os.environ:
        compute_on_the_host()
    runpy.run_path(str(EXAMPLES / "train_digits.py"), run_name="__main__")

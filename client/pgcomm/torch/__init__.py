"""pgcomm for torch.distributed: the back end "pgcomm", `init_method="pgcomm://..."`, and a store."""

import importlib.util
import re

import torch

import pgcomm_autoload
from pgcomm._runtime.operation import look_past

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 7):
    raise ImportError(f"pgcomm needs torch 2.7 or later, and this is {torch.__version__}")

pgcomm_autoload.register()

# An error names the program's own line, and not that of a framework which called on its behalf.
_FRAMEWORKS = (
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
)
for _name in ("torch", *_FRAMEWORKS):
    if _spec := importlib.util.find_spec(_name):
        for _directory in _spec.submodule_search_locations or ():
            look_past(_directory)

from pgcomm.torch._groups import process_group  # noqa: E402
from pgcomm.torch._options import Options  # noqa: E402
from pgcomm.torch._store import Store  # noqa: E402

__all__ = ["Options", "Store", "process_group"]

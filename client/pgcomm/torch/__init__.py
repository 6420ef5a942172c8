"""pgcomm for torch.distributed: the back end "pgcomm", `init_method="pgcomm://..."`, and a store."""

import os

import torch

import pgcomm_autoload
from pgcomm._runtime.operation import look_past

pgcomm_autoload.register()
look_past(os.path.dirname(torch.__file__))

from pgcomm.torch._process_group import Options  # noqa: E402
from pgcomm.torch._store import Store  # noqa: E402

__all__ = ["Options", "Store"]

"""The entry points that torch loads in every process of an environment that has pgcomm installed.

This is a package of its own, so that `import torch` neither pays for pgcomm's imports nor fails because of
them. `pgcomm.torch` is imported when a program first asks for something of it.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any


def register() -> None:
    """Make the back end and the URL schemes known to torch. A second call does nothing."""
    import torch.distributed as dist

    if not dist.is_available():
        raise ImportError("this build of torch has no torch.distributed")
    if "pgcomm" not in dist.Backend.backend_list:
        create = _on_first_use("_groups", "create")
        dist.Backend.register_backend("pgcomm", create, extended_api=True, devices=["cpu", "cuda"])
        for scheme in ("pgcomm", "pgcomms"):
            dist.register_rendezvous_handler(scheme, _on_first_use("_init_method", "rendezvous"))


def on_torch_import() -> None:
    """The `torch.backends` entry point."""
    with contextlib.suppress(Exception):  # it would break `import torch`; `import pgcomm.torch` shows it
        register()


def torchrun_handler() -> Callable[..., Any]:
    """The `torchrun.handlers` entry point."""
    return _on_first_use("_torchrun", "Handler")


def _on_first_use(module: str, name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return getattr(importlib.import_module(f"pgcomm.torch.{module}"), name)(*arguments, **keywords)

    return call

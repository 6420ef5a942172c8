"""What a rank says about itself when a group is made."""

import contextlib
import functools
import logging
import os
import platform
import re
from collections.abc import Mapping

import numpy as np

import pgproto
from pgcomm._base.log import log
from pgcomm._native import core
from pgcomm.errors import JoinError
from pgproto import messages as m
from pgproto.text import printable

# The daemon returns the first few differences by name, so this one must sort early.
_FORMAT = "Link format"
_VERSION = "pgcomm version"
_ALWAYS_SHOWN = ("NCCL_DEBUG", "TORCH_DISTRIBUTED_DEBUG")
_SECRET = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL")
# These name a machine's own devices and files, or only affect what it logs.
_MAY_DIFFER = re.compile(
    r"NCCL_(DEBUG.*|.*IFNAME|.*_HCA|IB_GID_INDEX|HOSTID|RAS_ADDR|.*_FILE|.*_PATH|HOME|.*_DIR)"
)


@functools.cache
def _nccl_wheel() -> str:
    import importlib.metadata  # milliseconds to import and to search, so only for the log

    for name in ("nvidia-nccl-cu13", "nvidia-nccl-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return "not installed"


def _variables(*prefixes: str) -> dict[str, str]:
    return {
        name: "(hidden)" if _SECRET.search(name) else printable(value, 200)
        for name, value in sorted(os.environ.items())
        if name.startswith(prefixes) and name.isprintable()
    }


def shared_settings() -> dict[str, str]:
    """What should be the same on all ranks. The daemon compares them.

    NCCL's version is compared when a communicator is made, and so only among ranks that use it.
    """
    variables = {
        name: value for name, value in _variables("NCCL_").items() if not _MAY_DIFFER.fullmatch(name)
    }
    return {_FORMAT: str(core.LINK_FORMAT), _VERSION: pgproto.__version__, **variables}


def conflict(formed: m.Formed) -> JoinError | None:
    """Why these ranks cannot exchange data, if they cannot."""
    if _FORMAT not in formed.differences:
        return None
    formats = _parties(formed.differences[_FORMAT]).replace("unset", "1")  # the first had no name
    versions = f" (pgcomm {_parties(formed.differences[_VERSION])})" if _VERSION in formed.differences else ""
    return JoinError(f"ranks differ in their link format: {formats}{versions}. Install one version on all")


def _parties(values: Mapping[str, str]) -> str:
    return printable("; ".join(f"{value} on rank(s) {ranks}" for value, ranks in values.items()))


def warn_of_differences(formed: m.Formed) -> None:
    for name, values in formed.differences.items():
        log.warning("ranks differ in %s: %s", printable(name), _parties(values))


def record(title: str, facts: dict[str, object]) -> None:
    if log.isEnabledFor(logging.INFO):
        versions = {
            "pgcomm": pgproto.__version__,
            "python": platform.python_version(),
            "numpy": np.__version__,
        }
        shown = {name: printable(os.environ.get(name, "unset")) for name in _ALWAYS_SHOWN}
        everything = facts | versions | {"nccl": _nccl_wheel()} | shown | _variables("NCCL_", "PGCOMM_")
        log.info("%s: %s", title, ", ".join(f"{name}={value}" for name, value in everything.items()))

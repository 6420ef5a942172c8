"""pgcomm's exceptions, in a form that handlers written for torch catch too."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from pgcomm.errors import Error, ServerError, StoreTimeout


def for_torch(error: BaseException) -> BaseException:
    """The same error, which is also a `DistError`, and so a RuntimeError."""
    if not isinstance(error, Error) or isinstance(error, dist.DistError):
        return error
    kind: type = type(error)
    return _twin(kind)(str(error), **vars(error))


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise for_torch(error) from None


@functools.cache
def _twin(ours: type[Error]) -> type[Error]:
    theirs = dist.DistBackendError
    if issubclass(ours, StoreTimeout):
        theirs = dist.DistStoreError
    elif issubclass(ours, ServerError):
        theirs = dist.DistNetworkError

    def reduce(error: Error) -> tuple[Any, ...]:
        return ours, error.args, vars(error)  # this class cannot be found by name

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": reduce})

"""Makes a blocking method from an asynchronous one, with its parameters and its documentation."""

import contextlib
import functools
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from time import monotonic
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from pgcomm._api.channel import scope_of
from pgcomm._runtime.background import Resource
from pgcomm._runtime.work import Work, block

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=Resource)


def waits(method: Callable[Concatenate[Any, P], Work[T]]) -> Callable[Concatenate[Any, P], T]:
    """For a `Wrapper`."""

    @functools.wraps(method)
    def blocking(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return method(self.__wrapped__, *arguments, **keywords).wait()

    return blocking


def operation(method: Callable[..., Work[Any]]) -> Callable[..., Any]:
    """The same with one more parameter: `wait=False` returns the `Work`."""

    @functools.wraps(method)
    def blocking(self: Any, /, *arguments: Any, wait: bool = True, **keywords: Any) -> Any:
        called_at = monotonic()
        try:
            work = method(self.__wrapped__, *arguments, **keywords)
            return work.wait() if wait else work
        except BaseException as error:
            # Ctrl-C can come after the start and before the wait. The arrays must be free all the same.
            scope_of(self.__wrapped__).generation.engine.abandon_since(called_at, error)
            raise

    signature = inspect.signature(method)
    extra = inspect.Parameter("wait", inspect.Parameter.KEYWORD_ONLY, default=True, annotation=bool)
    parameters = [*signature.parameters.values(), extra]
    blocking.__signature__ = signature.replace(parameters=parameters, return_annotation=Any)  # type: ignore[attr-defined]
    return blocking


def opens(function: Callable[P, Work[R]], wrap: Callable[[R], T]) -> Callable[P, T]:
    @functools.wraps(function)
    def blocking(*arguments: P.args, **keywords: P.kwargs) -> T:
        return wrap(function(*arguments, **keywords).wait())

    return blocking


def iterate(source: AsyncIterator[T]) -> Iterator[T]:
    """For an asynchronous iterator that awaits only `Work`."""
    # A loop that runs on this thread would adopt an asynchronous generator, and close it when it ends itself.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)
    try:
        step: Any = anext(source)
    finally:
        sys.set_asyncgen_hooks(*hooks)
    with contextlib.suppress(StopAsyncIteration):
        while True:
            yield block(step)
            step = anext(source)


class Wrapper(Generic[T]):
    """The blocking form of an asynchronous object."""

    def __init__(self, inner: T) -> None:
        self.__wrapped__ = inner


class Closing(Wrapper[R]):
    """`with` for what `async with` would close."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__wrapped__.__aexit__(None, error, None).wait()

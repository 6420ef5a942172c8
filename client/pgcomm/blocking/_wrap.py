"""Makes a blocking method from an asynchronous one, with its parameters and its documentation."""

import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from pgcomm._runtime.background import Resource
from pgcomm._runtime.work import Work

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=Resource)


def waits(method: Callable[Concatenate[Any, P], Work[T]]) -> Callable[Concatenate[Any, P], T]:
    """For a class that keeps the asynchronous object in `_inner`."""

    @functools.wraps(method)
    def blocking(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return method(self._inner, *arguments, **keywords).wait()

    return blocking


def operation(method: Callable[..., Work[Any]]) -> Callable[..., Any]:
    """The same with one more parameter: `wait=False` returns the `Work`."""

    @functools.wraps(method)
    def blocking(self: Any, /, *arguments: Any, wait: bool = True, **keywords: Any) -> Any:
        work = method(self._inner, *arguments, **keywords)
        return work.wait() if wait else work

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


class Closing(Generic[R]):
    """`with` for what `async with` would close."""

    _inner: R

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._inner.__aexit__(None, error, None).wait()

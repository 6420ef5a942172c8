# Written by scripts/blocking_stub.py.
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

from pgcomm._api.channel import A, ReduceOp
from pgcomm._api.channel import Channel as AsyncChannel
from pgcomm._base.arrays import ArrayLike
from pgcomm._runtime.work import Work
from pgcomm.blocking._wrap import Closing

class Channel(Closing[AsyncChannel]):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @overload
    def all_reduce(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def all_reduce(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def all_reduce(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def reduce(
        self,
        x: A,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def reduce(
        self,
        x: A,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def reduce(
        self,
        x: A,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def broadcast(
        self,
        x: A,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def broadcast(
        self,
        x: A,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def broadcast(
        self,
        x: A,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def broadcast_many(
        self,
        xs: Sequence[A],
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> list[A]: ...
    @overload
    def broadcast_many(
        self,
        xs: Sequence[A],
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[list[A]]: ...
    @overload
    def broadcast_many(
        self,
        xs: Sequence[A],
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[list[A]] | list[A]: ...
    @overload
    def all_gather(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def all_gather(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def all_gather(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A | None: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A | None]: ...
    @overload
    def gather(
        self,
        x: A,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A | None] | A | None: ...
    @overload
    def scatter(
        self,
        x: A | None,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def scatter(
        self,
        x: A | None,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def scatter(
        self,
        x: A | None,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def all_gather_v(
        self,
        x: A,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> list[A]: ...
    @overload
    def all_gather_v(
        self,
        x: A,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[list[A]]: ...
    @overload
    def all_gather_v(
        self, x: A, *, label: str | None = None, timeout: float | None = None, stream: Any = None, wait: bool
    ) -> Work[list[A]] | list[A]: ...
    @overload
    def all_to_all_v(
        self,
        xs: Sequence[A],
        out: Sequence[A] | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> list[A]: ...
    @overload
    def all_to_all_v(
        self,
        xs: Sequence[A],
        out: Sequence[A] | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[list[A]]: ...
    @overload
    def all_to_all_v(
        self,
        xs: Sequence[A],
        out: Sequence[A] | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[list[A]] | list[A]: ...
    @overload
    def all_gather_object(
        self, obj: Any, *, label: str | None = None, timeout: float | None = None, wait: Literal[True] = True
    ) -> list[Any]: ...
    @overload
    def all_gather_object(
        self, obj: Any, *, label: str | None = None, timeout: float | None = None, wait: Literal[False]
    ) -> Work[list[Any]]: ...
    @overload
    def all_gather_object(
        self, obj: Any, *, label: str | None = None, timeout: float | None = None, wait: bool
    ) -> Work[list[Any]] | list[Any]: ...
    @overload
    def gather_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[True] = True,
    ) -> list[Any] | None: ...
    @overload
    def gather_object(
        self,
        obj: Any,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[False],
    ) -> Work[list[Any] | None]: ...
    @overload
    def gather_object(
        self, obj: Any, root: int = 0, *, label: str | None = None, timeout: float | None = None, wait: bool
    ) -> Work[list[Any] | None] | list[Any] | None: ...
    @overload
    def broadcast_object(
        self,
        obj: Any = None,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[True] = True,
    ) -> Any: ...
    @overload
    def broadcast_object(
        self,
        obj: Any = None,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[False],
    ) -> Work[Any]: ...
    @overload
    def broadcast_object(
        self,
        obj: Any = None,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool,
    ) -> Work[Any] | Any: ...
    @overload
    def barrier(
        self, *, label: str | None = None, timeout: float | None = None, wait: Literal[True] = True
    ) -> None: ...
    @overload
    def barrier(
        self, *, label: str | None = None, timeout: float | None = None, wait: Literal[False]
    ) -> Work[None]: ...
    @overload
    def barrier(
        self, *, label: str | None = None, timeout: float | None = None, wait: bool
    ) -> Work[None] | None: ...
    @overload
    def send(
        self,
        x: ArrayLike,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> None: ...
    @overload
    def send(
        self,
        x: ArrayLike,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[None]: ...
    @overload
    def send(
        self,
        x: ArrayLike,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[None] | None: ...
    @overload
    def recv(
        self,
        y: A,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> A: ...
    @overload
    def recv(
        self,
        y: A,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[A]: ...
    @overload
    def recv(
        self,
        y: A,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[A] | A: ...
    @overload
    def send_object(
        self,
        obj: Any,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[True] = True,
    ) -> None: ...
    @overload
    def send_object(
        self,
        obj: Any,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[False],
    ) -> Work[None]: ...
    @overload
    def send_object(
        self,
        obj: Any,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: bool,
    ) -> Work[None] | None: ...
    @overload
    def recv_object(
        self,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[True] = True,
    ) -> Any: ...
    @overload
    def recv_object(
        self,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        wait: Literal[False],
    ) -> Work[Any]: ...
    @overload
    def recv_object(
        self, src: int, tag: int = 0, *, label: str | None = None, timeout: float | None = None, wait: bool
    ) -> Work[Any] | Any: ...
    @overload
    def exchange(
        self,
        send: Iterable[tuple[ArrayLike, int]] = (),
        recv: Iterable[tuple[ArrayLike, int]] = (),
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[True] = True,
    ) -> list[Any]: ...
    @overload
    def exchange(
        self,
        send: Iterable[tuple[ArrayLike, int]] = (),
        recv: Iterable[tuple[ArrayLike, int]] = (),
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: Literal[False],
    ) -> Work[list[Any]]: ...
    @overload
    def exchange(
        self,
        send: Iterable[tuple[ArrayLike, int]] = (),
        recv: Iterable[tuple[ArrayLike, int]] = (),
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
        wait: bool,
    ) -> Work[list[Any]] | list[Any]: ...
    def close(self) -> None: ...

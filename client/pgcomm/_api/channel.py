"""The operations that groups and channels share."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

from pgcomm._api import arguments
from pgcomm._api.scope import Scope
from pgcomm._backends.host.objects import pack
from pgcomm._base.arrays import ArrayLike
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Work
from pgproto import messages as m

A = TypeVar("A", bound=ArrayLike)
ReduceOp = Literal["sum", "avg", "prod", "min", "max"]


class Channel:
    """Operations among a group's ranks, in an order of their own. A `Group` is one too.

    Each method starts its operation at the call, and returns a `Work`. All ranks call a channel's
    collectives in one order, with the same shape, dtype, root, reduction and `label`. An array must be left
    alone until its work has ended. `timeout` counts from the call; None means the group's. `stream` is the
    CUDA stream that an operation on GPU arrays follows, if not the current one.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._lane = scope.lane
        self._dispatcher = scope.dispatcher

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._lane.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._lane.size

    def all_reduce(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Reduce `x` over all ranks, in place or into `out`. `op` is sum, avg, prod, min or max.

        Cancelling ends the generation.
        """
        return self._lane.call(arguments.all_reduce, x, out, op, 0, label, timeout, stream)

    def reduce(
        self,
        x: A,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Reduce `x` in place on `root`. It is untouched elsewhere. Cancelling ends the generation."""
        return self._lane.call(arguments.reduce, x, None, op, root, label, timeout, stream)

    def broadcast(
        self,
        x: A,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Copy the root's `x` into everybody's. Cancelling ends the generation."""
        return self._lane.call(arguments.broadcast, x, None, "", root, label, timeout, stream)

    def broadcast_many(
        self,
        xs: Sequence[A],
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[list[A]]:
        """Broadcast each of a list of arrays, of any shapes and dtypes, as one operation.

        They are all on the host, or all on one GPU. Cancelling ends the generation.
        """
        return self._dispatcher.broadcast_many(xs, root, label, timeout, stream)

    def all_gather(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Every rank's `x`, in an array of shape `(size, *x.shape)`.

        `out` may also be flat, `(size * n, ...)`, and `x` may be this rank's slice of it.
        Cancelling ends the generation.
        """
        return self._lane.call(arguments.all_gather, x, out, "", 0, label, timeout, stream)

    def gather(
        self,
        x: A,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A | None]:
        """Every rank's `x`, stacked, on `root`; None elsewhere. Cancelling ends the generation."""
        return self._lane.call(arguments.gather, x, out, "", root, label, timeout, stream)

    def scatter(
        self,
        x: A | None,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Rank r gets the root's `x[r]`. The others pass None and `out`. Cancelling ends the generation."""
        return self._lane.call(arguments.scatter, x, out, "", root, label, timeout, stream)

    def reduce_scatter(
        self,
        x: A,
        op: ReduceOp = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Rank r gets the reduction of everybody's `x[r]`.

        With `out`, `x` may also be flat, `(size * n, ...)`, and `out` may be this rank's slice of it.
        Cancelling ends the generation.
        """
        return self._lane.call(arguments.reduce_scatter, x, out, op, 0, label, timeout, stream)

    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Row s of the result is `x[rank]` of rank s. Cancelling ends the generation."""
        return self._lane.call(arguments.all_to_all, x, out, "", 0, label, timeout, stream)

    def all_gather_v(
        self, x: A, *, label: str | None = None, timeout: float | None = None, stream: Any = None
    ) -> Work[list[A]]:
        """A list of every rank's `x`. First dimensions may differ. Cancelling ends the generation."""
        return self._dispatcher.collective(
            None, arguments.all_gather_v, x, None, "", 0, label, timeout, stream
        )

    def all_to_all_v(
        self,
        xs: Sequence[A],
        out: Sequence[A] | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[list[A]]:
        """Item s of the result is `xs[rank]` of rank s. First dimensions may differ.

        A rank that knows them may pass the arrays to fill, as `out`. Cancelling ends the generation.
        """
        return self._dispatcher.collective(
            None, arguments.all_to_all_v, xs, out, "", 0, label, timeout, stream
        )

    def all_gather_object(
        self, obj: Any, *, label: str | None = None, timeout: float | None = None
    ) -> Work[list[Any]]:
        """A list of copies of every rank's `obj`. Cancelling ends the generation.

        An object is plain data, which may hold NumPy arrays and CPU tensors. It is encoded at the call, but
        its arrays must be left alone until the work has ended.
        """
        return self._dispatcher.without_arrays(
            "all_gather_object", label, timeout, self._all_gather_object, obj
        )

    def gather_object(
        self, obj: Any, root: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[list[Any] | None]:
        """Copies of every rank's `obj` on `root`; None elsewhere. Cancelling ends the generation."""
        return self._dispatcher.without_arrays(
            "gather_object", label, timeout, self._gather_object, obj, root, root=root
        )

    def broadcast_object(
        self, obj: Any = None, root: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[Any]:
        """A copy of the root's `obj`. Cancelling ends the generation."""
        return self._dispatcher.without_arrays(
            "broadcast_object", label, timeout, self._broadcast_object, obj, root, root=root
        )

    def barrier(self, *, label: str | None = None, timeout: float | None = None) -> Work[None]:
        """Wait for all ranks, through the daemon. It never touches a GPU. Cancelling ends the generation."""
        return self._dispatcher.without_arrays("barrier", label, timeout, self._barrier, label)

    def send(
        self,
        x: ArrayLike,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[None]:
        """Send `x` to the `recv` of `dst` with the same tag, in order. It may wait for that `recv`.

        Cancelling ends the generation.
        """
        return self._lane.message(True, x, dst, tag, label, timeout, stream)

    def recv(
        self,
        y: A,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Receive into `y`, which has the shape and dtype that `src` sends. Waiting holds up nothing else.

        Cancelling is harmless before it is matched. After that, the message is either put back for the next
        `recv` (up to 32 KiB) or the generation ends; it is never lost in silence.
        """
        return self._lane.message(False, y, src, tag, label, timeout, stream)

    def send_object(
        self, obj: Any, dst: int, tag: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[None]:
        """Send `obj` to the `recv_object` of `dst` with the same tag, in order. It may wait for that call.

        Cancelling ends the generation.
        """
        return self._dispatcher.send_object(obj, dst, tag, label, timeout)

    def recv_object(
        self, src: int, tag: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[Any]:
        """The next object that `src` sends with this tag. Waiting holds up nothing else.

        Cancelling is harmless until an object of over 496 bytes has begun to arrive. Then it ends the
        generation.
        """
        return self._dispatcher.recv_object(src, tag, label, timeout)

    def exchange(
        self,
        send: Iterable[tuple[ArrayLike, int]] = (),
        recv: Iterable[tuple[ArrayLike, int]] = (),
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[list[Any]]:
        """Sends and receives, as `(array, rank)`, that progress together. Gives the received arrays.

        Cancelling ends the generation, unless there are only receives and none is matched.
        """
        return self._dispatcher.exchange(send, recv, tag, label, timeout, stream)

    def close(self) -> Work[None]:
        """Finish pending work, and free the channel's links. All its ranks close it.

        It raises the failure of work that nobody awaited. Cancelling it cancels the pending work.
        """
        return self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        return self._scope.close(error)

    def _all_gather_object(self, operation: Operation[Any], obj: Any) -> Steps[list[Any]]:
        return self._dispatcher.host.objects.all_gather(operation, pack(obj))

    def _gather_object(self, operation: Operation[Any], obj: Any, root: int) -> Steps[list[Any] | None]:
        return self._dispatcher.host.objects.gather(operation, pack(obj), int(root))

    def _broadcast_object(self, operation: Operation[Any], obj: Any, root: int) -> Steps[Any]:
        packed = pack(obj if root == self._lane.rank else None)
        return self._dispatcher.host.objects.broadcast(operation, packed, int(root))

    def _barrier(self, operation: Operation[None], label: str | None) -> Steps[None]:
        awaited = (self._dispatcher.arrive(operation, label, m.Ok),)
        while not awaited[0].done():
            yield awaited
        awaited[0].wait()


def scope_of(channel: Channel) -> Scope:
    """For the torch back end, which does some things that users cannot."""
    return channel._scope

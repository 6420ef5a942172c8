"""The operations that groups and channels share."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pgcomm._api import arguments
from pgcomm._api.dispatch import Dispatcher
from pgcomm._base import objects
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Work
from pgproto import messages as m

A = TypeVar("A")


class Channel(Dispatcher):
    """Operations among a group's ranks, in an order of their own. A `Group` is one too.

    Each method starts its operation at the call, and returns a `Work`. All ranks call a channel's
    collectives in one order, with the same shape, dtype, root, reduction and `label`. An array must be left
    alone until its work has ended. `timeout` counts from the call; None means the group's. `stream` is the
    CUDA stream that an operation on GPU arrays follows, if not the current one.
    """

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._place.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._place.size

    def all_reduce(
        self,
        x: A,
        op: str = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Reduce `x` over all ranks, in place or into `out`. `op` is sum, avg, prod, min or max.

        Cancelling ends the generation.
        """
        return self._collective(arguments.all_reduce, x, out, op, 0, label, timeout, stream)

    def reduce(
        self,
        x: A,
        root: int = 0,
        op: str = "sum",
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Reduce `x` in place on `root`. It is untouched elsewhere. Cancelling ends the generation."""
        return self._collective(arguments.reduce, x, None, op, root, label, timeout, stream)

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
        return self._collective(arguments.broadcast, x, None, "", root, label, timeout, stream)

    def broadcast_many(
        self, xs: Sequence[A], root: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[list[A]]:
        """Broadcast each of a list of host arrays, of any shapes and dtypes, as one operation.

        Cancelling ends the generation.
        """
        return self._broadcast_many(xs, root, label, timeout)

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
        return self._collective(arguments.all_gather, x, out, "", 0, label, timeout, stream)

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
        return self._collective(arguments.gather, x, out, "", root, label, timeout, stream)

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
        return self._collective(arguments.scatter, x, out, "", root, label, timeout, stream)

    def reduce_scatter(
        self,
        x: A,
        op: str = "sum",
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
        return self._collective(arguments.reduce_scatter, x, out, op, 0, label, timeout, stream)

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
        return self._collective(arguments.all_to_all, x, out, "", 0, label, timeout, stream)

    def all_gather_v(
        self, x: A, *, label: str | None = None, timeout: float | None = None, stream: Any = None
    ) -> Work[list[A]]:
        """A list of every rank's `x`. First dimensions may differ. Cancelling ends the generation."""
        return self._collective(arguments.all_gather_v, x, None, "", 0, label, timeout, stream)

    def all_to_all_v(
        self, xs: Sequence[A], *, label: str | None = None, timeout: float | None = None, stream: Any = None
    ) -> Work[list[A]]:
        """Item s of the result is `xs[rank]` of rank s. First dimensions may differ.

        Cancelling ends the generation.
        """
        return self._collective(arguments.all_to_all_v, xs, None, "", 0, label, timeout, stream)

    def all_gather_object(
        self, obj: Any, *, label: str | None = None, timeout: float | None = None
    ) -> Work[list[Any]]:
        """A list of every rank's `obj`: plain data, encoded at the call in one go, so keep it small.

        Cancelling ends the generation.
        """

        def prepare() -> tuple[Steps[list[Any]], None]:
            return self._host.all_gather_object(objects.encode(obj)), None

        return self._plain("all_gather_object", prepare, label, timeout)

    def broadcast_object(
        self, obj: Any = None, root: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[Any]:
        """A copy of the root's `obj`: plain data, encoded at the call in one go, so keep it small.

        Cancelling ends the generation.
        """

        def prepare() -> tuple[Steps[Any], int]:
            origin = arguments.rank_in(self._place, root, "root")
            encoded = objects.encode(obj) if origin == self.rank else None
            return self._host.broadcast_object(encoded, origin), origin

        return self._plain("broadcast_object", prepare, label, timeout)

    def barrier(self, *, label: str | None = None, timeout: float | None = None) -> Work[None]:
        """Wait for all ranks, through the daemon. It never touches a GPU. Cancelling ends the generation."""

        def steps() -> Steps[None]:
            yield from self._generation.ask(self._arrival(label), m.Ok)

        return self._plain("barrier", lambda: (steps(), None), label, timeout)

    def send(
        self,
        x: Any,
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
        return self._message("send", x, dst, tag, label, timeout, stream)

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
        return self._message("recv", y, src, tag, label, timeout, stream)

    def exchange(
        self,
        send: Iterable[tuple[Any, int]] = (),
        recv: Iterable[tuple[Any, int]] = (),
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[list[Any]]:
        """Sends and receives, as `(array, rank)`, that progress together. Gives the received arrays.

        Cancelling ends the generation, unless there are only receives and none is matched.
        """
        return self._exchange(send, recv, tag, label, timeout, stream)

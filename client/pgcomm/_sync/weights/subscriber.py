"""The inference server's side of weight sync between programs."""

import os
import socket
from collections.abc import AsyncIterator
from typing import Any

from pgcomm._api.group import Group
from pgcomm._base import settings
from pgcomm._base.arrays import Array
from pgcomm._base.errors import Error, GroupError, MismatchError, restate
from pgcomm._runtime.background import Opening, Task
from pgcomm._runtime.work import Work, until_done
from pgcomm._sync import memory
from pgcomm._sync.weights.batches import Header
from pgcomm._sync.weights.board import Board, Offer, short
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.destination import Destination
from pgcomm._sync.weights.flow import Inflow, Meter, Progress
from pgcomm._sync.weights.manifest import Manifest, decode
from pgcomm._sync.weights.presence import Presence

Named = tuple[str, Any]


class _Reception:
    """Takes in batch after batch. When a group fails through no fault of ours, it carries on in the next."""

    def __init__(self, presence: Presence, offer: Offer, destination: Destination, meter: Meter) -> None:
        self.destination = destination
        self._presence = presence
        self._offer = offer
        self._meter = meter
        self._timeout = presence.board.timeout + offer.timeout  # the publisher must be the first to time out
        self._group = presence.group_at_hand(offer)
        self._cause: GroupError | None = None
        self._header: Header | None = None
        self._flow = Inflow(Manifest([]), destination, meter)
        self._attached = False

    @property
    def has_everything(self) -> bool:
        return self._header is not None and self._header.last and self._flow.exhausted

    async def take(self) -> list[Named]:
        """The next arrays. An empty list once the publisher knows that all have arrived."""
        while True:
            if self._group is None:
                self._group = await Task(self._presence.enter(self._offer, self._cause))
            try:
                if not self._attached:
                    await self._begin_batch(self._group)
                if arrived := await self._flow.take():
                    return arrived
                await self._flow.complete()
            except _Refusal as refusal:
                raise refusal.error from None
            except GroupError as error:
                await self.release()
                self._group, self._cause = None, error
            else:
                if self.has_everything:
                    return []
            self._attached = False

    async def release(self) -> None:
        await self._flow.release()

    async def _begin_batch(self, group: Group) -> None:
        header = Header(*await group.broadcast_object(label="header", timeout=self._timeout))
        if self._header is None or header.number != self._header.number:
            manifest = decode(header.manifest)
            if misfit := self.destination.admit(manifest, header.last, header.whole):
                name, field, sent, here = misfit
                complaint = (
                    f"the {field} of {name!r} differs: the publisher has {sent}, and this subscriber {here}"
                )
                raise _Refusal(
                    MismatchError(complaint, [group.rank], field=field, values={0: sent, group.rank: here})
                )
            if header.whole:
                self._meter.total = manifest.nbytes
            self._header, self._flow = header, Inflow(manifest, self.destination, self._meter)
        await self._flow.attach(group, 0, header.resumed, lambda: self._timeout)
        self._attached = True


class _Refusal(Exception):
    """Carries a GroupError that this subscriber raises itself, past the handler of the group's own."""

    def __init__(self, error: GroupError) -> None:
        self.error = error


class _Incoming:
    """An offered push, until it is received, fails or is passed over."""

    def __init__(self, presence: Presence, offer: Offer, like: Array | None) -> None:
        self.offer = offer
        self.ended = False
        self.withdrawal: Work[None] | None = None
        self._presence = presence
        self._like = like
        self._reception: _Reception | None = None

    def begin(self, into: State | None, progress: Progress | None) -> None:
        if self._reception is not None or self.ended:
            raise ValueError("an update can be received only once, and only until the next is asked for")
        arrays = None if into is None else memory.inspect_all(into, "into", writable=True)
        destination = Destination(arrays, self._like)
        self._reception = _Reception(self._presence, self.offer, destination, Meter(progress))

    async def take(self) -> list[Named]:
        reception = self._reception
        if reception is None or self.ended:
            raise ValueError("this update was passed over when the next was asked for")
        try:
            if arrived := await reception.take():
                return arrived
        except GeneratorExit:
            self.pass_over()
            raise
        except BaseException as error:
            await self._withdraw(error)
            await reception.release()
            if not isinstance(error, Error):
                raise
            if not reception.has_everything:
                raise self._explained(error, reception.destination) from None
        self.ended = True
        self._presence.acknowledge(self.offer)
        return []

    def _explained(self, error: Error, destination: Destination) -> GroupError:
        context = f"could not receive version {self.offer.version!r} of {self._presence.board.name!r}"
        if destination.in_place and destination.touched:
            context += ", so into= now holds mixed weights, old and new"
        restated = restate(error, context)
        return restated if isinstance(restated, GroupError) else GroupError(str(restated))

    def _withdraw(self, error: BaseException) -> Work[None]:
        self.ended = True
        self.withdrawal = self.withdrawal or Task(self._presence.withdraw(error))
        return self.withdrawal

    def pass_over(self) -> None:
        if not self.ended:
            self._withdraw(GroupError(f"subscriber {self._presence.id!r} passed the update over"))


class Update:
    """One push, as it reaches one subscriber. Receive it once, or iterate over its `(name, array)` once.

    The publisher and the other subscribers wait for that. Going on to the next update passes this one over.
    """

    def __init__(self, name: str, incoming: _Incoming) -> None:
        self._name = name
        self._incoming = incoming

    def __repr__(self) -> str:
        return f"<pgcomm update of {self._name!r}: version {self.version!r}>"

    @property
    def version(self) -> Any:
        """What the publisher passed to `push`."""
        return self._incoming.offer.version

    async def receive(self, into: State | None = None, *, progress: Progress | None = None) -> dict[str, Any]:
        """All the arrays, by name: new ones, or those of `into`, overwritten.

        Names, shapes and dtypes are checked before `into` is written; for a stream, as each array comes.
        A failure is a `GroupError`. After that, or cancelling, the subscription goes on, but `into` may hold
        a mix of old and new weights. `progress(done, total)` is told the bytes so far.
        """
        self._incoming.begin(into, progress)
        state: dict[str, Any] = {}
        while arrived := await self._incoming.take():
            state.update(arrived)
        return state

    async def __aiter__(self) -> AsyncIterator[Named]:
        self._incoming.begin(None, None)
        try:
            while arrived := await self._incoming.take():
                while arrived:
                    yield arrived.pop(0)  # the caller decides how long an array lives
        finally:
            self._incoming.pass_over()


class Subscription:
    """An asynchronous iterator of `Update`, with no deadline. `subscribe` makes it, and closing ends it."""

    def __init__(self, presence: Presence, like: Array | None) -> None:
        self._presence = presence
        self._like = like
        self._latest: _Incoming | None = None

    @property
    def id(self) -> str:
        """The name under which the publisher sees this subscriber."""
        return self._presence.id

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> Update:
        """Cancelling is harmless."""
        if self._latest is not None:
            self._latest.pass_over()
        if (offer := await Task(self._offer_after(self._latest))) is None:
            raise StopAsyncIteration
        self._latest = _Incoming(self._presence, offer, self._like)
        return Update(self._presence.board.name, self._latest)

    def close(self) -> Work[None]:
        """Unsubscribe. An update that is under way fails."""
        return self.__aexit__(None, None, None)

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        unfinished = self._latest is not None and not self._latest.ended
        return Task(self._presence.close(error or GroupError("it unsubscribed") if unfinished else None))

    async def _offer_after(self, last: _Incoming | None) -> Offer | None:
        if last is not None and last.withdrawal is not None:
            await until_done(last.withdrawal)
        return await self._presence.next_offer(None if last is None else last.offer.push)


def subscribe(
    url: str | None = None,
    *,
    job: str | None = None,
    name: str = "weights",
    id: str | None = None,
    like: Any = None,
    token: str | None = None,
    timeout: float = settings.TIMEOUT,
    liveness: float = settings.LIVENESS,
) -> Opening[Subscription]:
    """Subscribe to `name`: `await subscribe(...)`, or `async with subscribe(...) as updates`.

    It gets every later push, by this publisher and its successors. An `id` that a live subscriber has is a
    `JoinError`. New arrays are in the library and on the device of `like` (default: NumPy). `timeout` bounds
    the wait for the daemon, and for a publisher that stalls during a push. Cancelling leaves nothing open.
    """
    board = Board.checked(url, job, name, token, timeout, liveness)
    made_up = f"{socket.gethostname()[:40]}-{os.getpid()}-{os.urandom(2).hex()}"
    presence = Presence(board, made_up if id is None else short(id, "id"))
    model = None if like is None else memory.inspect("like", like).new((0,))

    async def open_subscription() -> Subscription:
        await presence.open()
        return Subscription(presence, model)

    return Opening(open_subscription())

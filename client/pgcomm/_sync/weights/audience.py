"""The publisher's dealings with the board: who listens, who is dropped, and which group carries a push.

Its coroutines run on the background thread.
"""

import asyncio
import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pgcomm._api.group import Group
from pgcomm._base.errors import Error, GroupError, GroupTimeout, PeerError, StoreTimeout, TransportError
from pgcomm._control.store import Store
from pgcomm._runtime import objects
from pgcomm._sync.weights.board import Board, Offer, id_of, leave, read_receipt, unless
from pgproto.text import duration

ROLL_CALL = 2.0  # for a suspect to show that it was only held up by another


@dataclass(slots=True)
class Delivery:
    """The state of one push. Subscribers go by their keys."""

    version: Any
    timeout: float
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    begun: bool = False
    members: list[str] = field(default_factory=list)  # those that it is still on its way to
    suspects: dict[str, GroupError] = field(default_factory=dict)
    delivered: list[str] = field(default_factory=list)
    failed: dict[str, GroupError] = field(default_factory=dict)


class Audience:
    def __init__(self, board: Board, seat: Group, store: Store) -> None:
        self.board = board
        self.group: Group | None = None
        self.delivery: Delivery | None = None
        self._closed = False
        self._seat = seat
        self._store = store
        self._group_name: str | None = None
        self._roster: list[str] = []  # of the group, from rank 1
        self._versions: dict[str, Any] = {}  # known here a moment before the subscribers' keys show them

    @classmethod
    async def open(cls, board: Board) -> "Audience":
        seat, store = await board.claim("publisher"), None
        try:
            store = await board.connect()
            await store.delete(board.offer_key)  # a dead publisher's
        except BaseException:
            await leave(store)
            await leave(seat)
            raise
        return cls(board, seat, store)

    async def close(self) -> None:
        self._closed = True
        try:
            await self.disband(None if self.delivery is None else Error("the publisher was closed"))
            await leave(self._store)
        finally:
            await leave(self._seat)

    async def census(self, at_least: int, timeout: float) -> dict[str, Any]:
        if self.delivery is None:
            await self._bury()
        prefix = self.board.subscriber_prefix()
        changes = self._store.watch(prefix)
        try:
            found = await self._versions_by_id()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                    while len(found) < at_least and (change := await anext(changes, None)):
                        if (id_of(change.key) in found) == (change.value is None):
                            found = await self._versions_by_id()
        finally:
            await changes.aclose()
        if len(found) < at_least:
            raise StoreTimeout(
                f"{self.board.name!r} has {len(found)} of {at_least} subscribers "
                f"after {duration(timeout)}: {sorted(found)[:20]}"
            )
        return found

    async def _versions_by_id(self) -> dict[str, Any]:
        keys = await self._store.keys(self.board.subscriber_prefix())
        values = await asyncio.gather(*map(self._store.peek, keys))
        return {
            id_of(key): self._versions.get(key, read_receipt(value).version)
            for key, value in zip(keys, values, strict=True)
            if value is not None
        }

    async def _begin(self, delivery: Delivery) -> None:
        """Find out whom the push is for, and whether this process is still the publisher."""
        delivery.begun = True
        listing = self._store.keys(self.board.subscriber_prefix())
        _, delivery.members = await asyncio.gather(self._seat.members(), listing)
        if delivery.members != self._roster:
            await self._bury()
            await self.disband()

    async def convene(self, delivery: Delivery) -> Group | None:
        """Offer the push until all who are left are in one group. None if nobody is."""
        if not delivery.begun:
            await self._begin(delivery)
        while delivery.members:
            if self.group is None:
                self._group_name, self._roster = f"push {os.urandom(4).hex()}", list(delivery.members)
            await self._post(delivery, self._group_name)
            self.group = self.group or await self._form(delivery)
            if self.group is not None:
                return self.group
        return None

    async def _form(self, delivery: Delivery) -> Group | None:
        assert self._group_name is not None
        suspected = any(key in delivery.suspects for key in delivery.members)
        timeout = min(delivery.timeout, ROLL_CALL) if suspected else delivery.timeout
        joining = self.board.join(self._group_name, 0, len(self._roster) + 1, timeout)
        try:
            group = await unless(self._notice_leavers(delivery), joining)
        except GroupTimeout as error:
            absent = self._keys_of(error.ranks)
            if suspected:  # the others had less time than they are owed
                absent = [key for key in absent if key in delivery.suspects]
            for key in absent if absent or suspected else self._roster:
                await self._drop(key, delivery.suspects.get(key, error))
            delivery.suspects.clear()
            return None
        if group is not None and delivery.members != self._roster:
            await self._post(delivery, None)
            await leave(group)
            return None
        return group

    async def _notice_leavers(self, delivery: Delivery) -> None:
        """Ends when a member will not come: it has gone, or it had the whole push before a group failed."""
        prefix = self.board.subscriber_prefix()
        changes = self._store.watch(prefix)
        try:
            present = set(await self._store.keys(prefix))
            news: dict[str, bytes | None] = {key: None for key in delivery.members if key not in present}
            while not news:
                key, value = await anext(changes)
                if key in self._roster and (value is None or read_receipt(value).push == delivery.id):
                    news[key] = value
        finally:
            await changes.aclose()
        for key, value in news.items():
            delivery.members.remove(key)
            if value is None:
                delivery.failed[key] = PeerError(f"subscriber {id_of(key)!r} left, or passed the update over")
            else:
                delivery.delivered.append(key)
        await self._post(delivery, None)  # first, so that nobody takes the end of the join for our death

    async def recover(self, delivery: Delivery, error: GroupError, progressed: bool) -> None:
        """The group has failed: drop those who are sure to be at fault.

        A timeout also names those who were only waiting behind a frozen rank, and a broken link has two ends.
        So they are suspects at first, and are dropped if they miss the roll call or are named again.
        """
        named = self._keys_of(error.ends if isinstance(error, TransportError) else error.ranks)
        if not named and not progressed:
            named = self._roster
        guilty = named if isinstance(error, PeerError) else [key for key in named if key in delivery.suspects]
        delivery.suspects = {} if guilty else delivery.suspects | dict.fromkeys(named, error)
        for key in guilty:
            await self._drop(key, error)
        await self.disband()

    def conclude(self, delivery: Delivery) -> None:
        """From any thread, when a push has ended in any way."""
        known = {key: self._versions[key] for key in self._roster if key in self._versions}
        self._versions = known | dict.fromkeys(delivery.delivered, delivery.version)
        self.delivery = None
        resting = Offer(None, self._group_name, [])
        if not self._closed:
            self._store.set(self.board.offer_key, objects.encode(resting), ephemeral=True)

    async def disband(self, error: BaseException | None = None) -> None:
        group, self.group, self._group_name = self.group, None, None
        await leave(group, error)

    async def _bury(self) -> None:
        """A subscriber's key outlives it by `liveness`, but its group knows of its death at once."""
        group, roster = self.group, self._roster
        try:
            if group is not None:
                await group.members()
        except GroupError as error:
            for rank in filter(None, error.ranks):
                await self._drop(roster[rank - 1], error)
            if self.group is group and self.delivery is None:
                await self.disband()

    async def _drop(self, key: str, error: GroupError) -> None:
        """If it lives, it puts its key back once it is ready for an update. So it delays only one push."""
        if self.delivery is not None and key in self.delivery.members:
            self.delivery.members.remove(key)
            self.delivery.failed[key] = error
        await self._store.delete(key)

    def _keys_of(self, ranks: Sequence[int]) -> list[str]:
        return [self._roster[rank - 1] for rank in ranks if rank]

    async def _post(self, delivery: Delivery, group: str | None) -> None:
        offer = Offer(delivery.id, group, delivery.members, delivery.version, delivery.timeout)
        await self._store.set(self.board.offer_key, objects.encode(offer), ephemeral=True)

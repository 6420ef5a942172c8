"""One update on one rank of a subscriber, from its offer to the party's decision."""

import asyncio
import contextlib
import hashlib
import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from pgcomm._runtime import objects
from pgcomm._sync.procedure import describe
from pgcomm._sync.weights.destination import Destination
from pgcomm._sync.weights.feed import PATIENCE, Feed
from pgcomm._sync.weights.manifest import Manifest, decode
from pgcomm._sync.weights.messages import Ask, Done, Had, Offer, Query, as_number
from pgcomm._sync.weights.party import BACK, DONE, READY
from pgcomm._sync.weights.plan import Misfit, Parcel, Plan
from pgcomm._sync.weights.presence import Presence
from pgcomm._sync.weights.relay import Line, Relay
from pgcomm._sync.weights.tasks import Tasks, outwait
from pgcomm._sync.weights.transfer import fetch
from pgcomm.errors import Error, GroupError, GroupTimeout, MismatchError, PeerError, restate
from pgproto.text import duration

UNDER_WAY = 4  # parcels, or two if the caller takes the arrays one by one
VERDICT_TIMEOUT = 30.0  # for the daemon to tell what the party has decided


class News(NamedTuple):
    arrived: dict[str, Any]
    done: int  # bytes
    total: int | None
    over: bool
    error: Exception | None = None


class Declined(GroupError):
    """The caller does not want this version."""


class Reception:
    _feed: Feed
    _to: Destination

    def __init__(self, presence: Presence, number: int, offer: Offer, feed: Feed | None) -> None:
        self.offer = offer
        self.error: Exception | None = None
        self.passed_over = False
        self._presence = presence
        self._changed = presence.changed
        self._party = presence.party
        self._number = number
        self._ballot = self._party.ballot(number)
        self._offered_on = feed
        self._timeout = presence.board.timeout + offer.timeout  # the publisher must be the first to time out
        self._patience = min(PATIENCE, math.inf if offer.kept else offer.timeout / 4)
        self._stop: Exception | None = None
        self._begun = self._one_by_one = self._stepwise = self._paused = self._voted_done = False
        self._arrived: dict[str, Any] = {}
        self._done = 0
        self._total: int | None = None
        self._base: int | None = None
        self._upstream: Line | None = None
        self._relay: Relay | None = None
        self._flights = Tasks()
        self._task = presence.receptions.start(self._run())
        self._task.add_done_callback(lambda _: self._changed.notify())

    # For the caller's thread, as tasks

    async def begin(self, to: Destination, one_by_one: bool, stepwise: bool) -> News:
        """`stepwise` waits for the caller after each parcel, and `one_by_one` after each array."""
        self._to, self._one_by_one, self._stepwise, self._begun = to, one_by_one, stepwise, True
        return await self.step()

    async def step(self) -> News:
        self._paused = False
        self._changed.notify()
        await self._changed.until(lambda: self._paused or self._task.done())
        if self._task.done():
            to, self._to = self._to, Destination(None, None)  # the caller's arrays are not kept alive
            if self.error is not None:
                await self._come_back()
                return News({}, 0, None, True, self._explained(self.error, to.in_place and to.touched))
        return self._news()

    async def stop(self, error: Exception) -> News | None:
        """Returns once the arrays are free. It gives the last news if it was too late, and has succeeded."""
        self._stop = self._stop or error
        self._changed.notify()
        await outwait(self._task)
        return self._news() if self.error is None else None

    def _news(self) -> News:
        """The caller empties `arrived`, so that a cancellation on the way loses nothing."""
        return News(self._arrived, self._done, self._total, self._task.done())

    # Receiving

    async def _run(self) -> None:
        presence, offer = self._presence, self.offer
        highest = max(presence.status.highest, as_number(objects.decode(offer.version)))
        presence.status = presence.status._replace(highest=highest)  # which only a later publisher needs
        try:
            await self._receive()
        except Exception as error:
            await self._fail(error)
        if self.error is None:
            presence.status = presence.status._replace(held=offer.push, version=offer.version)
            if presence.feed is not None:
                presence.feed.tell(Done(offer.push, offer.version, None))
            if not self._one_by_one:
                presence.holdings.add(offer.push, self._to.footprint)

    async def _receive(self) -> None:
        presence, party, offer = self._presence, self._party, self.offer
        await self._until(
            lambda: self._offered_on or (presence.feed and not presence.feed.error), self._timeout
        )
        feed = self._offered_on or presence.feed
        assert feed is not None
        self._feed = feed
        await self._until(lambda: self._begun and not feed.error, math.inf)
        batch, last = 0, False
        while not last:
            manifest, last = await self._next_batch()
            plan = await self._to.admit(manifest, offer.ties_known, last, offer.relayed or self._one_by_one)
            if batch == 0:
                await self._set_out(plan)
            await self._take(batch, plan)
            batch += 1
            if not last:
                feed.tell(Had(offer.push, batch), 0)
        await self._to.verify()
        if self._relay is not None:
            await self._relay.pass_on()
            await self._relay.close()
        await self._until(lambda: True, 0)
        self._voted_done = True
        party.vote(self._number, DONE)
        # The others may have all that they need, whatever has become of the publisher.
        await self._until(lambda: party.all_voted(self._ballot, DONE) or feed.error, self._timeout)
        if not await self._changed.until(
            lambda: self._ballot.objection or party.all_voted(self._ballot, DONE), PATIENCE
        ):
            raise feed.error or GroupError("no verdict")
        await self._until(lambda: party.all_voted(self._ballot, DONE), 0)

    async def _next_batch(self) -> tuple[Manifest, bool]:
        if self.offer.manifest is not None:
            return await decode(self.offer.manifest), True
        batches = self._presence.batches
        await self._until(lambda: batches and batches[0].push == self.offer.push, self._timeout)
        _, encoded, last = batches.popleft()
        return await decode(encoded), last

    async def _set_out(self, plan: Plan) -> None:
        """No rank writes until all have come, and have found that their arrays fit."""
        presence, offer = self._presence, self.offer
        self._total = None if offer.manifest is None else plan.nbytes
        self._party.vote(self._number, READY)
        await self._until(
            lambda: self._party.all_voted(self._ballot, READY) and not self._feed.error, self._timeout
        )
        if self._to.in_place and (overwritten := presence.holdings.overwrite(self._to.footprint)):
            self._base = overwritten[0] if offer.kept else None
            if presence.status.held in overwritten:
                presence.announce(held=None, version=None)
        if offer.relayed:
            needs = hashlib.sha256(repr(self._base).encode())
            for parcel in plan.parcels:
                needs.update(b"%d" % parcel.holder + parcel.pieces)
            presence.route = None
            self._feed.tell(Query(offer.push, needs.digest()), 0)
            await self._until(lambda: presence.route and presence.route.push == offer.push, self._timeout)
            route: Any = presence.route
            self._upstream, downstream = presence.lines.along(route)
            if downstream is not None:
                self._relay = Relay(offer.push, downstream, self._patience, self._changed)
            self._patience *= 1 + route.position / 16

    async def _take(self, batch: int, plan: Plan) -> None:
        if self._relay is not None:
            self._relay.expect(plan)
        coming, flying = deque(plan.parcels), deque[asyncio.Task[None]]()
        await self._hand_over(0)
        for landed, parcel in enumerate(plan.parcels, 1):
            while coming and len(flying) < (2 if self._one_by_one else UNDER_WAY):
                flying.append(self._flights.start(self._fetch(batch, coming.popleft())))
                flying[-1].add_done_callback(lambda _: self._changed.notify())
            oldest = flying.popleft()
            if self._upstream is not None and not await self._wait(oldest.done, self._patience):
                self._upstream.drop("a neighbour in the chain was too slow")
            await self._until(oldest.done, self._timeout)
            if self.error is not None:
                raise self.error
            self._done += parcel.nbytes
            await self._hand_over(landed)

    async def _fetch(self, batch: int, parcel: Parcel) -> None:
        to, line, cargo = self._to, self._upstream, None
        try:
            views = to.views_for(parcel)
            patchable = self._base is not None and to.can_patch(parcel, views)

            def ask() -> Ask:
                base = self._base if patchable else None
                return Ask(self.offer.push, batch, parcel.holder, parcel.pieces, parcel.device, base)

            if line is not None:
                await self._changed.until(lambda: line.feed or line.is_over)
            if line is not None and line.feed is not None and not line.is_over:
                with contextlib.suppress(Error):  # then what is there may be anything
                    cargo = await fetch(line.feed, 0, ask(), parcel, views, to)
                self._base = self._base if cargo is not None or line.is_over else None
            # A delta that does not give the publisher's bits shows that the arrays were altered.
            while (
                cargo := cargo or await fetch(self._feed, parcel.holder, ask(), parcel, views, to)
            ) is None:
                self._base = None
        except Exception as error:
            self.error = self.error or error
        else:
            if self._relay is not None:
                self._relay.put(batch, parcel, cargo)

    async def _hand_over(self, landed: int) -> None:
        await self._to.hand_over(landed, self._arrived)
        if self._arrived if self._one_by_one else self._stepwise and landed:
            if self._one_by_one and self._relay is not None:
                await self._relay.pass_on()
            start, self._paused = monotonic(), True
            self._changed.notify()
            if self._relay is not None:
                await self._wait(self._is_resumed, self._patience)
                self._relay.spend(monotonic() - start)
            await self._until(self._is_resumed, math.inf)

    def _is_resumed(self) -> bool:
        return not self._paused

    async def _wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """False if the time ran out. It raises if the update cannot go on."""
        presence, party = self._presence, self._party

        def obstacle() -> Exception | None:
            if presence.closed:
                return GroupError("it unsubscribed")
            if (objection := self._ballot.objection) is not None:
                return PeerError(
                    f"rank {objection.rank} of this subscriber failed: {objection.text}", [objection.rank]
                )
            return self._stop or party.failure or (GroupError("it unsubscribed") if party.disbanded else None)

        def is_cut_off() -> Exception | None:
            return self._feed.error if hasattr(self, "_feed") else None

        await self._changed.until(lambda: condition() or obstacle() or is_cut_off(), timeout)
        if error := obstacle() or (None if condition() else is_cut_off()):
            raise error
        return bool(condition())

    async def _until(self, condition: Callable[[], object], timeout: float) -> None:
        if not await self._wait(condition, timeout):
            raise GroupTimeout(
                f"the publisher, or another rank of this subscriber, did not go on within {duration(timeout)}"
            )

    # Failing

    async def _fail(self, error: Exception) -> None:
        party, ballot = self._party, self._ballot
        if isinstance(error, Misfit):
            name, field, sent, here = error.args
            rank = self._feed.group.rank
            complaint = (
                f"the {field} of {name!r} differs: the publisher has {sent}, and this subscriber {here}"
            )
            error = MismatchError(complaint, [rank], field=field, values={0: sent, rank: here})
        reason = str(error) if isinstance(error, Error) else describe(error)
        party.object(self._number, reason, isinstance(error, MismatchError | Declined))
        decided = await self._changed.until(
            lambda: ballot.objection or party.all_voted(ballot, DONE) or party.failure or party.disbanded,
            VERDICT_TIMEOUT if self._voted_done else PATIENCE,
        )
        if party.all_voted(ballot, DONE):
            return
        if self._voted_done and not decided and party.group is not None:
            party.group.abort("a rank cannot learn whether the others have taken an update")
        self.error = error
        if ballot.objection is not None and ballot.objection.declines:
            self._presence.announce(declined=self.offer.push)
        if feed := getattr(self, "_feed", None):
            # Parcels that are on their way, to any rank, can be stopped only by ending the feed.
            if self._flights or (party.size > 1 and party.all_voted(ballot, READY)) or not decided:
                feed.abort(reason)
            feed.tell(Done(self.offer.push, self.offer.version, reason))
        if self._upstream is not None:
            self._upstream.drop(reason)
        await self._flights.stop()
        if self._relay is not None:
            await self._relay.close()
        self._arrived = {}

    async def _come_back(self) -> None:
        """A subscriber that has let a push time out is not waited for again until its callers know."""
        presence, party = self._presence, self._party
        if not self.offer.kept and not presence.closed:
            party.vote(self._number, BACK)
            await self._changed.until(
                lambda: party.rank in self._ballot.votes[BACK] or party.failure, PATIENCE
            )
            if party.all_voted(self._ballot, BACK):
                with contextlib.suppress(Error):
                    key = presence.board.key("back", presence.id)
                    await presence.store.set(key, b"%d" % self.offer.push, ephemeral=True, timeout=PATIENCE)

    def _explained(self, error: Exception, mixed: bool) -> Exception:
        if not isinstance(error, Error):
            return error
        version, name = objects.decode(self.offer.version), self._presence.board.name
        context = f"could not receive version {version!r} of {name!r}"
        if mixed:
            context += ", so into= now holds mixed weights, old and new"
        restated = restate(error, context)
        return (
            restated
            if isinstance(restated, GroupError) and type(restated) is not Declined
            else GroupError(str(restated))
        )

"""One update on one rank of a subscriber, from its offer to the replica's decision."""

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
from pgcomm._sync.weights.feed import GRACE, Feed
from pgcomm._sync.weights.manifest import Manifest, decode
from pgcomm._sync.weights.messages import Done, Offer, Received, Request, RouteRequest, as_number
from pgcomm._sync.weights.plan import Bucket, Mismatch, Plan
from pgcomm._sync.weights.subscribing.relay import Neighbour, Relay
from pgcomm._sync.weights.subscribing.replica import BACK, DONE, READY
from pgcomm._sync.weights.subscribing.session import SubscriberSession
from pgcomm._sync.weights.tasks import Tasks, wait_shielded
from pgcomm._sync.weights.transfer import fetch
from pgcomm.errors import Error, GroupError, GroupTimeout, MismatchError, PeerError, restate
from pgproto.text import duration

UNDER_WAY = 4  # buckets, or two if the caller takes the arrays one by one
VERDICT_TIMEOUT = 30.0  # for the daemon to tell what the replica has decided


class Report(NamedTuple):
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

    def __init__(self, session: SubscriberSession, number: int, offer: Offer, feed: Feed | None) -> None:
        self.offer = offer
        self.error: Exception | None = None
        self.passed_over = False
        self._session = session
        self._changed = session.changed
        self._replica = session.replica
        self._number = number
        self._ballot = self._replica.ballot(number)
        self._offered_on = feed
        self._timeout = session.topic.timeout + offer.timeout  # the publisher must be the first to time out
        self._grace = min(GRACE, math.inf if offer.kept else offer.timeout / 4)
        self._stop: Exception | None = None
        self._begun = self._one_by_one = self._stepwise = self._paused = self._voted_done = False
        self._arrived: dict[str, Any] = {}
        self._done = 0
        self._total: int | None = None
        self._base: int | None = None
        self._upstream: Neighbour | None = None
        self._relay: Relay | None = None
        self._fetches = Tasks()
        self._task = session.receptions.start(self._run())
        self._task.add_done_callback(lambda _: self._changed.notify())

    # For the caller's thread, as tasks

    async def begin(self, to: Destination, one_by_one: bool, stepwise: bool) -> Report:
        """`stepwise` waits for the caller after each bucket, and `one_by_one` after each array."""
        self._to, self._one_by_one, self._stepwise, self._begun = to, one_by_one, stepwise, True
        return await self.step()

    async def step(self) -> Report:
        self._paused = False
        self._changed.notify()
        await self._changed.until(lambda: self._paused or self._task.done())
        if self._task.done():
            to, self._to = self._to, Destination(None, None)  # the caller's arrays are not kept alive
            if self.error is not None:
                await self._come_back()
                return Report({}, 0, None, True, self._explained(self.error, to.in_place and to.touched))
        return self._report()

    async def stop(self, error: Exception) -> Report | None:
        """Returns once the arrays are free. It gives the last news if it was too late, and has succeeded."""
        self._stop = self._stop or error
        self._changed.notify()
        await wait_shielded(self._task)
        return self._report() if self.error is None else None

    def _report(self) -> Report:
        """The caller empties `arrived`, so that a cancellation on the way loses nothing."""
        return Report(self._arrived, self._done, self._total, self._task.done())

    # Receiving

    async def _run(self) -> None:
        session, offer = self._session, self.offer
        highest = max(session.status.highest, as_number(objects.decode(offer.version)))
        session.status = session.status._replace(highest=highest)  # which only a later publisher needs
        try:
            await self._receive()
        except Exception as error:
            await self._fail(error)
        if self.error is None:
            session.status = session.status._replace(held=offer.push, version=offer.version)
            if session.feed is not None:
                session.feed.tell(Done(offer.push, offer.version, None))
            if not self._one_by_one:
                session.holdings.add(offer.push, self._to.footprint, self._to.in_place)

    async def _receive(self) -> None:
        session, replica, offer = self._session, self._replica, self.offer
        await self._until(
            lambda: self._offered_on or (session.feed and not session.feed.error), self._timeout
        )
        feed = self._offered_on or session.feed
        assert feed is not None
        self._feed = feed
        await self._until(lambda: self._begun and not feed.error, math.inf)
        batch, last = 0, False
        while not last:
            manifest, last = await self._next_batch()
            plan = await self._to.admit(manifest, offer.ties_known, last, offer.relayed or self._one_by_one)
            if batch == 0:
                await self._get_ready(plan)
            await self._take(batch, plan)
            batch += 1
            if not last:
                feed.tell(Received(offer.push, batch), 0)
        await self._to.verify()
        if self._relay is not None:
            await self._relay.pass_on()
            await self._relay.close()
        await self._until(lambda: True, 0)
        self._voted_done = True
        replica.vote(self._number, DONE)

        def all_done() -> bool:
            return replica.all_voted(self._ballot, DONE)

        await self._until(lambda: all_done() or feed.error, self._timeout)
        # The others may have all that they need, whatever has become of the publisher.
        await self._changed.until(lambda: all_done() or self._ballot.objection or replica.failure, GRACE)
        await self._until(all_done, 0)

    async def _next_batch(self) -> tuple[Manifest, bool]:
        if self.offer.manifest is not None:
            return await decode(self.offer.manifest), True
        batches = self._session.batches
        await self._until(lambda: batches and batches[0].push == self.offer.push, self._timeout)
        _, encoded, last = batches.popleft()
        return await decode(encoded), last

    async def _get_ready(self, plan: Plan) -> None:
        """No rank writes until all have come, and have found that their arrays fit."""
        session, offer = self._session, self.offer
        self._total = None if offer.manifest is None else plan.nbytes
        self._replica.vote(self._number, READY)
        await self._until(
            lambda: self._replica.all_voted(self._ballot, READY) and not self._feed.error, self._timeout
        )
        if self._to.in_place:
            overwritten = session.holdings.overwrite(self._to.footprint)
            self._base = overwritten[0] if overwritten and offer.kept else None
            # New arrays may have been copied here. Only a version received in place can be elsewhere.
            if session.status.held in overwritten or session.status.held != session.holdings.latest_in_place:
                session.announce(held=None, version=None)
        if offer.relayed:
            needs = hashlib.sha256(repr(self._base).encode())
            for bucket in plan.buckets:
                needs.update(b"%d" % bucket.holder + bucket.pieces)
            session.route = None
            self._feed.tell(RouteRequest(offer.push, needs.digest()), 0)
            await self._until(lambda: session.route and session.route.push == offer.push, self._timeout)
            route: Any = session.route
            self._upstream, downstream = session.neighbours.along(route)
            if downstream is not None:
                self._relay = Relay(offer.push, downstream, self._grace, self._changed)
            self._grace *= 1 + route.position / 16

    async def _take(self, batch: int, plan: Plan) -> None:
        if self._relay is not None:
            self._relay.expect(plan)
        coming, fetching = deque(plan.buckets), deque[asyncio.Task[None]]()
        await self._hand_over(0)
        for arrived_count, bucket in enumerate(plan.buckets, 1):
            while coming and len(fetching) < (2 if self._one_by_one else UNDER_WAY):
                fetching.append(self._fetches.start(self._fetch(batch, coming.popleft())))
                fetching[-1].add_done_callback(lambda _: self._changed.notify())
            oldest = fetching.popleft()
            if self._upstream is not None and not await self._wait(oldest.done, self._grace):
                self._upstream.drop("a neighbour in the chain was too slow")
            await self._until(oldest.done, self._timeout)
            if self.error is not None:
                raise self.error
            self._done += bucket.nbytes
            await self._hand_over(arrived_count)

    async def _fetch(self, batch: int, bucket: Bucket) -> None:
        to, neighbour, payload = self._to, self._upstream, None
        try:
            views = to.views_for(bucket)
            patchable = self._base is not None and to.can_patch(bucket, views)

            def request() -> Request:
                base = self._base if patchable else None
                return Request(self.offer.push, batch, bucket.holder, bucket.pieces, bucket.device, base)

            if neighbour is not None:
                await self._changed.until(lambda: neighbour.feed or neighbour.is_over)
            if neighbour is not None and neighbour.feed is not None and not neighbour.is_over:
                with contextlib.suppress(Error):  # then what is there may be anything
                    payload = await fetch(neighbour.feed, 0, request(), bucket, views, to)
                self._base = self._base if payload is not None or neighbour.is_over else None
            # A delta that does not give the publisher's bits shows that the arrays were altered.
            while (
                payload := payload or await fetch(self._feed, bucket.holder, request(), bucket, views, to)
            ) is None:
                self._base = None
        except Exception as error:
            self.error = self.error or error
        else:
            if self._relay is not None:
                self._relay.put(batch, bucket, payload)

    async def _hand_over(self, arrived_count: int) -> None:
        await self._to.hand_over(arrived_count, self._arrived)
        if self._arrived if self._one_by_one else self._stepwise and arrived_count:
            if self._one_by_one and self._relay is not None:
                await self._relay.pass_on()
            start, self._paused = monotonic(), True
            self._changed.notify()
            if self._relay is not None:
                await self._wait(self._is_resumed, self._grace)
                self._relay.spend(monotonic() - start)
            await self._until(self._is_resumed, math.inf)

    def _is_resumed(self) -> bool:
        return not self._paused

    async def _wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """False if the time ran out. It raises if the update cannot go on."""
        session, replica = self._session, self._replica

        def obstacle() -> Exception | None:
            if session.closed:
                return GroupError("it unsubscribed")
            if (objection := self._ballot.objection) is not None:
                return PeerError(
                    f"rank {objection.rank} of this subscriber failed: {objection.text}", [objection.rank]
                )
            return self._stop or replica.failure or (GroupError("it unsubscribed") if replica.ended else None)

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
        replica, ballot = self._replica, self._ballot
        if isinstance(error, Mismatch):
            name, field, sent, here = error.args
            rank = self._feed.group.rank
            complaint = (
                f"the {field} of {name!r} differs: the publisher has {sent}, and this subscriber {here}"
            )
            error = MismatchError(complaint, [rank], field=field, values={0: sent, rank: here})
        reason = str(error) if isinstance(error, Error) else describe(error)
        replica.object(self._number, reason, isinstance(error, MismatchError | Declined))
        decided = await self._changed.until(
            lambda: ballot.objection or replica.all_voted(ballot, DONE) or replica.failure or replica.ended,
            VERDICT_TIMEOUT if self._voted_done else GRACE,
        )
        if replica.all_voted(ballot, DONE):
            return
        if self._voted_done and not decided and replica.group is not None:
            replica.group.abort("a rank cannot learn whether the others have taken an update")
        self.error = error
        if ballot.objection is not None and ballot.objection.declines:
            self._session.announce(declined=self.offer.push)
        if feed := getattr(self, "_feed", None):
            # Buckets that are on their way, to any rank, can be stopped only by ending the feed.
            if self._fetches or (replica.size > 1 and replica.all_voted(ballot, READY)) or not decided:
                feed.abort(reason)
            feed.tell(Done(self.offer.push, self.offer.version, reason))
        if self._upstream is not None:
            self._upstream.drop(reason)
        await self._fetches.stop()
        if self._relay is not None:
            await self._relay.close()
        self._arrived = {}

    async def _come_back(self) -> None:
        """A subscriber that has let a push time out is not waited for again until its callers know."""
        session, replica = self._session, self._replica
        if not self.offer.kept and not session.closed:
            replica.vote(self._number, BACK)
            await self._changed.until(
                lambda: replica.rank in self._ballot.votes[BACK] or replica.failure, GRACE
            )
            if replica.all_voted(self._ballot, BACK):
                with contextlib.suppress(Error):
                    key = session.topic.key("back", session.id)
                    await session.store.set(key, b"%d" % self.offer.push, ephemeral=True, timeout=GRACE)

    def _explained(self, error: Exception, mixed: bool) -> Exception:
        if not isinstance(error, Error):
            return error
        version, name = objects.decode(self.offer.version), self._session.topic.name
        context = f"could not receive version {version!r} of {name!r}"
        if mixed:
            context += ", so into= now holds mixed weights, old and new"
        restated = restate(error, context)
        return (
            restated
            if isinstance(restated, GroupError) and type(restated) is not Declined
            else GroupError(str(restated))
        )

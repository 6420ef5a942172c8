"""A subscriber, as one rank of the publisher sees it."""

import functools
import math
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from pgcomm._sync.weights.feed import Feed
from pgcomm._sync.weights.messages import (
    Batch,
    Done,
    Message,
    Offer,
    Received,
    Repeats,
    Request,
    RouteRequest,
    Status,
)
from pgcomm._sync.weights.publishing.snapshots import Snapshot, SnapshotCache
from pgcomm._sync.weights.topic import Contact
from pgcomm._sync.weights.transfer import serve
from pgcomm.errors import GroupError, PeerError


class Outcome(NamedTuple):
    push: int
    error: GroupError | None


class Peer:
    """`on_change` is called after each of its messages, and when it comes or goes."""

    def __init__(
        self,
        contact: Contact,
        cache: SnapshotCache,
        on_change: Callable[["Peer"], object],
        on_route_request: Callable[["Peer", int, RouteRequest], object],
    ) -> None:
        self.contact = contact
        self.feed: Feed | None = None  # a healthy one
        self.gone = self.was_offered = False
        self.lost_at = monotonic()  # when it was last found without a feed
        self.statuses = [Status()] * contact.size  # the last that were heard, on whichever feed
        self.due: Snapshot | None = None  # a push that waits for it, and that it has not been offered yet
        self.offered: Snapshot | None = None  # and not done with
        self.has_requested = False  # for some of that
        self.received = [0] * contact.size  # batches of it
        self.outcome = Outcome(0, None)
        self.finished_at = -math.inf
        self.unreported: GroupError | None = None  # that no report has mentioned yet
        self.stuck: Outcome | None = None  # it has let a push time out, and has not been back since
        self.late = False  # others have waited in vain for it to ask
        self._cache = cache
        self._on_change = on_change
        self._on_route_request = on_route_request
        self._greeted: set[int] = set()
        self._repeats = Repeats()
        self._batches_told = 0

    @property
    def is_ready(self) -> bool:
        return self.feed is not None and len(self._greeted) == self.contact.size

    @property
    def is_far(self) -> bool:
        """Whether its bytes cross a network, for all that is known."""
        feed = self.feed
        return feed is None or not all(feed.is_near(0, rank) for rank in range(feed.group.size))

    @property
    def holding(self) -> Status:
        """That of all its ranks, or else nothing."""
        first = self.statuses[0]
        return first if all(status.held == first.held for status in self.statuses) else Status()

    def wants(self, snapshot: Snapshot) -> bool:
        first = self.statuses[0]
        return first.waiting and snapshot.push not in (self.holding.held, first.declined)

    def offer(self, snapshot: Snapshot, kept: bool, relayed: bool) -> None:
        assert self.feed is not None
        manifest = None if snapshot.is_stream else snapshot.batches[0].manifest.encoded
        offer = Offer(
            snapshot.push, snapshot.version, manifest, snapshot.ties_known, snapshot.timeout, kept, relayed
        )
        self.feed.tell(self._repeats.shorten(offer), self.feed.peers[0])
        self.due, self.offered, self.has_requested, self.was_offered = None, snapshot, False, True
        self.statuses[0] = self.statuses[0]._replace(waiting=False)
        self.received, self._batches_told = [0] * self.contact.size, 0

    def tell_batches(self) -> None:
        if self.feed is not None and (snapshot := self.offered) is not None and snapshot.is_stream:
            for manifest, last in snapshot.batches[self._batches_told :]:
                self.feed.tell(Batch(snapshot.push, manifest.encoded, last))
            self._batches_told = len(snapshot.batches)

    def drop(self, error: GroupError) -> None:
        """End its part in the push that it is due or has been offered."""
        if (snapshot := self.due or self.offered) is not None:
            offered = self.offered is not None
            self._conclude(snapshot.push, error)
            if offered and self.feed is not None:
                self.feed.abort(str(error))

    def attach(self, feed: Feed) -> Callable[[int, Message], None]:
        self.feed, self.gone, self._greeted, self._repeats = feed, False, set(), Repeats()
        feed.on_end = functools.partial(self._lose, feed)
        return functools.partial(self._handle, feed)

    def vanished(self) -> None:
        self.gone = True
        if self.due is not None or self.offered is not None:
            self.drop(self.unreported or PeerError(f"subscriber {self.contact.id!r} is gone"))
        self._on_change(self)

    def _lose(self, feed: Feed, error: GroupError) -> None:
        self.feed, self.lost_at, self.gone = None, monotonic(), self.gone or feed.left
        if self.offered is not None:
            self._conclude(self.offered.push, error)
        elif self.outcome.push and self.outcome.error is None and not feed.left:
            self.unreported = error
        self._on_change(self)

    def _conclude(self, push: int, error: GroupError | None) -> None:
        self.outcome, self.unreported = Outcome(push, error), error
        self.due, self.offered, self.finished_at = None, None, monotonic()

    def _handle(self, feed: Feed, peer: int, message: Message) -> None:
        rank = peer - feed.peers[0]
        self.has_requested |= isinstance(message, Request | RouteRequest)
        match message:
            case Request():
                serve(feed, peer, message, self._cache.find)
                return
            case Status():
                self.statuses[rank] = message
                self._greeted.add(rank)
                self.stuck = None if message.waiting else self.stuck
            case RouteRequest():
                self._on_route_request(self, rank, message)
            case Received() if self.offered is not None and self.offered.push == message.push:
                self.received[rank] = message.batches
            case Done(push, version, failure):
                if failure is None:  # its ranks have agreed
                    self.statuses = [each._replace(held=push, version=version) for each in self.statuses]
                if self.offered is not None and self.offered.push == push:
                    endpoint = self.contact.endpoint
                    error = PeerError(str(failure), [peer], host=endpoint.host, pid=endpoint.pid)
                    self._conclude(push, None if failure is None else error)
        self._on_change(self)

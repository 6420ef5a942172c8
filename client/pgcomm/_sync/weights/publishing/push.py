"""One push, on the background thread."""

import asyncio
import contextlib
import math
from time import monotonic
from typing import Any, NamedTuple

from pgcomm._runtime import objects
from pgcomm._runtime.work import Work, until_done
from pgcomm._sync.procedure import describe
from pgcomm._sync.weights.blocks import Arena, Blocks
from pgcomm._sync.weights.messages import error_from, plain_error
from pgcomm._sync.weights.progress import ProgressQueue
from pgcomm._sync.weights.publishing.peer import Outcome, Peer
from pgcomm._sync.weights.publishing.session import PublisherSession
from pgcomm._sync.weights.publishing.snapshots import BatchInfo, Snapshot
from pgcomm._sync.weights.tasks import wait_shielded
from pgcomm.errors import GroupError, GroupTimeout, PeerError
from pgproto.text import duration


class PushReport(NamedTuple):
    """What became of a push, by subscriber id."""

    version: Any
    delivered: list[str]
    failed: dict[str, GroupError]


class Push:
    _snapshot: Snapshot

    def __init__(self, session: PublisherSession, version: bytes | None, timeout: float) -> None:
        self._session = session
        self._subscribers = session.subscribers
        self._ranks = session.ranks
        self._version = version
        self._timeout = timeout
        self._begun = self._refused = False
        self._failed: dict[str, GroupError] = {}
        self._time_left: dict[Peer, float] = {}  # how much longer each may keep it waiting
        self._names: set[str] = set()  # of a stream
        self._freed = 0  # batches

    async def begin(self) -> Arena:
        """The ranks agree on the version, and on those that make room for it. Gives memory for a copy."""
        session, subscribers, cache = self._session, self._subscribers, self._session.cache
        session.check()
        version, decision = self._version, None
        if self._ranks.rank == 0:
            receiving = {
                peer: peer.offered.push for peer in subscribers.present() if peer.offered is not None
            }
            staying = cache.staying(receiving.values())
            for peer in [peer for peer, push in receiving.items() if push not in staying]:
                peer.drop(
                    GroupTimeout(
                        f"subscriber {peer.contact.id!r} was too slow: that version is no longer kept"
                    )
                )
            self._failed = subscribers.unreported_failures() if cache.keep else {}
            decision = [session.number(version), staying, _plain(self._failed)]
        everybody = await self._ranks.gather([version, decision], "push")
        if any(theirs != version for theirs, _ in everybody):
            self._refused = True
            versions = [theirs and objects.decode(theirs) for theirs, _ in everybody]
            raise ValueError(f"the ranks push different versions: {versions}")
        chosen, staying, failed = everybody[0][1]
        self._failed = self._failed or _errors(failed)
        self._snapshot = Snapshot(
            cache, session.next_push(chosen), chosen, self._timeout, cache.clear(staying)
        )
        self._begun = True
        return self._snapshot.arena

    async def keep(self, blocks: Blocks, ties_known: bool) -> PushReport:
        """Keep a copy, for subscribers to take when they are ready."""
        snapshot = self._snapshot
        snapshot.ties_known = ties_known
        await self._add(blocks, True, 0)
        snapshot.arena.finish()
        for peer in self._subscribers.present():
            self._subscribers.attend(peer)
        return PushReport(objects.decode(snapshot.version), [], self._failed)

    async def serve(
        self, blocks: Blocks, last: bool, lag: int | None, queue: ProgressQueue
    ) -> PushReport | None:
        """Offer a batch, and wait until all but the latest `lag` are free. After the last, give the report.

        `lag` is None unless it is a stream's.
        """
        with queue.running():
            if not self._begun:
                await self.begin()
            snapshot = self._snapshot
            snapshot.is_stream, snapshot.ties_known = lag is not None, lag is None
            snapshot.report, snapshot.paced = queue.report, queue.wanted
            return await self._serve(snapshot, blocks, last, lag or 0)

    async def _serve(self, snapshot: Snapshot, blocks: Blocks, last: bool, lag: int) -> PushReport | None:
        last, lag = await self._add(blocks, last, lag)
        count = len(snapshot.batches) - (0 if last else lag)
        if self._ranks.rank == 0:
            for peer in self._time_left:
                peer.tell_batches()
            if len(snapshot.batches) == 1:
                self._add_present()  # they need not wait for the daemon's word on newcomers
                await self._subscribers.catch_up()
                self._add_present()
            await self._wait_for(math.inf if last else count)
        report = await self._ranks.decided(
            self._report() if last and self._ranks.rank == 0 else None, "push: sent"
        )
        while self._freed < count:
            del snapshot.blocks[self._freed]
            await snapshot.reclaim("the push has gone on without it", batch=self._freed)
            self._freed += 1
        if not last:
            return None
        self._session.cache.clear(())
        return PushReport(objects.decode(snapshot.version), report[0], _errors(report[1]))

    async def abandon(self, error: BaseException, step: Work[Any] | None) -> None:
        """`step` may still be running. Cancelling does not end this before the caller's arrays are free."""
        await wait_shielded(
            asyncio.create_task(self._abandon(f"the push was stopped by {describe(error)}", step))
        )

    async def _abandon(self, reason: str, step: Work[Any] | None) -> None:
        if not self._refused:
            self._ranks.abort(reason)
        if step is not None:
            step.cancel()
            await until_done(step)
            with contextlib.suppress(Exception, asyncio.CancelledError):
                step.wait()
        if self._begun and not (self._session.cache.keep and self._snapshot.batches):
            for peer in self._time_left:
                peer.drop(PeerError(reason))
                peer.unreported = None
            self._session.cache.snapshots.pop(self._snapshot.push, None)
            await self._snapshot.reclaim(reason, grace=0)

    async def _add(self, blocks: Blocks, last: bool, lag: int) -> tuple[bool, int]:
        """Every rank can serve it before the first makes it known."""
        snapshot = self._snapshot
        snapshot.blocks[len(snapshot.batches)] = blocks
        self._session.cache.snapshots[snapshot.push] = snapshot
        await self._session.until_recorded()
        try:
            manifest, last, lag = await self._ranks.merge(blocks, last, lag)
            if snapshot.is_stream:
                for name in sorted(self._names.intersection(manifest.entries)):
                    raise ValueError(
                        f"{name!r} comes twice: ranks that share an array must yield it together"
                    )
                self._names.update(manifest.entries)
        except ValueError:
            self._refused = True
            raise
        self._session.check()
        snapshot.batches.append(BatchInfo(manifest, last))
        return last, lag

    def _add_present(self) -> None:
        for peer in self._subscribers.present():
            if peer not in self._time_left and peer.stuck is None:
                self._time_left[peer], peer.due = self._timeout, self._snapshot
                self._subscribers.attend(peer)

    async def _wait_for(self, batches: float) -> None:
        """Each subscriber pays for the time in which it has fewer. One that cannot is dropped."""
        subscribers, push = self._subscribers, self._snapshot.push

        def is_behind(peer: Peer) -> bool:
            return (
                batches > 0
                and peer.outcome.push != push
                and (peer.due is not None or min(peer.received) < batches)
            )

        while behind := list(filter(is_behind, self._time_left)):
            start, allowed = monotonic(), min(self._time_left[peer] for peer in behind)
            await subscribers.changed.until(
                lambda: subscribers.failure or not all(map(is_behind, behind)), allowed
            )
            self._session.check()
            for peer in behind:
                self._time_left[peer] -= monotonic() - start
                if self._time_left[peer] <= 0 and is_behind(peer):
                    where, version = peer.contact.endpoint, objects.decode(self._snapshot.version)
                    error = GroupTimeout(
                        f"subscriber {peer.contact.id!r} ({where.host}, pid {where.pid}) did not receive "
                        f"version {version!r} within {duration(self._timeout)}"
                    )
                    peer.drop(error)
                    peer.stuck = Outcome(push, error)

    def _report(self) -> list[Any]:
        delivered, failed = [], {}
        for peer in self._subscribers.peers.values():
            if peer not in self._time_left and (
                error := peer.unreported if peer.gone else peer.stuck and peer.stuck.error
            ):
                failed[peer.contact.id] = error
        for peer in self._time_left:
            if (error := peer.outcome.error) is None:
                delivered.append(peer.contact.id)
            elif peer.was_offered or not peer.gone:
                failed[peer.contact.id] = error
        for peer in self._subscribers.peers.values():
            peer.unreported = None if peer.contact.id in failed else peer.unreported
        return [sorted(delivered), _plain({id: error for id, error in failed.items() if id not in delivered})]


def _plain(errors: dict[str, GroupError]) -> dict[str, Any]:
    return {id: plain_error(error) for id, error in errors.items()}


def _errors(plain: dict[str, Any]) -> dict[str, GroupError]:
    return {id: error_from(error) for id, error in plain.items()}

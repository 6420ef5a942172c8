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
from pgcomm._sync.weights.meter import Gauge
from pgcomm._sync.weights.peer import Outcome, Peer
from pgcomm._sync.weights.shelf import Instalment, Release
from pgcomm._sync.weights.station import Station
from pgcomm._sync.weights.tasks import outwait
from pgcomm.errors import GroupError, GroupTimeout, PeerError
from pgproto.text import duration


class PushReport(NamedTuple):
    """What became of a push, by subscriber id."""

    version: Any
    delivered: list[str]
    failed: dict[str, GroupError]


class Push:
    _release: Release

    def __init__(self, station: Station, version: bytes | None, timeout: float) -> None:
        self._station = station
        self._audience = station.audience
        self._crew = station.crew
        self._version = version
        self._timeout = timeout
        self._begun = self._refused = False
        self._failed: dict[str, GroupError] = {}
        self._allowances: dict[Peer, float] = {}  # how much longer each may keep it waiting
        self._freed = 0  # batches

    async def begin(self) -> Arena:
        """The ranks agree on the version, and on those that make room for it. Gives memory for a copy."""
        station, audience, shelf = self._station, self._audience, self._station.shelf
        station.check()
        version, decision = self._version, None
        if self._crew.rank == 0:
            receiving = {peer: peer.offered.push for peer in audience.present() if peer.offered is not None}
            staying = shelf.staying(receiving.values())
            for peer in [peer for peer, push in receiving.items() if push not in staying]:
                peer.drop(
                    GroupTimeout(f"subscriber {peer.card.id!r} was too slow: that version is no longer kept")
                )
            self._failed = audience.troubles() if shelf.keep else {}
            decision = [station.number(version), staying, _plain(self._failed)]
        everybody = await self._crew.gather([version, decision], "push")
        if any(theirs != version for theirs, _ in everybody):
            self._refused = True
            versions = [theirs and objects.decode(theirs) for theirs, _ in everybody]
            raise ValueError(f"the ranks push different versions: {versions}")
        chosen, staying, failed = everybody[0][1]
        self._failed = self._failed or _errors(failed)
        self._release = Release(shelf, station.next_push(chosen), chosen, self._timeout, shelf.clear(staying))
        self._begun = True
        return self._release.arena

    async def keep(self, blocks: Blocks, ties_known: bool) -> PushReport:
        """Put a copy on the shelf, for subscribers to take when they are ready."""
        release = self._release
        release.ties_known = ties_known
        await self._add(blocks, True)
        release.arena.finish()
        for peer in self._audience.present():
            self._audience.attend(peer)
        return PushReport(objects.decode(release.version), [], self._failed)

    async def lend(self, blocks: Blocks, last: bool, lag: int | None, gauge: Gauge) -> PushReport | None:
        """Offer a batch, and wait until all but the latest `lag` are free. After the last, give the report.

        `lag` is None unless it is a stream's.
        """
        with gauge.running():
            if not self._begun:
                await self.begin()
            release = self._release
            release.is_stream, release.ties_known = lag is not None, lag is None
            release.report, release.paced = gauge.report, gauge.wanted
            return await self._lend(release, blocks, last, lag or 0)

    async def _lend(self, release: Release, blocks: Blocks, last: bool, lag: int) -> PushReport | None:
        last = await self._add(blocks, last)
        count = len(release.instalments) - (0 if last else lag)
        if self._crew.rank == 0:
            for peer in self._allowances:
                peer.tell_batches()
            if len(release.instalments) == 1:
                self._enlist()  # they need not wait for the daemon's word on newcomers
                await self._audience.catch_up()
                self._enlist()
            await self._wait_for(math.inf if last else count)
        report = await self._crew.decided(
            self._report() if last and self._crew.rank == 0 else None, "push: sent"
        )
        while self._freed < count:
            del release.blocks[self._freed]
            await release.recall("the push has gone on without it", batch=self._freed)
            self._freed += 1
        if not last:
            return None
        self._station.shelf.clear(())
        return PushReport(objects.decode(release.version), report[0], _errors(report[1]))

    async def abandon(self, error: BaseException, step: Work[Any] | None) -> None:
        """`step` may still be running. Cancelling does not end this before the caller's arrays are free."""
        await outwait(asyncio.create_task(self._abandon(f"the push was stopped by {describe(error)}", step)))

    async def _abandon(self, reason: str, step: Work[Any] | None) -> None:
        if not self._refused:
            self._crew.abort(reason)
        if step is not None:
            step.cancel()
            await until_done(step)
            with contextlib.suppress(Exception, asyncio.CancelledError):
                step.wait()
        if self._begun and not (self._station.shelf.keep and self._release.instalments):
            for peer in self._allowances:
                peer.drop(PeerError(reason))
                peer.trouble = None
            self._station.shelf.releases.pop(self._release.push, None)
            await self._release.recall(reason, patience=0)

    async def _add(self, blocks: Blocks, last: bool) -> bool:
        """Every rank can serve it before the first makes it known."""
        release = self._release
        release.blocks[len(release.instalments)] = blocks
        self._station.shelf.releases[release.push] = release
        try:
            manifest, last = await self._crew.merge(blocks, last)
        except ValueError:
            self._refused = True
            raise
        self._station.check()
        release.instalments.append(Instalment(manifest, last))
        self._station.record_number()
        return last

    def _enlist(self) -> None:
        for peer in self._audience.present():
            if peer not in self._allowances and peer.stuck is None:
                self._allowances[peer], peer.due = self._timeout, self._release
                self._audience.attend(peer)

    async def _wait_for(self, batches: float) -> None:
        """Each subscriber pays for the time in which it has fewer. One that cannot is dropped."""
        audience, push = self._audience, self._release.push

        def is_behind(peer: Peer) -> bool:
            return (
                batches > 0
                and peer.outcome.push != push
                and (peer.due is not None or min(peer.had) < batches)
            )

        while behind := list(filter(is_behind, self._allowances)):
            start, allowed = monotonic(), min(self._allowances[peer] for peer in behind)
            await audience.changed.until(lambda: audience.failure or not all(map(is_behind, behind)), allowed)
            self._station.check()
            for peer in behind:
                self._allowances[peer] -= monotonic() - start
                if self._allowances[peer] <= 0 and is_behind(peer):
                    where, version = peer.card.endpoint, objects.decode(self._release.version)
                    error = GroupTimeout(
                        f"subscriber {peer.card.id!r} ({where.host}, pid {where.pid}) did not receive "
                        f"version {version!r} within {duration(self._timeout)}"
                    )
                    peer.drop(error)
                    peer.stuck = Outcome(push, error)

    def _report(self) -> list[Any]:
        delivered, failed = [], {}
        for peer in self._audience.peers.values():
            if peer not in self._allowances and (
                error := peer.trouble if peer.gone else peer.stuck and peer.stuck.error
            ):
                failed[peer.card.id] = error
        for peer in self._allowances:
            if (error := peer.outcome.error) is None:
                delivered.append(peer.card.id)
            elif peer.was_offered or not peer.gone:
                failed[peer.card.id] = error
        for peer in self._audience.peers.values():
            peer.trouble = None if peer.card.id in failed else peer.trouble
        return [sorted(delivered), _plain({id: error for id, error in failed.items() if id not in delivered})]


def _plain(errors: dict[str, GroupError]) -> dict[str, Any]:
    return {id: plain_error(error) for id, error in errors.items()}


def _errors(plain: dict[str, Any]) -> dict[str, GroupError]:
    return {id: error_from(error) for id, error in plain.items()}

"""Collectives of two ranks. Each hears from everybody in one exchange, so no pattern is needed."""

import numpy as np

from pgcomm._backends.host.algorithms import spans
from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.reductions import Reduction
from pgcomm._backends.host.topology import Topology
from pgcomm._backends.host.transfer import NOTHING, combine, move, swap
from pgcomm._base.arrays import HostArray
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import CHUNK, STRIDE
from pgcomm._transport.wire import Wire

_QUICK = 16 * 1024


def collectives_for(wire: Wire, topology: Topology) -> Collectives:
    return (_Pair if wire.size == 2 else Collectives)(wire, topology)


class _Pair(Collectives):
    def __init__(self, wire: Wire, topology: Topology) -> None:
        super().__init__(wire, topology)
        self._rank, self._peer = wire.rank, 1 - wire.rank

    def all_reduce(self, source: HostArray, target: HostArray, reduction: Reduction) -> Steps[None]:
        peer = self._peer
        if reduction.exact and not reduction.averages:
            if source.nbytes <= _QUICK:
                return swap(self.wire, peer, source, target, reduction.fold, peer == 1)
            # Adding everything on both sides saves an exchange, but TCP moves long messages faster unadded.
            if reduction.cheap and (self.topology.one_machine or source.nbytes <= 4 * CHUNK):
                return combine(self.wire, peer, source, peer, source, target, reduction.fold, peer == 1)
        return super().all_reduce(source, target, reduction)

    def reduce_scatter(self, rows: HostArray, target: HostArray, reduction: Reduction) -> Steps[None]:
        if reduction.averages:
            return super().reduce_scatter(rows, target, reduction)
        peer = self._peer
        return combine(self.wire, peer, rows[peer], peer, rows[self._rank], target, reduction.fold)

    def broadcast(self, data: HostArray, root: int) -> Steps[None]:
        peer = self._peer
        if root == peer:
            return move(self.wire, peer, NOTHING, peer, data)
        return move(self.wire, peer, data, peer, NOTHING)

    def all_gather(self, source: HostArray, rows: HostArray) -> Steps[None]:
        return self._trade(source, rows[self._peer], source, rows[self._rank])

    def all_to_all(self, sources: HostArray, targets: HostArray) -> Steps[None]:
        peer, rank = self._peer, self._rank
        return self._trade(sources[peer], targets[peer], sources[rank], targets[rank])

    def _trade(self, given: HostArray, got: HostArray, kept: HostArray, own: HostArray) -> Steps[None]:
        """Swap `given` for `got`, and copy `kept` to `own`: in turns, so that what is both is read once."""
        peer = self._peer
        if given.size <= CHUNK:
            # Arrays allocated in a row lie 16 bytes apart in their pages, where Zen 3's memcpy crawls.
            np.bitwise_or(kept, kept, own)
            yield from move(self.wire, peer, given, peer, got)
            return
        for span in spans(given.size, STRIDE):
            own[span] = kept[span]
            yield
            yield from move(self.wire, peer, given[span], peer, got[span])

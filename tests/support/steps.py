"""Jobs that work in steps: simulated ones, which give the rings that their ranks would have, and a real one.

pgcomm run -n 4 tests/support/steps.py --late 3=0.003
"""

import argparse
import itertools
import os
import signal
import time
from types import SimpleNamespace

import numpy as np

import pgcomm
from pgcomm._membership.pace import recent_waits
from pgcomm._runtime.ring import CAPACITY, ENTRY
from pgproto import messages as m
from pgproto import timeline
from pgproto.text import ranges

STEP = 0.02
TRANSFER = 20e-6


class Simulation:
    """Each rank's clock has an origin of its own, far from the others'."""

    def __init__(self, size):
        self.size = size
        self.now = [0.0] * size
        self._waited, self._starved = [0.0] * size, [0.0] * size
        self._entries = [[] for _ in range(size)]
        self._lanes = {}
        self._calls = {}
        self._seqs = {}

    def work(self, seconds, starved=lambda rank: 0.0):
        """`seconds(rank)` includes what it is `starved`."""
        for rank in range(self.size):
            self.now[rank] += seconds(rank)
            self._starved[rank] += starved(rank)

    def collective(self, ranks=None, woken_after=lambda rank: 0.0, patient=False, device="cpu"):
        lane = "" if ranks is None else f"subgroup {ranges(ranks)}"
        ranks = ranks or range(self.size)
        self._lanes[lane] = SimpleNamespace(name=lane, size=len(ranks), ranks_text=ranges(ranks))
        seq = next(self._seqs.setdefault(lane, itertools.count()))
        end = max(self.now[rank] for rank in ranks) + TRANSFER
        for rank in ranks:
            self._record(rank, end + woken_after(rank), (lane, "all_reduce", device), seq, patient)

    def receive(self, rank, until):
        self._record(rank, max(self.now[rank], until), ("", "recv", "cpu"), None, False)

    def steps(self, count, seconds):
        for _ in range(count):
            self.work(seconds)
            self.collective()
        return self

    def waits(self, rank):
        return recent_waits(self._ring(rank), self._numbered(), self._lanes.values())

    def timeline(self, rank, most):
        reading = m.Reading(_origin(rank), 1e9, 0.0)
        entries, calls = self._ring(rank)[-most:].tobytes(), list(self._numbered().values())
        now = _origin(rank) + self.now[rank]
        return m.Timeline("world", 0, rank, "host", rank, str(rank), now, [reading], entries, 0, calls)

    def pace(self, rank, generation=0):
        return m.Pace(generation, self._waited[rank] / self.now[rank], 0.0, 0.0)

    def _record(self, rank, end, call, seq, patient):
        start, origin, self.now[rank] = self.now[rank], _origin(rank), end
        self._waited[rank] += end - start
        number = self._calls.setdefault(call, len(self._calls))
        totals = self._waited[rank], self._starved[rank]
        entry = (
            origin + start,
            origin + end,
            *totals,
            seq or 0,
            8,
            number,
            -1,
            seq is not None,
            False,
            patient,
        )
        self._entries[rank].append(timeline.ENTRY.pack(*entry))

    def _ring(self, rank):
        return np.frombuffer(b"".join(self._entries[rank][-CAPACITY:]), ENTRY)

    def _numbered(self):
        return {
            number: m.Call(number, lane, {"operation": operation, "device": device}, "train.py:31")
            for (lane, operation, device), number in self._calls.items()
        }


def _origin(rank):
    return 1000.0 + 7919 * rank


def late(delays, step=STEP):
    return lambda rank: step + delays.get(rank, 0.0)


def _spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def _fall_behind(g):
    """It starts only once all the others wait, and is slower the longer they took to get there."""
    began = time.monotonic()
    for _ in range(g.size - 1):
        g.store.pop("waiting")
    time.sleep(STEP + min(0.5, 3 * (time.monotonic() - began)))


def _by_rank(text):
    rank, _, value = text.partition("=")
    return {int(rank): float(value)}


def main():
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--steps", type=int, default=10**9)
    add("--late", type=_by_rank, default={}, metavar="RANK=SECONDS")
    add("--last", type=int, metavar="RANK", help="is a straggler however busy the machine is")
    add("--hang", type=_by_rank, default={}, metavar="RANK=STEP")
    add("--die", type=_by_rank, default={}, metavar="RANK=STEP")
    add("--pair", action="store_true", help="the last two ranks meet in a subgroup first")
    add("--spin", action="store_true", help="keep a core busy, in place of sleeping")
    args = parser.parse_args()
    with pgcomm.blocking.join() as g:
        pair = g.subgroup([g.size - 2, g.size - 1]) if args.pair and g.rank >= g.size - 2 else None
        for step in range(args.steps):
            if args.last is None:
                (_spin if args.spin else time.sleep)(late(args.late)(g.rank))
            elif args.last == g.rank:
                _fall_behind(g)
            if args.die.get(g.rank) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            if args.hang.get(g.rank) == step:
                time.sleep(600)
            first = (pair or g).all_reduce(np.ones(2 if pair else 4), wait=False)
            if args.last not in (None, g.rank):
                g.store.push("waiting", b"")
            first.wait()
            if pair:
                g.all_reduce(np.ones(4))
            if step == 1 and g.rank == 0:
                print("under way", flush=True)


if __name__ == "__main__":
    main()

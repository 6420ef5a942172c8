"""Writes timelines in Chrome's trace format, which Perfetto opens.

Each rank is a process there, and each of its lanes a thread. A viewer drops slices that overlap in one
thread, so operations that are in flight together get a thread each.
"""

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from pgproto import messages as m
from pgproto.text import printable
from pgproto.timeline import Span, clocks_of, on_gpu, spans_of

Event = dict[str, Any]
Process = tuple[str, int, str, int]  # group, rank, host and pid


def write(
    file: TextIO,
    job: str,
    timelines: Sequence[m.Timeline],
    exits: Mapping[int, tuple[float, str]] | None = None,
) -> int:
    """Returns the number of operations. `exits` has by pid when and how ranks of this host ended."""
    clocks, exits = clocks_of(timelines), exits or {}
    processes: dict[Process, list[m.Timeline]] = {}
    for each in sorted(timelines, key=lambda each: (each.group, each.rank, each.generation, each.now)):
        processes.setdefault((each.group, each.rank, each.host, each.pid), []).append(each)
    starts = (span.start for each in timelines for span in spans_of(each, clocks[each.clock]))
    origin = min(starts, default=min((clocks[each.clock](each.now) for each in timelines), default=0.0))
    about = {
        "job": job,
        "unix_time_at_zero": origin,
        "clock_error_seconds": max((clock.error for clock in clocks.values()), default=0.0)
        * (len(clocks) > 1),
        "earlier_operations_not_kept": sum(each.earlier for each in timelines),
    }
    file.write(f'{{"otherData": {json.dumps(about)}, "traceEvents": [')
    several_groups = len({group for group, *_ in processes}) > 1
    threads, separator, operations = itertools.count(len(processes) + 1), "\n", 0
    for number, ((group, rank, host, pid), own) in enumerate(processes.items(), 1):
        name = f"rank {rank}{f' of {group}' if several_groups else ''} ({host}, pid {pid})"
        clock, ending = clocks[own[0].clock], exits.get(pid)
        spans = [(span, each.generation) for each in own for span in spans_of(each, clock)]
        if ending is not None:  # it waited until then
            spans = [
                (
                    span._replace(end=max(span.end, clock(ending[0]))) if span.outcome == "pending" else span,
                    at,
                )
                for span, at in spans
            ]
        events: Iterable[Event] = itertools.chain(
            [_about("process_name", name=printable(name)), _about("process_sort_index", sort_index=number)],
            _slices(spans, rank, origin, threads),
            [{"ph": "i", "s": "p", "name": ending[1], "ts": _ticks(clock(ending[0]), origin) / 1000}]
            if ending
            else [],
        )
        for event in events:
            file.write(separator + json.dumps({"pid": number, **event}))
            separator = ",\n"
        operations += len(spans)
    file.write("\n]}\n")
    return operations


def _slices(
    spans: list[tuple[Span, int]], rank: int, origin: float, threads: Iterator[int]
) -> Iterator[Event]:
    busy: dict[str, list[tuple[int, int]]] = {}  # by lane: a heap of when each of its threads is free
    free: dict[str, list[int]] = {}
    for span, generation in sorted(spans, key=lambda each: each[0].start):
        start, end = _ticks(span.start, origin), _ticks(span.end, origin)
        taken, idle = busy.setdefault(span.lane, []), free.setdefault(span.lane, [])
        while taken and taken[0][0] < start:
            heapq.heappush(idle, heapq.heappop(taken)[1])
        thread = heapq.heappop(idle) if idle else None
        if thread is None:
            thread = next(threads)
            yield _about("thread_name", name=printable(span.lane) or "operations") | {"tid": thread}
        heapq.heappush(taken, (end, thread))
        details = {
            "rank": rank,
            "generation": generation,
            "seq": span.seq,
            "bytes": span.bytes,
            "site": span.site,
        }
        details |= span.signature | {"outcome": span.outcome}
        if on_gpu(span.signature):
            details["times"] = "the host's, not the GPU's"
        yield {
            "ph": "X",
            "name": details.pop("operation", "an operation"),
            "cat": span.outcome,
            "tid": thread,
            "ts": start / 1000,
            "dur": (end - start) / 1000,
            "args": {name: value for name, value in details.items() if value is not None},
        }


def _about(kind: str, **arguments: object) -> Event:
    return {"ph": "M", "name": kind, "args": arguments}


def _ticks(time: float, origin: float) -> int:
    """Nanoseconds, which is what a viewer rounds to."""
    return round((time - origin) * 1e9)

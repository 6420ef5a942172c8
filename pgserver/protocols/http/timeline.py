"""Ranks' timelines, as the page draws them."""

import dataclasses
from typing import Any

from pgproto import messages as m
from pgproto.text import printable, title
from pgproto.timeline import ENTRY, Clock, clocks_of, on_gpu, spans_of

OPERATIONS = 48  # of each rank


def describe(traced: dict[str, Any]) -> dict[str, Any]:
    timelines: list[m.Timeline] = traced["timelines"]
    clocks = clocks_of(timelines)
    ranks = [
        _rank(each, clocks[each.clock]) | {"waiting_share": share}
        for each, share in zip(timelines, traced["waiting_shares"], strict=True)
    ]
    return {"ranks": ranks, "missing": traced["missing"]}


def _rank(timeline: m.Timeline, clock: Clock) -> dict[str, Any]:
    entries, waiting = timeline.entries[-OPERATIONS * ENTRY.size :], timeline.waiting[:OPERATIONS]
    return {
        "rank": timeline.rank,
        "operations": [
            {
                "start": span.start,
                "end": span.end,
                "outcome": span.outcome,
                "title": title(span.signature, span.seq, span.lane),
                "subgroup": bool(span.lane),
                "site": printable(span.site, 200),
                "bytes": span.bytes,
                "on_gpu": on_gpu(span.signature),
            }
            for span in spans_of(dataclasses.replace(timeline, entries=entries, waiting=waiting), clock)
        ],
    }

"""Prometheus metrics, read off the daemon at each scrape.

No label holds anything that a client chose, so the number of series is bounded.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

import pgproto
from pgproto.errors import Cause, Code
from pgserver.core.activity import Activity, Phase
from pgserver.core.cohorts import State
from pgserver.core.counters import Counters
from pgserver.net.connection_limits import ConnectionLimits
from pgserver.protocols.http.exchange import Response
from pgserver.protocols.local import Core

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_REFUSALS = set(Code) - {Code.WITHDRAWN}
_ENDINGS = set(Cause) - {Cause.EXPELLED}


class Observed(Core, Protocol):
    """What metrics and health probes read off the server."""

    connections: ConnectionLimits
    counters: Counters

    @property
    def serving(self) -> bool: ...

    @property
    def trouble(self) -> str | None: ...


class Metrics(Collector):
    def __init__(self, server: Observed) -> None:
        self._server = server
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), _CONTENT_TYPE)

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("pgserver_build", "The daemon's release.", {"version": pgproto.__version__})
        yield from self._gauges()
        yield from self._totals()

    def _gauges(self) -> Iterator[Metric]:
        server = self._server
        jobs = [job for job in server.daemon.jobs.values() if job.name]
        now, memory = server.now(), server.daemon.context.memory.count() + server.connections.buffered
        groups = [Activity(group, now) for job in jobs for group in job.groups.values()]
        longest_wait = max(
            (wait.age for group in groups for wait in group.waits if wait.held_up), default=0.0
        )
        live = [group for group in groups if group.phase is Phase.LIVE]
        shares = [
            each.waiting_share for group in live for each in group.members if each.waiting_share is not None
        ]
        costs = [straggler.cost for group in live for straggler in group.stragglers]
        ranks = {state.value: sum(len(group.ranks[state]) for group in groups) for state in State}

        for name, meaning, value in (
            ("serving", "1 if it serves clients; 0 while loading or standing by.", server.serving),
            ("writes_refused", "1 while storage fails.", server.trouble is not None),
            ("connections", "Open connections, of all protocols.", len(server.connections)),
            ("jobs", "Jobs, also those without clients.", len(jobs)),
            ("clients", "Connected clients of all jobs.", sum(job.connected for job in jobs)),
            ("keys", "Keys and queue items of all jobs.", sum(job.quota.keys for job in jobs)),
            ("stored_bytes", "Bytes that all jobs hold.", sum(job.quota.bytes for job in jobs)),
            ("memory_bytes", "What counts against --max-memory.", memory),
            ("longest_wait_seconds", "The oldest operation in which a rank waits.", longest_wait),
            (
                "waiting_ratio",
                "The share of their recent time that ranks wait.",
                sum(shares) / (len(shares) or 1),
            ),
            ("stragglers", "Ranks that are named as stragglers.", len(costs)),
            ("straggler_cost_ratio", "The share of time that the worst one costs.", max(costs, default=0.0)),
        ):
            yield GaugeMetricFamily(f"pgserver_{name}", meaning, value)
        phases = GaugeMetricFamily("pgserver_groups", "Groups.", labels=["state"])
        yield _filled(phases, Counter(group.phase for group in groups), Phase)
        states = GaugeMetricFamily("pgserver_ranks", "Ranks of all groups.", labels=["state"])
        yield _filled(states, ranks, State)

    def _totals(self) -> Iterator[Metric]:
        counters = self._server.counters
        for name, meaning, value in (
            ("connections_accepted", "Connections accepted.", counters.accepted),
            ("received_bytes", "Bytes received.", counters.bytes_received),
            ("sent_bytes", "Bytes sent.", counters.bytes_sent),
            ("jobs_expired", "Idle jobs that were deleted.", counters.expired_jobs),
            ("paused_seconds", "Time that the daemon was stopped or starved.", counters.paused_seconds),
            ("storage_writes", "Batches written to storage.", counters.commits),
            ("storage_write_seconds", "Time spent writing to storage.", counters.commit_seconds),
            ("storage_write_failures", "Batches that storage refused.", counters.failed_commits),
        ):
            yield CounterMetricFamily(f"pgserver_{name}", meaning, value)
        for name, meaning, label, counts, expected in (
            ("requests", "Messages from clients.", "kind", counters.requests, ()),
            ("refusals", "Requests that were refused.", "code", counters.refusals, _REFUSALS),
            ("generations_ended", "Generations that ended.", "cause", counters.endings, _ENDINGS),
            ("connections_dropped", "Connections that the daemon cut.", "reason", counters.dropped, ()),
        ):
            yield _filled(CounterMetricFamily(f"pgserver_{name}", meaning, labels=[label]), counts, expected)


def _filled(
    family: GaugeMetricFamily | CounterMetricFamily, counts: Mapping[str, int], expected: Iterable[str]
) -> Metric:
    """The `expected` labels start at zero, or `increase()` would miss their first event."""
    for label in sorted({*counts, *expected}):
        family.add_metric([str(label)], counts.get(label, 0))
    return family

"""The daemon's limits. Each field is a flag of the same name."""

import math
from dataclasses import dataclass, field
from typing import Any

from pgproto.limits import FRAME_OVERHEAD, MAX_VALUE


def _limit(default: float, unit: str, meaning: str) -> Any:
    return field(default=default, metadata={"unit": unit, "meaning": meaning})


@dataclass(frozen=True, slots=True)
class Limits:
    max_value: int = _limit(MAX_VALUE, "BYTES", "one value or queue item")
    max_key: int = _limit(16 * 2**10, "BYTES", "the name of a key, queue, barrier, group or job")
    max_nesting: int = _limit(32, "N", "lists and maps inside each other in one request")
    max_items: int = _limit(300_000, "N", "strings, numbers, lists and maps in one request")
    max_waiters: int = _limit(10_000, "N", "one client's waiting requests, and its watches on one store")
    max_group_size: int = _limit(65_536, "N", "the members of one group")
    max_job_bytes: int = _limit(2**30, "BYTES", "one job's keys, values and queue items")
    max_job_keys: int = _limit(1_000_000, "N", "one job's keys and queue items")
    max_job_pending: int = _limit(2**30, "BYTES", "one job's waiting requests and unacknowledged replies")
    max_job_backlog: int = _limit(2**29, "BYTES", "the changes that one job's watchers have yet to take")
    max_job_reports: int = _limit(2**29, "BYTES", "one job's joins, reports and fault texts")
    max_job_clients: int = _limit(131_072, "N", "one job's clients, with those that may yet come back")
    max_jobs: int = _limit(100_000, "N", "jobs at one time")
    max_connections: int = _limit(65_536, "N", "connections at one time")
    max_buffered: int = _limit(2**30, "BYTES", "half-received requests and unsent replies, in all")
    max_memory: int = _limit(2**60, "BYTES", "what all jobs and connections hold")
    handshake_timeout: float = _limit(10.0, "SECONDS", "from connecting to the end of the handshake")
    idle_job_timeout: float = _limit(math.inf, "SECONDS", "how long a job's keys are kept with no client")

    @property
    def max_frame(self) -> int:
        return self.max_value + FRAME_OVERHEAD

    @property
    def memory_of_buffers(self) -> int:
        return min(self.max_buffered, max(self.max_memory // 4, 2 * self.max_frame))

    @property
    def memory_of_jobs(self) -> int:
        return self.max_memory - min(self.memory_of_buffers, self.max_memory // 4)

    def exceeded(self, name: str, what: str) -> str:
        """The words for a refusal, naming the flag that raises the limit."""
        return f"{what}; the limit is {getattr(self, name)} (pgserver --{name.replace('_', '-')})"

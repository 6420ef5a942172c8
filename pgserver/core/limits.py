"""The daemon's limits. Each field is a flag of the same name."""

from dataclasses import dataclass, field
from typing import Any

from pgproto.limits import FRAME_OVERHEAD, MAX_VALUE


def _limit(default: float, unit: str, meaning: str) -> Any:
    return field(default=default, metadata={"unit": unit, "meaning": meaning})


@dataclass(frozen=True, slots=True)
class Limits:
    max_value: int = _limit(MAX_VALUE, "BYTES", "one value or queue item")
    max_key: int = _limit(16 * 2**10, "BYTES", "the name of a key, queue, barrier, group or job")
    max_job_bytes: int = _limit(2**30, "BYTES", "one job's keys, values and queue items")
    max_job_keys: int = _limit(1_000_000, "N", "one job's keys and queue items")
    max_waiters: int = _limit(10_000, "N", "one client's waiting requests and watches")
    max_nesting: int = _limit(32, "N", "lists and maps inside each other in a message")
    max_group_size: int = _limit(65_536, "N", "the members of one group")
    max_jobs: int = _limit(10_000, "N", "jobs at one time")
    max_connections: int = _limit(65_536, "N", "connections at one time")
    max_buffered: int = _limit(2**30, "BYTES", "half-received requests and unsent replies, in all")
    handshake_timeout: float = _limit(10.0, "SECONDS", "from connecting to the end of the handshake")
    idle_job_timeout: float = _limit(86_400.0, "SECONDS", "how long a job without clients is kept")

    @property
    def max_frame(self) -> int:
        return self.max_value + FRAME_OVERHEAD

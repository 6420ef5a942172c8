"""What one job uses of the daemon's memory, and what all use of its memory and its disk."""

import math

from pgproto.errors import Code
from pgproto.text import printable
from pgserver.core.clock import Clock
from pgserver.core.journal import Journal
from pgserver.core.limits import Limits
from pgserver.core.refusal import Refusal, refusal

KEY_WEIGHT = 256  # roughly what the objects behind a key or queue item, a client and a job take
CLIENT_WEIGHT = 4096
JOB_WEIGHT = 8192
SLIGHT = 2**20  # waits or changes that a job may have however short of memory the daemon is
COUNTED_AT_ONCE = 1000  # jobs. More are counted afresh only once a second


class Disk:
    """The room in storage. Writes are refused before it runs out, so that all else can still be stored."""

    def __init__(self) -> None:
        self.room = math.inf
        self.why_full = ""
        self._claimed = 0  # for changes that are not durable yet

    def claim(self, journal: Journal, size: int) -> None:
        if journal.enabled:
            if self._claimed + size > self.room:
                raise refusal(
                    Code.LIMIT,
                    f"it cannot write its state ({size} bytes would not fit): {self.why_full}",
                )
            self._claimed += size
            journal.changes.size += size

    def release(self, size: int) -> None:
        self._claimed -= size


class Memory:
    """What all jobs hold. The last eighth is kept for small ones, so that large ones cannot shut them out."""

    def __init__(self, limits: Limits, clock: Clock) -> None:
        self.counted: dict[Quota, int] = {}  # what each held when it last asked for more
        self._used = 0
        self._limit = limits.memory_of_jobs
        self._clock = clock
        self._recount_at = -math.inf

    def count(self) -> int:
        self.counted = {quota: quota.total for quota in self.counted}
        self._used, self._recount_at = sum(self.counted.values()), self._clock.now + 1
        return self._used

    def allows(self, quota: "Quota", more: int) -> bool:
        """If so, `more` counts from now on."""
        self._note(quota, quota.total)
        limit = self._limit if quota.total + more <= max(SLIGHT, self._limit / 256) else self._limit * 7 / 8
        may_count = len(self.counted) <= COUNTED_AT_ONCE or self._clock.now >= self._recount_at
        if self._used + more > limit and (not may_count or self.count() + more > limit):
            return False
        self._note(quota, quota.total + more)
        return True

    def _note(self, quota: "Quota", total: int) -> None:
        if quota in self.counted:
            self._used += total - self.counted[quota]
            self.counted[quota] = total

    def forget(self, quota: "Quota") -> None:
        self._used -= self.counted.pop(quota)


class Quota:
    __slots__ = ("_memory", "backlog", "bytes", "clients", "keys", "limits", "pending", "reports")

    def __init__(self, limits: Limits, memory: Memory) -> None:
        self.limits = limits
        self.keys = self.bytes = self.pending = self.backlog = self.reports = self.clients = 0
        self._memory = memory

    @property
    def total(self) -> int:
        objects = JOB_WEIGHT + KEY_WEIGHT * self.keys + CLIENT_WEIGHT * self.clients
        return objects + self.bytes + self.pending + self.backlog + self.reports

    def over(self, limit: str, what: str) -> Refusal:
        return refusal(Code.LIMIT, self.limits.exceeded(limit, what))

    def check_name(self, name: str) -> None:
        if (size := size_of(name)) > self.limits.max_key:
            raise self.over("max_key", f"the name {printable(name, 40)!r} has {size} bytes")

    def check_value(self, name: str, size: int) -> None:
        self.check_name(name)
        if size > self.limits.max_value:
            raise self.over("max_value", f"the value for {printable(name, 100)!r} would have {size} bytes")

    def check_growth(self, keys: int, size: int) -> None:
        """A job that is over a limit, since that was lowered, can still shrink."""
        if keys > 0 and self.keys + keys > self.limits.max_job_keys:
            raise self.over("max_job_keys", f"the job would have {self.keys + keys} keys and queue items")
        if size > 0 and self.bytes + size > self.limits.max_job_bytes:
            raise self.over("max_job_bytes", f"the job would hold {self.bytes + size} bytes")
        if (more := KEY_WEIGHT * keys + size) > 0:
            self.check_memory(more)

    def check_memory(self, more: int) -> None:
        if not self._memory.allows(self, more):
            what = f"it is short of memory: this job holds {self.total} bytes, and asks for {more} more"
            raise self.over("max_memory", what)

    def check_reports(self, more: int) -> None:
        if self.reports + more > self.limits.max_job_reports:
            what = f"the job's joins, reports and fault texts would take {self.reports + more} bytes"
            raise self.over("max_job_reports", what)
        self.check_memory(more)

    def has_room_for_reports(self, more: int) -> bool:
        return self.reports + more <= self.limits.max_job_reports and self._memory.allows(self, more)

    def backlog_limit(self) -> int:
        if self.backlog > SLIGHT and not self._memory.allows(self, 0):
            return min(self.limits.max_job_backlog, max(SLIGHT, self.backlog // 2))
        return self.limits.max_job_backlog

    def check_return(self) -> None:
        """Items that are put back may take a job to twice its limits."""
        if self.pending > 2 * self.limits.max_job_pending:
            self.check_pending()
        if self.keys >= 2 * self.limits.max_job_keys or self.bytes >= 2 * self.limits.max_job_bytes:
            self.check_growth(1, 1)

    def check_pending(self) -> None:
        if self.pending > self.limits.max_job_pending:
            what = f"the job's waiting requests and unacknowledged replies take {self.pending} bytes"
            raise self.over("max_job_pending", what)

    def check_waits(self) -> None:
        """For requests to a store. A group's own are few, and go on however short of memory the daemon is."""
        self.check_pending()
        if self.pending > SLIGHT:
            self.check_memory(0)

    def check_reply(self, size: int) -> None:
        if size > self.limits.max_frame:
            raise self.over("max_value", f"the reply would have {size} bytes: ask for less at a time")

    def grow(self, keys: int, size: int) -> None:
        self.keys += keys
        self.bytes += size


def size_of(name: str) -> int:
    return len(name) if name.isascii() else len(name.encode())

"""What one job uses of the daemon's memory."""

from pgproto.errors import Code
from pgproto.text import printable
from pgserver.core.limits import Limits
from pgserver.core.refusal import Refusal, refusal


class Quota:
    __slots__ = ("backlog", "bytes", "keys", "limits", "pending")

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.keys = self.bytes = self.pending = self.backlog = 0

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

    def check_reply(self, size: int) -> None:
        if size > self.limits.max_frame:
            raise self.over("max_value", f"the reply would have {size} bytes: ask for less at a time")

    def grow(self, keys: int, size: int) -> None:
        self.keys += keys
        self.bytes += size


def size_of(name: str) -> int:
    return len(name) if name.isascii() else len(name.encode())

"""What all parts of one core share."""

import hmac
import itertools
from dataclasses import dataclass, field

from pgserver.core.clock import Clock
from pgserver.core.counters import Counters
from pgserver.core.journal import Journal
from pgserver.core.limits import Limits


@dataclass(slots=True)
class Context:
    clock: Clock
    limits: Limits
    counters: Counters
    journal: Journal
    seed: bytes = field(repr=False)
    serials: "itertools.count[int]" = field(default_factory=itertools.count)
    """Numbers that rise, across restarts too."""

    def new_secret(self) -> bytes:
        return hmac.digest(self.seed, b"%d" % next(self.serials), "sha256")

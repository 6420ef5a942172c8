"""What all parts of one core share."""

import hmac
import itertools
from dataclasses import dataclass, field

from pgserver.core.agenda import Agendas
from pgserver.core.clock import Clock
from pgserver.core.counters import Counters
from pgserver.core.limits import Limits
from pgserver.core.pacing import Load
from pgserver.core.quota import Disk, Memory


@dataclass(slots=True)
class Context:
    clock: Clock
    limits: Limits
    counters: Counters
    agendas: Agendas
    memory: Memory
    seed: bytes = field(repr=False)
    disk: Disk = field(default_factory=Disk)
    serials: "itertools.count[int]" = field(default_factory=itertools.count)
    """Numbers that rise, across restarts too."""
    load: Load = field(default_factory=Load)

    def new_secret(self) -> bytes:
        return hmac.digest(self.seed, b"%d" % next(self.serials), "sha256")

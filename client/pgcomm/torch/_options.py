"""What a program, or its environment, may set for the back end."""

import math
import os
from dataclasses import dataclass, field

from pgcomm._base import settings


def default_liveness() -> float:
    if not (given := os.environ.get("PGCOMM_LIVENESS", "").strip()):
        return settings.LIVENESS
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"PGCOMM_LIVENESS is {given!r}: it must be a number of seconds over 0, such as 600")
    return seconds


@dataclass(frozen=True, kw_only=True)
class Options:
    """For `init_process_group("pgcomm", pg_options=...)`."""

    liveness: float = field(default_factory=default_liveness)
    """A rank that is silent for this many seconds is dead. The default is `PGCOMM_LIVENESS`, or 60."""

"""Totals since the process started, for metrics. No label comes from a client."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Counters:
    requests: Counter[str] = field(default_factory=Counter)  # by kind
    refusals: Counter[str] = field(default_factory=Counter)  # by code
    endings: Counter[str] = field(default_factory=Counter)  # of generations, by cause
    dropped: Counter[str] = field(default_factory=Counter)  # connections that the daemon cut, by reason
    accepted: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    expired_jobs: int = 0
    paused_seconds: float = 0.0  # that the daemon was stopped or starved
    commits: int = 0
    commit_seconds: float = 0.0
    failed_commits: int = 0

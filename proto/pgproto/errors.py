"""What can go wrong on the wire."""

import enum


class ProtocolError(Exception):
    """The other side sent something that is not this protocol. The connection cannot go on."""


class Code(enum.StrEnum):
    """Why the daemon refused a request. The connection goes on, unless the request was `hello`."""

    INVALID = "invalid"
    UNSUPPORTED = "unsupported"
    AUTH = "auth"
    LIMIT = "limit"
    WITHDRAWN = "withdrawn"
    JOIN = "join"
    SESSION_LOST = "session_lost"
    UNAVAILABLE = "unavailable"


class Cause(enum.StrEnum):
    """Why a generation is over, or for `EXPELLED`, why one process is out of it."""

    PEER = "peer"
    MISMATCH = "mismatch"
    TIMEOUT = "timeout"
    TRANSPORT = "transport"
    REGROUP = "regroup"
    FINISHED = "finished"
    STOPPED = "stopped"  # only in the record of a job, and never sent to a member
    EXPELLED = "expelled"

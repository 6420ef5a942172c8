"""A pulse: a short connection that only says that some sessions' process is alive. The magic, then keys."""

import hashlib

MAGIC = b"\xc2PGP"
KEY_SIZE = 16
LONGEST_PERIOD = 1.0  # between the pulses of a process that cannot send anything else


def pulse_key(session_id: bytes) -> bytes:
    """It is the same after a restart of the daemon, and does not give the session's id away."""
    return hashlib.sha256(MAGIC + session_id).digest()[:KEY_SIZE]

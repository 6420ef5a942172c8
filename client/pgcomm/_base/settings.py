"""Arguments that `connect` and `join` share, with their defaults from the environment."""

import math
import numbers
import os
from dataclasses import dataclass, field

from pgcomm._base import launchers
from pgcomm._base.log import apply_log_setting
from pgproto.address import Address, parse_addresses
from pgproto.limits import DEFAULT_HOST, DEFAULT_PORT

TIMEOUT = 600.0
JOIN_TIMEOUT = 300.0
LIVENESS = 60.0


@dataclass(frozen=True, slots=True)
class Target:
    """Which daemon to reach, and as whom."""

    addresses: list[Address]
    job: str
    liveness: float = LIVENESS
    token: str | None = field(default=None, repr=False)
    trusted: str | None = None  # a file of certificates, in place of the system's


def target(url: str | None, job: str | None, token: str | None, liveness: float = LIVENESS) -> Target:
    name = text(launchers.job_name(job), "job")
    if not name:
        raise ValueError("job must not be empty")
    return daemon_target(url, token, name, liveness)


def daemon_target(url: str | None, token: str | None, job: str = "", liveness: float = LIVENESS) -> Target:
    """With no job, this is for asking about the daemon itself."""
    apply_log_setting()
    if url is None:
        url = os.environ.get("PGCOMM_URL") or f"{DEFAULT_HOST}:{DEFAULT_PORT}"
    addresses = parse_addresses(text(url, "url"))
    if any(address.port == 0 for address in addresses):
        raise ValueError(f"address {url!r} has port 0: use the port that the daemon printed")
    token = os.environ.get("PGCOMM_TOKEN") if token is None else _secret(token)
    if seconds(liveness, "liveness") == 0:
        raise ValueError("liveness must be over 0 seconds")
    token = (token or "").strip("\ufeff \t\r\n")  # it often comes straight from a file
    if not token.isprintable():
        raise ValueError("the token must be one line of printable text")
    return Target(addresses, job, float(liveness), token or None, os.environ.get("PGCOMM_TLS_CA") or None)


def advertised_address() -> str:
    """Where peers should reach this host, or "" if the user has not said."""
    return os.environ.get("PGCOMM_ADVERTISE", "").strip().strip("[]")


def _secret(token: object) -> str:
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    return token


def seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} must be 0 or more seconds (math.inf waits for ever), not {value}")
    return float(value)


def integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in 64 bits")
    return int(value)


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} must be valid Unicode, not {value!r}") from None
    return str.__str__(value)  # a subclass, such as NumPy's or an enum, may show itself otherwise


def short_name(value: object, name: str) -> str:
    if len(checked := text(value, name)) > 200:
        raise ValueError(f"{name} has {len(checked)} characters: keep it to 200")
    return checked

"""Daemon addresses as people write them."""

import ipaddress
import re
from typing import NamedTuple

from pgproto.limits import DEFAULT_PORT

_FORMS = "write pgcomm://host:port (pgcomms:// for TLS), host:port or host, with an IPv6 address in brackets"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[^:]*))?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @property
    def tls(self) -> bool:
        return False

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{'pgcomms' if self.tls else 'pgcomm'}://{self.host_and_port}"


class TlsAddress(Address):
    __slots__ = ()

    @property
    def tls(self) -> bool:
        return True


def parse_address(text: str) -> Address:
    """Read one address. Raises ValueError, saying what to change."""
    scheme, separator, rest = text.strip("\ufeff \t\r\n").rpartition("://")
    if separator and scheme.lower() not in ("pgcomm", "pgcomms", "tcp"):
        raise ValueError(f"address {text!r} has the unknown scheme {scheme!r}: {_FORMS}")
    match = _ADDRESS.fullmatch(rest.removesuffix("/"))
    if match is None or not _is_host(match["ipv6"], match["name"]):
        raise ValueError(f"{text!r} is not an address: {_FORMS}")
    port = str(DEFAULT_PORT) if match["port"] is None else match["port"]
    if not (re.fullmatch(r"[0-9]{1,5}", port) and int(port) <= 65535):
        raise ValueError(f"address {text!r} has the port {port!r}: use a number up to 65535")
    kind = TlsAddress if scheme.lower() == "pgcomms" else Address
    return kind(match["ipv6"] or match["name"].lower(), int(port))


def parse_addresses(text: str) -> list[Address]:
    """Read a daemon's address and those of its standbys, separated by commas.

    All get the same token. So if one has TLS, so has each that is written without a scheme.
    """
    parts = [part for part in text.split(",") if part.strip()] or [text]
    addresses = [parse_address(part) for part in parts]
    if not any(address.tls for address in addresses):
        return addresses
    return [each if "://" in part else TlsAddress(*each) for each, part in zip(addresses, parts, strict=True)]


def is_loopback(host: str) -> bool:
    """Whether `host`, a numeric address, reaches this machine only."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_host(ipv6: str | None, name: str) -> bool:
    try:
        if ipv6 is None:
            name.encode("idna")
        else:
            ipaddress.IPv6Address(ipv6)
    except ValueError:
        return False
    return True

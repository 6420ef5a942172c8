"""Which user holds the other end of a TCP connection within this machine."""

import functools
import ipaddress
import socket
import struct
import sys
from pathlib import Path

End = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBxxI2s2s16s16sIQ")  # inet_diag_req_v2
_REPLY = struct.Struct("=16xxB62xII")  # of inet_diag_msg: the state, the user and the inode
_ANY_STATE, _NO_COOKIE, _LISTENING = 2**32 - 1, 2**64 - 1, 10


def peer_user(theirs: End, ours: End) -> int | None:
    """None if no process here holds that socket. The kernel would name root for one that is closed."""
    # Sandboxes such as gVisor have only the table, which takes a pass over all sockets.
    return _ask_kernel(theirs, ours) if _has_sock_diag() else _search_table(theirs, ours)


def _ask_kernel(theirs: End, ours: End) -> int | None:
    reply = _diagnose(theirs, ours)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = _REPLY.unpack_from(reply)
    return user if inode and state != _LISTENING else None


def _diagnose(theirs: End, ours: End) -> bytes:
    source, target = ipaddress.ip_address(theirs[0]), ipaddress.ip_address(ours[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ends = theirs[1].to_bytes(2), ours[1].to_bytes(2), source.packed, target.packed
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, *ends, 0, _NO_COOKIE)
    kernel = _netlink()
    kernel.send(
        _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request
    )
    return kernel.recv(4096)


@functools.cache
def _netlink() -> socket.socket:
    """Kept open, so that it is there when descriptors have run out."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)


@functools.cache
def _has_sock_diag() -> bool:
    """A kernel without it gives the same error as for a socket that is gone, so ask about one that is not."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as known:
            reply = _diagnose(known.getsockname(), ("0.0.0.0", 0))
    except OSError:
        return False
    return bool(_HEADER.unpack_from(reply)[1] == _SOCK_DIAG_BY_FAMILY)


def _search_table(theirs: End, ours: End) -> int | None:
    wanted = [(_unmapped(ipaddress.ip_address(host).packed), port) for host, port in (theirs, ours)]
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            if f":{theirs[1]:04X} " in line:
                row = line.split()
                if [_parse_end(row[1]), _parse_end(row[2])] == wanted and int(row[9]):
                    return int(row[7])
    return None


def _parse_end(text: str) -> tuple[bytes, int]:
    host, _, port = text.partition(":")
    words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    return _unmapped(b"".join(words)), int(port, 16)


def _unmapped(address: bytes) -> bytes:
    return address.removeprefix(bytes(10) + b"\xff\xff")

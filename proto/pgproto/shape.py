"""Measures msgpack without building it. One byte can stand for a list that takes 64 in memory."""

from collections.abc import Generator
from typing import NamedTuple

from pgproto.errors import ProtocolError
from pgproto.messages import Excess

_SMALL = 4096
_AT_ONCE = 4096  # items
_OTHERS = bytes([*range(0x80), *range(0xA0, 0xDC), *range(0xE0, 0x100)])  # than those that begin a container

# First byte -> the bytes after it that give a length, and those that follow whatever the length is.
_SCALARS = {
    **dict.fromkeys([*range(0x80), *range(0xC0, 0xC4), *range(0xE0, 0x100)], (0, 0)),
    **{0xA0 + length: (0, length) for length in range(32)},
    **{first + power: (2**power, 0) for first in (0xC4, 0xD9) for power in range(3)},  # bin, str
    **{0xC7 + power: (2**power, 1) for power in range(3)},  # ext
    **{0xCA + power: (0, 4 << power) for power in range(2)},  # float
    **{first + power: (0, 2**power) for first in (0xCC, 0xD0) for power in range(4)},  # uint, int
    **{0xD4 + power: (0, 1 + 2**power) for power in range(5)},  # fixext
}


Body = bytes | bytearray | memoryview


class Bounds(NamedTuple):
    nesting: int
    items: int


def plainly_within(body: Body, bounds: Bounds) -> bool:
    """Whether it has too few bytes that could begin a container to need measuring."""
    size = len(body)
    return (
        size <= _SMALL
        and size <= bounds.items
        and len(bytes(body).translate(None, _OTHERS)) <= bounds.nesting
    )


def excess(body: Body, bounds: Bounds) -> Generator[None, None, Excess | None]:
    """Returns the bound that `body` is over, if any. Raises ProtocolError if it is cut short."""
    size, until_pause = len(body), _AT_ONCE
    position, items, left = 0, 1, 1
    outer: list[int] = []  # the items left in each enclosing container
    while left or outer:
        if not left:
            left = outer.pop()
            continue
        if position >= size:
            raise ProtocolError("a frame is not valid msgpack: it is cut short")
        if not (until_pause := until_pause - 1):
            until_pause = _AT_ONCE
            yield
        first = body[position]
        position += 1
        left -= 1
        if scalar := _SCALARS.get(first):
            width, fixed = scalar
            position += width + fixed + (width and int.from_bytes(body[position : position + width]))
            continue
        width = 0 if first < 0xA0 else 2 << first % 2
        count = int.from_bytes(body[position : position + width]) if width else first % 16
        position += width
        outer.append(left)
        left = 2 * count if first < 0x90 or first >= 0xDE else count
        items += left
        if len(outer) > bounds.nesting:
            return "nesting"
        if items > bounds.items:
            return "items"
    return None

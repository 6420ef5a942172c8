"""What ranks must agree on in a call, and where in the program it was made."""

import functools
import hashlib
import os
import sys
from types import CodeType

from pgcomm._base.arrays import Element, Shape

Site = tuple[CodeType, int]

_LONGEST_LIST = 200
_libraries: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


class Signature:
    """`fields` are for people, and `digest` rides with the data."""

    __slots__ = ("digest", "fields")

    def __init__(self, fields: dict[str, str]) -> None:
        self.fields = fields
        hashed = hashlib.blake2b(repr(fields).encode(), digest_size=8).digest()
        self.digest = int.from_bytes(hashed) >> 1  # with room to add a sequence number


@functools.lru_cache(4096)
def signature_of(
    operation: str | None,
    label: str | None = None,
    device: str | None = None,
    element: Element | None = None,
    shape: tuple[int | str, ...] | None = None,
    root: int | None = None,
    reduction: str | None = None,
    tag: int | None = None,
) -> Signature:
    fields = {
        "operation": operation,
        "device": device,
        "shape": None if shape is None else str(shape).replace("'", ""),
        "dtype": element and element.name,
        "root": root,
        "reduction": reduction,
        "label": None if label is None else repr(label),
        "tag": tag,
    }
    return Signature({name: str(value) for name, value in fields.items() if value is not None})


@functools.lru_cache(256)
def signature_of_many(
    operation: str, label: str | None, kinds: tuple[tuple[Element, Shape], ...], root: int
) -> Signature:
    """For a list of host arrays. A long list is shown in part, with a digest of the whole."""
    listed = ", ".join(f"{element.name} {shape}" for element, shape in kinds)
    if len(listed) > _LONGEST_LIST:
        listed = (
            f"{listed[:_LONGEST_LIST]}... [{hashlib.blake2b(listed.encode(), digest_size=8).hexdigest()}]"
        )
    return Signature(signature_of(operation, label, root=root).fields | {"arrays": f"{len(kinds)}: {listed}"})


def look_past(directory: str) -> None:
    """Code in `directory` calls on a program's behalf, so it is no call site."""
    global _libraries
    _libraries += (directory + os.sep,)


def call_site() -> Site:
    """The nearest caller outside this package. Finding its line can wait until somebody asks.

    The two frames above are taken to be inside it, since looking at a frame is costly.
    """
    frame = sys._getframe(3)
    while frame.f_code.co_filename.startswith(_libraries) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


@functools.lru_cache(1024)
def describe_site(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line}".encode(errors="backslashreplace").decode()

"""What ranks must agree on in a call, and where in the program it was made."""

import functools
import hashlib
from types import CodeType

from pgcomm._base.arrays import Element, Shape

Site = tuple[CodeType, int]

_LONGEST_FIELD = 240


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
) -> Signature:
    fields = {
        "operation": operation,
        "device": device,
        "shape": None if shape is None else str(shape).replace("'", ""),
        "dtype": element and element.name,
        "root": root,
        "reduction": reduction,
        "label": None if label is None else repr(label),
    }
    return Signature({name: _shortened(str(value)) for name, value in fields.items() if value is not None})


@functools.lru_cache(256)
def signature_of_many(
    operation: str,
    label: str | None,
    device: str,
    kinds: tuple[tuple[Element, Shape], ...],
    root: int | None,
    reduction: str | None = None,
) -> Signature:
    """For a list of arrays."""
    listed = ", ".join(f"{element.name} {shape}" for element, shape in kinds)
    fields = signature_of(operation, label, device, root=root, reduction=reduction).fields
    return Signature(fields | {"arrays": _shortened(f"{len(kinds)}: {listed}")})


def _shortened(text: str) -> str:
    """A long field is shown in part, with a digest of the whole."""
    if len(text) <= _LONGEST_FIELD:
        return text
    return f"{text[:_LONGEST_FIELD]}... [{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}]"


@functools.lru_cache(1024)
def describe_site(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line}".encode(errors="backslashreplace").decode()

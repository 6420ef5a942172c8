"""Turns dataclasses into msgpack maps and back, checking each field against its annotation."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any, NewType, TypeVar

from pgproto.errors import ProtocolError
from pgproto.text import is_ranges

T = TypeVar("T")
Reader = Callable[[Any], Any]

Ranks = NewType("Ranks", str)  # a set of ranks, as `pgproto.text.ranges` writes it
NO_RANKS = Ranks("")

_PLAIN = frozenset({int, str, bytes, bool})


def to_fields(record: Any) -> dict[str, Any]:
    """The map for one record. Fields at their default are left out."""
    fields = {}
    for name, default in _defaults(record.__class__):
        value = getattr(record, name)
        if value is not default and (type(value) is not type(default) or value != default):
            fields[name] = value
    return fields


def from_fields(kind: type[T], fields: Any) -> T:
    """Build a record from a decoded map. Unknown fields are skipped: a later release may add some."""
    if type(fields) is not dict:
        raise ProtocolError(f"{kind.__name__} must be a map, not {type(fields).__name__}")
    readers = _readers(kind)  # type: ignore[arg-type]
    values = {}
    for name, value in fields.items():
        reader = readers.get(name)
        if reader is type(value):
            values[name] = value
        elif reader is not None:
            try:
                values[name] = _exactly(reader, value) if isinstance(reader, type) else reader(value)
            except ProtocolError as error:
                raise ProtocolError(f"{kind.__name__}.{name}: {error}") from None
    try:
        return kind(**values)
    except TypeError as error:
        raise ProtocolError(str(error)) from None


@functools.cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    return [
        (field.name, field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(kind)
    ]


@functools.cache
def _readers(kind: type) -> dict[str, Reader]:
    """A field of a plain type has that type in place of a reader, which saves a call."""
    hints = typing.get_type_hints(kind)
    types_ = {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    return {name: hint if hint in _PLAIN else _reader(hint) for name, hint in types_.items()}


def _reader(annotation: Any) -> Reader:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda value: value
    if annotation is float:
        return _read_seconds
    if annotation is Ranks:
        return _read_ranks
    if origin in (types.UnionType, typing.Union):
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        if arguments[0] in _PLAIN:
            return lambda value: _all_exactly(arguments[0], _exactly(list, value))
        item = _reader(arguments[0])
        return lambda value: [item(each) for each in _exactly(list, value)]
    if origin is dict:
        if set(arguments) <= _PLAIN:
            return functools.partial(_plain_map, *arguments)
        key, item = map(_reader, arguments)
        return lambda value: {key(name): item(each) for name, each in _exactly(dict, value).items()}
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return functools.partial(from_fields, annotation)
    return functools.partial(_exactly, annotation)


def _exactly(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ProtocolError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _all_exactly(kind: type, values: Any) -> Any:
    for value in values:
        if type(value) is not kind:
            _exactly(kind, value)
    return values


def _plain_map(key: type, item: type, value: Any) -> Any:
    _all_exactly(item, _exactly(dict, value).values())
    return _all_exactly(key, value)


def _read_seconds(value: Any) -> float:
    if type(value) not in (int, float) or math.isnan(value) or value < 0:
        raise ProtocolError("expected a number of seconds")
    return float(value)


def _read_ranks(value: Any) -> str:
    if type(value) is not str or not is_ranges(value):
        raise ProtocolError("expected ranks such as 0-2,7")
    return value

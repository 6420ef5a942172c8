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
    record: T = _builder(kind)(fields)  # type: ignore[arg-type]
    return record


@functools.cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    return [
        (field.name, field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(kind)
    ]


@functools.cache
def _builder(kind: type) -> Reader:
    """Written out field by field, as `dataclasses` writes `__init__`: a loop takes twice as long."""
    hints, arguments = typing.get_type_hints(kind), []
    names: dict[str, Any] = {"kind": kind, "absent": dataclasses.MISSING}
    for field in dataclasses.fields(kind):
        name, hint = field.name, hints[field.name]
        names[f"read_{name}"] = _field_reader(kind, field, _reader(hint))
        names[f"default_{name}"] = field.default
        argument = f"read_{name}(value)"
        if field.default is not dataclasses.MISSING:
            argument = f"default_{name} if value is absent else {argument}"
        plain = hint.__name__ if hint in _PLAIN else None
        arguments.append(f"value if type(value := fields.get({name!r}, absent)) is {plain} else {argument}")
    builder: Reader = eval(f"lambda fields: kind({', '.join(arguments)})", names)
    return builder


def _field_reader(kind: type, field: dataclasses.Field[Any], reader: Reader) -> Reader:
    def read(value: Any) -> Any:
        try:
            if value is not dataclasses.MISSING:
                return reader(value)
            if callable(field.default_factory):
                return field.default_factory()
            raise ProtocolError("it is missing")
        except ProtocolError as error:
            raise ProtocolError(f"{kind.__name__}.{field.name}: {error}") from None

    return read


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

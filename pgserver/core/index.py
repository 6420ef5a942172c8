"""An index files things under keys, in the order in which they came, and has no key without any."""

from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")
V = TypeVar("V")


def unfile(index: dict[K, dict[T, V]], key: K, thing: T) -> None:
    del index[key][thing]
    if not index[key]:
        del index[key]

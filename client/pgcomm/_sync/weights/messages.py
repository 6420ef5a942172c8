"""What a publisher and a subscriber tell each other. A push goes by a number, which later ones exceed."""

import numbers
from typing import Any, NamedTuple, get_args

from pgcomm import errors
from pgcomm.errors import Error

# From a subscriber's ranks


class Status(NamedTuple):
    """To each rank of the publisher: at first, and whenever it changes."""

    held: int | None = None  # the push whose bits this rank has
    version: bytes | None = None  # of that push, encoded
    highest: int = 0  # of the versions that it has seen and that are integers
    waiting: bool = False  # for an offer
    declined: int | None = None  # a push that it would refuse again


class RouteRequest(NamedTuple):
    """From whom should this rank take the push? Ranks with equal `needs` can pass it on to each other."""

    push: int
    needs: bytes


class Request(NamedTuple):
    """To a holder, for a bucket."""

    push: int
    batch: int
    holder: int  # the publisher's rank, in whose blocks the pieces lie
    pieces: bytes
    device: str
    base: int | None  # the push that the receiver's arrays should hold, if it takes a delta
    gpu: str | None = None  # the UUID of the receiver's


class Received(NamedTuple):
    """So many batches of a stream."""

    push: int
    batches: int


class Done(NamedTuple):
    push: int
    version: bytes
    failure: str | None


# From the publisher's first rank


class Offer(NamedTuple):
    """To the subscriber's first rank. The publisher holds that push until it hears `Done`."""

    push: int
    version: bytes
    manifest: Any  # see `Repeats`; None for a stream
    ties_known: bool
    timeout: float
    kept: bool  # so there may be deltas
    relayed: bool  # so each rank sends a `RouteRequest` first


class Batch(NamedTuple):
    """Of a stream."""

    push: int
    manifest: bytes
    last: bool


class Route(NamedTuple):
    """Names the feeds with this rank's neighbours in a chain."""

    push: int
    upstream: str | None
    downstream: str | None
    position: int


class Bye(NamedTuple):
    pass


Message = Status | RouteRequest | Request | Received | Done | Offer | Batch | Route | Bye

_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def as_plain(message: Message) -> list[Any]:
    return [type(message).__name__, *message]


def from_plain(plain: list[Any]) -> Message:
    return _KINDS[plain[0]](*plain[1:])  # type: ignore[no-any-return]


def plain_error(error: Error) -> list[Any]:
    return [type(error).__name__, str(error), vars(error)]


def error_from(plain: list[Any]) -> Any:
    kind, message, facts = plain
    return getattr(errors, kind)(message, **facts)


def as_number(version: object) -> int:
    """What a version adds to those that a later one must exceed by default."""
    return int(version) if isinstance(version, numbers.Integral) else 0


class Repeats:
    """One for each end of a series of offers, so that a manifest travels only when it has changed."""

    def __init__(self) -> None:
        self._last: bytes | None = None

    def shorten(self, offer: Offer) -> Offer:
        if offer.manifest is not None and offer.manifest == self._last:
            return offer._replace(manifest=True)
        self._last = offer.manifest
        return offer

    def restore(self, offer: Offer) -> Offer:
        if offer.manifest is not True:
            self._last = offer.manifest
        return offer._replace(manifest=self._last)

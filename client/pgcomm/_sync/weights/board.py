"""Where a publisher and its subscribers meet: a few keys in the job's store.

Each subscriber keeps an ephemeral key. For a push, the publisher posts an offer that lists those keys and
names a group, in which it is rank 0 and they follow in that order. When the group fails, the publisher
deletes the keys of those at fault, and offers the same push again with a new group.
"""

import asyncio
import contextlib
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from pgcomm._api.group import Group
from pgcomm._api.join import join
from pgcomm._base import settings
from pgcomm._base.errors import Error, JoinError, restate
from pgcomm._base.settings import seconds, text
from pgcomm._control.store import Store, connect
from pgcomm._runtime import objects
from pgcomm._runtime.background import Opening
from pgcomm._sync.procedure import describe

T = TypeVar("T")

LONGEST_NAME = 80


class Offer(NamedTuple):
    push: str | None  # None between pushes
    group: str | None  # None while the publisher chooses the next
    roster: list[str]
    version: Any = None
    timeout: float = 0.0


class Receipt(NamedTuple):
    """The value of a subscriber's key: the last push that it received."""

    push: str | None = None
    version: Any = None


def read_offer(value: bytes | None) -> Offer:
    return Offer(None, None, []) if value is None else Offer(*objects.decode(value))


def read_receipt(value: bytes) -> Receipt:
    return Receipt(*objects.decode(value))


@dataclass(frozen=True, slots=True)
class Board:
    url: str | None
    job: str
    name: str
    timeout: float
    liveness: float
    token: str | None = field(repr=False)

    @classmethod
    def checked(
        cls, url: str | None, job: str | None, name: str, token: str | None, timeout: float, liveness: float
    ) -> "Board":
        target = settings.target(url, job, token, liveness)
        return cls(url, target.job, short(name, "name"), seconds(timeout, "timeout"), target.liveness, token)

    @property
    def offer_key(self) -> str:
        return f"pgcomm/weights/{quote(self.name, safe='')}/offer"

    def subscriber_prefix(self, subscriber: str | None = None) -> str:
        """Of one subscriber's keys, or of everybody's."""
        everybody = f"pgcomm/weights/{quote(self.name, safe='')}/subscribers/"
        return everybody if subscriber is None else f"{everybody}{quote(subscriber, safe='')}/"

    def connect(self) -> Opening[Store]:
        return connect(self.url, job=self.job, token=self.token, timeout=self.timeout, liveness=self.liveness)

    def join(self, group: str, rank: int, size: int, timeout: float) -> Opening[Group]:
        return join(
            self.url,
            job=self.job,
            name=f"weights {self.name}: {group}",
            rank=rank,
            size=size,
            run_id="weights",  # they were launched apart, so their launchers' ids must not count
            token=self.token,
            timeout=timeout,
            join_timeout=timeout,
            liveness=self.liveness,
        )

    async def claim(self, role: str) -> Group:
        """A group of one is a lock that a dead holder loses within seconds."""
        try:
            return await self.join(role, 0, 1, max(self.timeout, settings.JOIN_TIMEOUT))
        except JoinError as error:
            raise restate(error, f"{self.name!r} has a {role} already") from None


def id_of(key: str) -> str:
    return unquote(key.split("/")[-2])


def short(value: object, name: str) -> str:
    if not 0 < len(checked := text(value, name)) <= LONGEST_NAME:
        raise ValueError(f"{name} must have 1 to {LONGEST_NAME} characters, not {len(checked)}")
    return checked


async def leave(opened: Group | Store | None, error: BaseException | None = None) -> None:
    """Close something whose failure, if any, has been dealt with. A group's peers are told of `error`."""
    if isinstance(opened, Group) and error is not None:
        opened.abort(describe(error))
    if opened is not None:
        with contextlib.suppress(Error):
            await opened.close()


async def unless(alarm: Awaitable[object], wanted: Awaitable[T]) -> T | None:
    """The outcome of `wanted`, or None if `alarm` ends first. Either one's error is raised."""
    ringing, working = asyncio.ensure_future(alarm), asyncio.ensure_future(wanted)
    try:
        await asyncio.wait([ringing, working], return_when=asyncio.FIRST_COMPLETED)
    finally:
        ringing.cancel()
        working.cancel()
        await asyncio.gather(ringing, working, return_exceptions=True)
    if not working.cancelled():
        return working.result()
    ringing.result()
    return None

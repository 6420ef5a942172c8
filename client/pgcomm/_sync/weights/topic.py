"""Where a publisher and its subscribers find each other: a few keys in the job's store.

Each of them registers a `Contact`. The publisher and a subscriber that see each other's then join a group of
their own, a `Feed`, which carries all else.
"""

import contextlib
import dataclasses
import os
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._api.join import join
from pgcomm._base import settings
from pgcomm._base.settings import seconds, text
from pgcomm._control.store import Store, connect
from pgcomm._runtime import objects
from pgcomm._runtime.background import Opening
from pgcomm.errors import Error, JoinError, restate
from pgproto import messages as m

LONGEST_NAME = 80


class Contact(NamedTuple):
    id: str
    nonce: str  # tells it from an earlier one with that id
    size: int  # its number of ranks
    endpoint: m.Endpoint  # of its first rank, where a knock shows whether it lives

    @classmethod
    def decoded(cls, value: bytes) -> "Contact":
        id, nonce, size, endpoint = objects.decode(value)
        return cls(id, nonce, size, m.Endpoint(*endpoint))


@dataclass(frozen=True, slots=True)
class Topic:
    url: str | None
    job: str
    name: str
    timeout: float
    liveness: float
    token: str | None = field(repr=False)

    @classmethod
    def checked(
        cls, url: str | None, job: str | None, name: str, token: str | None, timeout: float, liveness: float
    ) -> "Topic":
        target = settings.target(url, job, token, liveness)
        return cls(url, target.job, short(name, "name"), seconds(timeout, "timeout"), target.liveness, token)

    def key(self, *parts: str) -> str:
        """End with "" for a prefix."""
        return "/".join(["pgcomm/weights", *(quote(part, safe="") for part in (self.name, *parts))])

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


async def register(store: Store, prefix: str, lock: Group, id: str, nonce: str, size: int) -> str:
    """In the place of any under `prefix`, since `lock` shows that their owners are gone. Gives its key."""
    for stale in await store.keys(prefix):
        await store.delete(stale)
    key, endpoint = prefix + new_nonce(), dataclasses.astuple(scope_of(lock).generation.endpoint)
    await store.set(key, objects.encode([id, nonce, size, endpoint]), ephemeral=True)
    return key


def new_nonce() -> str:
    return os.urandom(6).hex()


def short(value: object, name: str) -> str:
    if not 0 < len(checked := text(value, name)) <= LONGEST_NAME:
        raise ValueError(f"{name} must have 1 to {LONGEST_NAME} characters, not {len(checked)}")
    return checked


def checked_group(group: object) -> Group | None:
    if group is not None and not isinstance(group, Group):
        raise TypeError(f"group must be a group from pgcomm.join, not {type(group)}")
    return group


async def leave(opened: Group | Store | None) -> None:
    """Close something whose failure, if any, has been dealt with."""
    if opened is not None:
        with contextlib.suppress(Error):
            await opened.close()

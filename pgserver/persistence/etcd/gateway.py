"""Calls to etcd's JSON gateway, at whichever member answers."""

import asyncio
import base64
import contextlib
import json
import os
import re
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pgproto.text import printable
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.storage import StorageFull

Json = dict[str, Any]

PATIENCE = (0.6, 10.0)  # with one member: at first, and after several rounds without an answer
SLOWEST = 2**20  # bytes a second, to be allowed for on top

_DENIED = (7, 16)  # gRPC's PERMISSION_DENIED and UNAUTHENTICATED
_INVALID = 3
_STALE_LOGIN = ("invalid auth token", "revision of auth store is old")


class Unavailable(Exception):
    """No member gave an answer. The request may have taken effect, or may yet."""


class Denied(Unavailable):
    """Trying again will not help until the operator has changed something."""


class Compacted(Unavailable):
    """The revision that was asked for is no longer in etcd's history."""


class Entry(NamedTuple):
    key: bytes
    value: bytes


class Gateway:
    """Belongs to one event loop. Requests are repeated at other members, so they must be idempotent."""

    def __init__(self, settings: Settings) -> None:
        import aiohttp  # slow to import, and an extra

        self._settings = settings
        self._urls = list(settings.urls)  # the one that answered last comes first
        self._token: str | None = None
        self._patience = PATIENCE[0]
        # No timeout of aiohttp's, which takes a cancellation that comes at the same moment for its own.
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=settings.tls or True), timeout=aiohttp.ClientTimeout()
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.close()

    async def get(self, key: bytes) -> bytes | None:
        """Linearizable: it needs a quorum."""
        return value_of(await self.call("kv/range", {"key": encode(key)}))

    async def call(self, method: str, request: Json, size: int = 0) -> Json:
        """Try each member once. `size` bounds the bytes to move. Raises Unavailable or StorageFull."""
        troubles: dict[str, Unavailable] = {}
        for url in list(self._urls):
            try:
                reply = await self._call_as_user(url, method, request, self._patience + size / SLOWEST)
            except Compacted:
                raise
            except Unavailable as trouble:
                troubles[url] = trouble
                self._urls.sort(key=url.__eq__)
            else:
                self._patience = max(PATIENCE[0], 0.99 * self._patience)
                return reply
        if any(isinstance(trouble.__cause__, TimeoutError) for trouble in troubles.values()):
            self._patience = min(PATIENCE[1], 1.5 * self._patience)
        if denial := next((each for each in troubles.values() if isinstance(each, Denied)), None):
            raise Denied(f"etcd denies access: {denial}")
        causes = ", ".join(f"{url}: {troubles[url]}" for url in self._settings.urls)
        raise Unavailable(f"etcd is out of reach or has no quorum ({causes})")

    async def metrics(self, *names: str) -> dict[str, float]:
        """Those that the member which answered last shows. Unlike its status, they need no root."""
        import aiohttp

        page = ""
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with (
                asyncio.timeout(self._patience + 1),
                self._http.get(f"{self._urls[0]}/metrics", allow_redirects=False) as response,
            ):
                page = (await response.read()).decode(errors="replace")
        found = re.findall(rf"^({'|'.join(names)}) (-?\d+(?:\.\d+)?(?:e\+\d+)?)$", page, re.MULTILINE)
        return {name: float(value) for name, value in found}

    async def _call_as_user(self, url: str, method: str, request: Json, patience: float) -> Json:
        if self._settings.user is None or self._token is not None:
            try:
                return await self._post(url, method, request, patience)
            except Denied as denial:
                if self._token is None or not any(sign in str(denial) for sign in _STALE_LOGIN):
                    raise
        self._token = None
        login = {"name": self._settings.user, "password": self._settings.password}
        self._token = (await self._post(url, "auth/authenticate", login, patience + 1))["token"]
        return await self._post(url, method, request, patience)

    async def _post(self, url: str, method: str, request: Json, patience: float) -> Json:
        import aiohttp

        try:
            async with (
                asyncio.timeout(patience),
                self._http.post(
                    f"{url}/v3/{method}",
                    json=request,
                    headers={} if self._token is None else {"Authorization": self._token},
                    allow_redirects=False,
                ) as response,
            ):
                return _parse(response.status, await response.read())
        except TimeoutError as error:
            raise Unavailable("no answer") from error
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "")
            raise Unavailable(f"its certificate is not accepted ({cause}): see --etcd-ca") from None
        except aiohttp.ClientError as error:
            raise Unavailable(_describe(error)) from None


def _describe(error: Exception) -> str:
    cause = error.__cause__ or error
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason}): see https:// and --etcd-cert"
    if isinstance(cause, OSError) and cause.errno:
        return (os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)).lower()
    return "the connection was closed"


def _parse(status: int, body: bytes) -> Json:
    try:
        # A stream has a line for each message, which is wrapped in `result` or `error`.
        reply = json.loads(body.partition(b"\n")[0])
        reply = reply.get("result", reply)
        if "header" in reply:
            return dict(reply)
        failure = reply["error"] if isinstance(reply.get("error"), dict) else reply
        code, message = failure.get("code", failure.get("grpc_code")), printable(failure["message"], 200)
    except (ValueError, LookupError, AttributeError, TypeError):
        if b"CommonName" in body:
            raise Denied("with users enabled, it takes no client certificate with a common name") from None
        said = printable(body[:100].decode(errors="replace").strip())
        raise Unavailable(f"its answer is not that of etcd's JSON gateway (HTTP {status}: {said})") from None
    message = message.removeprefix("etcdserver: ")
    if "database space exceeded" in message:
        raise StorageFull("etcd has reached its space quota")
    if "has been compacted" in message:
        raise Compacted(message)
    if code in _DENIED or code == _INVALID or "authentication is not enabled" in message:
        raise Denied(message)
    raise Unavailable(message)


def encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def entries(found: Mapping[str, Any]) -> list[Entry]:
    """Those of a range's reply."""
    return [
        Entry(base64.b64decode(each["key"]), base64.b64decode(each.get("value", "")))
        for each in found.get("kvs", ())
    ]


def value_of(found: Mapping[str, Any]) -> bytes | None:
    return next((entry.value for entry in entries(found)), None)


# The parts of a transaction


def holds(key: bytes, value: bytes | None) -> Json:
    if value is None:
        return {"key": encode(key), "target": "CREATE", "create_revision": 0}
    return {"key": encode(key), "target": "VALUE", "value": encode(value)}


def put(key: bytes, value: bytes, lease: int = 0) -> Json:
    return {"request_put": {"key": encode(key), "value": encode(value), "lease": str(lease)}}


def delete(first: bytes, end: bytes) -> Json:
    return {"request_delete_range": {"key": encode(first), "range_end": encode(end)}}


def read(key: bytes) -> Json:
    return {"request_range": {"key": encode(key)}}

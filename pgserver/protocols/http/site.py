"""The routes, and who may use them."""

import ipaddress
import json
import ssl
from collections.abc import Callable
from http import HTTPStatus
from importlib import resources
from typing import Any, Protocol

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.schema import Ranks
from pgproto.text import is_ranges
from pgserver.core.access import OWNER_ONLY, Access, Rights
from pgserver.core.refusal import Refusal
from pgserver.net.connection import Connection
from pgserver.protocols.http import timeline
from pgserver.protocols.http.conversation import HttpConversation, Route
from pgserver.protocols.http.exchange import HttpError, Request, Response
from pgserver.protocols.http.metrics import Metrics, Observed
from pgserver.protocols.local import LocalSession

_CONTENT_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_STATUS_PARAMETERS = ("job", "ranks", "stacks")


class Host(Observed, Protocol):
    """What else the routes need, to say who may use them."""

    access: Access
    public: bool
    tls: ssl.SSLContext | None


class Site:
    def __init__(self, server: Host) -> None:
        self._server = server
        self._metrics = Metrics(server)
        folder = resources.files("pgserver.protocols.http") / "static"
        self._files = {
            f"/{file.name}": Response(file.read_bytes(), kind)
            for file in folder.iterdir()
            if (kind := _CONTENT_TYPES.get(file.name.rpartition(".")[2]))
        }
        self._files["/"] = self._files.pop("/index.html")
        # Probes come with no token, under any host name, and often without TLS.
        self._probes: dict[str, Route] = {"/healthz": self._health, "/readyz": self._readiness}
        self._routes: dict[str, Route] = {
            "/metrics": self._scrape,
            "/status": self._status,
            "/timeline": self._timeline,
        }
        self._routes |= dict.fromkeys(self._files, self._file)

    def accept(self, connection: Connection) -> HttpConversation:
        return HttpConversation(connection, self._route)

    def _route(self, request: Request, conversation: HttpConversation) -> None:
        if probe := self._probes.get(request.path):
            return probe(request, conversation)
        server = self._server
        if server.tls is not None and not conversation.connection.secure:
            raise HttpError(HTTPStatus.FORBIDDEN, "this daemon uses TLS: change the address to https://")
        if conversation.connection.from_stranger():
            raise HttpError(HTTPStatus.FORBIDDEN, OWNER_ONLY)
        if not (server.public or server.access.required or _is_local_name(request.host)):
            # Or any web site could read the status, by pointing a name of its own at 127.0.0.1.
            complaint = "a daemon on loopback without tokens answers only to localhost or a numeric address"
            raise HttpError(HTTPStatus.FORBIDDEN, complaint)
        if request.path not in self._routes:
            raise HttpError(HTTPStatus.NOT_FOUND, "not found: try /, /status, /metrics, /healthz or /readyz")
        self._routes[request.path](request, conversation)

    def _rights(self, request: Request) -> Rights:
        try:
            return self._server.access.check(request.token)
        except Refusal:
            complaint = "unknown token" if request.token else "send a token: `Authorization: Bearer TOKEN`"
            raise HttpError(HTTPStatus.UNAUTHORIZED, complaint, {"WWW-Authenticate": "Bearer"}) from None

    def _health(self, request: Request, conversation: HttpConversation) -> None:
        """Always 200: restarting would cure neither a full disk nor being a standby."""
        if not self._server.serving:
            text = "ok, but not serving"
        else:
            text = "ok, but writes are refused" if self._server.trouble else "ok"
        conversation.respond(Response(f"{text}\n".encode()))

    def _readiness(self, request: Request, conversation: HttpConversation) -> None:
        """For a load balancer: 200 from the active daemon alone."""
        if not self._server.serving:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "standing by")
        conversation.respond(Response(b"active\n"))

    def _file(self, request: Request, conversation: HttpConversation) -> None:
        conversation.respond(self._files[request.path])

    def _scrape(self, request: Request, conversation: HttpConversation) -> None:
        self._rights(request)  # any token will do, since no metric names a job
        conversation.respond(self._metrics.response())

    def _status(self, request: Request, conversation: HttpConversation) -> None:
        self._ask(conversation, self._rights(request), _status_query(request.parameters), lambda found: found)

    def _timeline(self, request: Request, conversation: HttpConversation) -> None:
        self._ask(conversation, self._rights(request), _timeline_query(request.parameters), timeline.describe)

    def _ask(
        self,
        conversation: HttpConversation,
        rights: Rights,
        query: m.Message,
        describe: Callable[[Any], object],
    ) -> None:
        def answer(reply: m.Message) -> None:
            if isinstance(reply, m.Ok):
                conversation.respond(Response(json.dumps(describe(reply.value)).encode(), "application/json"))
            else:
                conversation.respond(_refused(reply).response)

        try:
            session = LocalSession(self._server, "", rights, on_end=conversation.connection.close)
        except Refusal as refused:
            raise _refused(refused.reply) from None
        conversation.on_closed = session.close
        session.send(query, answer)
        self._server.flush()


def _status_query(parameters: dict[str, str]) -> m.Status:
    job, ranks = parameters.get("job"), parameters.get("ranks", "")
    stacks = parameters.get("stacks", "0")
    if parameters.keys() - _STATUS_PARAMETERS:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"the parameters are {', '.join(_STATUS_PARAMETERS)}")
    if not is_ranges(ranks) or stacks not in ("0", "1"):
        raise HttpError(HTTPStatus.BAD_REQUEST, "write ranks as in ranks=0-2,7, and stacks as stacks=1")
    if job is None and (ranks or stacks == "1"):
        raise HttpError(HTTPStatus.BAD_REQUEST, "ranks and stacks need job")
    return m.Status(job, stacks == "1", Ranks(ranks))


def _timeline_query(parameters: dict[str, str]) -> m.Trace:
    if parameters.keys() != {"job", "group", "ranks"} or not is_ranges(parameters["ranks"]):
        raise HttpError(HTTPStatus.BAD_REQUEST, "it needs job, group and ranks, as in ranks=0-2,7")
    return m.Trace(parameters["job"], parameters["group"], Ranks(parameters["ranks"]), timeline.OPERATIONS)


def _refused(reply: m.Message) -> HttpError:
    assert isinstance(reply, m.Refused)
    statuses: dict[str, HTTPStatus] = {Code.AUTH: HTTPStatus.FORBIDDEN, Code.INVALID: HTTPStatus.NOT_FOUND}
    return HttpError(statuses.get(reply.code, HTTPStatus.SERVICE_UNAVAILABLE), reply.message)


def _is_local_name(host: str | None) -> bool:
    """Whether no stranger can own this name."""
    if host is None or host == "localhost" or host.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

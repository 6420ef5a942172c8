"""HTTP on one connection."""

from collections.abc import Callable

from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.http.exchange import Exchange, HttpError, Request, Response

Route = Callable[[Request, "HttpConversation"], None]
"""Calls `respond`, now or later, or raises HttpError."""


class HttpConversation(Conversation):
    def __init__(self, connection: Connection, route: Route) -> None:
        self.connection = connection
        self.on_closed: Callable[[], object] = lambda: None
        self._route = route
        self._exchange = Exchange()
        self._reading = True

    @property
    def buffered(self) -> int:
        return self._exchange.buffered if self._reading else 0

    def received(self, data: bytes) -> int:
        try:
            if self._reading and (request := self._exchange.feed(data)):
                self._reading = False
                self.connection.established()
                self._route(request, self)
        except HttpError as error:
            self._reading = False
            self.respond(error.response)
        return self.buffered

    def respond(self, response: Response) -> None:
        # Never held back for storage: when that is stuck, these answers are how an operator finds out.
        self.connection.write(*self._exchange.encode(response), durable=False)
        self.connection.close()

    def closed(self) -> None:
        self.on_closed()

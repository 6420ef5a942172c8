"""One HTTP request from bytes, and its response to bytes. No sockets."""

from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

import h11

LONGEST_HEAD = 32 * 1024
MOST_PARAMETERS = 16

# The page needs its own script, style and status, and nothing else.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_ALWAYS = {
    "Connection": "close",
    "Cache-Control": "no-store",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True, slots=True)
class Request:
    path: str
    parameters: dict[str, str]
    host: str | None
    token: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Response:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


class HttpError(Exception):
    """Answers the request with `status` and one line of text."""

    def __init__(self, status: HTTPStatus, text: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(text)
        self.response = Response(f"{text}\n".encode(), status=status, headers=headers or {})


class Exchange:
    """A connection serves one request, so there is no idle state and nothing to pipeline."""

    def __init__(self) -> None:
        self.buffered = 0
        self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=LONGEST_HEAD)
        self._head_only = False

    def feed(self, data: bytes) -> Request | None:
        """The request, once its head is whole. Raises HttpError. Don't call it again after either."""
        if not data:  # h11 would take that for the end of the stream
            return None
        data = data[: LONGEST_HEAD - self.buffered]
        self.buffered += len(data)
        self._parser.receive_data(data)
        try:
            event = self._parser.next_event()
        except h11.RemoteProtocolError as error:
            # Not h11's own text: that quotes the request, which may hold a token.
            raise HttpError(HTTPStatus(error.error_status_hint), "this is not a valid HTTP request") from None
        if isinstance(event, h11.Request):
            self._head_only = event.method == b"HEAD"
            return _read(event)
        if self.buffered == LONGEST_HEAD:
            complaint = f"a request's line and headers may have {LONGEST_HEAD} bytes at most"
            raise HttpError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, complaint)
        return None

    def encode(self, response: Response) -> tuple[bytes, bytes]:
        """The head and the body."""
        about = {"Content-Type": response.content_type, "Content-Length": str(len(response.body))}
        headers = list((about | _ALWAYS | response.headers).items())
        head = h11.Response(status_code=response.status, reason=response.status.phrase, headers=headers)
        return self._parser.send(head), b"" if self._head_only else response.body


def _read(request: h11.Request) -> Request:
    if request.method not in (b"GET", b"HEAD"):
        raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, "use GET or HEAD", {"Allow": "GET, HEAD"})
    headers = {name: value.decode(errors="replace") for name, value in request.headers}
    try:
        target = urlsplit(request.target.decode("ascii"))
        parameters = parse_qsl(
            target.query, keep_blank_values=True, errors="strict", max_num_fields=MOST_PARAMETERS
        )
        host = urlsplit(f"//{headers[b'host']}").hostname if b"host" in headers else None
    except ValueError:
        raise HttpError(HTTPStatus.BAD_REQUEST, "the request's address is not valid") from None
    scheme, _, token = headers.get(b"authorization", "").partition(" ")
    return Request(target.path, dict(parameters), host, token.strip() if scheme.lower() == "bearer" else None)

"""How a handler says no."""

from collections.abc import Callable

from pgproto.errors import Code
from pgproto.messages import Message, Refused


class Refusal(Exception):
    """Raised by a handler, before it has changed anything, to answer its request with `reply`."""

    def __init__(self, reply: Message) -> None:
        self.reply = reply


def refusal(code: Code, message: str) -> Refusal:
    return Refusal(Refused(code.value, message))


def withdrawn(message: str, missing: list[str] | None = None) -> Callable[[], Message]:
    return lambda: Refused(Code.WITHDRAWN.value, message, missing or [])

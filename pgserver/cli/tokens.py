"""The token file."""

import codecs
import itertools
import re
from pathlib import Path

from pgserver.core.access import ADMIN, Rights, fingerprint
from pgserver.errors import StartError

SHORTEST_TOKEN = 8
_FORMS = "write `TOKEN admin` or `TOKEN job NAME...`"
_COMMENTS = "or put # before a comment"
# As in `Production`, `Training job tokens`, `[tokens]`, `tokens:` and `--------`.
_TITLE = re.compile(r"\W*(?:[A-Z][a-z]{1,18}|[A-Z]{1,19})\W*|\[[A-Za-z_.-]*\]|[A-Za-z_-]*:|[-=*_~/]+")


def read_tokens(path: str) -> dict[bytes, Rights]:
    """Raises StartError, whose text never quotes the file."""
    try:
        content = Path(path).read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return parse_tokens(content.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise StartError(f"cannot read the token file {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartError(f"the token file {path} is not UTF-8 text") from None
    except ValueError as error:
        raise StartError(f"the token file {path}: {error}") from None


def parse_tokens(text: str) -> dict[bytes, Rights]:
    """Rights by fingerprint. Raises ValueError."""
    entries = [(number, words) for number, line in enumerate(text.splitlines(), 1) if (words := _words(line))]
    tokens: dict[bytes, Rights] = {}
    for number, (token, *rest) in entries:
        if not rest and len(entries) > 1:
            raise ValueError(f"line {number} has no role, and is not the only entry: {_FORMS}, {_COMMENTS}")
        if _TITLE.fullmatch(token):
            raise ValueError(f"line {number} reads like a title: use a random token, {_COMMENTS}")
        role, jobs = rest[0].lower() if rest else "admin", tuple(job for job in rest[1:] if job != ",")
        if (role, bool(jobs)) not in (("admin", False), ("job", True), ("jobs", True)):
            raise ValueError(f"line {number} is not understood: {_FORMS}")
        if len(token) < SHORTEST_TOKEN:
            raise ValueError(f"the token on line {number} is shorter than {SHORTEST_TOKEN} characters")
        if fingerprint(token) in tokens:
            raise ValueError(f"the token on line {number} is on an earlier line too")
        tokens[fingerprint(token)] = Rights(jobs) if jobs else ADMIN
    if not tokens:
        raise ValueError(f"it holds no token: {_FORMS}")
    return tokens


def _words(line: str) -> list[str]:
    return list(itertools.takewhile(lambda word: not word.startswith("#"), line.replace(",", " , ").split()))

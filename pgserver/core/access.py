"""Who may do what."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from pgproto.errors import Code
from pgproto.text import printable
from pgserver.core.refusal import refusal


class Rights(NamedTuple):
    """`jobs` are names, or prefixes followed by `*`. An admin has every job."""

    jobs: tuple[str, ...] = ()
    admin: bool = False

    def allows(self, job: str) -> bool:
        return self.admin or any(
            job.startswith(name[:-1]) if name.endswith("*") else job == name for name in self.jobs
        )

    def require(self, job: str) -> None:
        if not self.allows(job):
            raise refusal(Code.AUTH, f"this token is not valid for job {printable(job, 100)!r}")

    def require_admin(self) -> None:
        if not self.admin:
            raise refusal(Code.AUTH, "this needs an admin's token")


ADMIN = Rights(admin=True)
OWNER_ONLY = (
    "it serves only the user who started it: start one of your own, "
    "or have that user give pgserver --token-file or --allow-anonymous"
)


def fingerprint(token: str) -> bytes:
    """Tokens are kept and compared only in this form, so neither a dump nor timing gives one away."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Access:
    """With no tokens, everybody whom the connection lets in is an admin."""

    def __init__(self, tokens: Mapping[bytes, Rights] | None = None, owner: int | None = None) -> None:
        self.tokens = tokens  # by fingerprint
        self.owner = owner  # the id of the one user to let in, if it is not for everybody

    @property
    def required(self) -> bool:
        return self.tokens is not None

    def rights_of(self, token_fingerprint: bytes) -> Rights | None:
        return ADMIN if self.tokens is None else self.tokens.get(token_fingerprint)

    def check(self, token: str | None) -> Rights:
        """Raises Refusal."""
        if self.tokens is None:
            return ADMIN
        if not token:
            raise refusal(Code.AUTH, "it needs a token: set PGCOMM_TOKEN, or pass token=")
        if (rights := self.rights_of(fingerprint(token))) is None:
            raise refusal(Code.AUTH, "it does not know this token")
        return rights

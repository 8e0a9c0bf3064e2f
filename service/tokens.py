"""Who may read, and who may upload."""

import os
import secrets
from dataclasses import dataclass, field
from enum import IntEnum

from featshard.store import FeatshardError
from featshard.store.backends.protocol import TOKEN_VARIABLE

UPLOAD_TOKEN_VARIABLE = "FEATSHARD_UPLOAD_TOKEN"


class Access(IntEnum):
    NONE = 0
    READ = 1
    UPLOAD = 2  # reads too


@dataclass(frozen=True)
class Tokens:
    read: str = field(repr=False)
    upload: str | None = field(repr=False)
    made: tuple[str, ...] = field(repr=False, default=())  # NAME=token, for those that nobody knows yet

    @classmethod
    def from_environment(cls, *, with_uploads: bool) -> "Tokens":
        names = (TOKEN_VARIABLE, UPLOAD_TOKEN_VARIABLE)[: 1 + with_uploads]
        given = {name: os.environ.get(name, "").strip() for name in names}
        tokens = {name: token or secrets.token_urlsafe(24) for name, token in given.items()}
        for name, token in tokens.items():
            if not (token.isascii() and token.isprintable()):
                raise FeatshardError(f"{name} must be printable ASCII, to travel in a header.")
        if len(set(tokens.values())) < len(tokens):
            raise FeatshardError(f"{' and '.join(names)} are the same, so every reader could upload. Change one.")
        made = tuple(f"{name}={token}" for name, token in tokens.items() if not given[name])
        return cls(tokens[TOKEN_VARIABLE], tokens.get(UPLOAD_TOKEN_VARIABLE), made)

    def access(self, authorization: bytes) -> Access:
        scheme, _, offered = authorization.partition(b" ")
        for token, access in ((self.upload, Access.UPLOAD), (self.read, Access.READ)):
            if token and scheme.lower() == b"bearer" and secrets.compare_digest(offered.strip(), token.encode()):
                return access
        return Access.NONE

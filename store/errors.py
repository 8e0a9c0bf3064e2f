"""Errors meant for users. The command prints them without a traceback."""

from collections.abc import Collection

MISSING = "is missing"
DIFFERS = "differs from its checksum"


class FeatshardError(Exception):
    """Something the user can put right; the message says what and how."""


class NotFoundError(FeatshardError, KeyError):
    """The store has no such image, group, version or field."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message


class AmbiguousNameError(NotFoundError):
    """A short name fits several images."""


class DamagedStoreError(FeatshardError):
    """A file of the store is missing, or differs from what was written."""

    def __init__(self, message: str, problem: str = DIFFERS) -> None:
        super().__init__(message)
        self.problem = problem  # words that can follow the file's name


class NoStoreError(FeatshardError):
    """There is no store at this place."""


class StoreBusyError(FeatshardError):
    """Another process is writing to the store."""


class ServiceError(FeatshardError):
    """A served store cannot be reached, or refuses the request."""


class ConflictError(FeatshardError):
    """Going on would mix recipes or replace another image's features."""


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise FeatshardError(f"{option} is {value!r}; choose from {', '.join(choices)}.")

"""Says what to install when a job needs a package that the reader-only install leaves out."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from featshard.store.errors import FeatshardError


class MissingPackageError(FeatshardError, ModuleNotFoundError):
    """Callers may catch it as either."""


@contextmanager
def explaining_missing_packages(enough: str | None = None) -> Iterator[None]:
    """`enough` is a package that is all that the block needs. Imports in the user's own code are left as they fail."""
    try:
        yield
    except ModuleNotFoundError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, MissingPackageError) or not frame.f_globals.get("__name__", "").startswith("featshard."):
            raise
        alone = f" For this alone, `pip install {enough}` is enough." if enough else ""
        raise MissingPackageError(
            f"This needs {str(error.name).partition('.')[0]}, which is not installed. Run `pip install .` in "
            f"featshard's source folder, which installs everything.{alone}"
        ) from None

"""Whether something is at a path. From Python 3.14 on, pathlib answers no where it may not look, and a private
folder would pass for a missing one. These raise that error instead."""

import errno
import stat
from pathlib import Path

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except ValueError:  # no file can have that name
        return 0
    except OSError as error:
        if error.errno in _ABSENT:
            return 0
        raise

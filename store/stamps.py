"""A file's stamp tells, without reading it, that it is the very file that a store saw."""

import os

from xxhash import xxh3_64_intdigest

NEVER_SEEN = 1  # for an image that came by `copy`, if its path may be one on another machine


def file_stamp(path: str) -> int:
    """The change time catches an edit that keeps the size and puts the modification time back."""
    try:
        status = os.stat(path)
    except OSError:
        return 0  # reading it will give the reason
    return xxh3_64_intdigest(
        b"%b %d %d %d" % (os.fsencode(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )

"""Tells a JPEG that lacks only its end marker, as some phones' panoramas do, from one that was cut short."""

import io
import re

from PIL import Image
from xxhash import xxh3_64_intdigest

END, START_OF_SCAN = b"\xff\xd9", b"\xff\xda"
COEFFICIENTS = 64
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")  # not an escaped byte, padding or a restart
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_NOISE = bytes(range(37, 250, 7))


def with_end_marker(data: bytes, components: int) -> bytes | None:
    """None unless the picture is whole. It is if noise after its last scan makes no difference to the decoder."""
    if (end := _end_of_scans(data, components)) is None:
        return None
    # An unfinished download may be padded with zeros, which would pass for a picture. A scan ends in a few at most.
    scans = data[: min(end, len(data[:end].rstrip(b"\0")) + 2)].rstrip(b"\xff")
    # The decoder may be waiting for the next restart marker.
    restart = bytes([0xFF, 0xD0 + len(_RESTART.findall(scans, scans.rfind(START_OF_SCAN))) % 8])
    noisy = scans + _NOISE + restart + _NOISE
    return scans + END if _picture_digest(scans + END) == _picture_digest(noisy + END) else None


def _end_of_scans(data: bytes, components: int) -> int | None:
    """Of the scan that gives the last coefficient its last bit. A progressive file has many."""
    finished: set[tuple[int, int]] = set()
    at = len(END)
    while marker := _MARKER.search(data, at):
        if len(finished) == components * COEFFICIENTS:
            return marker.start()
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0] == START_OF_SCAN and marker.end() + 8 <= at <= len(data):
            first, last, bits = data[at - 3 : at]
            if not bits & 0x0F:
                finished |= {(each, n) for each in data[marker.end() + 3 : at - 3 : 2] for n in range(first, last + 1)}
    return len(data) if len(finished) == components * COEFFICIENTS else None


def _picture_digest(data: bytes) -> int:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        return xxh3_64_intdigest(image.tobytes())

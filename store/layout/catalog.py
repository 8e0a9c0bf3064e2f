"""The store's images: their ids, their content, and where they came from."""

import hashlib
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store import names as image_names
from featshard.store.errors import AmbiguousNameError, NotFoundError
from featshard.store.layout.locations import KEY, key_prefixes, record_keys
from featshard.store.layout.manifest import Source
from featshard.store.layout.versions import Version

NO_NUMBER = 2**64 - 1
CANDIDATES_SHOWN = 10
_COMMON_FROM = 16  # images with one stem
_PIECE = 1 << 18
_BACKSLASH = re.compile(r"\\(?!x[89a-f][0-9a-f])")  # but not that of `\xe9`, a byte of a name that is not UTF-8
IMAGE = np.dtype(
    [
        ("position", "<u4"),  # in the list of ids; a later entry for a position replaces an earlier one
        ("source", "<u4"),
        ("id_hash", "<u8"),
        ("stem_hash", "<u8"),
        ("number", "<u8"),
        ("content", KEY),
        ("boxes_digest", "<u8"),
        ("stamp", "<u8"),
        ("width", "<u4"),
        ("height", "<u4"),
    ]
)


class ImageEntry(NamedTuple):
    id: str
    source: Source
    content: bytes
    stamp: int  # changes when the file does, and saves reading it when it does not
    width: int
    height: int
    boxes_digest: int = 0


class ContentHash:
    """For content that arrives in pieces."""

    def __init__(self, start: bytes = b"") -> None:
        self._sha256 = hashlib.sha256(start)

    def update(self, piece: bytes) -> None:
        self._sha256.update(piece)

    def digest(self) -> bytes:
        return self._sha256.digest()[: KEY.itemsize]


def content_digest(data: bytes) -> bytes:
    return ContentHash(data).digest()


def image_row(entry: ImageEntry, position: int, source: int) -> tuple[Any, ...]:
    stem = image_names.stem(entry.id)
    number = image_names.stem_number(stem)
    lookups = (_hash(entry.id), _hash(stem), NO_NUMBER if number is None else number)
    return (position, source, *lookups, entry.content, entry.boxes_digest, entry.stamp, entry.width, entry.height)


def encode_ids(ids: Iterable[str]) -> bytes:
    return "".join(f"{image_id}\0" for image_id in ids).encode()


class Catalog:
    def __init__(self, ids: bytearray, images: bytearray, sources: tuple[Source, ...]) -> None:
        self._ids = ids
        self._ends = _zero_bytes(ids).data
        self._sources = sources
        self._common_stems: dict[str, dict[str, list[int]]] = {}
        rows = self._history = np.frombuffer(images, IMAGE)
        if len(rows) > len(self):
            latest = np.zeros(len(self), np.intp)
            np.maximum.at(latest, rows["position"], np.arange(len(rows)))
            rows = rows[latest]
        self.rows: NDArray[Any] = rows

    def __len__(self) -> int:
        return len(self._ends)

    def id(self, position: int) -> str:
        start = self._ends[position - 1] + 1 if position else 0
        return self._ids[start : self._ends[position]].decode()

    def ids(self) -> Iterator[str]:
        return map(self.id, range(len(self)))

    def joined_ids(self) -> str:
        """Each ended by a zero character."""
        return self._ids.decode()

    def entry(self, position: int) -> ImageEntry:
        _, source, _, _, _, content, boxes_digest, stamp, width, height = self.rows[position].item()
        return ImageEntry(self.id(position), self._sources[source], content, stamp, width, height, boxes_digest)

    def keys(self, version: Version, positions: Any = slice(None)) -> NDArray[Any]:
        """The keys of these images' records in a version."""
        return record_keys(version, self.rows["content"][positions], self.rows["boxes_digest"][positions])

    def position(self, image_id: str) -> int | None:
        """Where exactly this id is."""
        for position in self._by_id.positions(_hash(image_id)):
            if self.id(position) == image_id:
                return position
        return None

    def resolve(self, name: str | int) -> int:
        """Where the image with this id, file name, stem or COCO number is."""
        if isinstance(name, str) and (position := self.position(name)) is not None:
            return position
        candidates = self._named(str(name))
        if not candidates:
            raise NotFoundError(f"The store has no image {name!r}.")
        if len(candidates) > 1:
            shown = ", ".join(map(self.id, sorted(candidates)[:CANDIDATES_SHOWN]))
            more = ", …" if len(candidates) > CANDIDATES_SHOWN else ""
            raise AmbiguousNameError(f"{name!r} fits {len(candidates)} images: {shown}{more}. Give the full id.")
        return candidates[0]

    def size_of(self, content: bytes) -> tuple[int, int] | None:
        """The width and height of any image that has, or once had, this content."""
        for row in self._history[self._by_content.positions(int.from_bytes(content[:8], "little"))]:
            if row["content"].tobytes() == content:
                return int(row["width"]), int(row["height"])
        return None

    def position_of_content(self, content: bytes) -> int | None:
        """Where an image is that has this content now."""
        earlier = self._history["position"][self._by_content.positions(int.from_bytes(content[:8], "little"))]
        return next((each for each in earlier.tolist() if self.rows["content"][each].tobytes() == content), None)

    def _named(self, name: str) -> list[int]:
        """The index has stems as they are spelled, so letter case and extension must agree."""
        if (number := image_names.coco_number(name)) is not None:
            positions = self._by_number.positions(number)
            if len(positions) == 1 and image_names.coco_number(self.id(positions[0])) == number:
                return positions
        else:
            last = image_names.file_name(_BACKSLASH.sub("/", name))
            stems = {last, stem := image_names.stem(last), image_names.stem(stem)}
            positions = [at for each in stems for at in self._with_stem(each, _last_folder(name))]
        by_id = {self.id(position): position for position in positions}
        return [by_id[image] for image in image_names.closest(name, by_id, image_names.Fit.NUMBER)]

    def _with_stem(self, stem: str, folder: str) -> list[int]:
        """A stem may be in thousands of folders, as a video frame's is. Then only those that `folder` can mean."""
        if not (folder and stem in self._common_stems):
            positions = self._by_stem.positions(_hash(stem))
            if not folder or len(positions) < _COMMON_FROM:
                return positions
            by_folder = defaultdict(list)
            for position in positions:
                by_folder[_last_folder(self.id(position))].append(position)
            self._common_stems[stem] = by_folder
        return [position for each in (folder, "") for position in self._common_stems[stem].get(each, ())]

    @cached_property
    def _by_id(self) -> "_SortedColumn":
        return _SortedColumn(self.rows["id_hash"])

    @cached_property
    def _by_stem(self) -> "_SortedColumn":
        return _SortedColumn(self.rows["stem_hash"])

    @cached_property
    def _by_content(self) -> "_SortedColumn":
        return _SortedColumn(key_prefixes(self._history["content"]))

    @cached_property
    def _by_number(self) -> "_SortedColumn":
        return _SortedColumn(self.rows["number"])


class _SortedColumn:
    """Binary search in twelve bytes an image; a dictionary would take ten times the memory."""

    def __init__(self, column: NDArray[np.uint64]) -> None:
        values = column.astype(np.ulonglong)
        self._order = values.argsort().astype(np.uint32).data
        values.sort()
        self._values = values.data

    def positions(self, value: int) -> list[int]:
        start = end = bisect_left(self._values, value)
        while end < len(self._values) and self._values[end] == value:
            end += 1
        return self._order[start:end].tolist()


def _zero_bytes(data: bytearray) -> NDArray[Any]:
    """A piece at a time, so that no second array as long as the data is needed."""
    values, kind = np.frombuffer(data, np.uint8), np.min_scalar_type(len(data))
    pieces = (np.flatnonzero(values[at : at + _PIECE] == 0) + at for at in range(0, len(data) + 1, _PIECE))
    return np.concatenate([piece.astype(kind) for piece in pieces])


def _last_folder(name: str) -> str:
    return image_names.as_path(name).rsplit("/", 2)[-2]


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="backslashreplace"))

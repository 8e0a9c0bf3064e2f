"""The store's images: their ids, their content, and where they came from."""

import hashlib
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store import names as image_names
from featshard.store.errors import AmbiguousNameError, NotFoundError
from featshard.store.layout.locations import KEY, key_prefixes, record_keys
from featshard.store.layout.manifest import Source
from featshard.store.layout.slots import MOVED, Slots
from featshard.store.layout.versions import Version

NO_NUMBER = 2**64 - 1
CANDIDATES_SHOWN = 10
_COMMON_FROM = 16  # images with one stem
_PIECE = 1 << 18
_BACKSLASH = re.compile(r"\\(?!x[89a-f][0-9a-f])")  # but not that of `\xe9`, a byte of a name that is not UTF-8
IMAGE = np.dtype(
    [
        ("slot", "<u4"),  # in the list of ids; a later entry for a slot replaces an earlier one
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


def image_row(entry: ImageEntry, slot: int, source: int) -> tuple[Any, ...]:
    held = (entry.content, entry.boxes_digest, entry.stamp, entry.width, entry.height)
    return (slot, source, *_lookups(entry.id), *held)


def moved_row(old_id: str, slot: int, new_slot: int) -> tuple[Any, ...]:
    return (slot, MOVED, *_lookups(old_id), bytes(KEY.itemsize), 0, new_slot, 0, 0)


def nameless(rows: NDArray[Any]) -> NDArray[Any]:
    """Without the hashes of their ids."""
    rows = rows.copy()
    rows["id_hash"], rows["stem_hash"], rows["number"] = _lookups("")
    return rows


def id_hashes(ids: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(_hash, ids), np.uint64)


def encode_ids(ids: Iterable[str]) -> bytes:
    return "".join(f"{image_id}\0" for image_id in ids).encode()


class Catalog:
    def __init__(self, ids: bytearray, images: bytearray, sources: tuple[Source, ...]) -> None:
        self._ids = ids
        self._ends = _zero_bytes(ids).data
        self._sources = sources
        self._common_stems: dict[str, dict[str, list[int]]] = {}
        self.history: NDArray[Any] = np.frombuffer(images, IMAGE)
        self.slots = Slots(self.history, len(self._ends))

    def __len__(self) -> int:
        return len(self.slots.of_images)

    @cached_property
    def rows(self) -> NDArray[Any]:
        """By position."""
        which = self.slots.image_rows
        return self.history[which] if isinstance(which, slice) else self.history.take(which)  # quicker than indexing

    def compacted(self) -> NDArray[Any]:
        """The last row for each slot and content. A removal needs an image's earlier digests, to erase them too."""
        if isinstance(self.slots.last_rows, slice):
            return self.history
        slots, contents = self.history["slot"], key_prefixes(self.history["content"])
        order = np.lexsort((contents, slots))
        is_last = np.ones(len(order), bool)
        is_last[:-1] = (np.diff(slots[order]) != 0) | (np.diff(contents[order]) != 0)
        return self.history.take(np.sort(order[is_last]))

    def id(self, position: int) -> str:
        return self.id_in(self.slots.of_images[position])

    def id_in(self, slot: int) -> str:
        return self._ids[slice(*self.span_of(slot))].decode()

    def span_of(self, slot: int) -> tuple[int, int]:
        """Where a slot's id begins and ends in the log of ids."""
        return self._ends[slot - 1] + 1 if slot else 0, self._ends[slot]

    def ids(self) -> Iterator[str]:
        return map(self.id_in, self.slots.of_images)

    def joined_ids(self) -> str:
        """Each ended by a zero character."""
        if len(self) == len(self.slots):
            return self._ids.decode()
        return "\0".join([*map(self._ids.decode().split("\0").__getitem__, self.slots.of_images), ""])

    def old_ids(self) -> Iterator[tuple[str, int]]:
        """Each id that an image had before it moved, with the image's position, in the order of their first use."""
        return ((old_id, self.slots.positions[slot]) for old_id, slot in self.old_slots())

    def old_slots(self) -> Iterator[tuple[str, int]]:
        """The same, with each id's own slot."""
        for slot in np.sort(self.history["slot"][self.history["source"] == MOVED]).tolist():
            if old_id := self.id_in(slot):
                yield old_id, slot

    def first_id(self, position: int) -> str:
        return self.id_in(self._first_slots[position])

    def positions_under(self, prefix: str, source: Source) -> NDArray[np.intp]:
        """Where the images of a source are whose ids begin with `prefix`."""
        is_theirs = np.isin(self.rows["source"], [at for at, each in enumerate(self._sources) if each == source])
        if prefix != f"{source.name}/":
            found = re.finditer(re.escape(b"\0" + prefix.encode()), self._ids)
            ends_before = np.fromiter((each.start() for each in found), self._ends.format)
            fits = np.zeros(len(self.slots), bool)
            fits[np.searchsorted(self._ends, ends_before) + 1] = True
            fits[:1] = self._ids.startswith(prefix.encode())
            is_theirs &= fits[self.rows["slot"]]
        return np.flatnonzero(is_theirs)

    def spans_meaning(
        self, positions: Collection[int], *, only_old: bool = False, also: Iterable[int] = ()
    ) -> NDArray[np.int_]:
        """The starts and ends, in the log of ids, of all that must be erased so that no id finds these images. An id
        must not then fall back on an image that had it earlier: a second run of `remove` would take that one.
        `also` has further slots to erase."""
        wanted = set(positions)
        slots = set(np.flatnonzero(np.isin(self.slots.position_array, list(wanted))).tolist())
        for image_id in filter(None, list(map(self.id_in, slots))):
            if self.resolve(image_id) in wanted:
                slots.update(self.slots_with(image_id))
        spans = (self.span_of(slot) for slot in slots.union(also) if not (only_old and self.slots.is_current(slot)))
        return np.array([span for span in spans if span[0] < span[1]], int).reshape(-1, 2).T

    def sources(self) -> tuple[Source, ...]:
        """Those that an image has now."""
        counts = np.bincount(self.history["source"][self.slots.image_rows])
        return tuple(self._sources[number] for number in np.flatnonzero(counts).tolist())

    def entry(self, position: int) -> ImageEntry:
        _, source, _, _, _, content, boxes_digest, stamp, width, height = self.rows[position].item()
        return ImageEntry(self.id(position), self._sources[source], content, stamp, width, height, boxes_digest)

    def keys(self, version: Version, positions: Any = slice(None)) -> NDArray[Any]:
        """The keys of these images' records in a version."""
        return record_keys(version, self.rows["content"][positions], self.rows["boxes_digest"][positions])

    def position(self, image_id: str) -> int | None:
        """Where the image is that has exactly this id now."""
        for slot in self.slots_with(image_id):
            if self.slots.is_current(slot):
                return self.slots.positions[slot]
        return None

    def position_since(self, slot: int, image_id: str) -> int | None:
        """Where an image is that had this slot and id in an earlier catalog."""
        return self.slots.positions[slot] if slot in self.slots_with(image_id) else self.position(image_id)

    def slots_with(self, image_id: str) -> list[int]:
        """Those with exactly this id, whether as an image's present one or as an old one."""
        return [slot for slot in self._slots(self._by_id, _hash(image_id)) if self.id_in(slot) == image_id]

    def resolve(self, name: str | int) -> int:
        """Where the image with this id, file name, stem or COCO number is, or else the one that had it last."""
        return self.slots.positions[self.slot_named(name)]

    def slot_named(self, name: str | int) -> int:
        """That of the id, present or old, by which a name finds its image."""
        slots = self.slots_with(name) if name and isinstance(name, str) else []
        if len(slots) == 1:
            return slots[0]
        fitting = self._closest(str(name), slots or self._slots_named(str(name)))
        fitting = list(filter(self.slots.is_current, fitting)) or fitting
        candidates = sorted({self.slots.positions[slot] for slot in fitting})
        if not candidates:
            raise NotFoundError(f"The store has no image {name!r}.")
        if len(candidates) > 1:
            shown = ", ".join(map(self.id, candidates[:CANDIDATES_SHOWN]))
            more = ", …" if len(candidates) > CANDIDATES_SHOWN else ""
            raise AmbiguousNameError(f"{name!r} fits {len(candidates)} images: {shown}{more}. Give the full id.")
        return fitting[0]

    def size_of(self, content: bytes) -> tuple[int, int] | None:
        """The width and height of any image that has, or once had, this content."""
        for row in self.history[self._by_content.positions(int.from_bytes(content[:8], "little"))]:
            if row["content"].tobytes() == content:
                return int(row["width"]), int(row["height"])
        return None

    def position_of_content(self, content: bytes) -> int | None:
        """Where an image is that has this content now."""
        earlier = self.history["slot"][self._by_content.positions(int.from_bytes(content[:8], "little"))]
        positions = (self.slots.positions[slot] for slot in earlier.tolist())
        return next((each for each in positions if self.rows["content"][each].tobytes() == content), None)

    def _closest(self, name: str, slots: list[int]) -> list[int]:
        """Of several slots with one id, the image that has it now counts, or else the one that had it last."""
        number = image_names.coco_number(name)
        if len(slots) == 1 and number is not None and image_names.coco_number(self.id_in(slots[0])) == number:
            return slots
        by_id = {self.id_in(slot): slot for slot in sorted(slots, key=lambda slot: (self.slots.is_current(slot), slot))}
        return [by_id[image] for image in image_names.closest(name, filter(None, by_id), image_names.Fit.NUMBER)]

    def _slots_named(self, name: str) -> list[int]:
        """The index has stems as they are spelled, so letter case and extension must agree."""
        if (number := image_names.coco_number(name)) is not None:
            return self._slots(self._by_number, number)
        last = image_names.file_name(_BACKSLASH.sub("/", name))
        stems = {last, stem := image_names.stem(last), image_names.stem(stem)}
        return [slot for each in stems for slot in self._with_stem(each, _last_folder(name))]

    def _with_stem(self, stem: str, folder: str) -> list[int]:
        """A stem may be in thousands of folders, as a video frame's is. Then only those that `folder` can mean."""
        if not (folder and stem in self._common_stems):
            slots = self._slots(self._by_stem, _hash(stem))
            if not folder or len(slots) < _COMMON_FROM:
                return slots
            by_folder = defaultdict(list)
            for slot in slots:
                by_folder[_last_folder(self.id_in(slot))].append(slot)
            self._common_stems[stem] = by_folder
        return [slot for each in (folder, "") for slot in self._common_stems[stem].get(each, ())]

    def _slots(self, column: "_SortedColumn", value: int) -> list[int]:
        return [self.slots.of_last_rows[at] for at in column.positions(value)]

    @cached_property
    def _first_slots(self) -> list[int]:
        named = np.flatnonzero(np.diff(np.asarray(self._ends, np.int64), prepend=-1) > 1)
        return list(named[np.unique(self.slots.position_array[named], return_index=True)[1]].tolist())

    @cached_property
    def _by_id(self) -> "_SortedColumn":
        return _SortedColumn(self.history["id_hash"][self.slots.last_rows])

    @cached_property
    def _by_stem(self) -> "_SortedColumn":
        return _SortedColumn(self.history["stem_hash"][self.slots.last_rows])

    @cached_property
    def _by_content(self) -> "_SortedColumn":
        return _SortedColumn(key_prefixes(self.history["content"]))

    @cached_property
    def _by_number(self) -> "_SortedColumn":
        return _SortedColumn(self.history["number"][self.slots.last_rows])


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


def _lookups(image_id: str) -> tuple[int, int, int]:
    number = image_names.stem_number(stem := image_names.stem(image_id))
    return _hash(image_id), _hash(stem), NO_NUMBER if number is None else number


def _last_folder(name: str) -> str:
    return image_names.as_path(name).rsplit("/", 2)[-2]


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="backslashreplace"))

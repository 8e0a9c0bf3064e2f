"""The one rule for which image a name means, and the one for COCO numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property

from featshard.store.errors import AmbiguousNameError
from featshard.store.wording import examples, quoted

# "photo.2" and "1.4e+05" are not "photo" and "1".
_EXTENSION = re.compile(r"(?<=[^/])\.[a-z][a-z0-9]{1,3}$", re.IGNORECASE)
_COCO_FILE = re.compile(r"/(?:COCO_[a-z]+\d{4}_(\d{1,18})|(\d{12}))(?:\.[a-z]\w*)?$", re.ASCII | re.IGNORECASE)
_BARE_NUMBER = re.compile(r"(0|[1-9]\d{0,17})(?:\.0)?", re.ASCII)  # a spreadsheet may write 139.0
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_MOST_FOLDERS = 32

# How well two names agree, best first. CASE and EXTENSION are what they differ in.
Fit = IntEnum("Fit", "PATH STEM NUMBER CASE EXTENSION NONE")


def file_name(image_id: str) -> str:
    """The last part of an id, with accents composed: macOS and Linux spell them differently."""
    return unicodedata.normalize("NFC", image_id.rpartition("/")[2])


def stem(image_id: str) -> str:
    name = file_name(image_id)
    return name.rpartition(".")[0] or name


def coco_number(name: str) -> int | None:
    """139 for `COCO_val2014_000000000139.jpg`, `val2017/000000000139.jpg` and a bare `139`; none for `139.jpg`."""
    match = _BARE_NUMBER.fullmatch(name) or _COCO_FILE.search(as_path(name))
    return int(match[1] or match[2]) if match else None


def stem_number(image_stem: str) -> int | None:
    """The number that a stem spells, whether COCO's or not, for indexes and for loaders that ask for numbers."""
    return coco_number(image_stem.lstrip("0") or "0" if image_stem.isdecimal() else image_stem)


def escaped(name: str) -> str:
    """A file name that is not UTF-8, as a shell or `os.listdir` gives it, in the form that ids have."""
    return name if name.isascii() else _STRAY_BYTE.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", name)


def as_path(name: str) -> str:
    """With a slash before each part, so that one path's end is whole parts of another."""
    return unicodedata.normalize("NFC", "/" + escaped(name).replace("\\", "/").lstrip("/")).replace("/./", "/")


def without_extension(name: str) -> str:
    return _EXTENSION.sub("", name)


def fit(name: str, other: str) -> Fit:
    """Paths agree where one ends with the other. Only a COCO number reaches across folders."""
    first, second = as_path(name), as_path(other)
    if _nested(first, second):
        return Fit.PATH
    same_number = (number := coco_number(name)) is not None and number == coco_number(other)
    if (same_number and name == str(number)) or _nested_stem(first, second):  # `139` may be COCO's, or `139.jpg`
        return Fit.STEM
    if same_number:
        return Fit.NUMBER
    first, second = first.casefold(), second.casefold()
    if _nested(first, second) or _nested_stem(first, second):
        return Fit.CASE
    return Fit.EXTENSION if _nested(without_extension(first), without_extension(second)) else Fit.NONE


def closest(name: str, images: Iterable[str], loosest: Fit = Fit.EXTENSION) -> list[str]:
    """Those that fit best and, of them, those that share the most folders with the name."""
    ranks = {image: (fit(name, image), -min(name.count("/"), image.count("/"))) for image in images}
    best = min(ranks.values(), default=None)
    return [image for image, rank in ranks.items() if rank == best and rank[0] <= loosest]


class NameFinder:
    """Finds the images that a file names. `source` says where `images` come from, for messages. `old_ids` are a
    store's: one of them finds its image, unless an image's present id fits as well."""

    def __init__(
        self,
        images: Collection[str],
        source: object,
        *,
        ignore_folders: bool = False,
        old_ids: Mapping[str, str] | None = None,
    ) -> None:
        self._source, self._ignore_folders = source, ignore_folders
        present = {image: image for image in images}
        self._images = {old: image for old, image in (old_ids or {}).items() if image in present} | present  # by id
        self._found: dict[str, list[str]] = {}

    def find(self, name: str, asked_by: object) -> str | None:
        return None if (found := self._id_for(name, asked_by)) is None else self._images[found]

    def match(self, names: Iterable[str], asked_by: object) -> dict[str, list[str]]:
        """Each image's names. Of `1.jpg` and `1.png`, only the closer one gets an image that both would find."""
        claims = defaultdict(list)
        matches: dict[str, list[str]] = defaultdict(list)
        for name in names:
            if (image := self._id_for(name, asked_by)) is not None:
                claims[image].append(name)
        for image, rivals in claims.items():
            if len(rivals) > 1:
                best = closest(image, rivals, Fit.NONE)
                if any(fit(best[0], name) > Fit.CASE for name in best):
                    raise AmbiguousNameError(f"{asked_by}: {examples(best)} all fit {quoted(image)} of {self._source}.")
                rivals = [name for name in rivals if fit(best[0], name) <= Fit.CASE]
            matches[self._images[image]] += rivals
        return dict(matches)

    def folder_advice(self, unmatched: Iterable[str]) -> str:
        """A sentence for the end of a message, if only their folders keep some of these names from an image."""
        for name in () if self._ignore_folders else unmatched:
            if not self.fitting(name) and (found := self._fitting_end(name)):
                return (
                    f" Only the file names of {quoted(name)} and {quoted(found[0])} agree. "
                    "If they are the same image, pass --ignore-folders."
                )
        return ""

    def fitting(self, name: str) -> list[str]:
        return [self._images[each] for each in self._fitting_ids(name)]

    def _id_for(self, name: str, asked_by: object) -> str | None:
        found = [name] if name in self._images else self._fitting_ids(name)
        if not found and self._ignore_folders:
            found = self._fitting_end(name)
        if len(found) > 1:
            raise AmbiguousNameError(
                f"{asked_by}: {quoted(name)} fits {len(found)} images of {self._source}: "
                f"{examples([self._images[each] for each in found])}. Give enough of the path to tell them apart."
            )
        return found[0] if found else None

    def _fitting_ids(self, name: str) -> list[str]:
        """One for each image."""
        if name not in self._found:
            ends = list(path_ends(_key(name)))
            keys = [ends[0], *((end,) for end in ends[1:]), coco_number(name)]
            found = closest(name, (image for key in keys for image in self._index.get(key, ())))
            if len(found) > 1:
                present = [each for each in found if self._images[each] == each]
                found = present or list({self._images[each]: each for each in found}.values())
            self._found[name] = found
        return self._found[name]

    def _fitting_end(self, name: str) -> list[str]:
        return next(filter(None, map(self._fitting_ids, path_ends(as_path(name)))), [])

    @cached_property
    def _index(self) -> dict[object, list[str]]:
        """By each end of an image's path, by the whole of it (in a tuple), and by its COCO number."""
        index: dict[object, list[str]] = defaultdict(list)
        for image in self._images:
            for key in {*path_ends(path := _key(image)), (path,), coco_number(image)} - {None}:
                index[key].append(image)
        return index


def by_spelling(names: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in letter case, slashes or how accents are encoded."""
    groups = defaultdict(list)
    for name in names:
        groups[as_path(name).casefold()].append(name)
    return list(groups.values())


def _nested(first: str, second: str) -> bool:
    return first.endswith(second) or second.endswith(first)


def _nested_stem(first: str, second: str) -> bool:
    return _nested(first, without_extension(second)) or _nested(without_extension(first), second)


def _key(name: str) -> str:
    return without_extension(without_extension(as_path(name).casefold()))  # `a.tif` is the stem of `a.tif.jpg`


def path_ends(path: str) -> Iterator[str]:
    """The longest first."""
    parts = path.split("/")[1:][-_MOST_FOLDERS:]
    return ("/" + "/".join(parts[start:]) for start in range(len(parts)))

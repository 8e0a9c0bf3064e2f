"""Finds the image that another file means by a name: by id, file name, stem or COCO number."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property

from featshard.store.errors import AmbiguousNameError
from featshard.store.names import coco_number, stem
from featshard.store.wording import examples, quoted

_MAX_FOLDERS = 16
# "139.0" is how a spreadsheet may write 139; but "photo.2" and "1.4e+05" are not "photo" and "1".
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{1,3}$|^\d+\.0$")
# COCO's files have twelve digits: holiday/42.jpg is not its image 42.
_OWN_NUMBERED_FILE = re.compile(r"(^|[/\\])\d{1,11}\.[a-z]\w*$", re.IGNORECASE)


class ImageFinder:
    """`source` says where `images` come from, for messages."""

    def __init__(self, images: Collection[str], source: object) -> None:
        self._images = dict.fromkeys(images)
        self._source = source

    def find(self, name: str, asked_by: object) -> str | None:
        if name in self._images:
            return name
        keys = (key for key in _keys(name) if not (isinstance(key, int) and _OWN_NUMBERED_FILE.search(name)))
        candidates = next(filter(None, map(self._by_key.get, keys)), None)
        if candidates and len(candidates) > 1:
            raise AmbiguousNameError(
                f"{asked_by}: {quoted(name)} fits several images of {self._source}: "
                f"{examples(candidates)}. Give enough of the path to tell them apart."
            )
        return candidates[0] if candidates else None

    @cached_property
    def _by_key(self) -> dict[Hashable, list[str]]:
        by_key = defaultdict(list)
        for image in self._images:
            for key in _keys(image):
                by_key[key].append(image)
        return by_key


def agrees(name: str, image: str) -> bool:
    """Whether a name that found an image has neither another folder nor another extension."""
    *folders, last = _parts(name.casefold())
    *image_folders, image_last = _parts(image.casefold())
    same_folders = all(a == b for a, b in zip(reversed(folders), reversed(image_folders), strict=False))
    return same_folders and (last in (image_last, _stem(image_last)) or last.isdecimal())


def identity(name: str) -> str:
    """What stays the same when an image is moved, converted, or renamed from COCO 2014 to 2017."""
    image_stem = _stem(_parts(name)[-1].casefold())
    number = coco_number(image_stem)
    return image_stem if number is None else str(number)


def by_spelling(names: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in letter case, slashes or how accents are encoded."""
    groups = defaultdict(list)
    for name in names:
        groups["/".join(_parts(name.casefold()))].append(name)
    return list(groups.values())


def _parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).replace("\\", "/").split("/")


def _stem(folded_name: str) -> str:
    return stem(folded_name) if _EXTENSION.search(folded_name) else folded_name


def _keys(name: str) -> Iterator[Hashable]:
    """From the most exact to the loosest: ends of the path, then names in any case, then the number."""
    parts = _parts(name)[-_MAX_FOLDERS - 1 :]
    for start in range(len(parts)):
        yield "/".join(parts[start:])
    folded = parts[-1].casefold()
    image_stem = _stem(folded)
    for loose in dict.fromkeys([folded, image_stem]):
        if len(parts) > 1:
            yield parts[-2].casefold(), loose
        yield (loose,)
    if (number := coco_number(image_stem)) is not None:
        yield number

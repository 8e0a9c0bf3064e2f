"""The captions that a job has finished, kept on disk so that the same command resumes."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from featshard.captioner.caption_files import Caption
from featshard.pipelines.captioning.sources import Item
from featshard.pipelines.extraction.scanning import printable
from featshard.store.snapshot import Failure


class _Line(msgspec.Struct, array_like=True):
    mark: bytes
    caption: Caption


class CaptionJournal:
    """The scheduler's ledger. The file's name must stand for the weights and settings. A line counts
    if it is whole and its image has not changed since."""

    def __init__(self, path: Path, item_of: Callable[[str], Item], ids: Sequence[str]) -> None:
        self._path, self._item_of, self._ids = path, item_of, ids
        self._offsets: dict[str, int] = {}
        self.failures: list[Failure] = []
        wanted, end = set(ids), 0
        with path.open("a+b") as file:
            file.seek(0)
            for text in file:
                try:
                    line = msgspec.json.decode(text if text.endswith(b"\n") else b"", type=_Line)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    break
                if line.caption.image in wanted and item_of(line.caption.image).mark == line.mark:
                    self._offsets[line.caption.image] = end
                end += len(text)
            file.truncate(end)

    def captions(self) -> Iterator[Caption]:
        """In the order of the ids, however the workers finished."""
        with self._path.open("rb") as file:
            for image in filter(self._offsets.__contains__, self._ids):
                file.seek(self._offsets[image])
                yield msgspec.json.decode(file.readline(), type=_Line).caption

    def items(self) -> Iterator[Item]:
        return (self._item_of(image) for image in self._ids if image not in self._offsets)

    def remaining(self) -> int:
        return len(self._ids) - len(self._offsets) - len(self.failures)

    def killed_a_worker_before(self, item: Item) -> bool:
        return False

    def record(self, items: list[Item], output: list[Caption | str]) -> None:
        with self._path.open("ab") as file:
            for item, outcome in zip(items, output, strict=True):
                if isinstance(outcome, str):
                    self.failures.append(Failure(item.id, printable(item.path), outcome))
                else:
                    self._offsets[item.id] = file.tell()
                    file.write(msgspec.json.encode(_Line(item.mark, outcome)) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def record_killer(self, item: Item, reason: str) -> None:
        self.failures.append(Failure(item.id, printable(item.path), reason, killed_worker=True))

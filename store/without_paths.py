"""A store's files as other machines may see them: without this machine's absolute paths.

They lie in the manifest, the log of failures, the description of a trained detector, and the metadata of shards
that the first release wrote. The first three are made anew. A shard keeps its size, and has them blanked out.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest

from featshard.store.errors import DamagedStoreError
from featshard.store.layout.attachments import without_paths
from featshard.store.layout.copies import read_log
from featshard.store.layout.hiding import HIDDEN, hidden_in_json, hidden_in_text, hidden_path
from featshard.store.layout.manifest import Manifest, Part, Shard, encode_manifest, shard_file
from featshard.store.snapshot import Failure, Snapshot, failure_lines

Blank = tuple[int, int]  # the start and end in a shard of a path, with its quotes
HEAD_BYTES = 320 << 10  # the metadata is written first, within four pages of at most 64 KiB, and this leaves it slack
_MODELS_AND_SPEC = re.compile(rb',"models":\{.*?,"device":"[^"]*","precision":"[^"]*"\}', re.DOTALL)
_PATH = re.compile(rb'(?<=[:,\[])"(?:\w+:)?(?!%b)/(?:[^"\\]|\\.)*"' % HIDDEN.encode())


class WithoutPaths:
    """`earlier` is the same store's view before it changed, and passes on what it has learned of the shards."""

    def __init__(self, files: Snapshot, earlier: "WithoutPaths | None" = None) -> None:
        self.files = files
        self._blanks: dict[Shard, list[Blank]] = earlier._blanks if earlier else {}
        self._checksums: dict[Shard, str] = earlier._checksums if earlier else {}
        self._attachments: dict[Part, bytes | None] = earlier._attachments if earlier else {}
        self._made: dict[str, bytes] = {}  # index files, by name
        self._withheld: set[str] = set()  # those that were damaged when they should have been made anew

    @cached_property
    def failures(self) -> list[Failure]:
        return [
            replace(each, id=hidden_path(each.id), path=hidden_path(each.path), reason=hidden_in_text(each.reason))
            for each in self.files.failures()
        ]

    @cached_property
    def manifest(self) -> bytes:
        return encode_manifest(self._listing.manifest)

    def entry(self, name: str) -> Part | Shard:
        if isinstance(entry := self._listing.file(name), Shard):
            self.files.check_size(name)
        elif name in self._withheld:
            raise self.files.storage.damaged(name)
        return entry

    def shard_names(self) -> list[str]:
        return list(self._shards)

    def stream(self, name: str) -> Iterator[memoryview]:
        if isinstance(self._listing.file(name), Part):
            yield memoryview(self._made[name]) if name in self._made else next(self.files.stream(name))
            return
        offset = 0
        for piece in self.files.stream(name):
            _blank_out(piece, offset, self._blanks_of(name))
            offset += len(piece)
            yield piece

    def read_spans(self, version_id: str, spans: NDArray[Any]) -> memoryview:
        data = self.files.read_bytes(version_id, spans["shard"], spans["offset"], spans["size"])
        if len(spans):
            ends = spans["size"].cumsum(dtype=np.int64)
            for index in np.flatnonzero(spans["offset"] < self._head_bytes[version_id]):
                (shard, offset, size), end = spans[index].item(), ends[index]
                _blank_out(data[end - size : end], offset, self._blanks_of(shard_file(version_id, shard)))
        return data

    def changed_checksum(self, name: str) -> str | None:
        """That of an intact shard as it is sent, unless it is sent as it is."""
        shard = self._shards[name][2]
        with suppress(DamagedStoreError):
            if shard not in self._checksums and self._blanks_of(name):
                checksum = xxh3_64()
                for piece in self.stream(name):
                    checksum.update(piece)
                self._checksums[shard] = checksum.hexdigest()
        return self._checksums.get(shard)

    @cached_property
    def _listing(self) -> Snapshot:
        manifest = msgspec.convert(hidden_in_json(msgspec.to_builtins(self.files.manifest)), Manifest)
        try:
            lines = failure_lines(self.failures)
            manifest = replace(manifest, failures=(self._part("failures", lines),) if lines else ())
        except DamagedStoreError:  # readers of features do not need them
            self._withheld.update(part.file for part in manifest.failures)
        for series in manifest.series.values():
            for kind, part in series.attachments.items():
                try:
                    if part not in self._attachments:
                        self._attachments[part] = without_paths(bytes(read_log(self.files.storage, (part,))))
                    series.attachments[kind] = self._part(kind, made) if (made := self._attachments[part]) else part
                except DamagedStoreError:
                    self._withheld.add(part.file)
        return Snapshot(self.files.storage, manifest)

    def _part(self, kind: str, content: bytes) -> Part:
        checksum = xxh3_64_hexdigest(content)
        part = Part(f"{kind}.{checksum}", len(content), checksum)
        self._made[part.file] = content
        return part

    @cached_property
    def _shards(self) -> dict[str, tuple[str, int, Shard]]:
        series = self.files.manifest.series
        return {shard_file(id_, n): (id_, n, shard) for id_ in series for n, shard in series[id_].shards.items()}

    @cached_property
    def _head_bytes(self) -> dict[str, int]:
        series = self.files.manifest.series
        return {id_: HEAD_BYTES + len(msgspec.json.encode(each.version)) for id_, each in series.items()}

    def _blanks_of(self, name: str) -> list[Blank]:
        version_id, number, shard = self._shards[name]
        if shard not in self._blanks:
            size = min(shard.size, self._head_bytes[version_id])
            head = self.files.read_bytes(version_id, *np.array([[number], [0], [size]]))
            if not (found := _MODELS_AND_SPEC.search(head)):  # it is damaged, and may be put back
                return []
            self._blanks[shard] = [path.span() for path in _PATH.finditer(head, *found.span())]
        return self._blanks[shard]


def _blank_out(data: memoryview, offset: int, blanks: list[Blank]) -> None:
    """`data` was read at `offset`."""
    for start, end in blanks:
        if (first := max(start, offset)) < (last := min(end, offset + len(data))):
            data[first - offset : last - offset] = b'"/"'.ljust(end - start)[first - start : last - start]

"""The link job: imported images become the photographs that they were made from.

An imported image is keyed by its id and its features, and a photograph by its file's digest. So the records are written
again under that digest, and the image takes the id that `extract` would give it. From then on it is like any other.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from featshard.extract.images import ImageError, is_image_file, read_image_file, upright_size
from featshard.pipelines.extraction.identity import identify
from featshard.pipelines.extraction.scanning import check_sources, printable, scan
from featshard.pipelines.paths import PathLike, user_paths
from featshard.pipelines.reporting import Reporter
from featshard.store import AmbiguousNameError, FeatshardError
from featshard.store.formats.rows import UNKNOWN_SIZE, RowError
from featshard.store.layout import records
from featshard.store.layout.attachments import ATTACHMENT, Folds, folds_of, with_folds
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.copies import read_log
from featshard.store.layout.shards import ShardWriter
from featshard.store.names import Fit, NameFinder, closest
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.threads import map_ahead
from featshard.store.upkeep.vacuum import live_records, rewrite_shards
from featshard.store.wording import examples
from featshard.store.writer import StoreWriter, open_writer

SHARD_BYTES = 256 << 20
SHARD_IMAGES = 20_000
READING_THREADS = 4
BOX_SLACK = 2  # pixels: detectors round


@dataclass
class LinkReport:
    linked: int = 0
    failed: int = 0
    seconds: float = 0
    failures: list[Failure] = field(default_factory=list)
    not_found: list[str] = field(default_factory=list)  # imported images that have no file in these folders


class _Pair(NamedTuple):
    position: int  # of the imported image
    path: str
    photo: ImageEntry  # its content and size are not known until its file is read


def link(
    store: PathLike,
    sources: PathLike | Sequence[PathLike],
    *,
    name: str | None = None,
    ignore_folders: bool = False,
    reporter: Reporter | None = None,
) -> LinkReport:
    """Link the store's imported images to their photographs under `sources`. The arguments are the options of
    `featshard link`. An image that does not fit its photograph is listed in the report, and stays as it is."""
    started, report, reporter = time.monotonic(), LinkReport(), reporter or Reporter()
    check_sources(paths := user_paths(sources), name)
    with open_writer(store) as writer:
        snapshot = writer.at_opening
        if not any(source.imported for source in snapshot.manifest.sources):
            raise FeatshardError(f"{store} has no imported images. `featshard extract` adds photographs to it.")
        files = [file for file in scan(paths, name) if not file.error and is_image_file(file.path)]
        inputs = {each.id: each for each in identify(files, snapshot, replace=True)}
        finder, pairs = NameFinder(inputs, "these folders", ignore_folders=ignore_folders), []
        for position, image in _imported(snapshot):
            try:
                names = (image.id, image.id.removeprefix(f"{image.source.name}/"))
                found = next(filter(None, (finder.find(each, store) for each in names)), None)
            except AmbiguousNameError as error:
                report.failures.append(Failure(image.id, image.source.folder, str(error)))
                continue
            if found is None:
                report.not_found.append(image.id)
                continue
            file = inputs[found].file
            pairs.append(_Pair(position, file.path, ImageEntry(found, file.source, b"", file.stamp, *UNKNOWN_SIZE)))
        if report.not_found and not (pairs or report.failures or any(each.stored for each in inputs.values())):
            raise FeatshardError(
                f"No photograph has the name or COCO number of an imported image, such as {examples(report.not_found)}."
                f" The folders have {examples(inputs)}.{finder.folder_advice(report.not_found)} If the features are "
                "numbered by a caption file, import them with --captions."
            )
        job = _Linking(writer, report)
        pairs = job.without_ties(pairs)
        with closing(map_ahead(_read, pairs, threads=READING_THREADS, ahead=4 * READING_THREADS)) as photos:
            for done, (pair, photo) in enumerate(zip(pairs, photos, strict=True), 1):
                job.take(pair, photo)
                reporter.progress("Linking", done, len(pairs))
        job.finish()
    report.failed, report.seconds = len(report.failures), time.monotonic() - started
    return report


def _imported(snapshot: Snapshot) -> list[tuple[int, ImageEntry]]:
    positions = np.flatnonzero(_is_imported(snapshot, snapshot.catalog.rows)).tolist()
    return [(position, snapshot.catalog.entry(position)) for position in positions]


def _is_imported(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    return np.isin(rows["source"], [at for at, source in enumerate(snapshot.manifest.sources) if source.imported])


def _read(pair: _Pair) -> ImageEntry | ImageError:
    try:
        width, height = upright_size(data := read_image_file(pair.path))
    except ImageError as error:
        return error
    return pair.photo._replace(content=content_digest(data), width=width, height=height)


class _Linking:
    def __init__(self, writer: StoreWriter, report: LinkReport) -> None:
        self._writer, self._report, self._snapshot = writer, report, writer.at_opening
        self._catalog, self._series = self._snapshot.catalog, writer.manifest.series
        self._places = {id_: self._snapshot.places(id_) for id_ in self._series}
        self._users = {  # how many images need each shard
            id_: Counter(self._snapshot.locations(id_).entries["shard"][places[places >= 0]].tolist())
            for id_, places in self._places.items()
        }
        self._left: dict[str, set[int]] = defaultdict(set)  # shards that some images no longer need
        self._checksums: dict[tuple[str, bytes], bytes] = {}  # of the new records, by version and key
        self._begin_shards()

    def without_ties(self, pairs: Sequence[_Pair]) -> list[_Pair]:
        """A photograph keeps the first features that it is given, so the image whose name fits it best goes first."""
        claims: dict[str, dict[str, _Pair]] = defaultdict(dict)
        for pair in pairs:
            claims[pair.photo.id][self._catalog.id(pair.position)] = pair
        kept: list[_Pair] = []
        for photo, rivals in claims.items():
            best = closest(photo, rivals, Fit.NONE) if len(rivals) > 1 else list(rivals)
            if len(best) > 1 and self._differ([rivals[each].position for each in best]):
                reason = f"its name fits {examples(best)}, whose features differ; give the --name of the right import"
                self._report.failures += (Failure(x, printable(pair.path), reason) for x, pair in rivals.items())
            else:
                kept += ({each: rivals[each] for each in best} | rivals).values()
        return kept

    def take(self, pair: _Pair, photo: ImageEntry | ImageError) -> None:
        image = self._catalog.entry(pair.position)
        try:
            if isinstance(photo, ImageError):
                raise photo
            self._add(pair.position, image, photo)
        except (ImageError, RowError) as error:
            reason = f"{image.id} is not linked to it: {error}"
            self._report.failures.append(Failure(image.id, printable(pair.path), reason))
        if sum(shard.size for shard in self._shards.values()) >= SHARD_BYTES or len(self._contents) >= SHARD_IMAGES:
            self._publish()

    def finish(self) -> None:
        self._publish()
        snapshot = self._writer.snapshot()
        history = snapshot.catalog.history
        given_up = set(history["content"][_is_imported(snapshot, history)].tolist())
        given_up.difference_update(snapshot.catalog.rows["content"].tolist())
        self._edit_detectors(lambda folds: {content: folds[content] for content in folds if content not in given_up})
        for version_id, numbers in self._left.items():
            live = live_records(snapshot, version_id)
            for number in numbers:
                rewrite_shards(self._writer, snapshot, version_id, {number: live[number]})

    def _add(self, position: int, image: ImageEntry, photo: ImageEntry) -> None:
        locations = {
            id_: self._snapshot.locations(id_).entries[places[position] : places[position] + 1]
            for id_, places in self._places.items()
            if places[position] >= 0
        }
        self._check_size(image, photo, locations)
        if (at := self._catalog.position(photo.id)) not in (None, position):
            if (stored := self._catalog.entry(at or 0)).content != photo.content:
                raise RowError(f"the store has another picture as {photo.id}; --name gives this one another id")
            photo = photo._replace(boxes_digest=stored.boxes_digest)
        new = {
            id_: records.with_key(self._snapshot.read(id_, location.item()), photo.content)
            for id_, location in locations.items()
        }
        known = {id_: self._checksum(id_, photo.content) for id_ in new}
        if any(checksum and not new[id_].data.startswith(checksum) for id_, checksum in known.items()):
            raise RowError("another image has the same photograph and other features, and copies share their features")
        for id_, record in new.items():
            number = int(locations[id_]["shard"][0])
            self._users[id_][number] -= 1
            self._left[id_].add(number)
            if not known[id_]:
                self._checksums[id_, record.key] = record.data[: records.CHECKSUM_SIZE]
                self._shard_like(id_, number).add(record)
        self._entries.append(photo)
        self._contents[image.content] = photo.content
        self._moves |= {image.id: photo.id} if image.id != photo.id else {}

    def _differ(self, positions: list[int]) -> bool:
        for id_, places in self._places.items():
            locations = self._snapshot.locations(id_).entries[places[positions][places[positions] >= 0]]
            if len({self._snapshot.read(id_, x).data[records.CHECKSUM_SIZE :] for x in locations.tolist()}) > 1:
                return True
        return False

    def _check_size(self, image: ImageEntry, photo: ImageEntry, locations: dict[str, np.ndarray]) -> None:
        """Boxes are in pixels, so on a scaled or turned photograph they would be wrong."""
        size, has = (photo.width, photo.height), f"it is {photo.width}×{photo.height}"
        if (imported := (image.width, image.height)) not in (UNKNOWN_SIZE, size):
            turned = ", probably without heeding its EXIF orientation" if imported == size[::-1] else ""
            raise RowError(f"{has}, and the features were made at {image.width}×{image.height}{turned}")
        for id_, location in locations.items() if imported == UNKNOWN_SIZE else ():
            if (version := self._series[id_].version).kind == "regions" and version.has_field("boxes"):
                reach = self._snapshot.read_batch(id_, location).records()[0]["boxes"][:, 2:].max(axis=0, initial=0)
                if (reach > np.add(size, BOX_SLACK)).any():
                    raise RowError(f"{has}, and the boxes reach to {reach[0]:.0f}×{reach[1]:.0f}")

    def _checksum(self, version_id: str, content: bytes) -> bytes | None:
        """That of the record which this photograph has already, if any."""
        position = self._catalog.position_of_content(content)
        if position is None or (place := self._places[version_id][position]) < 0:
            return self._checksums.get((version_id, content))
        location = self._snapshot.locations(version_id).entries[place].item()
        return self._snapshot.read(version_id, location).data[: records.CHECKSUM_SIZE]

    def _shard_like(self, version_id: str, number: int) -> ShardWriter:
        series = self._series[version_id]
        if (kind := (version_id, series.shards[number].device, series.shards[number].precision)) not in self._shards:
            self._shards[kind] = ShardWriter(self._writer.scratch, series.version, device=kind[1], precision=kind[2])
        return self._shards[kind]

    def _begin_shards(self) -> None:
        self._shards: dict[tuple[str, str, str], ShardWriter] = {}
        self._entries: list[ImageEntry] = []
        self._moves: dict[str, str] = {}
        self._contents: dict[bytes, bytes] = {}  # the photograph's, by the imported image's

    def _publish(self) -> None:
        """Shards go as soon as no image needs them, so that the disk needs little room."""
        if not self._entries:
            return
        self._edit_detectors(lambda folds: folds | {new: folds[x] for x, new in self._contents.items() if x in folds})
        unused = {id_: {number for number in left if not self._users[id_][number]} for id_, left in self._left.items()}
        shards = [shard.seal() for shard in self._shards.values()]
        self._writer.publish(shards, self._entries, retire=unused, moves=self._moves)
        for version_id, numbers in unused.items():
            self._left[version_id] -= numbers
        self._report.linked += len(self._entries)
        self._begin_shards()

    def _edit_detectors(self, edit: Callable[[Folds], Folds]) -> None:
        """A trained detector knows its training images by their content, so that none is used to score a run."""
        for version_id, series in self._writer.manifest.series.items():
            if part := series.attachments.get(ATTACHMENT):
                file = bytes(read_log(self._writer.storage, (part,)))
                self._writer.replace_attachments(version_id, {ATTACHMENT: with_folds(file, edit(folds_of(file)))})

"""What a caption job is to caption: some of a store's images, or of a folder's photographs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from featshard.captioner.run_folder import Run
from featshard.extract.images import is_image_file
from featshard.pipelines.extraction.job import find_images
from featshard.pipelines.extraction.scanning import printable
from featshard.pipelines.run_features import require_features
from featshard.pipelines.viewing.photo_files import changed_photographs
from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.names import NameFinder, escaped
from featshard.store.outputs import disown
from featshard.store.snapshot import Failure
from featshard.store.wording import examples


class Item(NamedTuple):
    id: str
    path: str
    mark: bytes  # changes when the image does


class Choice(NamedTuple):
    """Without names or a split, all images."""

    names: Sequence[str]
    split: str | None
    ignore_folders: bool


class Chosen(NamedTuple):
    ids: list[str]
    item_of: Callable[[str], Item]
    failures: list[Failure]  # of those that were chosen and are known to give no caption


def choose_stored(runs: Sequence[Run], store: FeatureStore, choice: Choice) -> Chosen:
    def item_of(image: str) -> Item:
        info = store.image(image)
        return Item(info.id, str(info.path or info.id), info.digest)

    ids = list(dict.fromkeys(store.image(name).id for name in choice.names) or store.ids())
    ids, missing = _of_split(runs[0], choice, ids, store.location, store.old_ids())
    for run in runs:
        require_features(run, store, ids)
    failures = changed_photographs(store, ids)
    stale = {failure.id for failure in failures}
    return Chosen([image for image in ids if image not in stale], item_of, missing + failures)


def choose_photographs(run: Run, source: Path, choice: Choice) -> Chosen:
    """They get the ids that a new store would give them."""
    files = {file.id: file for file in find_images([source], None) if file.named or is_image_file(file.path)}
    disown(Path(file.path) for file in files.values())
    finder = NameFinder(files, source)

    def named(name: str) -> str:
        if (image := finder.find(escaped(str(name)), "--image")) is None:
            raise NotFoundError(f"{source} has no image {name!r}.")
        return image

    ids, missing = _of_split(run, choice, list(dict.fromkeys(map(named, choice.names))) or sorted(files), source)
    failures = [Failure(image, printable(files[image].path), error) for image in ids if (error := files[image].error)]
    return Chosen(
        [image for image in ids if not files[image].error],
        lambda image: Item(image, files[image].path, files[image].stamp.to_bytes(8)),
        missing + failures,
    )


def _of_split(
    run: Run, choice: Choice, ids: list[str], source: object, old_ids: dict[str, str] | None = None
) -> tuple[list[str], list[Failure]]:
    """Its images that are here, and a failure for each other one, which may have been removed since the training."""
    if not (split := choice.split):
        return ids, []
    wanted, finder = run.splits()[split], NameFinder(ids, source, ignore_folders=choice.ignore_folders, old_ids=old_ids)
    matches = finder.match(wanted, run.folder)
    if (missing := sorted(set(wanted).difference(*matches.values()))) and not matches:
        raise FeatshardError(
            f"{len(missing):,} images of the run's {split} split are not here: {examples(missing)}."
            + finder.folder_advice(missing)
        )
    reason = f"it is in the run's {split} split, and not in {source}."
    return list(matches), [Failure(each, each, reason + finder.folder_advice([each])) for each in missing]

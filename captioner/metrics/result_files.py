"""Reads result files and finds each result's references."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

from featshard.captioner.data.caption_file import CaptionFile, read_caption_file, read_with_choice
from featshard.captioner.data.columns import Choice, MissingColumnError
from featshard.store.errors import FeatshardError
from featshard.store.names import NameFinder, by_spelling
from featshard.store.wording import counted, examples


def read_for_scoring(
    references: Path, results: Sequence[Path], *, ignore_folders: bool = False, **columns: str | None
) -> tuple[CaptionFile, list[dict[str, str]]]:
    """The references and each system's results. A chosen column is for the files that have it, and one must."""
    lacking: Counter[str] = Counter()

    def read[T](reader: Callable[..., T], chosen: dict[str, str | None]) -> T:
        try:
            return reader(**chosen)
        except MissingColumnError as error:
            lacking[error.option] += 1
            if lacking[error.option] > len(results):
                raise
            return read(reader, chosen | {error.option: None})

    file = read(partial(read_caption_file, references), columns)
    return file, [read(partial(read_results, path, file, ignore_folders=ignore_folders), columns) for path in results]


def read_results(
    path: str | PathLike[str],
    references: CaptionFile,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    ignore_folders: bool = False,
) -> dict[str, str]:
    """One caption for each image, under the name that the references give the image.

    An image whose references are all flagged as not to be used is left out.
    """
    results = read_with_choice(Path(path), Choice(image_column, caption_column, of_results=True))
    finder = NameFinder(references.images, references.path, ignore_folders=ignore_folders)
    captions: dict[str, str] = {}
    first_names: dict[str, str] = {}
    unknown = []
    for name, entry in results.images.items():
        # As in COCO's format, an `image_id` is the references' id, whatever their file names say.
        declared = references.names_by_declared_id.get(name) if name in results.names_by_declared_id else None
        image = declared or finder.find(name, results.path)
        if image is None:
            unknown.append(name)
        elif not (declared or ignore_folders) and references.means_another_file(image, name):
            raise FeatshardError(
                f"{results.path}: {name!r} is not the file {references.full_name(image)} that {references.path} "
                "describes. Only their file names agree. If they are the same image, pass --ignore-folders."
            )
        elif len(entry.captions) != 1:
            raise FeatshardError(
                f"{results.path}: duplicate results: image {name!r} has {len(entry.captions)} captions, "
                "and a result file has one for each image."
            )
        elif first_names.setdefault(image, name) != name:
            raise FeatshardError(
                f"{results.path}: duplicate results: {first_names[image]!r} and {name!r} are both "
                f"image {image!r} of {references.path}."
            )
        elif references.images[image].captions or not references.images[image].flagged:
            captions[image] = entry.captions[0]
    if unknown:
        raise FeatshardError(
            f"{results.path}: {counted(len(unknown), 'unknown image')} of {len(results.images):,}: "
            f"{examples(unknown)}. The references in {references.path} are for {examples(references.images)}."
            f"{finder.folder_advice(unknown)}"
        )
    _check_spellings(references, captions)
    return captions


def _check_spellings(references: CaptionFile, scored: Container[str]) -> None:
    """A result for a.jpg would otherwise be scored without the references under A.JPG."""
    for spellings in by_spelling(references.images):
        if 0 < sum(name in scored for name in spellings) < len(spellings):
            raise FeatshardError(f"{references.path}: {examples(spellings)} may be one image. Spell its name one way.")

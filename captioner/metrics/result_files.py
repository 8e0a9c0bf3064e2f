"""Reads result files and finds each result's references."""

from collections.abc import Container
from os import PathLike

from featshard.captioner.data.caption_file import CaptionFile, read_caption_file
from featshard.store.errors import FeatshardError
from featshard.store.names import NameFinder, by_spelling
from featshard.store.wording import counted, examples


def read_results(path: str | PathLike[str], references: CaptionFile, *, ignore_folders: bool = False) -> dict[str, str]:
    """One caption for each image, under the name that the references give the image."""
    results = read_caption_file(path)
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
        else:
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

"""The files that a caption job's pictures go to. They are checked before the captioning that a refusal would waste."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from xxhash import xxh3_64_hexdigest

from featshard.pipelines.paths import PathLike
from featshard.store import FeatshardError, FeatureStore
from featshard.store.outputs import Output

MOST_PICTURES = 60
LONGEST_NAME = 240


class PictureFiles(NamedTuple):
    attention: dict[str, Output]  # by image
    sheet: Output | None


def check_sheet(sheet: PathLike, *, overwrite: bool) -> None:
    if Output(sheet, overwrite=overwrite).path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise FeatshardError(f"{sheet}: end the sheet's name in .png, .pdf or .svg.")


def picture_files(
    store: FeatureStore | None,
    ids: Sequence[str],
    attention: PathLike | None,
    sheet: PathLike | None,
    *,
    overwrite: bool,
) -> PictureFiles | None:
    if not (ids and (attention or sheet)):
        return None
    if len(ids) > MOST_PICTURES:
        raise FeatshardError(
            f"Pictures are for at most {MOST_PICTURES} images, not {len(ids):,}. Choose some with --image."
        )
    output = partial(Output, overwrite=overwrite, photographs_of=store)
    by_image = {image: output(Path(attention, _file_name(image))) for image in ids} if attention else {}
    return PictureFiles(by_image, output(sheet) if sheet else None)


def _file_name(image: str) -> str:
    """No two images share one, even where only the end of the id fits."""
    if len(name := quote(image, safe=" ")) > LONGEST_NAME:
        name = (name + xxh3_64_hexdigest(name.encode()))[-LONGEST_NAME:]
    return f"{name}.png"

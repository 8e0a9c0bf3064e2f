"""Where a service keeps what was uploaded, so that a removal can reach it."""

from pathlib import Path

from featshard.store.files import sync
from featshard.store.layout.manifest import Manifest, is_store
from featshard.store.presence import is_folder
from featshard.store.upkeep.removal import Removal
from featshard.store.writer import open_writer

SOURCE_NAME = "uploads"
INBOX = "inbox"


def work_folder(uploads: Path, manifest: Manifest) -> Path:
    return uploads / ".featshard" / manifest.id


def kept_files(removal: Removal, manifest: Manifest) -> list[Path]:
    """Only those that a service of this very store has saved. A mirror's are its origin's."""
    return [
        path
        for image_id, source, content in ([] if manifest.is_mirror else set(removal.files()))
        if source.name == SOURCE_NAME
        and (path := source.path_of(image_id))
        and (path.stem, path.parent) == (content.hex(), Path(source.folder))
        and is_folder(work_folder(path.parent, manifest))
    ]


def delete_uploads(files: list[Path], manifest: Manifest) -> None:
    """Also from the inbox, which would put them into the store again."""
    for folder in {file.parent for file in files}:
        if is_store(inbox := work_folder(folder, manifest) / INBOX):
            with open_writer(inbox) as writer:
                found = (writer.at_opening.catalog.position(f"{SOURCE_NAME}/{file.name}") for file in files)
                Removal(writer.at_opening, {each for each in found if each is not None}).carry_out(writer)
        for file in (each for each in files if each.parent == folder):
            file.unlink(missing_ok=True)
        sync(folder)

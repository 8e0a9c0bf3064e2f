import pytest
from PIL import Image

from featshard.pipelines import show
from featshard.store import FeatshardError
from tests.support.photo_stores import add_folder
from tests.support.photos import featshard


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "photos").mkdir()
    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (120, 120), colour).save(folder / f"{name}.png")
    return folder


def test_a_photograph_is_replaced_only_on_request_and_never_by_its_own_picture(folder, tmp_path):
    root, before = add_folder(tmp_path / "store", folder), (folder / "b.png").read_bytes()
    with pytest.raises(FeatshardError, match="--overwrite"):
        show(root, "a.png", folder / "b.png")
    with pytest.raises(FeatshardError, match="is the original"):
        show(root, "b.png", folder / "b.png", overwrite=True)
    assert (folder / "b.png").read_bytes() == before
    featshard("show", root, "a.png", "-o", folder / "b.png", "--overwrite")
    assert (folder / "b.png").read_bytes() != before


def test_a_picture_is_drawn_again_until_it_becomes_a_stored_photograph(folder, tmp_path):
    root = add_folder(tmp_path / "store", folder)
    for image in ("a.png", "b.png"):
        show(root, image, folder / "drawn.jpg")
    add_folder(root, folder)
    with pytest.raises(FeatshardError, match="--overwrite"):
        show(root, "a.png", folder / "drawn.jpg")

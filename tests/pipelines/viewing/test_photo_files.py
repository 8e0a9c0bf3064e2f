import os

import pytest

from featshard.pipelines.viewing import photo_files
from featshard.store import FeatureStore
from tests.support.photo_stores import add_folder


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card").mkdir()
    for name in "abcd":
        (tmp_path / "card" / f"{name}.jpg").write_text(name)
    return tmp_path / "card"


def changed(root):
    store = FeatureStore.open(root)
    return [failure.id for failure in photo_files.changed_photographs(store, store.ids())]


def test_only_other_content_is_a_change_and_untouched_files_are_not_read(card, tmp_path, monkeypatch):
    root, read, were_read = add_folder(tmp_path / "store", card), photo_files.read_image_file, []
    monkeypatch.setattr(photo_files, "read_image_file", lambda path: were_read.append(path.name) or read(path))
    (card / "a.jpg").write_text("edited")
    os.utime(card / "b.jpg", (0, 0))
    (card / "c.jpg").unlink()
    assert changed(root) == ["card/a.jpg"]
    assert "d.jpg" not in were_read


def test_a_refilled_folder_with_a_name_of_its_own_changes_nothing(card, tmp_path):
    root = add_folder(tmp_path / "store", card, "first")
    (card / "a.jpg").write_text("from the second card")
    assert changed(root) == ["first/a.jpg"]
    assert changed(add_folder(root, card, "second")) == []

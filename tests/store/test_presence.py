import errno
import re
from pathlib import Path

import pytest

from featshard.store.presence import exists, is_file, is_folder


def test_what_is_there_and_what_is_not(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    answers = {"": (True, False, True), "file": (True, True, False)}
    answers |= dict.fromkeys(["gone", "file/below", "loop", "long" * 100, "nul\0"], (False, False, False))
    assert {name: tuple(ask(tmp_path / name) for ask in (exists, is_file, is_folder)) for name in answers} == answers


@pytest.mark.parametrize("ask", [exists, is_file, is_folder])
def test_a_place_that_cannot_be_seen_is_not_taken_for_missing(ask):
    class Private(Path):
        def stat(self):
            raise PermissionError(errno.EACCES, "Permission denied")

    with pytest.raises(PermissionError):
        ask(Private("uploads/work"))


def test_the_source_never_asks_pathlib():
    """A folder's entries from `os.scandir` still raise."""
    sources = [path for marker in Path(__file__).parents[2].glob("*/py.typed") for path in marker.parent.rglob("*.py")]
    assert len(sources) > 100
    asking = re.compile(r"(?<!\bentry)\.(exists|is_dir|is_file)\(\)")
    assert [path for path in sources if asking.search(path.read_text())] == []

import pytest

from featshard.store import FeatshardError
from featshard.store.name_lists import read_name_list


@pytest.mark.parametrize(
    "content",
    [
        b"photos/a, b.jpg\n#1.jpg\ncaf\xe9.jpg",
        b"\xef\xbb\xbf# to go\r\nphotos/a, b.jpg \r\n\r\n#1.jpg\r\n#1.jpg\r\ncaf\\xe9.jpg\r\n",
        b'sep=,\n"photos/a, b.jpg",,\n,,\n"#1.jpg";\ncaf\xe9.jpg\t\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, content):
    (tmp_path / "list").write_bytes(content)
    assert read_name_list(tmp_path / "list") == ["photos/a, b.jpg", "#1.jpg", "caf\\xe9.jpg"]


@pytest.mark.parametrize(("content", "cause"), [(b"\n,\n", "names no image"), ("a".encode("utf-16"), "not UTF-8")])
def test_a_useless_list_is_refused(tmp_path, content, cause):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(FeatshardError, match=f"list.*{cause}"):
        read_name_list(tmp_path / "list")

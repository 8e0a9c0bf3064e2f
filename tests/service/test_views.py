import io
from unittest import mock

import pytest
from PIL import Image

from featshard.service.views import photo_view
from featshard.store import ImageInfo
from featshard.store.layout.catalog import content_digest


@pytest.mark.parametrize("side", [32, 1024])
@pytest.mark.parametrize("suffix", ["webp", "jpg", "png", "gif", "tif"])
def test_a_photograph_is_sent_without_its_metadata(tmp_path, suffix, side):
    Image.new("RGB", (64, 48), "red").save(path := tmp_path / f"a.{suffix}", comment=b"where I live")
    info = ImageInfo("a", 64, 48, path, content_digest(path.read_bytes()))
    sent = photo_view(mock.Mock(image=lambda name: info), "a", side)
    assert Image.open(io.BytesIO(sent)).size == ((32, 24) if side == 32 else (64, 48))
    assert b"where I live" not in sent

import hashlib
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import lmdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from featshard.store import FeatureStore
from featshard.store.layout import records, shards
from featshard.store.layout.locations import KEY, LOCATION, Locations
from featshard.store.layout.versions import VARIABLE, Field, Version
from tests.support.stores import GRID, REGIONS, add, arrays_of, assert_holds, numbered

FORMAT_PAGE = Path(__file__).parents[3] / "docs" / "format.md"


def code_of_the_page():
    exec(re.search(r"```python\n(.*?)```", FORMAT_PAGE.read_text(), re.DOTALL)[1], page := {})
    return page


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_the_format_pages_reader_lists_the_images_of_each_format(fixture):
    store = FeatureStore.open(root := Path(__file__).parents[2] / "fixtures" / fixture / "store")
    assert code_of_the_page()["image_keys"](root) == {image: store.image(image).digest for image in store}


@pytest.mark.parametrize("version", [REGIONS, GRID])
def test_the_format_pages_reader_works(tmp_path, version):
    add(tmp_path, numbered(0, 4))
    page = code_of_the_page()
    (shard,) = (tmp_path / "shards" / version.id).iterdir()
    found = dict(page["read_shard"](shard))
    keys = page["image_keys"](tmp_path)
    assert keys["photos/2.jpg"] == hashlib.sha256(b"2").digest()[:16]
    for name, seed in numbered(0, 4).items():
        np.testing.assert_equal(found[keys[name]], arrays_of(seed, version))


def test_shards_have_the_format_that_old_lmdb_releases_read(tmp_path):
    for shard in add(tmp_path, numbered(0, 1)).rglob("*.lmdb"):
        with lmdb.open(str(shard), subdir=False, readonly=True, lock=False) as environment:
            assert environment.stat()["entries"] == 2
        assert np.fromfile(shard, "<u4", 2, offset=16).tolist() == [0xBEEFC0DE, 1]


def test_a_shard_of_many_transactions(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "COMMIT_BYTES", 2000)
    assert_holds(FeatureStore.open(add(tmp_path, numbered(0, 400))), numbered(0, 400))


@given(arrays(np.uint16, (3, 7)))
def test_sparse_packing_keeps_every_bit(bits):
    fields = [Field("features", "float16", (3, 7), sparse=True)]
    batch = records.Batch(fields, 1, 0)
    with tempfile.TemporaryFile(buffering=0) as file:
        size = file.write(records.encode(bytes(16), fields, {"features": bits.view(np.float16)}).data)
        assert batch.read(0, bytes(16), size, lambda buffers: os.preadv(file.fileno(), buffers, 0))
    np.testing.assert_equal(batch.arrays()["features"][0].view(np.uint16), bits)


def test_another_images_record_does_not_pass():
    record = records.encode(b"a" * 16, GRID.fields, arrays_of(0, GRID))
    assert records.is_intact(b"a" * 16, record.data)
    assert not records.is_intact(b"b" * 16, record.data)


def test_keys_that_begin_alike_are_told_apart():
    keys = [b"a" * 15 + end for end in (b"1", b"2", b"3", b"1", b"2")]
    log = np.array([(key, 2 if index == 4 else 1, 0, 0, 0) for index, key in enumerate(keys)], LOCATION)
    wanted = np.frombuffer(b"".join([*keys[:3], b"a" * 16, bytes(16), b"z" * 16]), KEY)
    assert Locations(bytearray(log.tobytes()), [1]).find(wanted).tolist() == [3, 1, 2, -1, -1, -1]


def test_records_of_one_size_and_different_layouts_share_a_batch(tmp_path):
    version = Version("concepts", {}, (Field("words", "int32", (VARIABLE,)), Field("others", "int32", (VARIABLE,))))
    images = [{"words": np.arange(n, dtype=np.int32), "others": np.arange(4 - n, dtype=np.int32)} for n in (1, 3, 0)]
    with mock.patch("tests.support.stores.arrays_of", lambda seed, _: images[seed]):
        add(tmp_path, numbered(0, 3), versions=[version])
    np.testing.assert_equal(FeatureStore.open(tmp_path).get_many(range(3), "concepts"), images)

import math
import pickle
from unittest import mock

import pytest

from featshard.extract.settings import MovedWeights
from featshard.pipelines import extract, remove
from featshard.pipelines.extraction.uploads import Upload, open_uploads
from featshard.store import FeatureStore, NotFoundError
from featshard.store.backends.remote import RemoteStorage
from featshard.store.layout.catalog import content_digest
from featshard.store.upkeep.mirror import mirror
from tests.support.photos import QUICK, write_image, write_images
from tests.support.scenes import scene, write_store
from tests.support.serving import READ, serving
from tests.support.stores import traces


def test_the_service_its_readers_their_caches_and_mirrors_forget_an_image(tmp_path, monkeypatch):
    monkeypatch.setattr(RemoteStorage, "seconds_between_looks", 0)
    root, gone = write_store(write_store(tmp_path / "store", range(12)), range(12, 30)), "scenes/scene10.jpg"
    marks = b"scene10.", content_digest(b"scene 10"), scene(10)["global"]["features"].tobytes()

    def answers():
        routes = ("ids", "page/search?kind=object&q=cat", "page/search?q=scene1", "page/neighbours?id=scene1")
        return [gone in service.request(f"/v1/{route}").data.decode() for route in routes]

    with serving(root) as service:
        readers = [service.open(cache=tmp_path / name, cache_gigabytes=size) for name, size in (("a", 1), ("b", 1e-4))]
        for reader in readers:
            for group in ("global", "regions", "grid"):
                reader.batch(list(reader), group)
        mirror(service.url, tmp_path / "mirror", token=READ)
        assert all(answers())
        assert all(traces(tmp_path / name, mark) for name in ("a", "mirror") for mark in marks)
        remove(root, gone)
        assert not any(answers())
        assert service.request(f"/v1/records/global/{gone}").status == 404
        assert "scenes/scene19.jpg" in service.request("/v1/page/neighbours?id=scene1").data.decode()
        for reader in (*readers, pickle.loads(pickle.dumps(readers[0]))):
            with pytest.raises(NotFoundError):
                reader.get(gone, "global")
            assert len(reader.batch(list(reader), "global")["features"]) == 29
        mirror(service.url, tmp_path / "mirror", token=READ)
    assert traces(tmp_path, *marks) == []


def test_an_uploads_file_goes_and_the_inbox_does_not_bring_it_back(tmp_path):
    def upload(seed):
        file = write_image(uploads.scratch / "received", seed)
        (stored,) = uploads.add([Upload(file, content_digest(file.read_bytes()))], FeatureStore.open(root)).values()
        return stored.store.image(stored.id)

    own = write_images(tmp_path / "own" / "uploads", 1) / "0.png"
    own = own.rename(own.with_stem(content_digest(own.read_bytes()).hex()))  # named just as an upload would be
    extract(own.parent, root := tmp_path / "store", **QUICK)
    with open_uploads(root, tmp_path / "kept", MovedWeights(), "cpu", "auto") as uploads:
        with mock.patch("featshard.pipelines.extraction.uploads.READERS_SECONDS", math.inf):
            first = upload(5)
            assert traces(tmp_path / "kept", first.digest)
            mirror(root, tmp_path / "mirror")
            assert remove(tmp_path / "mirror", first.id).uploads == []
            assert remove(root, "uploads/").uploads == [str(first.path)]
            second = upload(6)
        assert list(FeatureStore.open(root)) == [second.id]
    assert (own.exists(), first.path.exists(), second.path.exists()) == (True, False, True)
    assert traces(tmp_path, first.digest, first.digest.hex().encode()) == []

import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
from torch.utils.data import DataLoader

from featshard.captioner.loading import FeatureDataset, collate
from featshard.pipelines import caption, repair, train, train_concepts
from featshard.store import DamagedStoreError, FeatshardError, FeatureStore, NotFoundError, ServiceError
from featshard.store.backends.cache import FILE_NAME
from featshard.store.errors import ConflictError
from featshard.store.upkeep.mirror import mirror
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.photos import featshard
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store
from tests.support.serving import READ, TOKENS, serving
from tests.support.stores import REGIONS, add, arrays_of, assert_holds, flip, numbered


@pytest.fixture
def root(tmp_path):
    return add(tmp_path / "store", numbered(0, 6), numbered(6, 12))


@pytest.fixture
def service(root):
    with serving(root) as service:
        yield service


@contextmanager
def unreliable(service, faults):
    """A proxy that spoils one answer for each of `faults`, which the test may add to."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            data = bytearray(service.request(self.path, **({"body": body} if body else {})).data)
            fault = faults.pop(0) if faults else None
            if fault == "hang up":
                return
            data[len(data) // 2] ^= fault == "flip"
            self.send_response(fault if isinstance(fault, int) else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:-5] if fault == "cut" else data)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_it_reads_like_the_folder_through_growth_and_vacuum(service, root):
    remote = service.open()
    np.testing.assert_equal(remote.batch([5, 9, 0], "regions"), FeatureStore.open(root).batch([5, 9, 0], "regions"))
    assert remote.batch([], "regions")["count"].shape == (0,)
    add(root, numbered(12, 15))
    vacuum(root)
    assert len(remote) == 12
    assert_holds(remote, numbered(0, 12))
    assert remote.refresh()
    assert_holds(remote, numbered(0, 15))
    with pytest.raises(NotFoundError):
        remote.get("nothing", "grid")
    assert "15 images" in featshard("info", service.url, **TOKENS).stdout


def test_tokens(service, monkeypatch):
    monkeypatch.delenv("FEATSHARD_TOKEN", raising=False)
    with pytest.raises(ServiceError, match="needs a token"):
        FeatureStore.open(service.url)
    with pytest.raises(ServiceError, match="does not accept"):
        FeatureStore.open(service.url, token="wrong")
    for url in (f"{service.url}?token={READ}", service.url.replace("//", f"//me:{READ}@")):
        assert READ not in featshard("info", url, status=1).stderr


def test_passing_faults_are_ridden_out_and_lasting_ones_named(service, root, monkeypatch):
    monkeypatch.setattr("featshard.store.backends.service.PAUSES", (0,) * 4)
    with unreliable(service, faults := ["flip", 503]) as url:
        store = FeatureStore.open(url, token=READ)
        for seed, fault in enumerate(["flip", "cut", "hang up", 502] * 2):
            faults += [fault] * 2
            np.testing.assert_equal(store.get(seed, "regions"), arrays_of(seed))
            assert not faults
        faults += [503] * 5
        with pytest.raises(ServiceError, match="cannot be reached"):
            store.get(0, "regions")
    shard = min((root / "shards" / REGIONS.id).iterdir())
    flip(shard, shard.read_bytes().index(arrays_of(4)["features"].tobytes()))
    with pytest.raises(DamagedStoreError, match=shard.name):
        service.open().get(4, "regions")
    assert service.request("/v1/records/regions/4").status == 410


def test_a_reader_outlives_a_restart(root):
    with serving(root) as service:
        store = service.open()
        assert_holds(store, numbered(0, 2))
    with serving(root, port=urlsplit(service.url).port):
        assert_holds(store, numbered(0, 12))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_second_epoch_in_workers_needs_no_network(service, tmp_path, start):
    dataset = FeatureDataset(service.open(cache=tmp_path / "cache"), ["regions", "grid"])
    loader = DataLoader(dataset, 5, shuffle=True, num_workers=2, collate_fn=collate, multiprocessing_context=start)
    for _ in range(2):
        batches = list(loader)
        assert sorted(image for batch in batches for image in batch["id"]) == sorted(numbered(0, 12))
        for batch in batches:
            regions = batch["regions"]
            assert batch["grid"]["features"].shape[1:] == (3, 3, 7)
            assert not regions["features"][~regions["mask"]].any()
            for image, features, mask in zip(batch["id"], regions["features"], regions["mask"], strict=True):
                np.testing.assert_equal(features[mask].numpy(), arrays_of(numbered(0, 12)[image])["features"])
        service.stop()


def test_the_cache_keeps_to_its_size_and_hands_out_no_damage(service, root, tmp_path):
    add(root, numbered(12, 300))
    store, file = service.open(cache=tmp_path / "cache", cache_gigabytes=0.0004), tmp_path / "cache" / FILE_NAME
    assert_holds(store, numbered(0, 300), [REGIONS])
    assert 250_000 < file.stat().st_size < 450_000
    flip(file, file.read_bytes().rindex(arrays_of(299)["features"].tobytes()[:64]))
    assert_holds(store, numbered(299, 300))
    for spoil in (file.unlink, lambda: file.write_text("no database" * 99)):
        spoil()
        assert_holds(store, numbered(299, 300))


def test_training_and_captioning_from_a_url_equal_the_folders(tmp_path, monkeypatch):
    store = write_store(tmp_path / "scenes", range(63))
    captions = write_captions(tmp_path / "captions.json", range(45), range(45, 54), range(54, 63))
    train_concepts(store, captions)
    options = {"model": quick_config("cfg", dropout=0.3), "schedule": SCHEDULE, "xe_epochs": 2}
    monkeypatch.setenv("FEATSHARD_TOKEN", READ)
    with serving(store) as service:
        near, far = (
            train(each, captions, tmp_path / run, **options) for run, each in (("a", store), ("b", service.url))
        )
        assert [epoch.train for epoch in far.history] == [epoch.train for epoch in near.history]
        assert len({(tmp_path / run / "weights.safetensors").read_bytes() for run in "ab"}) == 1
        featshard("caption", tmp_path / "b", service.url, "-o", tmp_path / "far.json", "--cache", tmp_path / "cache")
    caption(tmp_path / "a", store, tmp_path / "near.json")
    assert (tmp_path / "far.json").read_text() == (tmp_path / "near.json").read_text()


def test_a_mirror_fetches_only_what_it_lacks(service, root, tmp_path):
    copy = tmp_path / "copy"

    def fetched():
        return mirror(service.url, copy, token=READ).shards_fetched

    def interrupt(done, total):
        if len(list(copy.rglob("*.lmdb"))) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mirror(service.url, copy, token=READ, on_progress=interrupt)
    assert [fetched(), fetched()] == [1, 0]
    add(root, numbered(12, 14))
    assert "Fetched 2 shards" in featshard("mirror", service.url, "-o", copy, **TOKENS).stderr
    reader = FeatureStore.open(copy)
    vacuum(copy)
    vacuum(root)
    assert fetched() == len(list(copy.rglob("*.lmdb"))) == 2
    assert_holds(reader, numbered(0, 14))
    flip(min(copy.rglob("*.lmdb")), 9)
    with pytest.raises(FeatshardError, match="is a mirror"):
        repair(copy)
    assert mirror(service.url, copy, token=READ, verify=True).shards_fetched == 1
    assert not verify(copy).damage


def test_a_mirror_never_replaces_other_work(service, root, tmp_path):
    mirror(service.url, tmp_path / "changed", token=READ)
    shutil.copytree(root, tmp_path / "copied")
    for name in ("changed", "copied", "other"):
        add(tmp_path / name, numbered(50, 51))
        with pytest.raises(ConflictError, match="Give a new folder"):
            mirror(service.url, tmp_path / name, token=READ)
        assert_holds(FeatureStore.open(tmp_path / name), numbered(50, 51))

import http.client
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import numpy as np
import pytest
import safetensors.numpy

from featshard.extract.settings import MovedWeights
from featshard.pipelines import caption, extract, train_concepts
from featshard.pipelines.extraction.uploads import Upload, open_uploads
from featshard.service.limits import QUEUED_UPLOADS, UPLOAD_BYTES
from featshard.store import FeatureStore
from featshard.store.layout.catalog import content_digest
from featshard.store.upkeep.verify import verify
from featshard.store.writer import open_writer
from tests.support.photos import QUICK, cosines, write_image, write_images
from tests.support.serving import READ, UPLOAD


@pytest.fixture
def service(gallery_service):
    return gallery_service


def upload(service, path):
    response = service.request("/v1/uploads", UPLOAD, body=path.read_bytes())
    assert response.status == 200, response.data
    header = json.loads(response.data[8 : 8 + int.from_bytes(response.data[:8], "little")])
    return header["__metadata__"], safetensors.numpy.load(response.data)


def begin_upload(service, size):
    """Only the headers."""
    connection = http.client.HTTPConnection(urlsplit(service.url).netloc, timeout=60)
    connection.request("POST", "/v1/uploads", headers={"Authorization": f"Bearer {UPLOAD}", "Content-Length": size})
    return closing(connection)


def test_an_upload_is_computed_once_stored_and_captioned(service, gallery, photos, tmp_path):
    assert upload(service, photos / "coffee.png")[0] | {"caption": ""} == {
        "id": "photos/coffee.png",
        "cached": "true",
        "caption": "",
    }
    photo = write_image(tmp_path / "new" / "0.png", 0)
    about, arrays = upload(service, photo)
    assert about["cached"] == "false"
    assert upload(service, photo)[0] == about | {"cached": "true"}
    store = FeatureStore.open(service.root)
    np.testing.assert_equal(store.get(about["id"], "regions")["boxes"], arrays["regions.boxes"])
    assert store.image(about["id"]).path.read_bytes() == photo.read_bytes()
    assert caption(gallery / "run", store, images=[about["id"]]).captions[0].caption == about["caption"]
    extract(photo, tmp_path / "store", **QUICK)
    assert (
        cosines(FeatureStore.open(tmp_path / "store").get("0", "global")["features"], arrays["global.features"])
        > 0.9999
    )
    again = extract(service.uploads, service.root, **QUICK)
    assert (again.extracted, len(FeatureStore.open(service.root))) == (0, len(store))


def test_uploads_at_once_are_answered_while_another_job_writes(service, tmp_path):
    files = sorted(write_images(tmp_path, 3, first=10).iterdir())
    with open_writer(service.root), ThreadPoolExecutor(6) as threads:
        ids = [about["id"] for about, _ in threads.map(lambda file: upload(service, file), files * 2)]
        assert ids[:3] == ids[3:]
        assert not any(image in FeatureStore.open(service.root) for image in ids)
    for _ in range(600):
        if set(ids) <= set(FeatureStore.open(service.root)):
            break
        time.sleep(0.1)
    assert [service.open().image(image).digest for image in ids[:3]] == [content_digest(f.read_bytes()) for f in files]
    assert not verify(service.root).damage


def test_uploads_that_wait_for_the_store_survive_a_restart(tmp_path):
    extract(write_images(tmp_path / "photos", 1), root := tmp_path / "store", **QUICK)
    arguments = root, tmp_path / "uploads", MovedWeights(), "cpu", "auto"
    with open_writer(root), open_uploads(*arguments) as uploads:
        file = write_image(uploads.scratch / "received", 5)
        (stored,) = uploads.add([Upload(file, content_digest(file.read_bytes()))], FeatureStore.open(root)).values()
        features = stored.store.get(stored.id, "global")
    with open_uploads(*arguments):
        np.testing.assert_equal(FeatureStore.open(root).get(stored.id, "global"), features)


def test_an_upload_that_waited_for_train_concepts_gets_the_new_concepts(gallery, tmp_path):
    root = shutil.copytree(gallery / "store", tmp_path / "store")
    with open_writer(root), open_uploads(root, tmp_path / "uploads", MovedWeights(), "cpu", "auto") as uploads:
        file = write_image(uploads.scratch / "received", 5)
        (stored,) = uploads.add([Upload(file, content_digest(file.read_bytes()))], FeatureStore.open(root)).values()
    extract(write_images(tmp_path / "more", 4), root, preset="compact", backbone="resnet18.a1_in1k")
    rows = [f"{number}.png,a red dog,{'train' if number else 'val'}\n" for number in range(4)]
    (tmp_path / "captions.csv").write_text("image,caption,split\n" + "".join(rows))
    trained = train_concepts(root, tmp_path / "captions.csv").version
    assert stored.id not in FeatureStore.open(root)
    assert uploads.flush()
    assert stored.id in FeatureStore.open(root).ids(trained)


def test_what_is_refused_leaves_nothing(service, photos):
    before, image = set(service.uploads.iterdir()), (photos / "chelsea.png").read_bytes()
    for token, body, status in ((None, image, 401), (READ, image, 403), (UPLOAD, image[:999], 422), (UPLOAD, b"", 422)):
        assert service.request("/v1/uploads", token, body=body).status == status
    with begin_upload(service, UPLOAD_BYTES + 1) as connection:
        assert connection.getresponse().status == 413
    assert service.request("/v1/uploads", UPLOAD, body=iter([bytes(1 << 20)] * 101)).status == 413
    assert set(service.uploads.iterdir()) == before
    assert not list(service.uploads.glob(".*/*/scratch/*"))


def test_uploads_that_stall_give_way(service, photos):
    with ExitStack() as stalled:
        for _ in range(QUEUED_UPLOADS):
            stalled.enter_context(begin_upload(service, 10))
        while f"queued_uploads {QUEUED_UPLOADS}" not in service.request("/metrics").data.decode():
            time.sleep(0.01)
        assert upload(service, photos / "coffee.png")[0]["cached"] == "true"

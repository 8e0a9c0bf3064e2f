"""No answer holds an absolute path of the server."""

import hashlib
import json
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from msgspec import to_builtins
from msgspec.structs import replace
from safetensors import safe_open

from featshard.extract.concepts.recipe import ATTACHMENT, ConceptRecipe, Description
from featshard.store import FeatureStore
from featshard.store.backends import protocol
from featshard.store.layout.hiding import hidden_in_text, hidden_path
from featshard.store.layout.manifest import Source
from featshard.store.layout.records import encode
from featshard.store.layout.shards import ShardWriter
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.upkeep.mirror import mirror
from featshard.store.upkeep.verify import verify
from featshard.store.writer import open_writer
from tests.support.serving import READ, serving
from tests.support.stores import GRID, REGIONS, add, assert_holds, numbered, publish

WEIGHTS = '/data/private "é"/weights'
LOCAL = replace(REGIONS, models={"detector": WEIGHTS}, spec={"inputs": [{"name": "detectron2:/data/private/a.yaml"}]})
DESCRIPTION = json.dumps({"inputs": {"regions": to_builtins(LOCAL)}})
DETECTOR = safetensors.numpy.save({"weights": np.arange(3.0)}, {"description": DESCRIPTION})


def assert_hidden(data):
    assert b"private" not in data
    assert b"/data" not in data


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("private") / "store"
    with mock.patch("featshard.store.layout.shards.hidden_in_json", lambda value: value):  # as the first release did
        add(root, numbered(0, 3), versions=[LOCAL])
    with open_writer(root) as writer:
        publish(writer, numbered(3, 6), [LOCAL])
        with mock.patch.object(writer, "declare"):
            type(writer).declare(writer, GRID, attachments={"detector": DETECTOR})
            publish(writer, numbered(0, 6), [GRID])
        writer.publish(failures=[Failure("photos/a.jpg", "/data/private/a.jpg", "cannot open '/data/private x/y/b'")])
    return root


@pytest.fixture(scope="module")
def service(root):
    with serving(root) as service:
        yield service


def test_only_old_shards_hold_paths(root):
    assert [b"private" in path.read_bytes() for path in sorted(root.glob("shards/regions-*/*"))] == [True, False]


def test_no_route_gives_a_path(service, root):
    for route in ("/v1/manifest", "/v1/page/overview", "/v1/page/failures", "/v1/checksums", "/metrics"):
        response = service.request(route)
        assert response.status == 200
        assert_hidden(response.data)
    for name in Snapshot(root).manifest.files.keys() | service.open().snapshot.manifest.files.keys():
        assert_hidden(service.request(f"/v1/files/{name}").data)
    start = min(root.glob("shards/regions-*/*")).read_bytes().index(b'"models"')
    spans = np.array([(1, start + offset, 1) for offset in range(200)], protocol.SPAN)
    text = service.request(f"/v1/stored/{LOCAL.id}", body=spans.tobytes()).data
    assert text.startswith(b'"models":{"detector":"/"  ')
    assert_hidden(text)


def test_errors_give_no_path(service, root):
    shard = max(root.glob("shards/regions-*/*"))
    moved = shard.rename(root / "moved")
    response = service.request("/v1/records/regions/4")
    moved.rename(shard)
    assert (response.status, shard.name in response.json()["detail"]) == (410, True)
    assert_hidden(response.data)


def test_readers_and_mirrors_go_on_working(service, root, tmp_path, monkeypatch):
    remote = service.open()
    assert_holds(remote, numbered(0, 6))
    assert remote.version("regions").models == {"detector": "/…/weights"}
    assert remote.failures() == [Failure("photos/a.jpg", "/…/a.jpg", "cannot open '/…/b'")]
    part = remote.snapshot.manifest.series[GRID.id].attachments["detector"]
    with safe_open(remote.snapshot.attachment(part), "np") as tensors:
        assert tensors.get_tensor("weights").tolist() == [0, 1, 2]
        assert tensors.metadata()["sha256"] == hashlib.sha256(DETECTOR).hexdigest()
    assert [mirror(service.url, tmp_path, token=READ).shards_fetched for _ in range(2)] == [3, 0]
    monkeypatch.setenv("FEATSHARD_TOKEN", READ)
    assert verify(tmp_path).damage == verify(service.url).damage == []
    assert_holds(FeatureStore.open(tmp_path), numbered(0, 6))
    for path in tmp_path.rglob("*.*"):
        assert_hidden(path.read_bytes())


def test_a_trained_detector_is_the_same_version_for_a_remote_run_and_a_mirror(tmp_path):
    description = json.dumps(to_builtins(Description(["dog"], ["noun"], "regions", {"regions": LOCAL}, False)))
    (file := tmp_path / "detector").write_bytes(safetensors.numpy.save({"a": np.ones(3)}, {"description": description}))
    version = ConceptRecipe.read(file).version()
    with open_writer(root := add(tmp_path / "store", numbered(0, 2), versions=[LOCAL])) as writer:
        writer.declare(version, attachments={ATTACHMENT: file.read_bytes()})
        shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
        shard.add(encode(bytes(16), version.fields, {"words": np.zeros(1, "i4"), "scores": np.ones(1, "f4")}))
        writer.publish([shard.seal()])
    with serving(root) as service:
        remote = service.open()
        file.write_bytes(ConceptRecipe.of_store(remote.snapshot).file.here().read_bytes())  # as a run keeps it
        mirror(service.url, tmp_path / "mirror", token=READ)
    assert_hidden(file.read_bytes())
    for recipe in (ConceptRecipe.read(file), ConceptRecipe.of_store(Snapshot(tmp_path / "mirror"))):
        assert (recipe.version().id, recipe.description.inputs["regions"].id) == (version.id, LOCAL.id)


def test_a_mirror_with_two_equal_sources_can_be_written_to(tmp_path):
    with open_writer(add(tmp_path, {"a/1.jpg": 1}, {"b/2.jpg": 2}, {"c/3.jpg": 3})) as writer:
        writer.become_mirror(replace(writer.manifest, sources=(Source("a", "/…/a"),) * 2 + (Source("c", "/…/c"),)))
    assert str(FeatureStore.open(add(tmp_path, {"d/4.jpg": 4})).image("3").path) == "/…/c/3.jpg"


@pytest.mark.parametrize("text", ["facebook/detr-resnet-50", "hf-hub:timm/resnet50", "https://a.example/b/c", "/…/a"])
def test_what_is_no_path_stays(text):
    assert hidden_path(text) == hidden_in_text(text) == text

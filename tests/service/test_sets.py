"""Stores with named sets of features, and with groups of the user's own."""

import numpy as np
import pytest
from msgspec.structs import replace

from featshard.store import FeatureStore
from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import Field, Version, group_name
from featshard.store.upkeep.diff import diff
from featshard.store.writer import open_writer
from tests.support.photos import featshard
from tests.support.scenes import scene, versions
from tests.support.serving import serving

OWN = Version("depth", {"by": "hand"}, (Field("metres", "float32", (2,)), Field("steps", "int64", (1,))))


def write(root, steps=7):
    keys = [content_digest(b"%d" % number) for number in range(6)]
    own = {"metres": np.ones(2, np.float32), "steps": np.array([steps])}
    named = [replace(each, group=group_name("dino", each.group)) for each in versions({"model": "other"})]
    with open_writer(root, create=True) as writer:
        for version in (*named, OWN):
            writer.declare(version)
            shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
            for number, key in enumerate(keys):
                shard.add(records.encode(key, version.fields, scene(number).get(version.kind, own)))
            images = [ImageEntry(f"p/{n}.jpg", Source("p", "/p"), key, 0, 100, 100) for n, key in enumerate(keys)]
            writer.publish([shard.seal()], images)
    return root


def test_diff_goes_by_kind_and_fields(tmp_path):
    report = diff(FeatureStore.open(write(tmp_path / "a")), FeatureStore.open(write(tmp_path / "b", steps=8)))
    means = {group: {name: each.mean for name, each in found.measures.items()} for group, found in report.items()}
    assert means["depth"] == {"metres_agreement": 1, "steps_agreement": 0}
    assert means["dino.regions"] == pytest.approx({"box_agreement": 1, "cosine": 1})
    assert means["dino.concepts"] == pytest.approx({"top_5_shared": 1, "cosine": 1})


def test_info_and_the_service(tmp_path):
    assert "metres 2 float32" in featshard("info", write(tmp_path)).stdout
    with serving(tmp_path) as service:
        overview = service.request("/v1/page/overview").json()
        assert (overview["has_neighbours"], set(overview["words"])) == (True, {"object", "concept"})
        assert service.request("/v1/page/search?kind=object&q=dog").json()["ids"] == ["p/0.jpg", "p/3.jpg"]
        assert len(service.request("/v1/page/neighbours?id=p/0.jpg").json()) == 5
        assert service.request("/v1/page/image?id=p/0.jpg").status == 200
        assert service.open().get("p/1.jpg", "depth")["steps"] == 7

import numpy as np
import pytest

from featshard.service import neighbours
from featshard.service.search import Search, intact
from featshard.store import FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from tests.support.photos import cosines
from tests.support.scenes import scene, subject, write_store
from tests.support.stores import flip


def test_search_follows_the_store_as_it_changes(tmp_path):
    search = Search()

    def found(kind, query):
        return sorted(search.find(FeatureStore.open(tmp_path), kind, query).tolist())

    def showing(animal, count):
        return [number for number in range(count) if animal in subject(number)]

    write_store(tmp_path, range(20))
    assert found("object", " Horse") == found("concept", "hor") == showing("horse", 20)
    write_store(tmp_path, range(20, 30))
    write_store(tmp_path, range(30, 33), groups=["global"])
    assert found("object", "dog") == showing("dog", 30)
    vacuum(tmp_path)
    assert found("object", "dog, do") == showing("dog", 30)
    assert found("object", "dog, cat") == found("concept", "table") == found("attribute", "red") == []
    assert found("name", "SCENE3") == [3, 30, 31, 32]
    assert len(found("object", "")) == 33


@pytest.mark.parametrize("candidates", [1000, 60])
def test_neighbours_are_those_of_a_full_comparison(tmp_path, monkeypatch, candidates):
    monkeypatch.setattr(neighbours, "CANDIDATES", candidates)
    store = FeatureStore.open(write_store(write_store(tmp_path, range(150)), range(150, 300)))
    vectors = np.stack([scene(number)["global"]["features"] for number in range(300)])
    for number in (0, 151, 299):
        expected = np.argsort(-cosines(vectors, vectors[number]))[1:6]
        nearest = neighbours.Neighbours().nearest(store, f"scene{number}", 5)
        assert {image for image, _ in nearest} == {f"scenes/scene{other}.jpg" for other in expected}


def test_a_lost_shard_hides_only_its_own_images(tmp_path):
    store = FeatureStore.open(write_store(write_store(tmp_path, range(9)), range(9, 18)))
    for folder in tmp_path.glob("shards/*"):
        min(folder.iterdir()).unlink()
    assert Search().find(store, "object", "dog").tolist() == [9, 12, 15]
    assert len(neighbours.Neighbours().nearest(store, "scene9", 20)) == 8


def test_damage_neither_misplaces_an_image_nor_hides_its_shard(tmp_path):
    store = FeatureStore.open(write_store(tmp_path, range(9)))
    (shard,) = tmp_path.glob("shards/regions-*/*")
    cat, horse = (shard.read_bytes().index(scene(number)["regions"]["features"].tobytes()) for number in (1, 2))
    flip(shard, cat + sum(scene(1)["regions"][field].nbytes for field in ("features", "boxes")))  # it says dog now
    flip(shard, horse - 13)  # the size of its features points out of the file
    found = store.ids_at(Search().find(store, "object", "dog"))
    assert intact(store, "object", found) == [f"scenes/scene{number}.jpg" for number in (0, 3, 6)] != found

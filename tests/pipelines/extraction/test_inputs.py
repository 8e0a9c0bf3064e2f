"""Refilled folders, links, copies and mistakes."""

import itertools
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from featshard.extract.extractor import Extractor
from featshard.pipelines import extract
from featshard.pipelines.extraction.scanning import scan
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout.catalog import Catalog
from featshard.store.snapshot import Failure
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.writer import open_writer
from tests.support.photos import QUICK, write_image, write_images


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def vectors(store):
    opened = FeatureStore.open(store)
    return {image: opened.get(image, "global")["features"].tobytes() for image in opened.ids()}


def failed(store):
    return [each.id for each in FeatureStore.open(store).failures()]


def test_a_folder_that_is_refilled_from_another_card(tmp_path, store):
    def insert(seeds, **options):
        shutil.rmtree(tmp_path / "DCIM", ignore_errors=True)
        for number, seed in enumerate(seeds):
            write_image(tmp_path / "DCIM" / f"{number}.png", seed)
        report = extract(tmp_path / "DCIM", store, **QUICK, **options)
        return report.extracted, report.new, report.replaced

    assert insert([0, 1], name="card1") == (2, 2, 0)
    first = vectors(store)
    assert insert([2, 3, 4], name="card2") == (3, 3, 0)
    vacuum(store)
    both = vectors(store)
    assert sorted(both) == ["card1/0.png", "card1/1.png", "card2/0.png", "card2/1.png", "card2/2.png"]
    assert first.items() < both.items()
    assert len(set(both.values())) == 5
    assert insert([0, 1], name="card1") == insert([2, 3, 4]) == insert([0, 1], name="card2") == (0, 0, 0)
    assert insert([5, 6, 7]) == (3, 3, 0)  # the name was forgotten
    assert both.items() < vectors(store).items()
    assert insert([2, 8, 4], name="card2") == (1, 0, 1)
    assert [image for image, vector in both.items() if vectors(store)[image] != vector] == ["card2/1.png"]


def test_a_second_card_whose_name_is_forgotten_replaces_nothing(tmp_path, store):
    extract(write_image(tmp_path / "DCIM" / "0.png", 0).parent, store, name="card1", **QUICK)
    assert extract(write_image(tmp_path / "DCIM" / "0.png", 1).parent, store).replaced == 0
    assert sorted(vectors(store)) == ["DCIM/0.png", "card1/0.png"]


def test_recomputing_replaces_the_features_of_the_given_images_only(tmp_path, store):
    folder = write_images(tmp_path / "photos", 2)
    stale = {"global": {"features": np.ones(512, np.float16)}}
    with mock.patch.object(Extractor, "__call__", lambda self, batch: [stale] * len(batch)):
        extract(folder, store, **QUICK)
    before = vectors(store)
    report = extract(folder / "1.png", store, recompute=True, **QUICK)
    vacuum(store)
    assert (report.extracted, report.new, report.replaced) == (1, 0, 0)
    assert [image for image, vector in vectors(store).items() if vector != before[image]] == ["photos/1.png"]


def test_the_catalog_is_asked_once_for_all_copies_of_an_image(tmp_path, store):
    extract(write_image(tmp_path / "first" / "0.png", 0), store, **QUICK)
    for number in range(100):
        write_image(tmp_path / "copies" / f"{number}.png", 0)
    with mock.patch.object(Catalog, "size_of", autospec=True, side_effect=Catalog.size_of) as size_of:
        assert extract(tmp_path / "copies", store, **QUICK).cached == 100
    assert size_of.call_count == 1


@pytest.mark.parametrize(("source", "expected"), [("", "all/6/dog.png"), ("0", "0/to 6/dog.png"), ("6", "6/dog.png")])
def test_folders_that_link_to_each_other(tmp_path, source, expected):
    write_image(tmp_path / "all" / "6" / "dog.png", 0)
    for here, there in itertools.permutations("0123456", 2):
        (tmp_path / "all" / here).mkdir(exist_ok=True)
        (tmp_path / "all" / here / f"to {there}").symlink_to(f"../{there}")
    assert [file.id for file in scan([tmp_path / "all" / source], None)] == [expected]


def test_a_job_that_stores_nothing_leaves_no_store(tmp_path, store):
    (tmp_path / "notes.txt").write_text("not a picture")
    with pytest.raises(FeatshardError, match=r"no images in .*notes\.txt"):
        extract(tmp_path / "notes.txt", store, **QUICK)
    (tmp_path / "broken.jpg").write_text("not a picture")
    assert extract(tmp_path / "broken.jpg", store, **QUICK).failed == 1
    assert not store.exists()
    store.mkdir()
    with pytest.raises(FeatshardError, match="both get the id"):
        extract([write_image(tmp_path / str(n) / "photos" / "a.png", n) for n in (0, 1)], store, **QUICK)
    assert list(store.iterdir()) == []


def test_only_what_a_later_run_could_put_right_stays_under_failed(tmp_path, store):
    folder = write_images(tmp_path / "photos", 1)
    others = [tmp_path / name for name in ("captions.json", "broken.jpg", "deleted.jpg")]
    for path in others:
        path.write_text("not a picture")
    assert extract([folder, *others], store, name="x", **QUICK).failed == 3
    assert failed(store) == ["x/broken.jpg", "x/deleted.jpg"]
    others[2].unlink()
    with open_writer(store) as writer:  # as the first release, and an import, would have recorded them
        writer.publish(failures=[Failure("x/captions.json", str(others[0]), "?"), Failure("17", str(others[0]), "?")])
    extract(folder, store, **QUICK)
    assert failed(store) == ["x/broken.jpg", "17"]


def allocate_too_much(*arguments):
    torch.empty(1 << 60, dtype=torch.uint8)


def misreport_as_damage(*arguments):
    raise FeatshardError("The weights are damaged.") from MemoryError()


def test_running_out_of_memory_is_called_that(tmp_path, store):
    folder = write_images(tmp_path / "photos", 1)
    with mock.patch.object(Extractor, "prepare", allocate_too_much):
        assert "too little memory" in extract(folder, store, **QUICK).failures[0].reason
    for method, fault in (("__call__", allocate_too_much), ("__init__", misreport_as_damage)):
        with mock.patch.object(Extractor, method, fault), pytest.raises(FeatshardError, match="Too little memory"):
            extract(folder, store, device="cpu", **QUICK)

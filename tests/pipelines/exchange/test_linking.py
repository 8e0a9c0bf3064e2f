import base64
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from featshard.captioner.run_folder import Run
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines import Reporter, caption, copy, extract, import_features, link, show, train, train_concepts
from featshard.pipelines.exchange import linking
from featshard.pipelines.training.fine_tuning import learned_from
from featshard.service.views import photo_view
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.upkeep.verify import verify
from tests.support.photos import QUICK, featshard, write_image
from tests.support.scenes import SCHEDULE, quick_config, write_captions

BOXES = np.array([[0, 0, 20, 20], [10, 5, 48, 32]], np.float32)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def features_of(seed):
    return np.random.default_rng(seed).random((2, 8)).astype(np.float16)


def table(rows, path="rows.tsv"):
    """`rows` are id -> seed."""
    cells = {x: (base64.b64encode(y.astype(np.float32)).decode() for y in (BOXES, features_of(rows[x]))) for x in rows}
    Path(path).write_text("".join("\t".join([str(name), "48", "32", "2", *cells[name]]) + "\n" for name in rows))
    return path


def photo(number, seed=None, size=(48, 32), folder="val2014"):
    return write_image(Path(folder, f"COCO_val2014_{number:012d}.png").absolute(), seed or number, size)


def test_linked_images_work_like_extracted_ones():
    import_features(table({1: 1, 2: 2, 3: 3}), "store")
    before, paths = FeatureStore.open("store"), [photo(1), photo(2)]
    with pytest.raises(FeatshardError, match="featshard link"):
        show("store", 1, "boxes.png")
    report = json.loads(featshard("link", "store", "val2014", "--json").stdout)
    assert (report["linked"], report["not_found"]) == (2, ["3"])
    store = FeatureStore.open("store")
    assert list(store) == [f"val2014/{paths[0].name}", f"val2014/{paths[1].name}", "3"]
    assert store.image("2").path == paths[1]
    for reader in (before, store):
        np.testing.assert_equal(
            [reader.get(f"{n}", "regions")["features"] for n in (1, 2, 3)], [*map(features_of, (1, 2, 3))]
        )
    assert sum(shard.records for shard in store.snapshot.manifest.shards()) == 3
    assert not verify("store").damage
    show("store", 1, "boxes.png")
    assert photo_view(store, "1", 32).startswith(b"\xff\xd8")
    assert extract("val2014", "store", feature_set="more", **QUICK).new == 0
    assert list(FeatureStore.open("store").ids("more.global")) == list(store)[:2]
    assert (link("store", "val2014").linked, import_features("rows.tsv", "store").cached) == (0, 3)
    assert FeatureStore.open("store").image("2").path == paths[1]


def test_an_import_can_link_at_once_and_a_later_grid_joins():
    path = photo(1)
    assert "linked 1" in featshard("import", table({1: 1}), "-o", "store", "--images", "val2014").stderr
    Path("grids").mkdir()
    np.save("grids/1.npy", np.ones((3, 3, 8), np.float32))
    import_features("grids", "store")
    store = FeatureStore.open("store")
    assert (len(store), store.image(1).path, store.get(1, "grid")["features"].shape) == (1, path, (3, 3, 8))


def test_photographs_that_were_extracted_before_become_the_same_images():
    import_features(table({1: 1}), "store")
    extract(photo(1).parent, "store", feature_set="more", **QUICK)
    assert len(FeatureStore.open("store")) == 2
    link("store", "val2014")
    store = FeatureStore.open("store")
    assert len(store) == len(list(store.ids("regions"))) == len(list(store.ids("more.global"))) == 1


def test_what_does_not_fit_stays_as_it_is():
    import_features(table({1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 4, 7: 7, 8: 8}), "store")
    photo(1, size=(96, 64)), photo(2).write_bytes(b""), photo(4), photo(5, seed=4), photo(6, seed=4)
    photo(7), photo(7, folder="val2014/again")
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    for number, size in ((3, (48, 32)), (8, (32, 48))):
        Image.new("RGB", size).save(f"val2014/{number:012d}.jpg", exif=turned)
    reasons = {failure.id: failure.reason for failure in link("store", "val2014").failures}
    expected = {"1": "made at 48×32", "2": "empty", "3": "EXIF", "5": "other features", "7": "fits 2 images"}
    assert reasons.keys() == expected.keys()
    store = FeatureStore.open("store")
    for image, words in expected.items():
        assert words in reasons[image]
        assert store.image(image).path is None
        np.testing.assert_equal(store.get(image, "regions")["features"], features_of(int(image)))
    assert all(store.image(image).path for image in "468")


def test_without_a_size_the_boxes_must_lie_inside_the_photograph():
    Path("arrays").mkdir()
    for number in (1, 2):
        np.savez(f"arrays/{number}.npz", features=features_of(number).astype(np.float32), boxes=BOXES)
    photo(1, size=(50, 40)), photo(2, size=(24, 16))
    report = import_features("arrays", "store", images="val2014")
    assert [(each.id, "boxes reach to 48×32" in each.reason) for each in report.failures] == [("2", True)]
    assert FeatureStore.open("store").image(1)[1:3] == (50, 40)


def test_a_wrong_folder_is_an_error():
    import_features(table({1: 1}), "store")
    with pytest.raises(FeatshardError, match=r"such as '1'.*--captions"):
        link("store", photo(2).parent)


def test_an_interrupted_link_resumes_and_a_detector_still_knows_its_images(monkeypatch):
    names = {f"scene{number}": number for number in range(27)}
    import_features(table(names), "store")
    train_concepts("store", write_captions(Path("captions.json"), range(18), range(18, 27), []))
    for name, number in names.items():
        write_image(Path(f"scenes/{name}.jpg"), number)

    class Interrupting(Reporter):
        def progress(self, activity, done, total):
            if done == 12:
                raise KeyboardInterrupt

    monkeypatch.setattr(linking, "SHARD_IMAGES", 5)
    with pytest.raises(KeyboardInterrupt):
        link("store", "scenes", reporter=Interrupting())
    assert link("store", "scenes").linked == 17
    store = FeatureStore.open("store")
    learned = ConceptRecipe.of_store(store.snapshot).learned_from()
    assert [store.image(name).digest in learned for name in names] == [True] * 18 + [False] * 9
    assert len(learned) == 18
    assert len(list(store.ids("concepts"))) == 27


def test_fine_tuning_knows_what_a_run_saw_before_the_link():
    names = {f"scene{number}": number for number in range(6)}
    import_features(table(names), "store")
    captions = write_captions(Path("captions.json"), range(4), range(4, 6), [])
    train("store", captions, "run", model=quick_config("updown"), schedule=SCHEDULE, xe_epochs=1, scst_epochs=0)
    for name, number in names.items():
        write_image(Path(f"scenes/{name}.jpg"), number)
    link("store", "scenes")
    store = FeatureStore.open("store")
    seen = learned_from(Run.open(Path("run")), store)
    assert [store.image(name).digest in seen for name in names] == [True] * 4 + [False] * 2
    assert len(caption("run", "store", split="val").captions) == 2


def test_a_copy_refuses_imports_from_two_networks():
    for root, first in (("a", 0), ("b", 8)):
        channels = np.arange(256, dtype=np.float32) * (-1 if first else 1)
        Path(f"{root}.arrays").mkdir()
        for number in range(first, first + 8):
            np.save(f"{root}.arrays/{number}.npy", np.tile(channels, (2, 1)))
        import_features(f"{root}.arrays", root)
    with pytest.raises(ConflictError, match="different networks"):
        copy("b", "a")
    assert copy("b", "a", feature_set="theirs").new == 8


def test_imports_of_the_same_photographs_merge_once_they_are_linked():
    import_features(table({1: 1}), "a", detector="ours"), import_features(table({1: 2}), "b", detector="theirs")
    copy("a", "stale"), link("a", photo(1).parent)
    with pytest.raises(ConflictError, match="featshard link"):
        copy("stale", "a")
    copy("stale", "a", replace=True)
    assert link("a", "val2014").linked == link("b", "val2014").linked == 1
    assert copy("b", "a", feature_set="theirs").images == 1
    found = [FeatureStore.open("a").get(1, group)["features"] for group in ("regions", "theirs.regions")]
    np.testing.assert_equal(found, [features_of(1), features_of(2)])


def test_of_two_imports_with_one_name_only_the_closer_gets_the_photograph():
    for name, seed in (("train", 1), ("val", 2), ("again", 2)):
        import_features(table({"frame": seed}), "store", name=name)
        write_image(Path(name, "frame.png"), seed)
    write_image(Path("other/frame.png"), 3)
    assert link("store", "other").failed == 3
    report = link("store", "val")
    assert (report.linked, [each.id for each in report.failures]) == (2, ["train/frame"])
    assert link("store", ["train", "val"]).linked == 1
    store = FeatureStore.open("store")
    np.testing.assert_equal(
        {image: store.get(image, "regions")["features"] for image in store},
        {"train/frame.png": features_of(1), "val/frame.png": features_of(2)},
    )

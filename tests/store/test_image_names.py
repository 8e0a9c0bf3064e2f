import pytest

from featshard.captioner.data import load_dataset, read_caption_file
from featshard.captioner.metrics import read_results
from featshard.pipelines.extraction.given_boxes import GivenBoxes
from featshard.store import AmbiguousNameError, FeatshardError, FeatureStore, names
from featshard.store.names import NameFinder, coco_number
from tests.support.stores import add

IDS = [
    *("data/test/0001.jpg", "holiday/139.jpg", "val2017/000000000285.jpg", "old/COCO_val2014_000000000042.jpg"),
    *("632", "imported", "scan.1", "p/a/same.jpg", "p/b/same.jpg", "p/café.png", "p/slide.tif.jpg"),
]
MEANINGS = {
    "0001.jpg": "data/test/0001.jpg",
    "test/0001": "data/test/0001.jpg",
    "./test/0001.jpg": "data/test/0001.jpg",
    "/home/data/test/0001.jpg": "data/test/0001.jpg",
    "C:\\data\\test\\0001.jpg": "data/test/0001.jpg",
    "data/train/0001.jpg": None,
    "other/test/0001.jpg": None,
    "st/0001.jpg": None,
    "1": None,
    "139": "holiday/139.jpg",
    "000000000139.jpg": None,
    "val2014/COCO_val2014_000000000139.jpg": None,
    "val2014/COCO_val2014_000000000285.jpg": "val2017/000000000285.jpg",
    "285": "val2017/000000000285.jpg",
    "285.jpg": None,
    "000000000042.jpg": "old/COCO_val2014_000000000042.jpg",
    "val2014/COCO_val2014_000000000632.jpg": "632",
    "images/imported.jpg": "imported",
    "scan.1.jpg": "scan.1",
    "b/same": "p/b/same.jpg",
    "cafe\u0301": "p/café.png",
    "slide.tif": "p/slide.tif.jpg",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return FeatureStore.open(add(tmp_path_factory.mktemp("names"), {image: seed for seed, image in enumerate(IDS)}))


@pytest.mark.parametrize(("name", "image"), MEANINGS.items())
def test_a_name_means_the_same_to_a_store_and_to_a_file(store, name, image):
    assert (store.image(name).id if name in store else None) == image
    assert NameFinder(IDS, "the store").find(name, "a file") == image


def test_only_cocos_own_names_and_bare_numbers_carry_a_number():
    own = ["a/COCO_train2014_000000000139.jpg", "000000000139", "a\\000000000139.png", "139"]
    assert set(map(coco_number, own)) == {139}
    assert set(map(coco_number, ["139.jpg", "a/139", "0139", "x000000000139.jpg"])) == {None}


def test_a_number_that_is_a_stem_too_is_ambiguous():
    with pytest.raises(AmbiguousNameError):
        NameFinder(["holiday/139.jpg", "val2017/000000000139.jpg"], "the store").find("139", "a file")


def test_rival_names_never_share_an_image():
    assert NameFinder(["p/1.jpg"], "the store").match(["1.png", "1.jpg"], "a file") == {"p/1.jpg": ["1.jpg"]}
    with pytest.raises(AmbiguousNameError, match="all fit"):
        NameFinder(["1"], "the store").match(["cats/1.jpg", "dogs/1.jpg"], "a file")


def test_equal_file_names_in_many_folders_are_not_all_compared(monkeypatch):
    compared, fit = [], names.fit
    monkeypatch.setattr(names, "fit", lambda *pair: compared.append(pair) or fit(*pair))
    frames = [f"clip{number}/frames/1.jpg" for number in range(300)]
    assert len(NameFinder([f"all/{frame}" for frame in frames], "the store").match(frames, "a file")) == 300
    assert len(compared) == 300


def test_a_store_does_not_compare_them_all_either(tmp_path, monkeypatch):
    frames = [f"clip{number}/1.jpg" for number in range(100)]
    store = FeatureStore.open(add(tmp_path, {f"all/{frame}": 1 for frame in frames} | {"1": 2}))
    compared, fit = [], names.fit
    monkeypatch.setattr(names, "fit", lambda *pair: compared.append(pair) or fit(*pair))
    assert [store.image(frame).id for frame in frames] == [f"all/{frame}" for frame in frames]
    assert len(compared) == 200
    assert store.image("elsewhere/1.jpg").id == "1"
    with pytest.raises(AmbiguousNameError):
        store.image("1.jpg")


def test_a_text_file_finds_its_image_whose_name_is_not_utf_8(tmp_path):
    for suffix in ("jpg", "txt"):
        (tmp_path / f"caf\udce9.{suffix}").write_text("A dog")
    assert [each.id for each in load_dataset(tmp_path, image_ids=["p/caf\\xe9.jpg"]).images] == ["p/caf\\xe9.jpg"]


def test_where_only_file_names_agree_an_option_is_named(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"image,caption\ndata/{split}/0001.jpg,A dog\n")
    (tmp_path / "train.txt").write_text("data/test/0001.jpg")
    captions = tmp_path / "train.csv"
    for read in (
        lambda **options: load_dataset(captions, image_ids=IDS, **options).images,
        lambda **options: load_dataset(captions, tmp_path, **options).images,
        lambda **options: read_results(tmp_path / "test.csv", read_caption_file(captions), **options),
    ):
        with pytest.raises(FeatshardError, match=r"Only the file names.*--ignore-folders"):
            read()
        assert len(read(ignore_folders=True)) == 1


@pytest.mark.parametrize("name", [139, "COCO_val2014_000000000139.jpg", "work/139.jpg"])
def test_boxes_do_not_reach_another_photograph(name):
    with pytest.raises(FeatshardError, match="names none of the images"):
        GivenBoxes({name: [[0, 0, 9, 9]]}).for_images(IDS)


def test_boxes_in_another_folder_need_ignore_folders():
    boxes = {"data/train/0001.jpg": [[0, 0, 9, 9]]}
    with pytest.raises(FeatshardError, match="--ignore-folders"):
        GivenBoxes(boxes).for_images(IDS)
    assert list(GivenBoxes(boxes, ignore_folders=True).for_images(IDS)) == ["data/test/0001.jpg"]

from collections import Counter

import numpy as np

from featshard.captioner.data import load_dataset
from featshard.captioner.data.vocabulary import fitted_min_count
from featshard.pipelines import import_features
from featshard.store import FeatureStore
from tests.support.stores import add


def splits_of(dataset):
    return {image.id: image.split for image in dataset.images}


def test_hashed_splits_keep_copies_together_and_move_nothing_else(write, tmp_path):
    seeds = {f"p/{prefix}{seed}.jpg": seed for prefix in ("a", "copy") for seed in range(40)}
    store, captions = FeatureStore.open(add(tmp_path / "store", seeds)), write("a.json", dict.fromkeys(seeds, "A dog"))
    by_name, dataset = splits_of(load_dataset(captions)), load_dataset(captions, store=store)
    assert splits_of(dataset) == {image: by_name[image.replace("copy", "a")] for image in seeds} != by_name
    assert any("joined its split" in note for note in dataset.notes())


def test_copies_are_left_out_of_the_users_own_splits(write, tmp_path):
    rows = [("a", 1, "train"), ("b", 1, "val"), ("c", 2, "train"), ("d", 2, "val"), ("e", 2, "test")]
    rows += [("f", 3, "train"), ("g", 3, "train")]
    store = FeatureStore.open(add(tmp_path / "store", {name: seed for name, seed, _ in rows}))
    captions = write("a.json", [{"image": name, "caption": "A dog", "split": split} for name, _, split in rows])
    dataset = load_dataset(captions, store=store)
    assert splits_of(dataset) == {"b": "val", "e": "test", "f": "train", "g": "train"}
    assert dataset.notes()[1:] == ["Copies of validation or test images in another split: 3 left out ('a', 'c', 'd')."]


def test_imported_images_with_the_same_features_are_copies(write, tmp_path):
    first, other = np.random.default_rng(0).random((2, 4, 512), np.float32)
    begins_alike = np.vstack([first[:3], other[3:]])
    rows = {"a": (first, "train"), "b": (other, "train"), "c": (begins_alike, "train"), "d": (first, "test")}
    (folder := tmp_path / "features").mkdir()
    for name, (features, _) in rows.items():
        np.save(folder / f"{name}.npy", features)
    import_features(folder, tmp_path / "store")
    captions = write("a.json", [{"image": name, "caption": "A dog", "split": rows[name][1]} for name in rows])
    dataset = load_dataset(captions, store=FeatureStore.open(tmp_path / "store"))
    assert splits_of(dataset) == {"b": "train", "c": "train", "d": "test"}


def test_the_minimum_count_fits_a_small_data_set(write):
    rows = [{"image": number, "caption": f"a thing{number}", "split": "train"} for number in range(100)]
    assert len(load_dataset(write("a.json", rows)).vocabulary().words) == 101
    counts = Counter({"a": 90, "dog": 4, "cat": 3, "hen": 2, "owl": 1})
    assert fitted_min_count(counts) == 3


def test_the_minimum_count_fits_a_large_data_set_of_rare_words_as_far_as_they_are_not_too_many():
    common = Counter({"a": 300_000})
    assert fitted_min_count(common + Counter({f"form{number}": 2 for number in range(30_000)})) == 2
    assert fitted_min_count(common + Counter({f"typo{number}": 1 for number in range(60_000)})) == 2
    assert fitted_min_count(common + Counter({f"name{number}": 1 for number in range(5_000)})) == 5


def test_text_without_spaces_is_learned_by_character(write):
    [unspaced] = load_dataset(write("a.json", {"a": "一只狗在看TV。"})).images
    [segmented] = load_dataset(write("b.json", {"a": "一只 狗 在 看 电视"})).images
    assert unspaced.captions == (("一", "只", "狗", "在", "看", "tv"),)
    assert segmented.captions == (("一只", "狗", "在", "看", "电视"),)

from collections import Counter

import pytest

from featshard.captioner.data import Vocabulary, load_dataset, split_words
from featshard.store.errors import AmbiguousNameError, FeatshardError
from tests.support.shared_data import shared


@pytest.fixture
def captions_for(write):
    return lambda *names: write("captions.json", [{"image": name, "caption": "a dog"} for name in names])


def splits_of(dataset):
    return {image.id: image.split for image in dataset.images}


@pytest.mark.parametrize(
    ("name", "image_id"),
    [
        ("pets/dog.jpg", "pets/dog.jpg"),
        ("dog.jpg", "pets/dog.jpg"),
        ("dog", "pets/dog.jpg"),
        ("DOG.PNG", "pets/dog.jpg"),
        ("C:\\photos\\pets\\dog.jpg", "pets/dog.jpg"),
        ("cafe\u0301.jpg", "pets/café.jpg"),
        ("b/same.jpg", "pets/b/same.jpg"),
        ("b/same", "pets/b/same.jpg"),
        ("shot.1", "pets/shot.1.jpg"),
        ("val2014/COCO_val2014_000000000139.jpg", "train2017/000000000139.jpg"),
        (139, "train2017/000000000139.jpg"),
        ("139.0", "train2017/000000000139.jpg"),
    ],
)
def test_a_caption_finds_its_image(captions_for, name, image_id):
    store = {image_id, "pets/a/same.jpg", "pets/shot.jpg", "pets/shot.2.jpg", "train2017/000000000001.jpg"}
    assert [image.id for image in load_dataset(captions_for(name), image_ids=store).images] == [image_id]


def test_a_number_that_a_spreadsheet_rounded_finds_nothing(captions_for):
    with pytest.raises(FeatshardError, match="not in the store"):
        load_dataset(captions_for("1.39E+11"), image_ids=["val/1.jpg"])


def test_an_ambiguous_name_lists_the_candidates(captions_for):
    with pytest.raises(AmbiguousNameError, match=r"'a/1\.jpg', 'b/1\.jpg'"):
        load_dataset(captions_for("1.jpg"), image_ids=["a/1.jpg", "b/1.jpg"])
    with pytest.raises(AmbiguousNameError, match=r"'a/1\.jpg', 'b/1\.jpg' all fit"):
        load_dataset(captions_for("a/1.jpg", "b/1.jpg"), image_ids=["c/1.jpg"], ignore_folders=True)


def test_two_spellings_are_one_image_but_another_folder_is_not(captions_for):
    path = captions_for("dogs/1.jpg", "1.JPG", "cats/1.jpg")
    dataset = load_dataset(path, image_ids=["pets/dogs/1.jpg"], allow_unmatched=True)
    assert len(dataset.images[0].captions) == 2
    assert dataset.report.missing_images == ("cats/1.jpg",)


def test_spellings_are_joined_without_a_store_too(captions_for):
    [image] = load_dataset(captions_for("a/b.jpg", "A\\B.JPG")).images
    assert (image.id, len(image.captions)) == ("a/b.jpg", 2)


def test_what_is_left_out_is_reported(write):
    path = write("a.csv", "image,caption\na,A dog.\na,...\nb,cat\nc,cow\nd,\ngone,hen\ngone,fox\n")
    dataset = load_dataset(path, image_ids=(f"s/{name}.jpg" for name in "abcde"))
    assert (dataset.images[0].captions, dataset.images[0].texts) == ((("a", "dog"),), ("A dog.",))
    report = dataset.report
    assert (report.missing_images, report.captions_without_image) == (("gone",), 2)
    assert (report.images_without_captions, report.empty_captions) == (("s/d.jpg", "s/e.jpg"), 2)
    assert "Images not in the store, with 2 captions: 1 left out ('gone')." in dataset.notes()


def test_much_unmatched_is_an_error_that_shows_both_sides(captions_for):
    path = captions_for("a.jpg", "b.jpg")
    with pytest.raises(FeatshardError, match=r"(?s)1 of 2 images.*'b\.jpg'.*'s/a\.jpg'.*--allow-unmatched"):
        load_dataset(path, image_ids=["s/a.jpg"])
    with pytest.raises(FeatshardError, match="2 of 2 images"):
        load_dataset(path, image_ids=["s/z.jpg"], allow_unmatched=True)


def test_karpathy_restval_is_training(write):
    images = [
        {"filename": f"{split}.jpg", "split": split, "sentences": [{"raw": "A dog"}]}
        for split in ("restval", "val", "test")
    ]
    dataset = load_dataset(write("dataset.json", {"images": images}))
    assert dataset.split_source == "file"
    assert splits_of(dataset) == {"restval.jpg": "train", "val.jpg": "val", "test.jpg": "test"}


@pytest.mark.parametrize(
    ("rows", "found"),
    [("b,cat,", "nothing"), ("b,cat,holdout", "'holdout'"), ("a,cat,test", "'Train', 'test'")],
)
def test_an_unclear_split_is_an_error(write, rows, found):
    with pytest.raises(FeatshardError, match=f"needs one split.*has {found}"):
        load_dataset(write("a.csv", f"image,caption,split\na,dog,Train\n{rows}\n"))


def test_lists_override_the_file(write):
    path = write("a.csv", "image,caption,split\n" + "".join(f"{name}.jpg,dog,train\n" for name in "abcd"))
    write("lists/Train.TXT", "\ufeffa.jpg\r\n\r\nother.jpg\r\n")
    write("lists/val.txt", "b\n")
    dataset = load_dataset(path, write("lists/test.txt", "images/c.jpg").parent)
    assert dataset.split_source == "lists"
    assert splits_of(dataset) == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}
    assert dataset.report.images_in_no_list == ("d.jpg",)
    assert dataset.report.listed_without_captions == ("other.jpg",)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"train.txt": "a.jpg", "test.txt": "a.jpg"}, "is in the test list too"),
        ({"train.txt": "x.jpg"}, "do not fit.*'x.jpg'.*'a.jpg'"),
        ({"test.txt": "a.jpg"}, "no list of training images"),
        ({"train.txt": "a.jpg", "val.txt": "", "dev.txt": ""}, "both dev.txt and val.txt"),
    ],
)
def test_faulty_lists(write, captions_for, tmp_path, lists, message):
    for name, content in lists.items():
        write(f"lists/{name}", content)
    with pytest.raises(FeatshardError, match=message):
        load_dataset(captions_for("a.jpg"), tmp_path / "lists")


def test_hashed_splits_survive_renaming_and_growth(captions_for):
    old = load_dataset(captions_for(*(f"COCO_val2014_{number:012}.jpg" for number in range(500))))
    new = load_dataset(captions_for(*(f"train2017/{number:012}.png" for number in range(2000))))
    assert old.split_source == "hash"
    assert [image.split for image in old.images] == [image.split for image in new.images[:500]]
    sizes = Counter(image.split for image in new.images)
    assert sizes == pytest.approx({"train": 1600, "val": 200, "test": 200}, abs=50)


def test_flickr8k_with_its_lists():
    folder = shared("data/flickr8k")
    image_ids = [f"images/{path.name}" for path in (folder / "images").iterdir()]
    dataset = load_dataset(folder / "Flickr8k.token.txt", folder, image_ids)
    assert Counter(image.split for image in dataset.images) == {"train": 6000, "val": 1000, "test": 1000}
    assert (len(dataset.report.missing_images), len(dataset.report.images_in_no_list)) == (1, 91)


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A man’s T-shirt, red/white - at 10:30.", "a man's t-shirt red white at 10:30"),
        ("The dog 's toy is n't ' new '", "the dog's toy isn't new"),
        ("Cafe\u0301 GRÖSSE", "café grösse"),
        ("Собака бежит!", "собака бежит"),
        ("कुत्ता दौड़ता है।", "कुत्ता दौड़ता है"),
        ("سگ می\u200cدود", "سگ می\u200cدود"),
        ("一只 狗，在跑。", "一只 狗 在跑"),
    ],
)
def test_words_in_any_script(caption, words):
    assert list(split_words([caption])) == [tuple(words.split())]


def test_the_vocabulary_comes_from_training_alone(write):
    dataset = load_dataset(write("a.csv", "image,caption,split\na,dog a a dog a rare,train\nb,cat cat,val\n"))
    vocabulary = dataset.vocabulary(min_count=2)
    assert (vocabulary.words, len(vocabulary)) == (("a", "dog"), 6)
    ids = vocabulary.encode(["a", "cat", "dog"])
    assert ids == [4, Vocabulary.UNKNOWN, 5]
    assert Vocabulary(vocabulary.words).decode([Vocabulary.START, *ids, Vocabulary.END, 4]) == "a <unk> dog"
    with pytest.raises(FeatshardError, match="vocabulary is empty"):
        dataset.vocabulary(min_count=5)

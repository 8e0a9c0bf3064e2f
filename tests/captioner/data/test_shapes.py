"""Columns that are chosen, Parquet, folders, and names that are relative to the caption file."""

import pyarrow
import pytest
from pyarrow import parquet

from featshard.captioner.data import load_dataset, read_caption_file
from featshard.captioner.metrics import read_results
from featshard.captioner.metrics.result_files import read_for_scoring
from featshard.store import FeatshardError

TWO_OF_EACH = {
    "a.csv": "image,thumb,caption,German\nx.jpg,a.jpg,A dog,Ein Hund\n",
    "a.json": [{"image": "x.jpg", "thumb": "a.jpg", "caption": "A dog", "German": "Ein Hund"}],
    "coco.json": {
        "images": [{"id": 1, "file_name": "x.jpg", "thumb": "a.jpg"}],
        "annotations": [{"image_id": 1, "caption": "A dog", "German": "Ein Hund"}],
    },
}


@pytest.mark.parametrize("name", TWO_OF_EACH)
def test_chosen_columns_win_and_must_exist(write, name):
    path = write(name, TWO_OF_EACH[name])
    assert read_caption_file(path).references() == {"x.jpg": ["A dog"]}
    assert read_caption_file(path, image_column="thumb", caption_column="german").references() == {
        "a.jpg": ["Ein Hund"]
    }
    for option in ("image_column", "caption_column"):
        with pytest.raises(FeatshardError, match=f"{name}: there is no column 'French'"):
            read_caption_file(path, **{option: "French"})


def test_without_a_header_columns_are_chosen_by_number(write):
    path = write("a.tsv", "a.jpg\tA dog\tEin Hund\n")
    assert read_caption_file(path, caption_column="3").references() == {"a.jpg": ["Ein Hund"]}


def test_in_scoring_a_chosen_column_is_for_the_files_that_have_it(write):
    references, results = write("a.csv", TWO_OF_EACH["a.csv"]), write("b.csv", "image,caption\nx.jpg,Ein Tier\n")
    file, systems = read_for_scoring(references, [results], caption_column="German")
    assert (file.references(), systems) == ({"x.jpg": ["Ein Hund"]}, [{"x.jpg": "Ein Tier"}])
    with pytest.raises(FeatshardError, match="no column 'French'"):
        read_for_scoring(references, [results], caption_column="French")


@pytest.mark.parametrize("chosen", [None, "caption"])
def test_a_prediction_beside_its_reference_is_the_result(write, chosen):
    both = write("a.csv", "image,caption,prediction\na.jpg,A dog,A cat\n")
    file, systems = read_for_scoring(both, [both], caption_column=chosen)
    assert (file.references(), systems) == ({"a.jpg": ["A dog"]}, [{"a.jpg": "A cat"}])


@pytest.mark.parametrize(
    "captions", [["dog", "puppy"], ["一只狗在跑。", "狗在草地上", "一只小狗"], ["A dog", "dog", "pup"]]
)
def test_a_list_of_short_captions_is_not_a_list_of_words(write, captions):
    assert read_caption_file(write("a.json", {"a.jpg": captions})).references() == {"a.jpg": captions}


def test_keys_may_be_splits_and_a_record_may_have_several_images(write):
    content = {
        split: [{"id": 1, "report": "Clear.", "image_path": [f"{split}1.png", f"{split}2.png"]}]
        for split in ("train", "dev")
    }
    splits = {image.id: image.split for image in load_dataset(write("a.json", content)).images}
    assert splits == {"train1.png": "train", "train2.png": "train", "dev1.png": "val", "dev2.png": "val"}


def test_a_column_of_folders_is_part_of_the_name(write):
    path = write("a.csv", "folder,filename,caption\ncats,1.jpg,A cat\ndogs,1.jpg,A dog\n")
    assert read_caption_file(path).references() == {"cats/1.jpg": ["A cat"], "dogs/1.jpg": ["A dog"]}


def test_an_image_with_only_flagged_captions_is_not_scored(write):
    rows = [{"image": name, "caption": "A dog", "is_precanned": name == "b"} for name in "ab"]
    references = read_caption_file(write("a.json", rows))
    assert references.notes == ["Captions flagged as rejected or precanned: 1 left out, and with them 1 image."]
    assert read_results(write("b.json", {"a": "A cat", "b": "A cat"}), references) == {"a": "A cat"}


@pytest.mark.parametrize(
    "images",
    [
        {"image": ["a.jpg"]},
        {"image": [{"bytes": b"\xff", "path": "a.jpg"}], "image_id": [7]},
        {"image": [{"bytes": b"\xff", "path": None}], "filename": ["a.jpg"]},
        {"image": [b"\xff"], "file_name": ["a.jpg"], "embedding": [[0.5]]},
    ],
)
def test_parquet(tmp_path, images):
    with (tmp_path / "a.parquet").open("wb") as file:
        parquet.write_table(pyarrow.table(images | {"caption": [["A dog", "A puppy"]]}), file)
    assert read_caption_file(tmp_path / "a.parquet").references() == {"a.jpg": ["A dog", "A puppy"]}


def test_a_folder_of_text_files(write, tmp_path):
    files = {"a.jpg": "", "a.txt": "A dog\r\n\r\nA puppy\r\n", "sub/b.PNG": "", "sub/b.PNG.txt": "\ufeffA cat"}
    for name, content in (files | {"README.txt": "Photographs", "._a.txt": "junk"}).items():
        write(name, content)
    file = read_caption_file(tmp_path)
    assert file.references() == {"a.jpg": ["A dog", "A puppy"], "sub/b.PNG": ["A cat"]}
    assert file.notes == ["Text files without an image: 1 left out ('README.txt')."]


@pytest.fixture
def image_folder(write, tmp_path):
    (tmp_path / "ds").mkdir()
    for split in ("train", "test"):
        write(f"ds/{split}/0.jpg", split)
        write(f"ds/{split}/metadata.csv", f"file_name,text\n0.jpg,For {split}\n")
    return tmp_path / "ds"


def test_names_are_relative_to_their_file(image_folder, write):
    captions, ids = image_folder / "train/metadata.csv", ["ds/test/0.jpg", "ds/train/0.jpg"]
    assert [image.id for image in load_dataset(captions, image_ids=ids).images] == ids[1:]
    assert [image.id for image in load_dataset(captions, image_ids=["renamed/0.jpg"]).images] == ["renamed/0.jpg"]
    with pytest.raises(FeatshardError, match="--ignore-folders"):
        load_dataset(captions, image_ids=ids[:1])
    with pytest.raises(FeatshardError, match="--ignore-folders"):
        read_results(write("a.json", {ids[0]: "A dog"}), read_caption_file(captions))


def test_a_folder_of_metadata_files_is_split_by_its_folders(image_folder):
    found = [(image.id, image.split, *image.texts) for image in load_dataset(image_folder).images]
    assert found == [("test/0.jpg", "test", "For test"), ("train/0.jpg", "train", "For train")]

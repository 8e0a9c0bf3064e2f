import json

import pytest

from featshard.captioner.data import read_caption_file
from featshard.captioner.data.caption_file import MAX_CAPTION_CHARACTERS
from featshard.captioner.data.text_file import MAX_FILE_BYTES
from featshard.store.errors import FeatshardError
from tests.support.shared_data import shared

CLEAN = {"a.jpg": ["A dog, running", "Un café"], "b.jpg": ["A cat"]}
CSV = 'image,caption\na.jpg,"A dog, running"\na.jpg,Un café\nb.jpg,A cat\n'
TSV = "image\tcaption\na.jpg\tA dog, running\na.jpg\tUn café\nb.jpg\tA cat\n"
TOKENS = "a.jpg#0\tA dog, running\na.jpg#1\tUn café\nb.jpg#0\tA cat\n"
LINES = (
    '{"image": "a.jpg", "caption": "A dog, running"}\n{"image": "a.jpg", "caption": "Un café"}\n'
    '{"image": "b.jpg", "caption": "A cat"}\n'
)
ROWS = [{"image": name, "caption": text} for name, texts in CLEAN.items() for text in texts]
SAME_CAPTIONS = {
    "plain.csv": CSV,
    "plain.tsv": TSV,
    "flickr.token.txt": TOKENS,
    "plain.jsonl": LINES,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "bom-crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "old-mac.txt": TOKENS.replace("\n", "\r"),
    "semicolons.csv": TSV.replace("\t", ";"),
    "separator-hint.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "OTHER-CASE.CSV": CSV.replace("image,caption", "File Name, CAPTION "),
    "other-case.txt": LINES.replace('"image"', '"Image"').replace('"caption"', '"Text"'),
    "empty-rows.csv": CSV.replace("\n", ",,\n,,,\n\n"),
    "title.csv": "Holiday captions, second draft\n,\n" + CSV,
    "title.token": "Holiday captions\n\n" + TOKENS,
    "spaces.csv": CSV.replace(".jpg,", ".jpg , "),
    "joined.csv": CSV.replace("b.jpg", "image,caption\nb.jpg"),
    "no-header.csv": CSV.removeprefix("image,caption\n"),
    "wide.csv": 'id,caption_1,caption_2,image\n1,"A dog, running",Un café,a.jpg\n2,A cat,,b.jpg\n',
    "nan-score.jsonl": LINES.replace("}", ', "score": NaN}'),
    "lists.json": [{"file_name": name, "captions": captions} for name, captions in CLEAN.items()],
    "old-mac.jsonl": LINES.replace("\n", "\r"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "spaces.token": TOKENS.replace("\t", " ").replace("#", "#enc#"),
    "numbered-no-header.tsv": TOKENS.replace("#", "\t"),
    "caption-first.tsv": "".join(f"{text}\t{name}\n" for name, texts in CLEAN.items() for text in texts),
    "unknown-names.csv": "Captions, second draft, 2024\n" + CSV.replace("image,caption", "Bild,Inhalt"),
    "title-column.tsv": TSV.replace("image\tcaption", "filepath\ttitle"),
    "python-list.tsv": "image\tcaptions\n" + "".join(f"{name}\t{texts}\n" for name, texts in CLEAN.items()),
    "json-list.tsv": "image\traw\n" + "".join(f"{name}\t{json.dumps(texts)}\n" for name, texts in CLEAN.items()),
    "numpy-list.csv": "image,caption\na.jpg,\"['A dog, running'\n 'Un café']\"\nb.jpg,['A cat']\n",
    "list-in-a-string.json": [{"image": name, "caption": str(texts)} for name, texts in CLEAN.items()],
    "by-name.json": CLEAN,
    "objects-by-name.json": {name: [{"id": 1, "caption": text} for text in texts] for name, texts in CLEAN.items()},
    "wrapped.json": {"version": "1", "samples": ROWS},
    "in-parts.json": {"version": "1", "first": ROWS[:1], "second": ROWS[1:]},
    "column-lists.json": {key: [row[key] for row in ROWS] for key in ROWS[0]},
    "pandas.json": {key: {str(number): row[key] for number, row in enumerate(ROWS)} for key in ROWS[0]},
    "words.json": [row | {"caption": row["caption"].split()} for row in ROWS],
    "lists-of-words.json": {name: [text.split() for text in texts] for name, texts in CLEAN.items()},
    "flagged.csv": "image,caption,is_rejected\n" + CSV.partition("\n")[2].replace("\n", ",False\n") + "b.jpg,spam,True",
}
FAULTS = {
    "empty.csv": ("\n", "the file is empty"),
    "header-only.csv": ("image,caption\n", "holds no captions"),
    "other-columns.csv": (
        "image,label\na.jpg,dog\n",
        "no captions among the columns 'image', 'label'.*--caption-column",
    ),
    "unnamed-comma.csv": ("a.jpg,A dog that runs, fast\n", "no header.*in quotes.*--caption-column"),
    "prose.txt": ("Nothing but words\n", "no header.*--image-column"),
    "stray-line.txt": ("a.jpg#0 A dog\nthat runs\n", "line 2 does not begin with an image"),
    "cut-list.csv": ("image,caption\na.jpg,\"['A dog', 'A pu\"\n", "line 2: a list in it is cut short"),
    "two-languages.csv": ("image,caption_en,caption_de\na.jpg,A,B\n", "could hold.*--caption-column"),
    "two-files.csv": ("left,right,caption\na.jpg,b.jpg,A\n", "'left', 'right' could hold.*--image-column"),
    "same-key.json": ('{"a.jpg": "A dog", "a.jpg": "A cat"}', "the key 'a.jpg' twice"),
    "torn.parquet": ("PAR1", "not a whole Parquet file"),
    "unquoted-comma.csv": (CSV.replace('"', ""), "line 2 has 3 fields instead of 2.*in quotes"),
    "short-row.csv": (CSV + "c.jpg\n", "line 5 has 1 field instead of 2"),
    "merged-cells.csv": (CSV + ",A bird\n", "line 5 names no image"),
    "open-quote.csv": (CSV + 'c.jpg,"A bird\nd.jpg,A fish\n', "line 5 is not valid CSV"),
    "quotes-across-rows.csv": (CSV + 'c.jpg,"A bird\nd.jpg,A fish of 5"\n', "line 5.*take in the next rows"),
    "two-texts.csv": ("image,text,description\na.jpg,A,B\n", "'text', 'description' could hold"),
    "two-images.csv": ("image,Image,caption\na.jpg,b.jpg,A\n", "more than one column is called 'image'"),
    "long.csv": (CSV + "c.jpg," + "a" * (MAX_CAPTION_CHARACTERS + 1), "'c.jpg' is longer than the limit"),
    "torn.jsonl": (LINES[:-9], "not valid JSON at line 3"),
    "deep.json": ("[" * 100_000, "not valid JSON"),
    "strings.json": (["A dog"], "item 1 must be an object"),
    "no-caption.json": ([{"image_id": 1}], "item 1: found no captions"),
    "no-image.json": ([{"image": None, "caption": "A"}], "item 1: the image must be"),
    "number.json": ([{"image": "a.jpg", "caption": 3}], "item 1: a caption must be text"),
    "boxes.json": ({"annotations": [{"image_id": 1, "bbox": []}]}, "of 'annotations': found no captions"),
    "image-info.json": ({"images": [{"id": 1}]}, "of 'images': found no captions"),
    "same-id.json": (
        {"annotations": [], "images": [{"id": 1, "file_name": name} for name in CLEAN]},
        "two images have the id 1",
    ),
}


@pytest.mark.parametrize("name", SAME_CAPTIONS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(write, name):
    assert read_caption_file(write(name, SAME_CAPTIONS[name])).references() == CLEAN


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_file(write, name):
    content, message = FAULTS[name]
    with pytest.raises(FeatshardError, match=f"{name}: .*{message}"):
        read_caption_file(write(name, content))


@pytest.mark.parametrize(
    ("relative", "images", "captions"),
    [
        ("coco/captions_val2017.json", 151, 755),
        ("flickr8k/Flickr8k.token.txt", 8092, 40460),
        ("formats/captions_val2014_fakecap_results.json", 1000, 1000),
        ("formats/flickr30k_kaggle_results_excerpt.csv", 4, 16),
        ("formats/flickr30k_results_20130124_excerpt.token", 2, 10),
        ("formats/kaggle_flickr8k_captions_first100.txt", 100, 500),
        ("formats/karpathy_dataset_coco_1image.json", 1, 5),
    ],
)
def test_published_formats(relative, images, captions):
    references = read_caption_file(shared(f"data/{relative}")).references()
    assert (len(references), sum(map(len, references.values()))) == (images, captions)


def test_flickr30k_row_without_its_last_separator_is_mended(write):
    path = write("results.csv", 'image_name| comment_number| comment\n1.jpg| 0| " Hi " sign\n1.jpg| 1   A bus .\n')
    assert read_caption_file(path).references() == {"1.jpg": ['" Hi " sign', "A bus ."]}


def test_a_stray_quote_in_a_tab_separated_file_takes_no_other_row(write):
    path = write("a.token", 'a.jpg#0\t"Stop sign\na.jpg#1\tA nail of 5"\nb.jpg#0\t"Go" sign\n')
    assert read_caption_file(path).references() == {
        "a.jpg": ['"Stop sign', 'A nail of 5"'],
        "b.jpg": ['"Go" sign'],
    }


def test_a_quoted_caption_may_span_lines(write):
    path = write("a.csv", 'image,caption\na.jpg,"A dog.\nIt runs, fast."\n')
    assert read_caption_file(path).references() == {"a.jpg": ["A dog.\nIt runs, fast."]}


def test_a_list_in_a_cell_may_be_typed_by_hand(write):
    path = write("a.csv", 'image,caption\na.jpg,"[""A dog\nruns"",\u00a0""A pup"",]"\nb.jpg,[unclear] sign\n')
    assert read_caption_file(path).references() == {"a.jpg": ["A dog\nruns", "A pup"], "b.jpg": ["[unclear] sign"]}


def test_only_a_protecting_apostrophe_is_removed(write):
    path = write("a.csv", "image,caption\n'@home/a.jpg,'-5 degrees\nb.jpg,'tis a dog\n")
    assert read_caption_file(path).references() == {"@home/a.jpg": ["-5 degrees"], "b.jpg": ["'tis a dog"]}


def test_a_coco_annotation_without_an_image_entry_goes_by_its_number(write):
    path = write("a.json", {"annotations": [{"image_id": 7, "caption": "A dog"}]})
    assert read_caption_file(path).references() == {"7": ["A dog"]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_way_out(tmp_path, encoding):
    (tmp_path / "a.csv").write_text(CSV, encoding=encoding)
    with pytest.raises(FeatshardError, match="Save the file as UTF-8"):
        read_caption_file(tmp_path / "a.csv")


def test_an_oversized_or_missing_file_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(FeatshardError, match="larger than the limit"):
        read_caption_file(tmp_path / "huge.csv")
    with pytest.raises(FeatshardError, match="absent: No such file"):
        read_caption_file(tmp_path / "absent")

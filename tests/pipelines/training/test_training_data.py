import json
from functools import partial

import pytest

from featshard.captioner.data import load_dataset
from featshard.captioner.run_folder import Run
from featshard.pipelines import train, train_concepts
from featshard.store import FeatshardError
from tests.support.photo_stores import add_folder
from tests.support.reporters import Messages
from tests.support.scenes import SCHEDULE, quick_config, subject, write_store

QUICK = {"model": quick_config("updown"), "schedule": SCHEDULE, "xe_epochs": 1, "scst_epochs": 0}
COLUMNS = {"image_column": "where", "caption_column": "english"}


@pytest.fixture
def data(tmp_path):
    """Scenes 9 to 11 are for validation, and scene 9 is in the training split too, under another name."""
    store = write_store(write_store(tmp_path / "store", range(12)), [9], folder="copies")
    names = [("scenes", number, "train" if number < 9 else "val") for number in range(12)] + [("copies", 9, "train")]
    rows = [
        {"where": f"old/{folder}/scene{number}.jpg", "english": f"a {subject(number)}", "text": "", "split": split}
        for folder, number, split in names
    ]
    (tmp_path / "captions.json").write_text(json.dumps(rows))
    return store, tmp_path / "captions.json"


def test_neither_job_trains_on_a_copy_of_a_validation_image(data, tmp_path):
    messages = Messages()
    train(*data, tmp_path / "run", reporter=messages, **QUICK, **COLUMNS)
    assert len(Run.open(tmp_path / "run").splits()["train"]) == 9
    assert train_concepts(*data, reporter=messages, **COLUMNS).learned_from == 9
    assert messages.text.count("1 left out ('copies/scene9.jpg')") == 2


def test_a_run_that_was_split_by_name_resumes_as_it_began(data, tmp_path, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr("featshard.pipelines.training.job.load_dataset", partial(load_dataset, first_rules=True))
        first_release.setattr("featshard.captioner.data.dataset.fitted_min_count", lambda *_: 5)
        train(*data, tmp_path / "run", **QUICK, **COLUMNS)
    before, messages = Run.open(tmp_path / "run").description, Messages()
    train(*data, tmp_path / "run", reporter=messages, **QUICK | {"scst_epochs": 1}, **COLUMNS)
    after = Run.open(tmp_path / "run")
    assert (after.description.words, len(after.splits()["train"])) == (before.words, 10)
    assert "keeps the splits" in messages.text
    data[1].write_text(data[1].read_text().replace("dog", "puppy"))
    with pytest.raises(FeatshardError, match="another run"):
        train(*data, tmp_path / "run", **QUICK, **COLUMNS)


def test_a_new_run_refuses_photographs_that_have_changed(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name in "abcd":
        (folder / f"{name}.jpg").write_text(name)
    rows = [{"image": name, "caption": "a dog", "split": "train" if name < "c" else "val"} for name in "abcd"]
    (captions := tmp_path / "captions.json").write_text(json.dumps(rows))
    job = partial(train, add_folder(tmp_path / "store", folder), captions, tmp_path / "run", **QUICK)
    (folder / "b.jpg").write_text("another")
    with pytest.raises(FeatshardError, match=r"'photos/b\.jpg'.*--allow-changed"):
        job()
    with pytest.raises(FeatshardError, match="--allow-changed"):
        train_concepts(tmp_path / "store", captions)
    history = job(allow_changed=True).history
    (tmp_path / "run/.featshard-0.draft").mkdir()  # as a killed `caption -o run/test.jsonl` leaves it
    assert job().history == history

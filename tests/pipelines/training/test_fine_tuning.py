import shutil
from functools import partial

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from featshard.captioner.run_folder import Run
from featshard.captioner.training import trainer
from featshard.pipelines import caption, train, train_concepts
from featshard.store import FeatshardError
from tests.pipelines.training.test_feature_sets import add_set
from tests.support.photos import featshard
from tests.support.reporters import Interrupter, Messages
from tests.support.scenes import SCHEDULE, quick_config, subject, write_captions, write_store

FIRST = {"schedule": SCHEDULE, "xe_epochs": 2, "scst_epochs": 0}


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "draw_curves", lambda history: b"")
    store = write_store(tmp_path / "store", range(63))
    return store, write_captions(tmp_path / "captions.json", range(45), range(45, 54), range(54, 63))


@pytest.fixture
def new_world(tmp_path):
    """Other images, whose animals no longer run. One new word is a concept that no caption used."""
    captions = write_captions(tmp_path / "new.json", range(108, 126), range(126, 135), range(135, 144))
    captions.write_text(captions.read_text().replace("runs", "sleeps").replace("hill", "table"))
    return write_store(tmp_path / "new.store", range(108, 144)), captions


@pytest.mark.parametrize("name", ["cfg", "cfg-e", "sda", "transformer"])
def test_a_run_learns_new_words_and_keeps_what_it_knew(world, new_world, tmp_path, name):
    first, second = tmp_path / "first", tmp_path / "second"
    smoothed = replace(SCHEDULE, xe=replace(SCHEDULE.xe, epochs=21, learning_rate=0.01, label_smoothing=0.1))
    train(*world, first, model=quick_config(name), schedule=smoothed, scst_epochs=0)
    files = {path: path.read_bytes() for path in first.glob("*.*")}
    train(*new_world, second, init=first, lr=0.01, xe_epochs=30)
    assert {path: path.read_bytes() for path in first.glob("*.*")} == files
    assert Run.open(second).description.words == [*Run.open(first).description.words, "sleeps", "table"]
    found = caption(second, new_world[0], split="test").captions
    assert sum(each.caption == f"a {subject(number)} sleeps" for number, each in enumerate(found, 135)) >= 7

    train(*new_world, frozen := tmp_path / "frozen", init=first, lr=1e-12, xe_epochs=1)
    before, after = (caption(run, new_world[0], precision="float32").captions for run in (first, frozen))
    assert [each.caption for each in after] == [each.caption for each in before]
    assert [each.score for each in after] == pytest.approx([each.score for each in before], abs=0.05)
    if name == "cfg":
        old, new = (
            safetensors.torch.load_file(run.weights())["embedding.weight"][run.description.inputs.concept_rows]
            for run in map(Run.open, (first, frozen))
        )
        torch.testing.assert_close(new, old)


def test_it_resumes_without_the_first_run_and_keeps_its_concept_detector(world, new_world, tmp_path, monkeypatch):
    train_concepts(*world)
    train(*world, first := tmp_path / "first", model=quick_config("cfg", dropout=0.2), **FIRST)
    store = write_store(tmp_path / "no concepts", range(108, 144), groups=("regions", "grid", "global"))
    job = partial(train, store, new_world[1], init=first, xe_epochs=2, scst_epochs=1)
    job(tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        job(tmp_path / "broken", reporter=Interrupter(every=1))
    shutil.rmtree(first)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    Interrupter(every=2).finish(partial(job, tmp_path / "broken"))
    both = [safetensors.torch.load_file(tmp_path / name / "checkpoint.safetensors") for name in ("broken", "unbroken")]
    torch.testing.assert_close(*both, rtol=0, atol=0)
    assert len(train(store, new_world[1], tmp_path / "broken", scst_epochs=2).history) == 4
    assert len(caption(tmp_path / "broken", store).captions) == 36


def test_another_recipe_model_or_origin_is_refused(world, new_world, tmp_path):
    for name in ("updown", "sda-g"):
        train(*world, tmp_path / name, model=quick_config(name), **FIRST)
    first, run = tmp_path / "updown", tmp_path / "run"
    other = write_store(tmp_path / "other", range(108, 144), model="another")
    with pytest.raises(FeatshardError, match=r"trained on other regions .*\n  model: generated in the run, another"):
        train(other, new_world[1], run, init=first)
    with pytest.raises(FeatshardError, match=r"another model:\n  model.name: updown there, cfg now"):
        train(*new_world, run, init=first, model="cfg")
    with pytest.raises(FeatshardError, match=r"model\.hidden: 24 there, 512 now"):
        train(*new_world, run, init=first, size="small")
    with pytest.raises(FeatshardError, match="is not a run"):
        train(*new_world, run, init=tmp_path / "nowhere")
    with pytest.raises(FeatshardError, match="trains into a new folder"):
        train(*new_world, first, init=first)
    assert not list(run.glob("[!.]*"))
    featshard("train", new_world[0], "--captions", new_world[1], "-o", run, "--init", first, "--xe-epochs", 1)
    for folder, init in ((run, tmp_path / "sda-g"), (tmp_path / "sda-g", first)):
        with pytest.raises(FeatshardError, match="did not start from"):
            train(*new_world, folder, init=init)


def test_the_same_recipe_may_have_another_sets_name(world, tmp_path):
    add_set(world[0], "second")
    add_set(other := write_store(tmp_path / "other", range(63), groups=[]), "renamed")
    train(*world, tmp_path / "first", model=quick_config("sda"), feature_set="second", **FIRST)
    train(*world, tmp_path / "same", init=tmp_path / "first", xe_epochs=1)
    train(other, world[1], tmp_path / "renamed", init=tmp_path / "first", feature_set="renamed", xe_epochs=1)
    assert caption(tmp_path / "renamed", other).captions == caption(tmp_path / "same", world[0]).captions


def test_images_that_an_earlier_run_trained_on_are_not_scored(world, new_world, tmp_path):
    train(*world, tmp_path / "first", model=quick_config("sda-g"), **FIRST)
    train(*new_world, tmp_path / "second", init=tmp_path / "first", xe_epochs=1)
    renamed = write_store(tmp_path / "renamed", range(63), folder="copies")
    captions = write_captions(tmp_path / "third.json", range(54, 63), range(42, 52), [0, 53])
    job = partial(train, renamed, captions, tmp_path / "third", init=tmp_path / "second", xe_epochs=1)
    for _ in range(2):  # the second time, it resumes
        job(reporter=(messages := Messages()))
        splits = Run.open(tmp_path / "third").splits()
        assert (len(splits["val"]), splits["test"]) == (7, ["copies/scene53.jpg"])
        assert "trained on: 3 left out ('copies/scene42.jpg'" in messages.text

    (tmp_path / "first/trained-on.json").unlink()  # as in a run of version 0.1
    write_captions(captions, range(54, 63), range(38, 47), [0])
    train(world[0], captions, tmp_path / "fourth", init=tmp_path / "first", xe_epochs=1, reporter=messages)
    assert "trained on 7 of the 9 validation images" in messages.text
    assert [len(ids) for ids in Run.open(tmp_path / "fourth").splits().values()] == [9, 9, 0]


def test_dropout_is_not_part_of_the_weights(world, new_world, tmp_path):
    train(*world, tmp_path / "first", model=(config := quick_config("sda-g")), **FIRST)
    train(*new_world, tmp_path / "second", init=tmp_path / "first", model=replace(config, dropout=0.3), xe_epochs=1)
    assert Run.open(tmp_path / "second").description.model.dropout == 0.3

import json
from contextlib import suppress
from functools import partial

import psutil
import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from featshard.captioner.config import small_schedule
from featshard.captioner.models.registry import MODELS
from featshard.captioner.training import trainer
from featshard.pipelines import Reporter, caption, train, train_concepts
from featshard.store import FeatshardError
from featshard.store.upkeep.vacuum import vacuum
from tests.support.photos import featshard
from tests.support.reporters import Interrupter
from tests.support.scenes import SCHEDULE, quick_config, subject, write_captions, write_store


@pytest.fixture
def world(tmp_path):
    return write_store(tmp_path / "store", range(63)), write_captions(
        tmp_path / "captions.json", range(45), range(45, 54), range(54, 63)
    )


def weights(run):
    return safetensors.torch.load_file(run / "checkpoint.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_to_look(world, tmp_path, monkeypatch, name):
    monkeypatch.setattr(trainer, "draw_curves", lambda history: b"")
    schedule = replace(SCHEDULE, xe=replace(SCHEDULE.xe, epochs=40, patience=40))
    report = train(*world, tmp_path / "run", model=quick_config(name), schedule=schedule)
    assert [epoch.stage for epoch in report.history] == ["xe"] * 40 + ["scst"]
    captions = caption(tmp_path / "run", world[0], split="test").captions
    assert sum(subject(number) in each.caption for number, each in zip(range(54, 63), captions, strict=True)) >= 8


def test_self_critical_training_raises_the_reward(world, tmp_path):
    schedule = replace(SCHEDULE, scst=replace(SCHEDULE.scst, learning_rate=5e-3))
    history = train(
        *world, tmp_path / "run", model=quick_config("updown"), schedule=schedule, xe_epochs=3, scst_epochs=8
    ).history
    assert history[-1].train > 1.3 * history[3].train


@pytest.mark.parametrize("name", ["cfg", "sda", "transformer"])
def test_a_run_that_is_stopped_again_and_again_equals_an_unbroken_one(world, tmp_path, monkeypatch, name):
    options = {"model": quick_config(name, dropout=0.3), "schedule": SCHEDULE, "xe_epochs": 2, "scst_epochs": 2}
    unbroken = train(*world, tmp_path / "unbroken", **options)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    killer = Interrupter(every=3)
    resumed = killer.finish(partial(train, *world, tmp_path / "broken", **options))
    assert killer.steps == 4 * 5
    assert [replace(each, seconds=0) for each in resumed.history] == [
        replace(each, seconds=0) for each in unbroken.history
    ]
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["cfg", "transformer"])
def test_two_workers_give_the_gradients_of_one(world, tmp_path, name):
    """Adam's first moment, which the checkpoint holds, is a running mean of the gradients."""

    class Watcher(Reporter):
        def progress(self, activity, done, total):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    listening.update(
                        each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN
                    )

    listening = set()
    frozen = {"learning_rate": 0.0, "images": 2}  # the last batch has a single image, so one worker idles
    schedule = replace(SCHEDULE, xe=replace(SCHEDULE.xe, epochs=1, **frozen), scst=replace(SCHEDULE.scst, **frozen))
    options = {"model": quick_config(name), "schedule": schedule, "precision": "float32", "reporter": Watcher()}
    for scst_epochs in (0, 1):
        one, two = (
            train(*world, tmp_path / str(count), workers=count, scst_epochs=scst_epochs, **options) for count in (0, 2)
        )
        assert two.history[-1].train == pytest.approx(one.history[-1].train, rel=1e-4)
        assert two.history[-1].cider == one.history[-1].cider
        assert weights(tmp_path / "0")["optimizer/0/exp_avg"].abs().max() > 1e-5
        torch.testing.assert_close(weights(tmp_path / "2"), weights(tmp_path / "0"), rtol=1e-3, atol=1e-7)
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_early_stopping(world, tmp_path):
    schedule = replace(SCHEDULE, xe=replace(SCHEDULE.xe, learning_rate=0.0, patience=2))
    assert (
        len(train(*world, tmp_path / "run", model=quick_config("sda-g"), schedule=schedule, scst_epochs=0).history) == 3
    )


def test_the_command_trains_once_and_never_overwrites(world, tmp_path):
    store, captions = world
    arguments = [
        "train",
        store,
        "--captions",
        captions,
        "-o",
        tmp_path / "run",
        "--size",
        "small",
        "--xe-epochs",
        1,
        "--scst-epochs",
        1,
    ]
    report = json.loads(featshard(*arguments, "--model", "cfg", "--json").stdout)
    assert report["history"] == [
        json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    ]
    assert {path.suffix for path in (tmp_path / "run").glob("[!.]*.*")} == {".json", ".jsonl", ".png", ".safetensors"}
    options = {"size": "small", "xe_epochs": 1, "scst_epochs": 1}
    assert len(train(*world, tmp_path / "run", model="cfg", **options).history) == 2
    with pytest.raises(FeatshardError, match=r"model\.name: cfg there, updown now"):
        train(*world, tmp_path / "run", model="updown", **options)
    with pytest.raises(FeatshardError, match="images and captions"):
        train(store, write_captions(captions, range(44), range(45, 54), []), tmp_path / "run", model="cfg", **options)
    (tmp_path / "run" / "checkpoint.safetensors").unlink()
    with pytest.raises(FeatshardError, match="without its checkpoint"):
        train(*world, tmp_path / "run", model="cfg", **options)
    with pytest.raises(FeatshardError, match="holds other files"):
        train(*world, store, model="cfg", **options)


def test_missing_groups_and_images_are_errors_before_the_first_step(world, tmp_path):
    partial = write_store(tmp_path / "partial", range(1, 63), groups=["regions"])
    with pytest.raises(FeatshardError, match="no 'global'"):
        train(partial, world[1], tmp_path / "run", model="sda")
    write_store(partial, [0], groups=["global"])
    with pytest.raises(FeatshardError, match=r"no regions for 'scenes/scene0\.jpg'"):
        train(partial, world[1], tmp_path / "run", model="updown")
    assert not (tmp_path / "run" / "run.json").exists()


def test_runs_and_trained_concepts(world, tmp_path):
    store, captions = world
    options = {"model": quick_config("cfg"), "schedule": SCHEDULE, "xe_epochs": 2, "scst_epochs": 0}
    train(*world, tmp_path / "untrained", **options)
    before = caption(tmp_path / "untrained", store).captions
    version = train_concepts(*world).version
    assert caption(tmp_path / "untrained", store).captions == before
    assert len(train(*world, tmp_path / "untrained", **options | {"scst_epochs": 1}).history) == 3

    with pytest.raises(FeatshardError, match="learned from the captions of 5 of these"):
        train(store, write_captions(tmp_path / "other.json", range(5, 50), range(5), []), tmp_path / "leaky", **options)
    train(store, captions, tmp_path / "trained", **options)
    before = caption(tmp_path / "trained", store).captions
    vacuum(store, drop_versions=[version])
    assert caption(tmp_path / "trained", store).captions == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["transformer", "updown", "cfg", "sda"])
def test_both_stages_and_decoding_on_a_gpu(world, tmp_path, name):
    train(*world, tmp_path / "run", model=quick_config(name, dropout=0.1), schedule=SCHEDULE, device="cuda")
    on_gpu, on_cpu = (
        caption(tmp_path / "run", world[0], device=each, precision="float32").captions for each in ("cuda", "cpu")
    )
    assert [each.caption for each in on_gpu] == [each.caption for each in on_cpu]
    mixed = caption(tmp_path / "run", world[0], device="cuda").captions
    assert sum(subject(number) in each.caption for number, each in enumerate(mixed)) >= 50


@pytest.mark.parametrize("images", [50, 300, 2000, 6000])
def test_the_small_recipe_gives_any_data_set_enough_steps(images):
    xe = small_schedule(images, 4).xe
    assert 250 <= xe.epochs * images / xe.images <= 1200

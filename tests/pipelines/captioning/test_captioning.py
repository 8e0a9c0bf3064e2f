import csv
import json
import shutil

import pytest
from PIL import Image

from featshard.captioner.caption_files import Caption, encoded
from featshard.captioner.search_settings import SearchSettings
from featshard.pipelines import Reporter, caption, extract, train, train_concepts
from featshard.pipelines.captioning import ensemble
from featshard.pipelines.execution import scheduler
from featshard.store import FeatshardError
from tests.support.photos import featshard, write_images
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A store, its captions and two runs. Do not change them."""
    home = tmp_path_factory.mktemp("captioning")
    world = (
        write_store(home / "store", range(63)),
        write_captions(home / "captions.json", range(45), range(45, 54), range(54, 63)),
    )
    for name in ("cfg", "sda"):
        train(*world, home / name, model=quick_config(name), schedule=SCHEDULE, scst_epochs=0)
    return home


def test_every_format_evaluates_alike(home, tmp_path):
    scores = []
    for name in ("out.jsonl", "out.csv", "out.json"):
        caption(home / "cfg", home / "store", tmp_path / name, split="val")
        assert caption(home / "cfg", home / "store", tmp_path / name, split="test").captioned == 9
        scores.append(
            json.loads(featshard("evaluate", tmp_path / name, "--references", home / "captions.json", "--json").stdout)[
                "BLEU-4"
            ]
        )
    assert scores[0] == scores[1] == scores[2] > 0.8
    assert set(json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])) == {"image", "caption", "score"}
    assert len(list(tmp_path.iterdir())) == 3


def test_formulas_stay_text_and_only_cocos_names_become_numbers():
    captions = [Caption("=cmd/5.jpg", "=1+1", -2.5), Caption("val2017/000000000139.jpg", "a dog", -1.0)]
    rows = list(csv.reader(b"".join(encoded(captions, ".csv", 1)).decode("utf-8-sig").splitlines()))
    assert rows[:2] == [["image", "caption", "score"], ["'=cmd/5.jpg", "'=1+1", "-2.5"]]
    assert [each["image_id"] for each in json.loads(b"".join(encoded(captions, ".json", 1)))] == ["=cmd/5.jpg", 139]


def test_the_command_prints_the_n_best_of_an_ensemble(home):
    lines = featshard(
        "caption", home / "cfg", home / "store", "--with", home / "sda", "--image", "scene54", "--n-best", 2
    ).stdout.splitlines()
    assert lines == ["scenes/scene54.jpg: a red dog runs", "scenes/scene54.jpg: the red dog on a hill"]


def test_a_caption_cut_at_the_limit_is_flagged(home):
    (cut,) = caption(
        home / "cfg", home / "store", images=["scene54"], search=SearchSettings(max_words=2, beam=1)
    ).captions
    assert (cut.caption, cut.truncated) == ("a red", True)


def test_an_interrupted_job_resumes_and_ray_gives_the_same_file(home, tmp_path, monkeypatch):
    class Impatient(Reporter):
        def progress(self, activity, done, total):
            if done:
                raise KeyboardInterrupt

    class Counting(Reporter):
        def progress(self, activity, done, total):
            self.total = total

    arguments, options = (home / "sda", home / "store"), {"search": SearchSettings(nucleus=0.9), "precision": "float32"}
    caption(*arguments, tmp_path / "ray.json", workers=2, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(scheduler, "FIRST_TASK_SECONDS", 0)
        patch.setattr(ensemble, "CPU_ROWS", 1)
        caption(*arguments, tmp_path / "resumed.json", reporter=Impatient(), **options)
    with next(tmp_path.glob(".resumed*/*.jsonl")).open("ab") as journal:
        journal.write(b'["torn')
    caption(*arguments, tmp_path / "resumed.json", reporter=(counting := Counting()), **options)
    assert counting.total < 63
    assert (tmp_path / "resumed.json").read_text() == (tmp_path / "ray.json").read_text()


def test_what_a_run_cannot_caption(home, tmp_path):
    with pytest.raises(FeatshardError, match="model: generated in the run, other there"):
        caption(home / "cfg", write_store(tmp_path / "other", [1], model="other"))
    with pytest.raises(FeatshardError, match="9 images of the run's test split are not here"):
        caption(home / "cfg", write_store(tmp_path / "few", [1]), split="test")
    with pytest.raises(FeatshardError, match="made by another program"):
        caption(home / "cfg", write_images(tmp_path / "photos", 1))
    with pytest.raises(FeatshardError, match="not a run"):
        caption(home / "store", home / "store")
    with pytest.raises(FeatshardError, match=r"ends in \.jsonl"):
        caption(home / "cfg", home / "store", tmp_path / "out.txt")
    for precious in (home / "captions.json", home / "cfg" / "run.json", home / "cfg" / "metrics.jsonl"):
        with pytest.raises(FeatshardError, match="Give another name"):
            caption(home / "cfg", home / "store", precious)
    with pytest.raises(FeatshardError, match="does not exist"):
        caption(home / "cfg", tmp_path / "typo")
    damaged = shutil.copytree(home / "cfg", tmp_path / "damaged")
    (damaged / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(FeatshardError, match=r"weights\.safetensors is damaged"):
        caption(damaged, home / "store")


def test_photographs_are_captioned_as_from_the_store_and_drawn(tmp_path):
    folder, store = write_images(tmp_path / "photos", 6), tmp_path / "store"
    extract(folder, store, preset="compact", backbone="resnet18.a1_in1k")
    images = [
        {
            "filename": f"{n}.png",
            "split": "train" if n < 4 else "val",
            "sentences": [{"raw": f"a $red$ {'cat' if n == 1 else 'dog'}"}] * 5,
        }
        for n in range(6)
    ]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images}))
    train_concepts(store, tmp_path / "captions.json")
    for name in ("cfg", "sda-gs"):
        train(
            store,
            tmp_path / "captions.json",
            tmp_path / name,
            model=quick_config(name),
            schedule=SCHEDULE,
            xe_epochs=2,
            scst_epochs=0,
        )
    from_store = caption(tmp_path / "cfg", store, images=["2"]).captions
    caption(tmp_path / "sda-gs", store, images=["2"], attention=tmp_path / "grid")
    shutil.rmtree(store)
    drawings = {"attention": tmp_path / "attention", "sheet": tmp_path / "sheet.png", "beside": [tmp_path / "sda-gs"]}
    assert caption(tmp_path / "cfg", folder / "2.png", **drawings).captions == from_store
    for picture in (*tmp_path.glob("attention/*.png"), *tmp_path.glob("grid/*.png"), tmp_path / "sheet.png"):
        assert len(Image.open(picture).getcolors(10**6)) > 500
    with pytest.raises(FeatshardError, match="no image 'typo'"):
        caption(tmp_path / "sda-gs", folder, tmp_path / "out.csv", images=["typo"])
    (folder / "0.png").rename(folder / "renamed.png")
    (folder / "empty.jpg").touch()
    assert (
        "Captioned 6, failed 1"
        in featshard("caption", tmp_path / "sda-gs", folder, "-o", tmp_path / "out.csv", status=3).stderr
    )

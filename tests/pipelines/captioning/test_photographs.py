"""Captions of photographs, by a loaded captioner and by the job, against those that a store gives."""

import io
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import ExifTags, Image, ImageSequence

from featshard.captioner.search_settings import SearchSettings
from featshard.extract.images import ImageError
from featshard.pipelines import Reporter, caption, extract, load_captioner, train
from featshard.pipelines.captioning import ensemble, photo_features
from featshard.pipelines.execution import scheduler
from featshard.store import FeatshardError, NotFoundError
from tests.support.photos import write_image
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store

EXACT = {"precision": "float32"}
NAMES = ["plain.png", "turned.jpg", "clear.png", "deep.png"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Photographs that are only right if they are decoded with care, their store, and a run. Do not change them."""
    home = tmp_path_factory.mktemp("photographs")
    plain = Image.open(write_image(home / "photos/plain.png", 0))
    pixels, exif = np.asarray(plain), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    plain.save(home / "photos/turned.jpg", exif=exif)
    Image.fromarray(np.dstack([pixels, pixels[..., 0]])).save(home / "photos/clear.png")
    Image.fromarray(pixels[..., 1].astype(np.uint16) * 16).save(home / "photos/deep.png")
    extract(home / "photos", home / "store", backbone="resnet18.a1_in1k", features=["grid", "global"], **EXACT)
    rows = [
        {"image": name, "caption": f"a {name[:-4]} dog", "split": "val" if name < "e" else "train"} for name in NAMES
    ]
    (home / "captions.json").write_text(json.dumps(rows))
    options = {"model": quick_config("sda-gs"), "schedule": SCHEDULE, "xe_epochs": 1, "scst_epochs": 0}
    train(home / "store", home / "captions.json", home / "run", **options, **EXACT)
    weights = safetensors.torch.load_file(path := home / "run/weights.safetensors")
    safetensors.torch.save_file({name: 4 * each for name, each in weights.items()}, path)  # so that details count
    return home


@pytest.fixture(scope="module")
def captioner(home):
    return load_captioner(home / "run", **EXACT)


@pytest.fixture(scope="module")
def stored(home):
    found = caption(home / "run", home / "store", images=NAMES, **EXACT).captions
    assert min(np.diff(sorted(each.score for each in found))) > 0.002  # so a score tells the images apart
    return found


def assert_same(found, expected):
    assert [each.caption for each in found] == [each.caption for each in expected]
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=0.0005)


def loaded(path):
    with Image.open(path) as image:
        image.load()
        return image


@pytest.mark.parametrize("kind", [str, Path, Path.read_bytes, lambda path: io.BytesIO(path.read_bytes()), loaded])
def test_every_kind_of_image_gets_the_caption_that_a_store_gives(home, captioner, stored, kind):
    assert_same(captioner(kind(home / "photos" / name) for name in NAMES), stored)
    assert_same([captioner(kind(home / "photos/turned.jpg"))], stored[1:2])


def test_arrays_ids_and_repeats_mix_in_one_list(home, captioner, stored):
    pixels = np.array(loaded(home / "photos/plain.png"))
    arrays = [pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1)]
    found = captioner(["deep", *arrays, "photos/clear.png", home / "photos/deep.png", "deep"], store=home / "store")
    assert_same(found, [stored[index] for index in (3, 0, 0, 0, 2, 3, 3)])
    assert [each.image for each in found[:2]] == ["photos/deep.png", "image 1"]
    assert_same(captioner(np.stack([pixels] * 2)), stored[:1] * 2)
    assert captioner([]) == []


def test_frames_of_one_pil_image_are_taken_as_they_come(home, captioner, tmp_path):
    frames = [loaded(write_image(tmp_path / f"{seed}.png", seed)) for seed in range(4)]
    frames[0].save(tmp_path / "film.tif", save_all=True, append_images=frames[1:])

    def pasted():
        canvas = frames[0].copy()
        for frame in frames:
            canvas.paste(frame)
            yield canvas

    expected = captioner(frames)
    assert_same(captioner(pasted()), expected)
    with Image.open(tmp_path / "film.tif") as film:
        assert_same(captioner(ImageSequence.Iterator(film)), expected)


def test_any_open_file_is_read_whole_and_named(home, captioner, stored):
    with tempfile.NamedTemporaryFile() as wrapped:
        for file in (wrapped, io.BytesIO()):
            file.write((home / "photos/plain.png").read_bytes())
            assert_same([captioner(file)], stored[:1])
    with (home / "photos/plain.png").open() as text, pytest.raises(ImageError, match=r'plain\.png.*"rb"'):
        captioner(text)
    with pytest.raises(ImageError, match=r"plain\.png: cannot be read"):
        captioner(text)


def test_samples_and_attention_are_those_of_the_stored_image(home, captioner):
    search = SearchSettings(nucleus=1.0, n_best=3, max_words=6)
    expected = captioner.explain("turned", store=home / "store", search=search)
    with Image.open(home / "photos/turned.jpg") as image:
        found = captioner.explain(image, search=search)
        assert image.getpixel((0, 0)) == loaded(home / "photos/turned.jpg").getpixel((0, 0))  # it is still usable
    assert len(found.caption.alternatives) == 2
    assert_same([found.caption, *found.caption.alternatives], [expected.caption, *expected.caption.alternatives])
    assert " ".join(view.word for view in found.words) == found.caption.caption
    np.testing.assert_allclose([x.heat for x in found.words], [x.heat for x in expected.words], atol=1e-4)


def test_threads_share_it(home, captioner, stored):
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(captioner, [[home / "photos" / name] * 2 for name in NAMES]))
    assert_same([each for pair in found for each in pair], [each for each in stored for _ in range(2)])
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("absent.jpg", "absent.jpg: cannot be read"),
        (b"no picture", "image 0: not an image"),
        (None, "image 0 is of type NoneType"),
        ([np.zeros((8, 8), np.uint8), 139], "image 1 is of type int.*store="),
        (np.zeros((8, 8, 5), np.uint8), r"shape \(8, 8, 5\)"),
        (np.full((8, 8, 3), -1.5), "float64 values from -1.5"),
        (np.full((8, 8, 3), np.nan), "from nan"),
        (Image.new("RGB", (0, 4)), "it is 0×4"),
    ],
)
def test_bad_input_is_named(captioner, image, message):
    with pytest.raises(ImageError, match=message):
        captioner(image)


def test_stored_images_need_no_network_and_must_be_unchanged(home, tmp_path, monkeypatch):
    folder = write_image(tmp_path / "photos/a.png", 1).parent
    extract(folder, tmp_path / "store", backbone="resnet18.a1_in1k", features=["grid", "global"])
    monkeypatch.setattr(photo_features, "Extractor", None)
    captioner = load_captioner([home / "run"] * 2, store=tmp_path / "store")
    before = captioner("a")
    write_image(folder / "a.png", 2)
    with pytest.raises(FeatshardError, match=r"a\.png: it has changed"):
        captioner("a")
    assert captioner("a", allow_changed=True).caption == before.caption
    with pytest.raises(NotFoundError, match="no image 'b'"):
        captioner("b")


def test_a_run_of_other_features_says_what_it_can_caption(home, tmp_path):
    world = write_store(tmp_path / "store", range(6)), write_captions(tmp_path / "c.json", range(3), range(3, 6), [])
    train(*world, tmp_path / "run", model=quick_config("sda-g"), schedule=SCHEDULE, xe_epochs=1, scst_epochs=0)
    with pytest.raises(FeatshardError, match=r"(?s)made by another program.*store="):
        load_captioner(tmp_path / "run")
    with pytest.raises(FeatshardError, match="was trained on other"):
        load_captioner(home / "run", store=world[0])


def test_a_job_over_photographs_resumes_and_notices_an_edit(home, stored, tmp_path, monkeypatch):
    class Impatient(Reporter):
        def progress(self, activity, done, total):
            if done >= 3 and len(next(tmp_path.glob(".out*/*.jsonl")).read_bytes().splitlines()) >= 2:
                raise KeyboardInterrupt

    class Counting(Reporter):
        def progress(self, activity, done, total):
            self.total = total

    folder, output = shutil.copytree(home / "photos", tmp_path / "photos"), tmp_path / "out.jsonl"
    (folder / "empty.jpg").touch()
    (folder / "manifest.json").write_text("{}")  # which does not make it a store
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(scheduler, "FIRST_TASK_SECONDS", 0)
        patch.setattr(ensemble, "CPU_ROWS", 1)
        caption(home / "run", folder, output, reporter=Impatient(), **EXACT)
    assert not list(tmp_path.glob(".out*/*.store"))
    shutil.copy(folder / "plain.png", folder / "clear.png")
    report = caption(home / "run", folder, output, reporter=(counting := Counting()), **EXACT)
    assert counting.total == 4  # all but deep.png
    assert [(each.id, each.reason) for each in report.failures] == [("photos/empty.jpg", "the file is empty")]
    scores = [json.loads(line)["score"] for line in output.read_text().splitlines()]
    assert scores == pytest.approx([stored[index].score for index in (0, 3, 0, 1)], abs=0.0005)


def test_ray_workers_caption_photographs(home, stored):
    assert_same(caption(home / "run", home / "photos", images=NAMES, workers=1, **EXACT).captions, stored)

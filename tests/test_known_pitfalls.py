"""Ways in which feature extractors and captioners are known to go wrong, where no other test looks."""

import json
import re
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from PIL import ExifTags, Image

from featshard.captioner.training import trainer
from featshard.cli.main import main
from featshard.compute.runtime import Runtime
from featshard.extract.detectors.selection import Candidates, Frame, choose
from featshard.extract.extractor import Extractor
from featshard.extract.producer import Photo
from featshard.extract.settings import SELECTIONS
from featshard.extract.weights import file_sha256
from featshard.pipelines import Reporter, extract, train
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout import records
from featshard.store.layout.shard_reading import read_record
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import Field, Version
from tests.support.photos import write_image, write_images
from tests.support.scenes import SCHEDULE, quick_config, subject, write_captions, write_store
from tests.support.seeded import save_seeded_timm
from tests.support.shallow_frcnn import shallow_frcnn


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    weights = save_seeded_timm("resnet10t", tmp_path_factory.mktemp("weights") / "resnet.safetensors")
    return {"features": ["grid"], "backbone": "resnet10t", "backbone_weights": weights, "device": "cpu"}


def test_pictures_without_three_channels_get_the_features_of_their_rgb_twin(tmp_path, options):
    grey = Image.open(write_image(tmp_path / "source.png", 0)).convert("L")
    (tmp_path / "photos").mkdir()
    modes = ["RGB", "L", "LA", "P", "RGBA", "CMYK"]
    for mode in modes:
        grey.convert(mode).save(tmp_path / "photos" / f"{mode}.tiff")
    assert extract(tmp_path / "photos", tmp_path / "store", **options).failed == 0
    twin, *others = FeatureStore.open(tmp_path / "store").batch(modes, "grid")["features"]
    for other in others:
        np.testing.assert_allclose(other, twin, atol=0.05)


def test_a_photograph_taken_sideways_is_recorded_with_its_upright_size(tmp_path, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "sideways.jpg", exif=exif)
    extract(tmp_path / "sideways.jpg", tmp_path / "store", **options)
    info = FeatureStore.open(tmp_path / "store").image("sideways")
    assert (info.width, info.height) == (32, 64)


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_proposal_that_suits_several_classes_is_kept_once_and_weak_ones_fill_up(selection):
    torch.manual_seed(0)
    corners = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)) * 100
    boxes, scores = torch.cat([corners, corners + 80], dim=1), torch.rand(64, 3) * 0.01
    scores[5] = 0.33
    kept = choose(Candidates(torch.randn(64, 4), scores, boxes, boxes), Frame((800, 800), (800, 800)), selection).kept
    assert kept[0] == 5
    assert len(kept) == len(set(kept.tolist())) == (10 if selection == "caffe-adaptive" else 36)


@torch.inference_mode()
def test_faster_rcnn_ignores_the_shapes_of_an_images_neighbours(tmp_path):
    sizes = [(48, 48), (80, 48), (48, 80)]
    photos = [Photo(Image.open(write_image(tmp_path / f"{seed}.png", seed, size))) for seed, size in enumerate(sizes)]
    with shallow_frcnn() as load:
        model = load(Runtime.choose("cpu", "float32"))
        inputs = [model.prepare(photo) for photo in photos]
        for each, together in zip(inputs, model(inputs), strict=True):
            (alone,) = model([each])
            torch.testing.assert_close(together.boxes, alone.boxes, atol=1e-3, rtol=0)
            torch.testing.assert_close(together.features, alone.features, atol=1e-4, rtol=1e-4)


def test_a_store_names_its_weights_and_refuses_others_under_the_same_file_name(tmp_path, options):
    weights = tmp_path / "weights.safetensors"
    shutil.copyfile(options["backbone_weights"], weights)
    options = options | {"backbone_weights": weights}
    extract(write_images(tmp_path / "photos", 1), tmp_path / "store", **options)
    recipe = FeatureStore.open(tmp_path / "store").version("grid").recipe["backbone"]
    assert recipe["sha256"] == file_sha256(weights)
    assert {"decoding", "resize", "mean", "std"} <= recipe.keys()
    tensors = safetensors.torch.load(weights.read_bytes())
    safetensors.torch.save_file(tensors | {"bn1.bias": tensors["bn1.bias"] + 1}, weights)
    with pytest.raises(FeatshardError, match=r"backbone\.sha256"):
        extract(tmp_path / "photos", tmp_path / "store", **options)


def test_without_ray_a_failing_model_ends_the_job_and_a_sound_one_finishes_it(tmp_path, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    folder = write_images(tmp_path / "photos", 2)
    failing = mock.patch.object(Extractor, "__call__", side_effect=RuntimeError("broken kernel"))
    with failing, pytest.raises(RuntimeError, match="broken kernel"):
        extract(folder, tmp_path / "store", **options)
    assert extract(folder, tmp_path / "store", **options).extracted == 2


def test_a_shard_grows_past_the_map_of_its_first_transaction(tmp_path):
    version = Version("global", {}, (Field("features", "float16", (1 << 19,)),))
    shard = ShardWriter(tmp_path, version, device="cpu", precision="float32")
    with mock.patch("featshard.store.layout.shards.COMMIT_BYTES", 1):
        for number in range(80):  # a megabyte each; the first map has 68
            features = np.full(1 << 19, number, np.float16)
            shard.add(records.encode(b"%016d" % number, version.fields, {"features": features}))
    sealed = shard.seal()
    key, _, offset, size, _ = sealed.locations.tolist()[-1]
    assert features.tobytes() in read_record(sealed.path, key, offset, size)
    assert sealed.path.stat().st_size < 1.05 * shard.size
    sealed.path.unlink()


def test_the_size_is_announced_before_any_model_runs_and_grids_are_float16(tmp_path, options):
    reporter, folder = mock.Mock(wraps=Reporter()), write_images(tmp_path / "photos", 2)
    with mock.patch.object(Extractor, "__init__", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        extract(folder, tmp_path / "store", reporter=reporter, **options)
    most = re.search(r"Expected size: .* to (\d+) kB", reporter.message.call_args.args[0])[1]
    extract(folder, tmp_path / "store", **options)
    grids = FeatureStore.open(tmp_path / "store").batch(["0", "1"], "grid")["features"]
    assert grids.dtype == np.float16
    assert 1 <= int(most) * 1000 / grids.nbytes < 1.15


def test_the_reward_is_built_from_the_training_split_with_no_step_beforehand(tmp_path):
    store = write_store(tmp_path / "store", range(9))
    captions = write_captions(tmp_path / "captions.json", range(5), range(5, 7), range(7, 9))
    with mock.patch.object(trainer, "CiderReward", wraps=trainer.CiderReward) as reward:
        report = train(store, captions, tmp_path / "run", model=quick_config("updown"), schedule=SCHEDULE, xe_epochs=1)
    assert report.history[-1].stage == "scst"
    assert [" ".join(image[0][1:3]) for image in reward.call_args.args[0]] == [subject(n) for n in range(5)]


def evaluate(folder, results, *arguments):
    """Against two images in COCO's format."""
    references = {
        "images": [{"id": number, "file_name": f"COCO_val2014_{number:012}.jpg"} for number in (42, 73)],
        "annotations": [{"image_id": 42, "caption": "A dog's bowl, empty."}, {"image_id": 73, "caption": "Cats nap."}],
    }
    (folder / "coco.json").write_text(json.dumps(references))
    (folder / "results.json").write_text(json.dumps([{"image_id": image, "caption": text} for image, text in results]))
    files = [str(folder / "results.json"), "--references", str(folder / "coco.json")]
    return CliRunner().invoke(main, ["evaluate", *files, *arguments])


def test_the_default_metrics_need_neither_java_nor_the_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ["pycocoevalcap", *(name for name in sys.modules if name.startswith("pycocoevalcap."))]:
        monkeypatch.setitem(sys.modules, name, None)
    scores = json.loads(evaluate(tmp_path, [(42, "a dog 's bowl empty"), (73, "cats nap")], "--json").stdout)
    assert [scores["BLEU-4"], scores["ROUGE-L"]] == pytest.approx([1, 1])
    assert scores["CIDEr"] > 5
    assert "SPICE" not in scores


@pytest.mark.parametrize(
    "images",
    [
        ["flickr30k/1000092795.jpg", "flickr30k/10002456.jpg"],
        [41, 42],
        ["holiday/42.jpg", "holiday/73.jpg"],
    ],
    ids=["other names", "some numbers coincide", "own files named like COCO's numbers"],
)
def test_results_for_another_data_set_are_refused(tmp_path, images):
    result = evaluate(tmp_path, [(image, "a dog") for image in images])
    assert result.exit_code == 1
    assert "unknown image" in result.stderr

"""Against detectron2's own inference. `make test-detectron2` builds an environment that has it."""

import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import nms

from featshard.extract.weights import WeightsError
from featshard.pipelines import extract
from featshard.store import FeatureStore
from featshard.store.upkeep.summary import summarise
from tests.support.photos import featshard

if not os.environ.get("CI"):
    pytest.importorskip("detectron2", reason="needs detectron2: run `make test-detectron2`")

from detectron2 import model_zoo
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

C4, FPN = (f"COCO-Detection/faster_rcnn_R_50_{kind}_1x.yaml" for kind in ("C4", "FPN"))
SIZE = (256, 400)


def seeded_model(name, **changes):
    """Scaled so that proposals spread over the picture and classes differ between them."""
    config = model_zoo.get_config(name)
    config.merge_from_list(
        ["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", "", *(part for pair in changes.items() for part in pair)]
    )
    config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST = SIZE
    torch.manual_seed(0)
    model = build_model(config)
    gains = {"stem": 0.02, "conv3": 0.3, "anchor_deltas": 0.05, "bbox_pred": 0.3}
    for key, weight in model.state_dict().items():
        if weight.dim() > 1:
            torch.nn.init.kaiming_normal_(weight)
            weight -= weight.flatten(1).mean(1).view(-1, *[1] * (weight.dim() - 1))
            weight *= next((gain for part, gain in gains.items() if part in key), 1)
    return config, model


def detectron2s_own(config, photo):
    """Every proposal's feature, scores and boxes, caught on their way through DefaultPredictor."""
    predictor, caught = DefaultPredictor(config), {}
    heads = predictor.model.roi_heads
    heads.register_forward_hook(lambda module, inputs, output: caught.update(proposals=inputs[2]))
    heads.box_predictor.register_forward_hook(
        lambda module, inputs, output: caught.update(features=inputs[0], output=output)
    )
    instances = predictor(np.array(Image.open(photo))[..., ::-1])["instances"]
    (scores,) = heads.box_predictor.predict_probs(caught["output"], caught["proposals"])
    (boxes,) = heads.box_predictor.predict_boxes(caught["output"], caught["proposals"])
    scores, labels = scores[:, :-1].max(1)
    height, width = caught["proposals"][0].image_size
    limits = torch.tensor([width, height] * 2)
    boxes = boxes.view(len(boxes), -1, 4)[torch.arange(len(boxes)), labels].clamp(min=0).minimum(limits)
    return instances, caught["features"], scores, labels, boxes, torch.tensor(Image.open(photo).size * 2) / limits


@pytest.mark.parametrize(("name", "width"), [(C4, 2048), (FPN, 1024)])
def test_regions_equal_detectron2s(name, width, photos, tmp_path):
    config, model = seeded_model(name, **{"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0})
    config.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    torch.save({"model": model.state_dict(), "iteration": 9}, config.MODEL.WEIGHTS)
    options = ["--detector", f"detectron2:{name}", "--detector-weights", tmp_path, "--detector-size", "256/400"]
    featshard("extract", photos / "coffee.png", "-o", tmp_path / "store", "--features", "regions,concepts", *options)
    store = FeatureStore.open(tmp_path / "store")
    regions = store.get("coffee", "regions")

    instances, features, scores, labels, boxes, scale = detectron2s_own(config, photos / "coffee.png")
    kept = nms(boxes, scores, 0.5)[:36]
    assert len(instances) == 100
    assert regions["features"].shape == (36, width)
    assert len(np.unique(regions["features"], axis=0)) == 36
    np.testing.assert_allclose(regions["boxes"], boxes[kept] * scale, atol=0.01)
    np.testing.assert_allclose(regions["features"], features[kept], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(regions["label_scores"], scores[kept], atol=1e-4)
    np.testing.assert_array_equal(regions["labels"], labels[kept])
    np.testing.assert_allclose(regions["boxes"][0], instances.pred_boxes.tensor[0], atol=0.01)
    assert store.names("regions", "labels")[:2] == ["person", "bicycle"]
    assert summarise(store.location).groups["regions"].records_by_precision == {"cpu float32": 1}


@pytest.fixture(scope="module")
def own_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    changes = {"MODEL.ROI_HEADS.NUM_CLASSES": 3, "MODEL.ROI_BOX_HEAD.FC_DIM": 64, "MODEL.RPN.POST_NMS_TOPK_TEST": 100}
    config, model = seeded_model("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", **changes)
    (folder / "config.yaml").write_text(config.dump())
    (folder / "objects_vocab.txt").write_text("bolt\nnut\nwasher\n")
    arrays = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    (folder / "model_final.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "test"}, protocol=2))
    return {"detector": f"detectron2:{folder / 'config.yaml'}", "detector_weights": folder, "features": ["regions"]}


def test_the_users_own_model_on_ray_and_with_given_boxes(own_model, photos, tmp_path):
    extract(photos, tmp_path / "detected", selection="caffe", workers=1, **own_model)
    store = FeatureStore.open(tmp_path / "detected")
    detected = store.get("coffee", "regions")
    assert store.names("regions", "labels") == ["bolt", "nut", "washer"]
    assert detected["features"].shape == (36, 64)
    extract(photos, tmp_path / "given", boxes={"coffee": detected["boxes"], "chelsea": []}, **own_model)
    given = FeatureStore.open(tmp_path / "given").batch(["coffee", "chelsea"], "regions")
    assert given["count"].tolist() == [36, 0]
    np.testing.assert_allclose(given["features"][0], detected["features"], rtol=1e-2, atol=1e-2)


def test_a_relative_configuration_path_works_from_any_folder(own_model, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(own_model["detector_weights"])
    extract(photos / "coffee.png", tmp_path / "store", **own_model | {"detector": "detectron2:config.yaml"})
    monkeypatch.chdir(tmp_path)
    assert extract(photos / "chelsea.png", tmp_path / "store").extracted == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"detector": f"detectron2:{FPN}"}, "does not fit"),
        ({"detector": "detectron2:COCO-Detection/rpn_R_50_C4_1x.yaml"}, "not a Faster R-CNN"),
        ({"detector": "detectron2:nothing.yaml"}, "Cannot read"),
        ({"detector_weights": None}, "--detector-weights"),
    ],
)
def test_mistakes(own_model, photos, tmp_path, changes, message):
    weights = tmp_path / "weights.pkl"
    weights.symlink_to(own_model["detector_weights"] / "model_final.pkl")
    with pytest.raises(WeightsError, match=message):
        extract(photos, tmp_path / "store", **own_model | {"detector_weights": weights} | changes)


def test_a_pickle_that_would_run_code_is_refused(own_model, photos, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "weights.pkl").write_bytes(pickle.dumps({"model": Payload()}))
    with pytest.raises(WeightsError, match="mkdir"):
        extract(photos, tmp_path / "store", **own_model | {"detector_weights": tmp_path / "weights.pkl"})
    assert not (tmp_path / "ran").exists()

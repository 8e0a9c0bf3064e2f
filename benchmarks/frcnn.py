"""Times the Faster R-CNN at 600/1000 beside LXMERT's port, on the same weights and photographs, and
compares their regions. Each side runs in its own process and loads its model inside the timed part.

PEER is the `lxmert` folder of huggingface/transformers-research-projects, with the model's config.yaml
in it and its requirements importable. WEIGHTS is a --detector-weights folder.
"""

import importlib
import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

from benchmarks.timing import machine, timed_in_new_process
from featshard.extract.checkpoints import read_tensors
from featshard.pipelines import extract
from featshard.store import FeatureStore
from featshard.store.upkeep.diff import compare_regions


@torch.inference_mode()
def run_peer(peer: Path, weights: Path, paths: list[Path]) -> list[dict[str, np.ndarray]]:
    sys.path.insert(0, str(peer))
    utils, modeling, processing = map(importlib.import_module, ("utils", "modeling_frcnn", "processing_image"))
    config = utils.Config(utils.Config.load_yaml(peer / "config.yaml"))
    config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST = 600, 1000
    model, preprocess = modeling.GeneralizedRCNN(config).eval(), processing.Preprocess(config)
    model.load_state_dict(read_tensors(weights / "pytorch_model.bin"))
    results = []
    for path in paths:
        # Given a path, the port would feed the colours in the wrong order.
        images, sizes, scales = preprocess(torch.tensor(np.array(Image.open(path).convert("RGB"))).flip(2))
        output = model(
            images, sizes, scales_yx=scales, padding="max_detections", max_detections=36, return_tensors="pt"
        )
        results.append({"boxes": output["boxes"][0].numpy(), "features": output["roi_features"][0].numpy()})
    return results


def run_ours(weights: Path, paths: list[Path], store: Path, precision: str) -> float:
    extract(
        paths,
        store,
        preset="paper",
        features=["regions"],
        detector_weights=weights,
        workers=0,
        device="cpu",
        precision=precision,
    )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--peer", type=Path, required=True)
@click.option("--weights", type=Path, required=True)
@click.option("--images", default=10, show_default=True)
def main(folder: Path, peer: Path, weights: Path, images: int) -> None:
    paths = sorted(folder.glob("*.jpg"))[:images]
    peer_seconds, expected = timed_in_new_process(partial(run_peer, peer, weights, paths))
    print(f"{machine()}; {len(paths)} images\n  LXMERT's port: {peer_seconds / len(paths):.2f} s an image")
    for precision in ("auto", "float32"):
        with tempfile.TemporaryDirectory() as out:
            seconds, memory = timed_in_new_process(partial(run_ours, weights, paths, Path(out), precision))
            store = FeatureStore.open(out)
            pairs = zip(paths, expected, strict=True)
            measures = [compare_regions(store.get(path.name, "regions"), theirs) for path, theirs in pairs]
        agreement = [each["box_agreement"].mean() for each in measures]
        cosine = np.concatenate([each["cosine"] for each in measures]).mean()
        print(f"  featshard, {precision}: {seconds / len(paths):.2f} s an image, {peer_seconds / seconds:.1f}×")
        print(f"    boxes matched at IoU 0.9: {np.mean(agreement):.1%}, worst image {min(agreement):.1%}")
        print(f"    their mean cosine: {cosine:.4f}; peak memory with every core busy: {memory:.2f} GB")


if __name__ == "__main__":
    main()

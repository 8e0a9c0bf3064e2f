"""Times extraction from JPEG to disk beside a plain float32 loop, and compares their results.
Each side runs in its own process and loads its models inside the timed part."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.ops import box_convert, roi_align
from torchvision.transforms import functional
from transformers import AutoImageProcessor, DetrForObjectDetection, SiglipVisionModel

from benchmarks.timing import machine, timed_in_new_process
from featshard.extract.settings import SIGLIP
from featshard.pipelines import extract
from featshard.store import FeatureStore
from featshard.store.upkeep.diff import compare_regions

BACKBONE, DETECTOR = "resnet50.a1_in1k", "facebook/detr-resnet-50"


@torch.inference_mode()
def plain_loop(paths: list[Path], out: Path, batch_size: int, with_detector: bool) -> None:
    backbone = timm.create_model(BACKBONE, pretrained=True).eval()
    mean, std = backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
    detector = DetrForObjectDetection.from_pretrained(DETECTOR) if with_detector else None
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        images = [Image.open(path).convert("RGB").resize((448, 448), Image.Resampling.BICUBIC) for path in batch]
        pixels = functional.normalize(torch.stack([functional.to_tensor(image) for image in images]), mean, std)
        grids = backbone.forward_features(pixels)
        for path, grid in zip(batch, grids, strict=True):
            np.save(out / f"{path.stem}.grid.npy", grid.permute(1, 2, 0).numpy())
            np.save(out / f"{path.stem}.global.npy", grid.mean((1, 2)).numpy())
        if detector:
            output = detector(pixels)
            for path, grid, logits, boxes in zip(batch, grids, output.logits, output.pred_boxes, strict=True):
                scores, labels = logits.softmax(-1)[:, :-1].max(-1)
                top = scores.topk(36).indices
                corners = box_convert(boxes[top], "cxcywh", "xyxy")
                features = roi_align(grid[None], [corners], 1, spatial_scale=14, aligned=True).flatten(1)
                np.savez(out / f"{path.stem}.npz", features=features, boxes=corners, labels=labels[top])


@torch.inference_mode()
def plain_siglip(paths: list[Path], out: Path, batch_size: int) -> None:
    processor, model = AutoImageProcessor.from_pretrained(SIGLIP), SiglipVisionModel.from_pretrained(SIGLIP)
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        output = model(**processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt"))
        for path, tokens, whole in zip(batch, output.last_hidden_state, output.pooler_output, strict=True):
            np.save(out / f"{path.stem}.grid.npy", tokens.view(14, 14, -1).numpy())
            np.save(out / f"{path.stem}.global.npy", whole.numpy())


def report_cosines(store: FeatureStore, out: Path) -> None:
    for group, statistic, least in (("global", np.min, 0.995), ("grid", np.mean, 0.99)):
        values = [
            torch.cosine_similarity(
                torch.tensor(store.get(image, group)["features"]).float(),
                torch.tensor(np.load(out / f"{Path(image).stem}.{group}.npy")),
                dim=-1,
            )
            for image in store.ids()
        ]
        print(f"  {group} cosine, {statistic.__name__}: {statistic(np.stack(values)):.4f} (at least {least})")


def report_boxes(store: FeatureStore, exact: FeatureStore) -> None:
    confident, cosines = 0, []
    for image in exact.ids():
        regions = exact.get(image, "regions")
        sure = {field: array[regions["label_scores"] >= 0.5] for field, array in regions.items()}
        confident += len(sure["boxes"])
        cosines += compare_regions(sure, store.get(image, "regions"))["cosine"].tolist()
    print(f"  boxes scored 0.5 or more in float32 that match at IoU 0.9: {len(cosines) / confident:.1%} (at least 90%)")
    print(f"  their cosine, mean: {np.mean(cosines):.4f} (at least 0.99)")


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--work", type=click.Choice(["resnet", "siglip", "compact"]), default="resnet", show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(folder: Path, work: str, rounds: int) -> None:
    paths = sorted(folder.glob("*.jpg"))
    features = ["grid", "global"] + (["regions", "concepts"] if work == "compact" else [])
    options = {"preset": "siglip" if work == "siglip" else "compact", "workers": 0, "device": "cpu"}
    plain = plain_siglip if work == "siglip" else partial(plain_loop, with_detector=work == "compact")
    print(f"{machine()}; {len(paths)} images; {', '.join(features)}")
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary)
        trials = {size: timed_in_new_process(partial(plain, paths[:16], out, size))[0] for size in (1, 8)}
        batch_size = min(trials, key=trials.get)
        print(f"  the plain loop runs at its better batch size, {batch_size}")
        for number in range(rounds):
            peer, _ = timed_in_new_process(partial(plain, paths, out, batch_size))
            ours, _ = timed_in_new_process(partial(extract, paths, out / str(number), features=features, **options))
            print(f"  plain loop {peer:.1f} s, featshard {ours:.1f} s: {peer / ours:.2f}×")
        store = FeatureStore.open(out / "0")
        report_cosines(store, out)
        if work == "compact":
            extract(paths, out / "exact", features=["regions"], precision="float32", **options)
            report_boxes(store, FeatureStore.open(out / "exact"))


if __name__ == "__main__":
    main()

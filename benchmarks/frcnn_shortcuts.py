"""Checks the box head's two lossy savings, bfloat16 and screening, on trained weights.

ResNet-50's last stage has the same layout as the box head, so it stands in for it: its first three
stages make the map, its ImageNet classifier scores the boxes, and the proposals are 300 random boxes.
Regions are chosen as usual, once in float32 from every proposal and once by the default path.
"""

from pathlib import Path

import click
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms import functional

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.frcnn.head import BoxHead, Quarters
from featshard.extract.detectors.frcnn.layout import BOX_STAGE
from featshard.extract.detectors.frcnn.preprocessing import input_size
from featshard.extract.detectors.frcnn.screening import screen
from featshard.extract.detectors.selection import Candidates, Frame, choose


def as_box_stage(stage: torch.nn.Module) -> dict[str, torch.Tensor]:
    renames = {"downsample.0": "shortcut", "downsample.1": "shortcut.norm"} | {f"bn{n}": f"conv{n}.norm" for n in "123"}
    tensors = {}
    for name, tensor in stage.state_dict().items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[f"{BOX_STAGE.name}.{name}"] = tensor
    return tensors


def random_boxes(height: int, width: int) -> torch.Tensor:
    limits = torch.tensor([width, height])
    centres, halves = torch.rand(300, 2) * limits, 2 ** (4.5 + 3.5 * torch.rand(300, 1) + torch.rand(300, 2) / 2)
    return torch.cat([(centres - halves).clamp(min=0), (centres + halves).minimum(limits)], dim=1)


def compare(model: torch.nn.Module, heads: list[BoxHead], path: Path) -> tuple[float, float, float, int]:
    image = Image.open(path).convert("RGB")
    frame = Frame(image.size, input_size(*image.size, 600, 1000))
    pixels = functional.resize(functional.to_tensor(image), frame.resized)
    pixels = functional.normalize(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    (feature_map,) = model.forward_intermediates(pixels[None], indices=[3], stop_early=True, intermediates_only=True)
    proposals = random_boxes(*frame.resized)

    def choice(boxes, features):
        scores = model.fc(features).softmax(1)
        return choose(Candidates(features, scores, proposals[boxes], proposals[boxes]), frame, "nms")

    everything, (exact,) = torch.arange(len(proposals)), heads[0]([feature_map], [proposals])
    quarters = Quarters(heads[1], [feature_map], [proposals])
    boxes, features = screen(
        quarters, lambda each: model.fc(each).log_softmax(1).amax(1), lambda *finished: choice(*finished).cut
    )
    kept = choice(boxes, features).kept
    unscreened = choice(everything, quarters.mean(everything, range(4))).kept
    same = [
        float(torch.isin(boxes[kept], other).float().mean()) for other in (choice(everything, exact).kept, unscreened)
    ]
    return *same, float(torch.cosine_similarity(features[kept], exact[boxes[kept]]).mean()), len(boxes)


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--images", default=8, show_default=True)
@torch.inference_mode()
def main(folder: Path, images: int) -> None:
    torch.manual_seed(0)
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    heads = [BoxHead(as_box_stage(model.layer4), Runtime.choose("cpu", precision)) for precision in ("float32", "auto")]
    results = np.array([compare(model, heads, path) for path in sorted(folder.glob("*.jpg"))[:images]])
    titles = ("same boxes as float32", "same boxes as without screening", "cosine to float32", "proposals run in full")
    for title, values in zip(titles, results.T, strict=True):
        print(f"{title}: mean {values.mean():.4f}, from {values.min():.4f} to {values.max():.4f}")


if __name__ == "__main__":
    main()

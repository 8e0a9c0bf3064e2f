"""Extraction as one would write it with a DataLoader, autocast and `np.save`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import pil_to_tensor
from transformers import SiglipVisionModel

Encode = Callable[[Tensor], tuple[Tensor, Tensor]]
BATCH = 32


class Photos(Dataset[Tensor]):
    def __init__(self, paths: list[Path], side: int, resample: Image.Resampling) -> None:
        self.paths, self.side, self.resample = paths, side, resample

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return pil_to_tensor(Image.open(self.paths[index]).convert("RGB").resize((self.side,) * 2, self.resample))


def plain_resnet(name: str, paths: list[Path], out: Path, weights: Path, device: str) -> None:
    model = timm.create_model(name, checkpoint_path=weights).eval().to(device, memory_format=torch.channels_last)
    mean, std = (torch.tensor(model.pretrained_cfg[each], device=device)[:, None, None] for each in ("mean", "std"))

    def encode(pixels: Tensor) -> tuple[Tensor, Tensor]:
        maps = model.forward_features(((pixels - mean) / std).contiguous(memory_format=torch.channels_last))
        return maps.permute(0, 2, 3, 1), maps.mean((2, 3))

    _extract(encode, Photos(paths, 448, Image.Resampling.BICUBIC), out, device)


def plain_siglip(paths: list[Path], out: Path, weights: Path, device: str) -> None:
    model = SiglipVisionModel.from_pretrained(weights).to(device)
    _extract(lambda pixels: model(2 * pixels - 1)[:2], Photos(paths, 224, Image.Resampling.BILINEAR), out, device)


@torch.inference_mode()
def _extract(encode: Encode, photos: Photos, out: Path, device: str) -> None:
    on_gpu, paths = device == "cuda", iter(photos.paths)
    workers = max(1, torch.get_num_threads() // 2)
    for pixels in DataLoader(photos, BATCH, num_workers=workers, pin_memory=on_gpu, multiprocessing_context="fork"):
        with torch.autocast(device, torch.float16, enabled=on_gpu):
            grids, wholes = (each.half().cpu() for each in encode(pixels.to(device, non_blocking=True) / 255))
        for grid, whole, path in zip(grids, wholes, paths, strict=False):
            np.save(out / f"{path.stem}.grid.npy", grid.contiguous().numpy())
            np.save(out / f"{path.stem}.global.npy", whole.numpy())

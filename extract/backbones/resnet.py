"""timm's ResNets, as the papers use them: on the whole picture at 448×448, for a 14×14 grid and its mean."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, Self

from featshard.extract.backbones.backbone import BackboneSpec, Encode, Measured
from featshard.extract.backbones.location import Location
from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.backbones.timm_model import TimmBackbone
from featshard.extract.images import DECODING
from featshard.extract.producer import Producer, Resolve
from featshard.extract.weights import WeightsError
from featshard.store.layout.versions import Field, Version

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.compute.runtime import Runtime

SQUARE_SIDE, GRID_SIDE = 448, 14
SQUARE_RESIZE = "448x448, Pillow bicubic"  # part of released version ids, so it can never be reworded
_RESNET = re.compile(r"(?!vit_|inception_).*res2?ne")


class ResNetSpec(BackboneSpec, frozen=True, kw_only=True, tag="resnet"):
    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        location = Location(name, weights)
        is_resnet = _RESNET.match(location.config.get("architecture", ""))
        return cls(name=location.name, weights=location.weights) if is_resnet else None

    def producer(self, resolve: Resolve) -> Producer:
        return ResNet(self)


class ResNet(TimmBackbone):
    @cached_property
    def measured(self) -> Measured:
        square = Preprocessing(size=(SQUARE_SIDE, SQUARE_SIDE), mean=self.inputs["mean"], std=self.inputs["std"])
        channels = self.config["num_features"]
        return Measured(square, (GRID_SIDE, GRID_SIDE, channels), (channels,))

    def versions(self) -> list[Version]:
        values = {"model": self.config["architecture"], **self.arguments, "sha256": self.weights.sha256}
        values |= {
            "decoding": DECODING,
            "resize": SQUARE_RESIZE,
            "mean": self.inputs["mean"],
            "std": self.inputs["std"],
        }
        grid = Field("features", "float16", self.measured.grid, sparse=True)
        fields = {"grid": grid, "global": Field("features", "float16", self.measured.whole)}
        models = {"backbone": self.origin}
        return [self.describe(kind, {"backbone": values}, [field], models=models) for kind, field in fields.items()]

    def build(self, runtime: "Runtime") -> Encode:
        from featshard.extract.backbones.resnet_network import FastResNet

        network = FastResNet(self.timm_model(), runtime)

        def encode(pixels: "Tensor") -> tuple["Tensor", "Tensor"]:
            if (grids := network(pixels)).shape[1:] != self.measured.grid:
                raise WeightsError(f"{self.origin} gives no {GRID_SIDE}×{GRID_SIDE} grid, as a ResNet would.")
            return grids, grids.float().mean(dim=(1, 2))

        return encode

"""What the backbone families share. A family says how to preprocess and how to build its network; the shapes of its
outputs are then measured."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.cache import remembered
from featshard.extract.lineup import Lineup
from featshard.extract.producer import ModelSpec, Network, Producer
from featshard.store.layout.versions import Field, Version

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.compute.runtime import Runtime

OPTION = "--backbone-weights"
DECODING_RULES = 1  # those of extract/images.py
# From normalised pixels (batch, 3, height, width) to the grids (batch, rows, columns, channels) and global vectors.
Encode = Callable[["Tensor"], tuple["Tensor", "Tensor"]]


class BackboneSpec(ModelSpec, frozen=True, kw_only=True):
    kinds: ClassVar[tuple[str, ...]] = ("grid", "global")
    uncropped: bool = False  # for regions, which may lie outside a centre crop

    @classmethod
    def chosen(cls, lineup: Lineup) -> "BackboneSpec":
        settings = lineup.settings
        return lineup.model(BackboneSpec, settings.backbone, settings.backbone_weights, lineup.preset.backbone)


class Measured(msgspec.Struct, frozen=True):
    preprocessing: Preprocessing
    grid: tuple[int, ...]
    whole: tuple[int, ...]


class Backbone(Producer):
    spec: BackboneSpec
    origin: str  # where the weights came from, for people
    library: str | None = None  # whose release may change what is measured

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What decides the network: "model" first, and the digests of its files."""

    @abstractmethod
    def own_preprocessing(self) -> Preprocessing: ...

    @abstractmethod
    def build(self, runtime: "Runtime") -> Encode: ...

    @cached_property
    def measured(self) -> Measured:
        def measure() -> Measured:
            from featshard.extract.backbones.network import measure_backbone

            return measure_backbone(self)

        return remembered((type(self).__name__, self.identity()), Measured, measure, self.library)

    @property
    def preprocessing(self) -> Preprocessing:
        own = self.measured.preprocessing
        return msgspec.structs.replace(own, resize=None) if self.spec.uncropped else own

    def versions(self) -> list[Version]:
        values = {**self.identity(), "decoding": DECODING_RULES, **msgspec.to_builtins(self.preprocessing)}
        shapes = {"grid": self.measured.grid, "global": self.measured.whole}
        models = {"backbone": self.origin}
        return [
            self.describe(kind, {"backbone": values}, [Field("features", "float16", shape)], models=models)
            for kind, shape in shapes.items()
        ]

    def load(self, runtime: "Runtime") -> Network:
        from featshard.extract.backbones.network import BackboneNetwork

        return BackboneNetwork(self.build(runtime), self.preprocessing, runtime)

"""Any vision model of transformers, or the vision tower of one that also reads text."""

from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from featshard.extract.backbones.backbone import Backbone, BackboneSpec, Encode
from featshard.extract.backbones.location import CONFIG, Location
from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.producer import Producer, Resolve
from featshard.extract.weights import WeightsError, first_line

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor

    from featshard.compute.runtime import Runtime

CONVNEXT_CROPS_BELOW = 384


class TransformersSpec(BackboneSpec, frozen=True, kw_only=True, tag="transformers"):
    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        location = Location(name, weights)
        return cls(name=location.name, weights=location.weights) if cls.fits(location.config) else None

    @staticmethod
    def fits(config: dict[str, Any]) -> bool:
        return "model_type" in config and "architecture" not in config  # timm's own may have both

    def producer(self, resolve: Resolve) -> Producer:
        return TransformersBackbone(self)


class TransformersBackbone(Backbone):
    library = "transformers"

    def __init__(self, spec: BackboneSpec) -> None:
        location = Location(spec.name, spec.weights, spec.revision)
        self.config, self.source, self.origin = location.config, location.source, str(location.source)
        self._settings = [self.source.file(name) for name in (CONFIG, "preprocessor_config.json")]
        self.weights = location.weight_files()
        self.spec = replace(spec, revision=self.source.revision)

    def identity(self) -> dict[str, Any]:
        return {
            "model": self.config.get("model_type"),
            "sha256": " ".join(each.sha256 for each in self.weights),
            "config_sha256": self._settings[0].sha256,
            "preprocessor_sha256": self._settings[1].sha256,
        }

    def folder(self) -> "Path":
        """On this machine, with every file checked."""
        return [each.here() for each in (*self.weights, *self._settings)][-1].parent

    def own_preprocessing(self) -> Preprocessing:
        from transformers import AutoImageProcessor

        from featshard.extract.backbones.network import OWN_CODE, check_preprocessing
        from featshard.extract.checkpoints import transformers_quiet

        try:
            with transformers_quiet():
                processor = AutoImageProcessor.from_pretrained(self._settings[1].here().parent, trust_remote_code=False)
            ours = _read_processor(processor)
        except Exception as error:  # each processor has settings of its own
            raise WeightsError(
                f"Cannot follow the preprocessing of {self.origin}: {first_line(error)}. {OWN_CODE}"
            ) from error
        return check_preprocessing(ours, lambda x: processor(x, return_tensors="pt")["pixel_values"][0], self.origin)

    def build(self, runtime: "Runtime") -> Encode:
        from transformers import AutoModel

        from featshard.extract.backbones.network import as_grid, in_precision
        from featshard.extract.checkpoints import load_pretrained

        # A classifier's checkpoint has no weights for the pooler, so its class token is the global vector.
        model, lacks_pooler = load_pretrained(AutoModel, self.folder(), optional="pooler.")
        tower = getattr(model, "vision_model", model).to(runtime.device)
        projection = getattr(model, "visual_projection", None)  # into the space that it shares with text
        projection = projection and projection.to(runtime.device)

        def encode(pixels: "Tensor") -> tuple["Tensor", "Tensor"]:
            output = tower(pixel_values=pixels)
            states, pooled = output.last_hidden_state, None if lacks_pooler else output.get("pooler_output")
            grids = as_grid(states, pixels)
            if pooled is None:
                has_class_token = states[0].numel() > grids[0].numel()
                pooled = states[:, 0] if has_class_token else grids.float().mean(dim=(1, 2))
            return grids, projection(pooled) if projection else pooled.flatten(1)

        return in_precision(encode, runtime)


def _read_processor(processor: Any) -> Preprocessing:
    short_side = processor.size.get("shortest_edge")
    resize = short_side or (processor.size["width"], processor.size["height"])
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size["width"], processor.crop_size["height"]
    else:
        size = (short_side, short_side) if short_side else resize
    if short_side and (share := getattr(processor, "crop_pct", None)):
        resize = int(short_side / share) if short_side < CONVNEXT_CROPS_BELOW else size
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    return Preprocessing(
        size=size,
        mean=tuple(map(float, mean)),
        std=tuple(map(float, std)),
        resample=int(processor.resample),
        resize=None if resize == size else resize,
        rounds_crop=False,
    )

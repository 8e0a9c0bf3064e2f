"""SigLIP and SigLIP 2 at a fixed resolution: transformers' checkpoints, on our own fast layers."""

from typing import TYPE_CHECKING, Any

from featshard.extract.backbones.backbone import Encode
from featshard.extract.backbones.transformers_model import TransformersBackbone, TransformersSpec
from featshard.extract.producer import Producer, Resolve

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime
    from featshard.extract.backbones.siglip_network import VisionWeights

# What transformers takes for a setting that config.json leaves out.
VISION_DEFAULTS = {"num_attention_heads": 12, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}


class SiglipSpec(TransformersSpec, frozen=True, kw_only=True, tag="siglip"):
    @staticmethod
    def fits(config: dict[str, Any]) -> bool:
        vision = VISION_DEFAULTS | config.get("vision_config", {})
        is_usual = vision["hidden_act"] == VISION_DEFAULTS["hidden_act"] and vision.get("vision_use_head", True)
        return config.get("model_type") == "siglip" and bool(is_usual)

    def producer(self, resolve: Resolve) -> Producer:
        return Siglip(self)


class Siglip(TransformersBackbone):
    def build(self, runtime: "Runtime") -> Encode:
        from featshard.extract.backbones.siglip_network import VisionTower

        return VisionTower(self.vision_weights(runtime))

    def vision_weights(self, runtime: "Runtime") -> "VisionWeights":
        from featshard.extract.backbones.siglip_network import VisionWeights

        paths = [each.here() for each in self.weights if each.path.suffix != ".json"]
        return VisionWeights(paths, VISION_DEFAULTS | self.config.get("vision_config", {}), runtime)

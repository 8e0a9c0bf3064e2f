"""Any model of timm, with the preprocessing of its weights."""

import math
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from featshard.extract.backbones.backbone import Backbone, BackboneSpec, Encode
from featshard.extract.backbones.location import Location
from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.producer import Producer, Resolve
from featshard.extract.weights import WeightsError

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.compute.runtime import Runtime

INPUT_SETTINGS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


class TimmSpec(BackboneSpec, frozen=True, kw_only=True, tag="timm"):
    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        location = Location(name, weights)
        return cls(name=location.name, weights=location.weights)

    def producer(self, resolve: Resolve) -> Producer:
        return TimmBackbone(self)


class TimmBackbone(Backbone):
    library = "timm"

    def __init__(self, spec: BackboneSpec) -> None:
        location = Location(spec.name, spec.weights, spec.revision)
        self.origin, self.config = str(location.source), location.config
        self.inputs: dict[str, Any] = self.config.get("pretrained_cfg", self.config)
        if not {"architecture", "num_features"} <= self.config.keys() or not {"mean", "std"} <= self.inputs.keys():
            raise WeightsError(f"The config.json of {self.origin} describes neither a timm nor a transformers model.")
        self.weights, self.arguments = location.weight_files()[0], self.config.get("model_args", {})
        self.spec = replace(spec, revision=location.source.revision)

    def identity(self) -> dict[str, Any]:
        model = {"model": self.config["architecture"], **self.arguments, "sha256": self.weights.sha256}
        return model | {"inputs": {key: self.inputs.get(key) for key in INPUT_SETTINGS}}

    def own_preprocessing(self) -> Preprocessing:
        from PIL import Image
        from timm.data import create_transform, resolve_data_config

        from featshard.extract.backbones.network import check_preprocessing

        inputs = resolve_data_config(pretrained_cfg=self.inputs)
        _, height, width = inputs["input_size"]
        larger = math.floor(width / inputs["crop_pct"]), math.floor(height / inputs["crop_pct"])
        resize = larger[0] if inputs["crop_mode"] != "squash" else None if larger == (width, height) else larger
        resample = int(Image.Resampling[inputs["interpolation"].upper()])
        ours = Preprocessing(
            size=(width, height), mean=inputs["mean"], std=inputs["std"], resample=resample, resize=resize
        )
        return check_preprocessing(ours, create_transform(**inputs), self.origin)

    def build(self, runtime: "Runtime") -> Encode:
        from featshard.extract.backbones.network import as_grid, in_precision

        model = self.timm_model().to(runtime.device)

        def encode(pixels: "Tensor") -> tuple["Tensor", "Tensor"]:
            features = model.forward_features(pixels)
            is_grid = getattr(model, "output_fmt", None) == "NHWC"
            return features if is_grid else as_grid(features, pixels), model.forward_head(features, pre_logits=True)

        return in_precision(encode, runtime)

    def timm_model(self) -> Any:
        import timm

        from featshard.compute.initialisation import WithoutInitialisation
        from featshard.extract.checkpoints import check_fit, read_tensors

        path, architecture = self.weights.here(), self.config["architecture"]
        if not timm.is_model(architecture):
            raise WeightsError(f"{self.origin} is a {architecture}, which this release of timm lacks.")
        with WithoutInitialisation():
            model: Any = timm.create_model(architecture, **self.arguments).eval()
        # The classifier is not used, so weights tuned for any number of classes fit.
        heads = model.pretrained_cfg.get("classifier") or ()
        unused = tuple(f"{each}." for each in ([heads] if isinstance(heads, str) else heads))
        tensors, expected = (
            {name: tensor for name, tensor in each.items() if not name.startswith(unused)}
            for each in (read_tensors(path), model.state_dict())
        )
        check_fit(path, architecture, tensors, {name: each.shape for name, each in expected.items()})
        model.load_state_dict(tensors, strict=False)
        return model

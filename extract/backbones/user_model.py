"""The user's own torch model, which a function of theirs returns together with its preprocessing."""

import hashlib
import math
import os
import re
import sys
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from featshard.extract.backbones.backbone import OPTION, Backbone, BackboneSpec, Encode, Measured
from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.producer import Producer, Resolve
from featshard.extract.weights import WeightsError, first_line

if TYPE_CHECKING:
    from torch import Tensor

    from featshard.compute.runtime import Runtime

SAMPLED_OUTPUTS, SAMPLE_BITS = 32, 6


class UserModelSpec(BackboneSpec, frozen=True, kw_only=True, tag="function"):
    runs_code: ClassVar[bool] = True
    sample: tuple[float, ...] = ()  # of its outputs for one picture: the code can change while the weights stay

    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        return cls(name=name, weights=weights) if re.fullmatch(r"[\w.]+:[\w.]+", name) else None

    def producer(self, resolve: Resolve) -> Producer:
        return UserModel(self)


class UserModel(Backbone):
    spec: UserModelSpec

    def __init__(self, spec: UserModelSpec) -> None:
        from featshard.extract.backbones.network import CPU, trial_pixels

        if spec.weights:
            raise WeightsError(f"{OPTION} is not for {spec.name}, which loads its own weights.")
        self.spec, self.origin, self._folder = spec, spec.name, os.getcwd()
        _, self._preprocessing, self._sha256 = self._call()
        _ = self.measured
        outputs = [each.flatten() for each in self.build(CPU)(trial_pixels(self._preprocessing))]
        sample = [
            float(each[at]) for each in outputs for at in np.linspace(0, len(each) - 1, SAMPLED_OUTPUTS, dtype=int)
        ]
        if not np.isfinite(sample).all():
            raise WeightsError(f"{spec.name} gives values that are not finite.")
        if spec.sample and not np.allclose(sample, spec.sample, rtol=0, atol=1e-3 * np.abs(sample).max()):
            raise WeightsError(
                f"{spec.name} computes other features than when the store was made.\n"
                "Restore its code or weights, or keep both with --set NAME."
            )
        self.spec = msgspec.structs.replace(spec, sample=spec.sample or tuple(sample))

    @cached_property
    def measured(self) -> Measured:
        from featshard.extract.backbones.network import measure_backbone

        return measure_backbone(self)

    def identity(self) -> dict[str, Any]:
        """The sample is rounded coarsely, so that machines agree on it."""
        step = 2.0 ** (math.frexp(max(map(abs, self.spec.sample)))[1] - SAMPLE_BITS)
        rounded = repr([round(each / step) * step for each in self.spec.sample])
        return {"model": self.origin, "sha256": self._sha256, "sample": xxh3_64_hexdigest(rounded.encode())}

    def own_preprocessing(self) -> Preprocessing:
        return self._preprocessing

    def precision(self, runtime: "Runtime") -> str:
        return "float32"  # nobody has checked what less would do to it

    def build(self, runtime: "Runtime") -> Encode:
        import torch

        from featshard.extract.backbones.network import as_grid

        model, _, sha256 = self._call()
        if sha256 != self._sha256:
            raise WeightsError(f"{self.origin} returns other weights each time. Have it load them from a file.")
        model.to(runtime.device)

        @torch.no_grad()
        def encode(pixels: "Tensor") -> tuple["Tensor", "Tensor"]:
            output = model(pixels.contiguous())
            features, whole = (output, None) if isinstance(output, torch.Tensor) else output
            grids = as_grid(features, pixels)
            return grids, grids.mean(dim=(1, 2)) if whole is None else whole.flatten(1)

        return encode

    def _call(self) -> tuple[Any, Preprocessing, str]:
        """The model, its preprocessing and the digest of its weights."""
        import torch

        if self._folder not in sys.path:  # as for `python -m`, but behind everything that is installed
            sys.path.append(self._folder)
        try:
            returned = resolve_name(self.origin)()
        except Exception as error:  # the user's code may raise anything
            raise WeightsError(
                f"--backbone {self.origin} failed: {type(error).__name__}: {first_line(error)}"
            ) from error
        match returned:
            case (torch.nn.Module() as model, Preprocessing() as preprocessing):
                digest = hashlib.sha256()
                for tensor in model.state_dict().values():
                    digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
                return model.eval(), self._checked(preprocessing), digest.hexdigest()
        raise WeightsError(
            f"{self.origin} must return a torch module and how to prepare its pictures, such as\n"
            "  return model, Preprocessing(size=(224, 224), mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))\n"
            f"with Preprocessing from {Preprocessing.__module__}."
        )

    def _checked(self, preprocessing: Preprocessing) -> Preprocessing:
        """With arrays and tensors as plain numbers."""
        try:
            plain = msgspec.convert(msgspec.to_builtins(preprocessing, enc_hook=lambda x: x.tolist()), Preprocessing)
        except (AttributeError, msgspec.ValidationError) as error:
            raise WeightsError(f"The Preprocessing of {self.origin} is not valid: {error}") from None
        if len(plain.mean) != 3 or len(plain.std) != 3 or min(*plain.std, *plain.size) <= 0:
            raise WeightsError(f"The Preprocessing of {self.origin} needs three means, and a positive std and size.")
        if plain.resize and np.less(plain.resize, plain.size).any():
            raise WeightsError(f"The Preprocessing of {self.origin} has a resize that is smaller than its size.")
        return plain

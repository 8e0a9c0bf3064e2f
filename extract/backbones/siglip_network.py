"""SigLIP's vision tower. Products run in the runtime's precision, and the sums and norms between them in float32."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from featshard.compute.runtime import Runtime
from featshard.extract.checkpoints import read_tensors
from featshard.extract.kernels.fused import FastLinear
from featshard.extract.weights import WeightsError

DEFAULT_LAYERS = 12


class VisionWeights:
    """The text tower, which is three quarters of the file, is never read."""

    def __init__(self, paths: Sequence[Path], config: Mapping[str, Any], runtime: Runtime) -> None:
        self.config, self.runtime, self._path = config, runtime, paths[0]
        self._tensors = {name: each for path in paths for name, each in read_tensors(path, "vision_model.").items()}

    def __getitem__(self, name: str) -> Tensor:
        """A copy, so that the file need not stay in memory."""
        if name not in self._tensors:
            raise WeightsError(f"{self._path} does not fit SigLIP: it has no vision_model.{name}.")
        return self._tensors[name].to(self.runtime.device, torch.float32, copy=True)

    def linear(self, *names: str) -> FastLinear:
        """Several layers that read the same input become one product."""
        weight, bias = (torch.cat([self[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
        return FastLinear(weight.flatten(1), bias, self.runtime)

    def norm(self, name: str) -> Callable[[Tensor], Tensor]:
        weight, bias, epsilon = self[f"{name}.weight"], self[f"{name}.bias"], self.config["layer_norm_eps"]
        return partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=epsilon)


class VisionTower:
    def __init__(self, weights: VisionWeights) -> None:
        self._patch = weights["embeddings.patch_embedding.weight"].shape[-1]
        self._embed = weights.linear("embeddings.patch_embedding")
        self._positions = weights["embeddings.position_embedding.weight"]
        layers = range(weights.config.get("num_hidden_layers", DEFAULT_LAYERS))
        self._blocks = [_Block(weights, f"encoder.layers.{number}") for number in layers]
        self._norm, self._head = weights.norm("post_layernorm"), Head(weights)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches = pixels.unfold(2, self._patch, self._patch).unfold(3, self._patch, self._patch).movedim(1, 3)
        x = self._embed(patches.flatten(3).flatten(1, 2)) + self._positions
        for block in self._blocks:
            x = block(x)
        x = self._norm(x)
        return x.unflatten(1, patches.shape[1:3]), self._head.pooled(x)


class Head:
    """Takes tokens into the space that images share with text."""

    def __init__(self, weights: VisionWeights) -> None:
        heads = weights.config["num_attention_heads"]
        of_query, of_key, self._of_value = weights["head.attention.in_proj_weight"].chunk(3)
        query_bias, _, self._value_bias = weights["head.attention.in_proj_bias"].chunk(3)
        # The one query is a constant, so each head's attention is a linear function of the token.
        query = (of_query @ weights["head.probe"].flatten() + query_bias).view(heads, 1, -1)
        self._scorers = (query @ of_key.unflatten(0, (heads, -1)))[:, 0] / query.shape[-1] ** 0.5
        self._of_output, self._output_bias = (weights[f"head.attention.out_proj.{part}"] for part in ("weight", "bias"))
        bias = self._of_output @ self._value_bias + self._output_bias
        self._attend_to_one = FastLinear(self._of_output @ self._of_value, bias, weights.runtime)
        self._feed_forward = _FeedForward(weights, "head.layernorm", "head.mlp")

    def pooled(self, tokens: Tensor) -> Tensor:
        attended = (self._scorers @ tokens.mT).softmax(dim=-1) @ tokens
        values = torch.einsum("bhc,hvc->bhv", attended, self._of_value.unflatten(0, (len(self._scorers), -1)))
        values = values.flatten(1) + self._value_bias
        return self._feed_forward(functional.linear(values, self._of_output, self._output_bias))

    def each_alone(self, tokens: Tensor) -> Tensor:
        """What `pooled` would give for each token, were it the whole picture."""
        return self._feed_forward(self._attend_to_one(tokens))


class _Block:
    def __init__(self, weights: VisionWeights, name: str) -> None:
        self._heads, self._norm = weights.config["num_attention_heads"], weights.norm(f"{name}.layer_norm1")
        self._project = weights.linear(*(f"{name}.self_attn.{each}_proj" for each in "qkv"))
        self._output = weights.linear(f"{name}.self_attn.out_proj")
        self._feed_forward = _FeedForward(weights, f"{name}.layer_norm2", f"{name}.mlp")

    def __call__(self, x: Tensor) -> Tensor:
        """Writes over `x`."""
        projected = self._project.product(self._norm(x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*projected.unbind())
        return self._feed_forward(x.add_(self._output.product(attended.transpose(1, 2).flatten(2))))


class _FeedForward:
    def __init__(self, weights: VisionWeights, norm: str, name: str) -> None:
        self._norm, self._widen, self._narrow = weights.norm(norm), *(weights.linear(f"{name}.fc{n}") for n in (1, 2))

    def __call__(self, x: Tensor) -> Tensor:
        """Writes over `x`."""
        return x.add_(self._narrow.product(self._widen.product(self._norm(x), gelu=True)))

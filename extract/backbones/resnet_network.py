"""Runs a timm ResNet's stages on fused layers."""

from collections.abc import Callable
from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from featshard.compute.runtime import Runtime
from featshard.extract.kernels.fused import FusedConv, ResidualBlock, fold_norm

Step = Callable[[Tensor], Tensor]
STAGES = ("layer1", "layer2", "layer3", "layer4")


class FastResNet:
    """Normalised pixels (batch, 3, height, width) to the last stage (batch, rows, columns, channels).
    Parts with no fused form, such as attention or group norm, run as timm wrote them, in float32."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._runtime = runtime
        if has_resnet_layout(model):
            stem = list(model.conv1) if isinstance(model.conv1, nn.Sequential) else [model.conv1]
            self._steps = self._chain([*stem, model.bn1, model.act1, model.maxpool])
            self._steps += [self._block(block) for stage in STAGES for block in getattr(model, stage)]
        else:
            model.to(runtime.device)
            self._steps = [model.forward_features]

    def __call__(self, x: Tensor) -> Tensor:
        for step in self._steps:
            x = step(x)
        return x.permute(0, 2, 3, 1)

    def _chain(self, layers: list[Any]) -> list[Step]:
        steps: list[Step] = []
        while layers:
            if len(layers) >= 3 and _can_fold(*layers[:2]) and isinstance(layers[2], nn.ReLU):
                steps.append(self._convolution(*layers[:2]))
                layers = layers[3:]
            else:
                steps.append(self._unchanged(layers.pop(0)))
        return steps

    def _block(self, block: Any) -> Step:
        if type(block) not in (BasicBlock, Bottleneck):
            return self._unchanged(block)
        depth = 3 if type(block) is Bottleneck else 2
        layers = [[getattr(block, f"{kind}{n}") for kind in ("conv", "bn", "act")] for n in range(1, depth + 1)]
        shortcut = [layer for layer in block.downsample or () if not isinstance(layer, nn.Identity)]
        is_plain = (
            all(_can_fold(convolution, norm) and isinstance(act, nn.ReLU) for convolution, norm, act in layers)
            and (not shortcut or (len(shortcut) == 2 and _can_fold(*shortcut)))
            and all(extra is None or isinstance(extra, nn.Identity) for extra in (block.se, block.aa))
        )
        if not is_plain:
            return self._unchanged(block)
        return ResidualBlock(
            [self._convolution(convolution, norm) for convolution, norm, _ in layers],
            self._convolution(shortcut[0], shortcut[1], relu=False) if shortcut else None,
        )

    def _convolution(self, layer: Any, norm: Any, relu: bool = True) -> FusedConv:
        geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        return FusedConv(*fold_norm(layer.weight, norm), self._runtime, relu=relu, **geometry)

    def _unchanged(self, layer: nn.Module) -> Step:
        if isinstance(layer, nn.MaxPool2d):  # exact in any precision
            return layer
        layer.to(self._runtime.device)
        return lambda x: layer(x.float())


def has_resnet_layout(model: nn.Module) -> bool:
    return all(hasattr(model, part) for part in ("conv1", "bn1", "act1", "maxpool", *STAGES))


def _can_fold(convolution: Any, norm: Any) -> bool:
    # timm's norms that bring their own activation have an `act`.
    is_batch_norm = hasattr(norm, "running_var") and not hasattr(norm, "act")
    return type(convolution) is nn.Conv2d and convolution.bias is None and is_batch_norm

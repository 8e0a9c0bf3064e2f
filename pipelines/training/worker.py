"""One process's part in training a run: the only process, or one of several on Ray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from featshard.captioner.data import CaptionedImage
from featshard.captioner.run_folder import Run
from featshard.captioner.training.checkpoint import Epoch
from featshard.captioner.training.team import Team
from featshard.captioner.training.trainer import Setting, Trainer
from featshard.compute.resources import Device, Precision
from featshard.compute.runtime import Runtime, memory_checked
from featshard.pipelines.training.run_features import RunFeatures
from featshard.store import FeatureStore


def captioner_runtime(device: Device, precision: Precision) -> Runtime:
    """Like extraction's, but in bfloat16 on a GPU too: its range needs no scaling of the loss."""
    runtime = Runtime.choose(device, precision)
    if runtime.dtype != torch.float16:
        return runtime
    return Runtime(
        runtime.device, torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    )


@dataclass(frozen=True)
class TrainingJob:
    run: Run
    store: FeatureStore
    train: Sequence[CaptionedImage]
    val: Sequence[CaptionedImage]
    device: Device
    precision: Precision

    def work(self, team: Team, on_step: Callable[[str, int, int], None], on_epoch: Callable[[Epoch], None]) -> None:
        runtime = captioner_runtime(self.device, self.precision)
        read = partial(RunFeatures(self.run, self.store).prefetched, device=runtime.device)
        setting = Setting(
            read=read, device=runtime.device, dtype=runtime.dtype, team=team, on_step=on_step, on_epoch=on_epoch
        )
        with memory_checked():
            Trainer(self.run, self.train, self.val, setting).run()

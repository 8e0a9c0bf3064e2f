"""One process's part in training a run: the only process, or one of several on Ray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from featshard.captioner.data import CaptionedImage
from featshard.captioner.run_folder import Run
from featshard.captioner.runtime import captioner_runtime
from featshard.captioner.training.team import Team
from featshard.captioner.training.trainer import Setting, Trainer
from featshard.compute.gpu import describe_choice
from featshard.compute.resources import Resources
from featshard.compute.runtime import memory_checked
from featshard.pipelines.run_features import RunFeatures
from featshard.store import FeatureStore


@dataclass(frozen=True)
class TrainingJob:
    run: Run
    store: FeatureStore
    train: Sequence[CaptionedImage]
    val: Sequence[CaptionedImage]
    resources: Resources

    def work(self, team: Team, on_step: Callable[[str, int, int], None], say: Callable[[str], None]) -> None:
        runtime = captioner_runtime(self.resources)
        if choice := describe_choice(self.resources.device):
            say(choice)
        read = partial(RunFeatures(self.run, self.store).prefetched, device=runtime.device)
        setting = Setting(read=read, runtime=runtime, team=team, on_step=on_step, say=say)
        with memory_checked():
            Trainer(self.run, self.train, self.val, setting).run()

"""From the train job's options to a model and a schedule. What is left out comes from the run that goes on or
is fine-tuned, and otherwise from the model's family."""

import math
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from featshard.captioner import run_folder
from featshard.captioner.config import (
    BASELINES,
    SIZES,
    Baseline,
    FamilyConfig,
    ModelConfig,
    Offered,
    Schedule,
    Size,
    Stage,
)
from featshard.captioner.models.registry import DEFAULT_MODEL, MODELS, family_of
from featshard.captioner.run_folder import Run
from featshard.captioner.training.checkpoint import read_position
from featshard.captioner.training.fine_tuning import fine_tuning_schedule
from featshard.captioner.training.stages import is_xe_over
from featshard.store.errors import FeatshardError, check_choice


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str | ModelConfig | FamilyConfig | None
    size: Size | None
    feature_set: str | None
    min_count: int | None
    seed: int | None
    schedule: Schedule | None
    xe_epochs: int | None
    scst_epochs: int | None
    lr: float | None
    scst_lr: float | None
    batch_size: int | None
    baseline: Baseline | None
    on_fast_hardware: bool

    def __post_init__(self) -> None:
        name = self._model_name(None)
        choices = {"model": (name, MODELS), "size": (self.size, SIZES), "baseline": (self.baseline, BASELINES)}
        for option, (value, allowed) in choices.items():
            if value is not None:
                check_choice(option, value, allowed)
        for option, least in (("xe_epochs", 1), ("scst_epochs", 0), ("batch_size", 1), ("min_count", 1), ("seed", 0)):
            if (count := getattr(self, option)) is not None and count < least:
                raise FeatshardError(f"--{option.replace('_', '-')} must be at least {least}, not {count}.")
        for option, rate in (("--lr", self.lr), ("--scst-lr", self.scst_lr)):
            if rate is not None and not 0 < rate < math.inf:
                raise FeatshardError(f"{option} must be a number above 0, such as 5e-4, not {rate}.")

    def size_for(self, earlier: Run | None, train_images: int) -> Size:
        if size := self.size or (earlier.description.size if earlier else None):
            return size
        return family_of(self._model_name(earlier)).usual_size(train_images, on_fast_hardware=self.on_fast_hardware)

    def model_for(self, earlier: Run | None, size: Size, offered: Offered) -> FamilyConfig:
        if not (self.model is None or isinstance(self.model, str)):
            return msgspec.convert(self.model, family_of(self.model.name), from_attributes=True)
        name = self._model_name(earlier)
        if earlier and name == earlier.description.model.name and self.size in (None, earlier.description.size):
            return earlier.description.model
        return family_of(name).sized(name, size, offered)

    def new_schedule(self, model: FamilyConfig, first: Run | None, train_images: int) -> Schedule:
        if first:
            usual = fine_tuning_schedule(first.description.schedule, train_images)
        else:
            usual = model.schedule(self.size_for(None, train_images), train_images)
        return self._adjusted(self.schedule or usual, self.batch_size)

    def resumed_schedule(self, run: Run, train_images: int) -> Schedule:
        stored, schedule = run.description, run.description.schedule
        if not (schedule.scst.epochs or stored.origin):  # the second stage was put off
            usual = stored.model.schedule(self.size_for(run, train_images), train_images)
            schedule = replace(schedule, scst=replace(schedule.scst, epochs=usual.scst.epochs))
        saved = read_position(run.folder / run_folder.CHECKPOINT)
        only_scst_remains = is_xe_over(stored, saved) and self.xe_epochs in (None, schedule.xe.epochs)
        return self._adjusted(self.schedule or schedule, schedule.xe.images if only_scst_remains else self.batch_size)

    def _model_name(self, earlier: Run | None) -> str:
        model = self.model or (earlier.description.model if earlier else DEFAULT_MODEL)
        return model if isinstance(model, str) else model.name

    def _adjusted(self, schedule: Schedule, xe_images: int | None) -> Schedule:
        xe = _with(schedule.xe, epochs=self.xe_epochs, learning_rate=self.lr, images=xe_images)
        scst = _with(schedule.scst, epochs=self.scst_epochs, learning_rate=self.scst_lr, images=self.batch_size)
        if xe.epochs < 1 or scst.epochs < 0:
            raise FeatshardError("A schedule needs at least one epoch of cross-entropy, and no negative number.")
        check_choice("baseline", self.baseline or schedule.baseline, BASELINES)
        return replace(schedule, xe=xe, scst=scst, baseline=self.baseline or schedule.baseline)


def _with(stage: Stage, **settings: float | None) -> Stage:
    return replace(stage, **{name: value for name, value in settings.items() if value is not None})

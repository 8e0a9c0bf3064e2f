"""Takes a run through cross-entropy and then self-critical training, from wherever it stands."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from textwrap import indent

import msgspec
import numpy as np
import torch
from torch import Tensor

from featshard.captioner import run_folder
from featshard.captioner.config import Stage
from featshard.captioner.data import CaptionedImage
from featshard.captioner.decoding.search import END, PAD, beam_search
from featshard.captioner.decoding.steppers import Decoder, ModelStepper
from featshard.captioner.metrics import CiderReward, Settings, evaluate
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.protocol import Tensors
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training import checkpoint, losses
from featshard.captioner.training.checkpoint import Epoch, Position
from featshard.captioner.training.curves import draw_curves
from featshard.captioner.training.events import Events
from featshard.captioner.training.optimizers import make_optimizer, update
from featshard.captioner.training.stages import is_over, next_position
from featshard.captioner.training.team import Team
from featshard.compute.allocator import keep_freed_memory
from featshard.compute.runtime import Runtime
from featshard.store.errors import FeatshardError
from featshard.store.files import write_atomically

CAPTIONS_PER_IMAGE = 5
FREQUENCY_SAMPLE = 20_000  # images
FEATURE_SAMPLE = 200
VALIDATION_BATCH = 100
CHECKPOINT_SECONDS = 60.0
CAPTIONS_SHOWN = 3
STEP_FIGURES = {"xe": "train/loss", "scst": "train/reward"}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Where a trainer works, and whom it tells."""

    read: Callable[[Iterable[list[str]]], Iterator[Tensors]]  # the features of each list of ids, on the device
    runtime: Runtime
    team: Team
    on_step: Callable[[str, int, int], None]
    say: Callable[[str], None]


class Trainer:
    def __init__(
        self, run: Run, train: Sequence[CaptionedImage], val: Sequence[CaptionedImage], setting: Setting
    ) -> None:
        self._folder, self._description, self._vocabulary = run.folder, run.description, run.vocabulary()
        self._train, self._val, self._setting, self._team = train, val, setting, setting.team
        keep_freed_memory()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.description.seed)
            self.model = run.description.model.build(run.description.inputs).to(setting.runtime.device)
        self._start_from_word_frequencies()
        self._checkpoint = run.folder / run_folder.CHECKPOINT
        self._position = checkpoint.read_position(self._checkpoint)
        self._saved_at = time.monotonic()

    def run(self) -> None:
        saved, folder = self._position, self._folder / run_folder.EVENTS
        self._position = next_position(self._description, saved)
        with closing(Events(folder if self._team.is_leader else None, saved.steps_done)) as self._events:
            if self._position.stage != saved.stage:
                self._run_stage(start=run_folder.XE_WEIGHTS)
            elif saved.stage == "scst" or saved.step or saved.history:
                self._run_stage(start=run_folder.CHECKPOINT)
            else:
                self._run_stage(start=run_folder.INITIAL_WEIGHTS if self._description.origin else None)
            if self._position.stage == "xe" and self._description.schedule.scst.epochs:
                self._team.gather(None)  # the leader may still be writing the weights
                self._position = self._position.entering("scst")
                self._run_stage(start=run_folder.XE_WEIGHTS)
        if self._position.history == saved.history:
            self._setting.say("This run has finished. A larger --xe-epochs or --scst-epochs gives it more epochs.")
        if self._team.is_leader:
            self._write_log()

    def _start_from_word_frequencies(self) -> None:
        """Otherwise the first steps learn them by saturating the LSTMs, which is slow to undo."""
        captions = (caption for image in self._train[:FREQUENCY_SAMPLE] for caption in image.captions)
        tokens = torch.tensor([token for caption in captions for token in (*self._vocabulary.encode(caption), END)])
        counts = tokens.bincount(minlength=len(self._vocabulary)).double()
        shares, even = (counts + 1) / counts.sum(), torch.tensor(1 / len(counts)).double()
        self.model.output.bias.data.copy_(shares.lerp(even, self._description.schedule.xe.label_smoothing).log())

    def _run_stage(self, start: str | None) -> None:
        """From the file `start` in the run's folder, or from the model as it was built."""
        stage: Stage = getattr(self._description.schedule, self._position.stage)
        optimizer = make_optimizer(self.model, stage)
        if start == run_folder.CHECKPOINT:
            checkpoint.load_checkpoint(self._checkpoint, self.model, optimizer)
        elif start:
            checkpoint.load_weights(self._folder / start, self.model)
        else:
            spread_out = self._train[:: math.ceil(len(self._train) / FEATURE_SAMPLE)]
            self.model.adapt_to(*self._setting.read([[image.id for image in spread_out]]))
        if start == run_folder.INITIAL_WEIGHTS:
            self._setting.say(f"Before fine-tuning: validation CIDEr {self._validate()[0]:.3f}")
        if start != run_folder.CHECKPOINT and self._team.is_leader and self._position.stage == "xe":
            self._save(optimizer)  # so that there are never weights without a checkpoint
        while not is_over(self._description, self._position):
            self._train_epoch(stage, optimizer)
            self._end_epoch(optimizer)

    def _train_epoch(self, stage: Stage, optimizer: torch.optim.Optimizer) -> None:
        position = self._position
        epoch = len(position.epochs_of_stage())
        seed = self._description.seed, position.stage == "scst", epoch
        order = np.random.default_rng(seed).permutation(len(self._train))
        batches = np.array_split(order, math.ceil(len(order) / stage.images))
        remaining = batches[position.step :]
        shares = self._setting.read([self._train[image].id for image in batch[self._team.share]] for batch in remaining)
        activity, last = f"{position.stage} epoch {epoch + 1} of {stage.epochs}", time.monotonic()
        for batch, features in zip(remaining, shares, strict=True):
            random = np.random.default_rng([*seed, position.step + 1])
            learn = self.cross_entropy if position.stage == "xe" else self.self_critical
            total, count = learn(batch, features, random)
            is_due = self._team.is_leader and time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
            (total,) = self._team.add_up(self.model, [total])
            if not math.isfinite(total):
                raise FeatshardError(f"Training has diverged in {activity}: the loss is {total}.")
            update(self.model, optimizer, stage, epoch + (position.step + 0.5) / len(batches))
            position.step += 1
            position.steps_done += 1
            position.total += total
            position.count += count
            position.seconds, last = position.seconds + time.monotonic() - last, time.monotonic()
            figures = {STEP_FIGURES[position.stage]: total / count, "train/lr": optimizer.param_groups[0]["lr"]}
            self._events.scalars(position.steps_done, figures)
            if is_due:
                self._save(optimizer)
            self._setting.on_step(activity, position.step, len(batches))

    def cross_entropy(self, batch: np.ndarray, features: Tensors, random: np.random.Generator) -> tuple[float, int]:
        """Like `self_critical`, it leaves this worker's part of the gradient in the model. It returns this
        worker's part of the total, and the whole batch's count."""
        targets, runtime = self._targets(batch, random), self._setting.runtime
        count, own = int((targets != PAD).sum()), targets[self._team.share].to(runtime.device)
        if not len(own):
            return 0.0, count
        generator = torch.Generator(runtime.device).manual_seed(int(random.integers(2**62)) + self._team.rank)
        maths = Arithmetic(runtime.dtype, self._description.model.dropout, generator)
        loss = losses.cross_entropy(self.model, maths, features, own, self._description.schedule.xe.label_smoothing)
        (loss / count).backward()
        return loss.item(), count

    def self_critical(self, batch: np.ndarray, features: Tensors, random: np.random.Generator) -> tuple[float, int]:
        schedule, share, count = self._description.schedule, self._team.share, len(batch) * CAPTIONS_PER_IMAGE
        draws = torch.from_numpy(random.random((len(batch), CAPTIONS_PER_IMAGE, schedule.max_words + 1), np.float32))
        if not len(batch[share]):
            return 0.0, count
        loss, reward = losses.self_critical(
            self.model,
            self._setting.runtime.dtype,
            features,
            images=batch[share],
            draws=draws[share],
            reward=self._reward,
            baseline=schedule.baseline,
            temperature=schedule.scst.temperature,
        )
        (loss / count).backward()
        return reward if loss.isfinite() else math.nan, count

    @cached_property
    def _reward(self) -> CiderReward:
        return CiderReward([image.captions for image in self._train], self._vocabulary)

    def _targets(self, batch: np.ndarray, random: np.random.Generator) -> Tensor:
        """A caption that is cut short gets no end token, which would teach stopping in mid-phrase."""
        max_words = self._description.schedule.max_words
        targets = np.full((len(batch), CAPTIONS_PER_IMAGE, max_words + 1), PAD)
        for of_image, image in zip(targets, batch, strict=True):
            captions = self._train[image].captions
            for row, choice in zip(of_image, random.permutation(len(captions)), strict=False):
                tokens = [*self._vocabulary.encode(captions[choice]), END][: len(row)]
                row[: len(tokens)] = tokens
        return torch.from_numpy(targets)

    def _end_epoch(self, optimizer: torch.optim.Optimizer) -> None:
        position, started = self._position, time.monotonic()
        cider, bleu_4, bad_endings, samples = self._validate()
        number, seconds = len(position.epochs_of_stage()) + 1, position.seconds + time.monotonic() - started
        epoch = Epoch(position.stage, number, position.total / position.count, cider, bleu_4, bad_endings, seconds)
        self._position = Position(position.stage, history=[*position.history, epoch], steps_done=position.steps_done)
        if self._team.is_leader:
            rivals = {run_folder.WEIGHTS: position.history}
            if position.stage == "xe":
                rivals[run_folder.XE_WEIGHTS] = position.epochs_of_stage()
            for name, earlier in rivals.items():
                if all(epoch.cider >= each.cider for each in earlier):
                    checkpoint.save_weights(self._folder / name, self.model)
            self._save(optimizer)
            self._write_log()
        self._setting.say(f"{epoch.describe()}\n{indent(samples, '  ')}")

    def _validate(self) -> tuple[float, float, float, str]:
        """CIDEr, BLEU-4, the share of bad endings, and the captions of the same few images each time."""
        captions, references = self._caption_validation(), {image.id: image.texts for image in self._val}
        report = evaluate(captions, references, Settings(("bleu", "cider"), resamples=0))
        figures = report.scores["CIDEr"], report.scores["BLEU-4"], report.bad_endings
        shown = self._val[:: math.ceil(len(self._val) / CAPTIONS_SHOWN)]
        samples = "\n".join(f"{image.id}: {captions[image.id]}" for image in shown)
        tags = ("validation/CIDEr", "validation/BLEU-4", "validation/bad_endings")
        self._events.scalars(self._position.steps_done, dict(zip(tags, figures, strict=True)))
        self._events.text(self._position.steps_done, "validation/captions", samples)
        return *figures, samples

    def _caption_validation(self) -> dict[str, str]:
        ids = [image.id for image in self._val[self._team.share]]
        batches = [ids[start : start + VALIDATION_BATCH] for start in range(0, len(ids), VALIDATION_BATCH)]
        decoder = Decoder(self.model, self._setting.runtime.dtype, tabulate=True)
        captions = [
            self._vocabulary.decode(tokens)
            for features in self._setting.read(batches)
            for tokens in beam_search(ModelStepper(decoder, features), SearchSettings()).tokens[:, 0].tolist()
        ]
        return dict(pair for part in self._team.gather(list(zip(ids, captions, strict=True))) for pair in part)

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        self._events.flush()
        checkpoint.save_checkpoint(self._checkpoint, self.model, optimizer, self._position)
        self._saved_at = time.monotonic()

    def _write_log(self) -> None:
        history = self._position.history
        write_atomically(self._folder / run_folder.METRICS, msgspec.json.Encoder().encode_lines(history))
        write_atomically(self._folder / run_folder.CURVES, draw_curves(history))

"""Saves and restores where training stands. Random numbers are seeded from the step's number, so the
position is all of their state."""

from itertools import takewhile
from pathlib import Path
from typing import Literal

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from featshard.captioner.models.protocol import Captioner
from featshard.captioner.run_folder import Run
from featshard.compute.initialisation import WithoutInitialisation
from featshard.store.errors import FeatshardError
from featshard.store.files import write_atomically
from featshard.store.presence import exists

StageName = Literal["xe", "scst"]


class Epoch(msgspec.Struct, frozen=True):
    stage: StageName
    epoch: int
    train: float  # the loss for each token, or the mean reward
    cider: float
    bleu_4: float
    bad_endings: float
    seconds: float

    def describe(self) -> str:
        figure = f"{'loss' if self.stage == 'xe' else 'reward'} {self.train:.3f}"
        return f"{self.stage} epoch {self.epoch}: {figure}, validation CIDEr {self.cider:.3f} ({self.seconds:.0f} s)"


class Position(msgspec.Struct):
    stage: StageName = "xe"
    step: int = 0  # within the epoch
    total: float = 0.0  # of the loss or reward, so far in the epoch
    count: float = 0.0
    seconds: float = 0.0
    history: list[Epoch] = []
    steps_done: int = 0  # in the whole run

    def epochs_of_stage(self) -> list[Epoch]:
        """Self-critical training begins afresh after more cross-entropy."""
        if self.stage == "xe":
            return [epoch for epoch in self.history if epoch.stage == "xe"]
        return list(takewhile(lambda epoch: epoch.stage == "scst", reversed(self.history)))[::-1]

    def entering(self, stage: StageName) -> "Position":
        """The start of that stage's next epoch."""
        return Position(stage, history=self.history, steps_done=self.steps_done)


def save_checkpoint(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, position: Position) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
    write_atomically(path, safetensors.torch.save(tensors, {"position": msgspec.json.encode(position).decode()}))


def load_checkpoint(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weights: dict[str, Tensor] = {}
    states: dict[int, dict[str, Tensor]] = {}
    for name, tensor in _read(path).items():
        kind, *index, field = name.split("/")
        (weights if kind == "model" else states.setdefault(int(index[0]), {}))[field] = tensor.clone()
    model.load_state_dict(weights)
    optimizer.load_state_dict({"state": states, "param_groups": optimizer.state_dict()["param_groups"]})


def read_position(path: Path) -> Position:
    if not exists(path):
        return Position()
    try:
        with safe_open(path, "pt") as file:
            return msgspec.json.decode(file.metadata()["position"], type=Position)
    except SafetensorError as error:
        raise FeatshardError(f"{path} is damaged: {error}.") from None


def save_weights(path: Path, model: nn.Module) -> None:
    write_atomically(path, safetensors.torch.save(model.state_dict()))


def load_weights(path: Path, model: nn.Module) -> None:
    try:
        model.load_state_dict(_read(path))
    except RuntimeError:
        raise FeatshardError(f"{path} does not fit the model that its run describes.") from None


def load_model(run: Run) -> Captioner:
    """With the run's best weights."""
    with WithoutInitialisation():
        model = run.description.model.build(run.description.inputs)
    load_weights(run.weights(), model)
    return model


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise FeatshardError(f"{path} is damaged: {error}.") from None

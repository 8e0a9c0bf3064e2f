"""A stage's optimizer and learning rate."""

import torch
from torch import nn

from featshard.captioner.config import Stage

WARM_UP = 0.05  # of a linearly decaying stage
STEP_EPOCHS, STEP_FACTOR = 3, 0.8


def make_optimizer(model: nn.Module, stage: Stage) -> torch.optim.Optimizer:
    for parameter in model.parameters():  # as after any step, so that a resumed run adds up in the same order
        parameter.grad = torch.zeros_like(parameter)
    if stage.optimizer == "rmsprop":
        return torch.optim.RMSprop(model.parameters(), stage.learning_rate, foreach=True)
    return torch.optim.AdamW(model.parameters(), stage.learning_rate, weight_decay=stage.weight_decay, fused=True)


def update(model: nn.Module, optimizer: torch.optim.Optimizer, stage: Stage, epochs_done: float) -> None:
    """Apply the gradients that the model holds, and clear them."""
    if stage.clip_value:
        nn.utils.clip_grad_value_(model.parameters(), stage.clip_value, foreach=True)
    optimizer.param_groups[0]["lr"] = learning_rate(stage, epochs_done)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def learning_rate(stage: Stage, epochs_done: float) -> float:
    if stage.decay == "steps":
        return stage.learning_rate * STEP_FACTOR ** int(epochs_done // STEP_EPOCHS)
    if stage.decay == "linear":
        done = epochs_done / stage.epochs
        return stage.learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
    return stage.learning_rate

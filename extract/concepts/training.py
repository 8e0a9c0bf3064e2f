"""Fits the detector. Beyond a few hundred images, features stream from the store, so memory stays flat."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from featshard.compute.runtime import Runtime
from featshard.extract.concepts.calibration import fit_calibration
from featshard.extract.concepts.noisy_or import cross_entropy, evidence, instances
from featshard.store.layout.records import Arrays

FOLDS = 4
BATCH = 128
EPOCHS = 5
KEPT_IN_MEMORY = 4 * BATCH
FEWEST_STEPS, MOST_STEPS = 100, 3000
LEARNING_RATE = 0.05
WEIGHT_DECAY = 0.05

Read = Callable[[Iterable[Tensor]], Iterator[Arrays]]  # the features of each list of positions


class Examples(NamedTuple):
    read: Read
    present: Tensor  # (images, words): whether any of its captions has the word


def fit(
    train: Examples, folds: Tensor, val: Examples, runtime: Runtime, on_step: Callable[[int, int], None]
) -> dict[str, Tensor]:
    """One linear head for each fold, which learns from all the other folds, and last their mean, which
    serves images that none has seen. Each gets its own calibration."""
    weight, bias = _fit_folds(train, folds, runtime, on_step)
    weight, bias = (torch.cat([each, each.mean(dim=0, keepdim=True)]) for each in (weight, bias))
    weight = weight.half()
    scores = []
    for batch in val.read(torch.arange(len(val.present)).split(BATCH)):
        features, exists = instances(batch, runtime.device)
        logits = (functional.linear(features, w.float(), b) for w, b in zip(weight, bias, strict=True))
        scores.append(torch.stack([evidence(each, exists).cpu() for each in logits]))
    calibration = torch.stack([fit_calibration(of_head, val.present) for of_head in torch.cat(scores, dim=1)])
    return {"weight": weight.cpu(), "bias": bias.cpu(), "calibration": calibration}


def _fit_folds(
    train: Examples, folds: Tensor, runtime: Runtime, on_step: Callable[[int, int], None]
) -> tuple[Tensor, Tensor]:
    images, words = train.present.shape
    steps = min(max(EPOCHS * math.ceil(images / BATCH), FEWEST_STEPS), MOST_STEPS)
    generator = torch.Generator().manual_seed(0)
    epochs = range(math.ceil(steps / math.ceil(images / BATCH)))
    batches = [each for _ in epochs for each in torch.randperm(images, generator=generator).split(BATCH)][:steps]

    sample, exists = instances(next(train.read(batches[:1])), runtime.device)
    centre = sample[exists].mean(dim=0)
    # Starts from each word's frequency, shared out among an image's instances.
    frequency = (train.present.sum(dim=0) + 1) / (images + 2)
    prior = (-torch.log1p(-frequency) / exists.sum(dim=1).float().mean().cpu()).log().to(runtime.device)
    weights = [torch.zeros(words, len(centre), device=runtime.device, requires_grad=True) for _ in range(FOLDS)]
    biases = [prior.clone().requires_grad_() for _ in range(FOLDS)]
    groups: list[dict[str, Any]] = [{"params": weights}, {"params": biases, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    dtype = torch.float32 if runtime.on_gpu else runtime.dtype  # float16 gradients would need scaling

    def centred(batch: Arrays) -> tuple[Tensor, Tensor]:
        features, exists = instances(batch, runtime.device)
        return features.sub_(centre).to(dtype), exists

    inputs: Iterator[tuple[Tensor, Tensor]]
    if images <= KEPT_IN_MEMORY:  # so few would be read again dozens of times
        everything, existing = centred(next(train.read([torch.arange(images)])))
        inputs = ((everything[positions], existing[positions]) for positions in batches)
    else:
        inputs = map(centred, train.read(batches))
    for step, (positions, (features, exists)) in enumerate(zip(batches, inputs, strict=True), 1):
        present = train.present[positions].to(runtime.device)
        for fold, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            others = (folds[positions] != fold).to(runtime.device)
            logits = functional.linear(features[others], weight.to(dtype)) + bias
            (cross_entropy(evidence(logits, exists[others]), present[others]).sum() / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step(step, steps)
    weight = torch.stack(weights).detach()
    return weight, torch.stack(biases).detach() - weight @ centre

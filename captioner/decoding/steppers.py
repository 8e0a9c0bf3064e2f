"""Trained models, alone or together, as step functions for search."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from featshard.captioner.decoding.search import Stepper
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.protocol import Captioner, Tensors, Words
from featshard.captioner.models.rows import Rows


class Decoder:
    """A model's present weights. With `tabulate`, every word's terms are computed once, which pays after
    a vocabulary's worth of tokens."""

    @torch.no_grad()
    def __init__(self, model: Captioner, dtype: torch.dtype, *, tabulate: bool) -> None:
        self.model, self.maths = model, Arithmetic(dtype)
        vocabulary = torch.arange(model.output.out_features, device=model.output.weight.device)
        self._tables = model.word_terms(self.maths, vocabulary) if tabulate else None

    def word_terms(self, tokens: Tensor) -> Words:
        if self._tables is None:
            return self.model.word_terms(self.maths, tokens)
        return tuple(table.index_select(0, tokens) for table in self._tables)


class ModelStepper:
    """While it is `recording`, autograd follows it, and it keeps each step's logits."""

    def __init__(self, decoder: Decoder, features: Tensors, *, recording: bool = False) -> None:
        self._decoder, self.recording = decoder, recording
        self.logits: list[Tensor] = []
        with torch.set_grad_enabled(recording):
            self._memory = decoder.model.encode(decoder.maths, features)
        self._state: object = None
        some = next(iter(features.values()))
        self.image_count, self.device = len(some), some.device
        self.attention: Tensors = {}  # of the last step

    def __call__(self, rows: Rows, tokens: Tensor, parents: Tensor | None) -> Tensor:
        model, maths = self._decoder.model, self._decoder.maths
        with torch.set_grad_enabled(self.recording):
            state = None if parents is None else model.reorder(self._state, parents)
            words = self._decoder.word_terms(tokens)
            hidden, self._state, self.attention = model.step(maths, self._memory, rows, words, state)
            logits = model.logits(maths, hidden)
        if self.recording:
            self.logits.append(logits)
        return logits.detach().log_softmax(dim=1, dtype=maths.exact)


class EnsembleStepper:
    """The mean of its members' probabilities."""

    def __init__(self, members: Sequence[Stepper]) -> None:
        self._members = members
        self.image_count, self.device = members[0].image_count, members[0].device

    def __call__(self, rows: Rows, tokens: Tensor, parents: Tensor | None) -> Tensor:
        each = [member(rows, tokens, parents) for member in self._members]
        return each[0] if len(each) == 1 else torch.stack(each).logsumexp(dim=0) - math.log(len(each))

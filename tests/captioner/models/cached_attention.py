"""A family that is no LSTM, written as a new one would be: one layer of attention with a key-value cache."""

import torch
from torch import nn

from featshard.captioner.config import FamilyConfig, Schedule, Stage
from featshard.captioner.models.protocol import Captioner, Step


class CachedConfig(FamilyConfig, frozen=True, kw_only=True):
    width: int

    @classmethod
    def sized(cls, name, size, offered):
        return cls(name=name, width=24 if size == "small" else 48, dropout=0.05)

    @property
    def reads(self):
        return "grid", "global"

    def schedule(self, size, train_images):
        xe = Stage(epochs=14, images=9, learning_rate=0.02, patience=14)
        return Schedule(
            xe=xe, scst=Stage(epochs=1, images=9, learning_rate=1e-4, patience=1), baseline="greedy", max_words=8
        )

    def build(self, inputs):
        return Cached(self.width, inputs)


class Cached(Captioner):
    def __init__(self, width, inputs):
        super().__init__()
        self.words, self.output = nn.Embedding(inputs.tokens, width), nn.Linear(width, inputs.tokens)
        self.cells, self.whole = nn.Linear(inputs.channels["grid"], width), nn.Linear(inputs.channels["global"], width)
        self.query, self.mix = nn.Linear(width, width), nn.Linear(4 * width, width)

    def encode(self, maths, features):
        return {
            "cells": maths.linear(self.cells, features["grid"]),
            "whole": maths.linear(self.whole, features["global"]),
        }

    def forward(self, maths, memory, captions):
        state, hiddens = None, []
        for rows, tokens in zip(captions.steps(), captions.inputs.split(captions.sizes), strict=True):
            hidden, state, _ = self.step(
                maths, memory, rows, (tokens,), state and self.reorder(state, torch.arange(len(rows)))
            )
            hiddens.append(hidden)
        return torch.cat(hiddens)

    def step(self, maths, memory, rows, words, state):
        word = maths.embed(self.words, words[0])
        cache = torch.cat([state["cache"], word[:, None]], dim=1) if state else word[:, None]
        query = maths.linear(self.query, word) / word.shape[1]
        past = ((cache @ query[:, :, None]).softmax(dim=1) * cache).sum(dim=1)
        weights = rows.multiply(query, memory["cells"].mT).softmax(dim=1)
        parts = [word, past, rows.multiply(weights, memory["cells"]), rows.take(memory["whole"])]
        return Step(maths.linear(self.mix, torch.cat(parts, dim=1)).relu(), {"cache": cache}, {"grid": weights})

    def reorder(self, state, parents):
        return {"cache": state["cache"][parents]}

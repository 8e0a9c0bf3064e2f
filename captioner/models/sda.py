"""SDA-CFGHG. Numbers in comments are that paper's equations."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from featshard.captioner.config import Inputs, Offered, Schedule, Size, Stage, small_schedule
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.lstm import SMALL, LstmCaptioner, LstmConfig, State, first_rows, masked_softmax
from featshard.captioner.models.protocol import Step, Tensors, Words
from featshard.captioner.models.rows import Packed, Rows

EPSILON = 1e-6


class SdaConfig(LstmConfig, frozen=True, kw_only=True):
    cosine_sharpness: float | None = None  # a softmax of this times the cosine, instead of (7)

    @classmethod
    def sized(cls, name: str, size: Size, offered: Offered) -> Self:
        if size == "small":
            add_grid = offered.grid_adds_to_regions and name == "sda"
            return cls(name=name, embedding=512, cosine_sharpness=10.0, add_grid=add_grid, **SMALL)
        return cls(name=name, embedding=1024, hidden=1024, attention=512)

    @property
    def reads(self) -> tuple[str, ...]:
        attended = {"sda-g": (), "sda-gs": ("grid",), "sda": ("grid", *self.region_parts, "labels")}
        return ("global", *attended[self.name])

    def schedule(self, size: Size, train_images: int) -> Schedule:
        if size == "small":
            return small_schedule(train_images, scst_epochs=7)
        stage = Stage(epochs=30, images=16, learning_rate=1e-4, patience=5, optimizer="rmsprop", clip_value=0.1)
        return Schedule(xe=stage, scst=stage, baseline="greedy", max_words=16)

    def build(self, inputs: Inputs) -> "Sda":
        return Sda(self, inputs)


class Sda(LstmCaptioner):
    config: SdaConfig

    def __init__(self, config: SdaConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        hidden, gates, channels = config.hidden, 4 * config.hidden, inputs.channels
        self.project_global = nn.Linear(channels["global"], config.embedding)
        self.first_of_input = nn.Linear(config.embedding, gates, bias=False)
        self.second_of_input = nn.Linear(hidden, gates)
        self.first_of_state, self.second_of_state = (nn.Linear(hidden, gates, bias=False) for _ in range(2))
        self.first_bias = nn.Parameter(torch.zeros(gates))
        self.project_hidden = nn.Linear(hidden, hidden, bias=False)
        nn.init.eye_(self.project_hidden.weight)  # two small random maps in a row would pass almost nothing on
        if "grid" in config.reads:
            width = config.region_width(inputs) if "regions" in config.reads else channels["grid"]
            self.grid_key = nn.Linear(channels["grid"], config.attention, bias=False)
            self.grid_query = nn.Linear(hidden, config.attention, bias=False)
            self.project_attended = nn.Linear(width, hidden, bias=False)
        if "regions" in config.reads:
            self.label_embedding = nn.Embedding(inputs.labels, config.embedding)
            nn.init.normal_(self.label_embedding.weight, std=0.3)
            self.widen_label = nn.Linear(config.embedding, width, bias=False)
            self.object_key = nn.Linear(width, config.attention, bias=False)

    def encode(self, maths: Arithmetic, features: Tensors) -> Tensors:
        whole = maths.drop(maths.linear(self.project_global, self._features(maths, features["global"])))
        memory = {"gates": maths.linear(self.first_of_input, whole) + self.first_bias.to(maths.dtype)}  # (14)
        if "grid" in self.config.reads:
            memory["grid"] = self._features(maths, features["grid"])
            memory["grid_keys"] = maths.linear(self.grid_key, memory["grid"])
            memory["grid_directions"] = _direction(memory["grid_keys"])
        if "regions" in self.config.reads:
            regions = self._regions(maths, features)
            distinct, places = features["labels"].unique(return_inverse=True)
            labels = maths.linear(self.widen_label, maths.embed(self.label_embedding, distinct))
            keys = [
                maths.linear(self.object_key, regions),
                functional.embedding(places, maths.linear(self.object_key, labels)),
            ]
            memory |= {
                "regions": regions,
                "labels": labels,
                "label_places": places,
                "object_directions": _direction(torch.cat(keys, dim=1)),  # (5)
                "object_mask": features["region_mask"].repeat(1, 2),
            }
        return memory

    def word_terms(self, maths: Arithmetic, tokens: Tensor) -> Words:
        return (maths.linear(self.first_of_input, maths.drop(maths.embed(self.embedding, tokens))),)

    def step(self, maths: Arithmetic, memory: Tensors, rows: Rows, words: Words, state: State | None) -> Step:
        state = state or self._at_rest(maths, len(rows)) * 2
        first = _advance(maths, self.first_of_state, rows.take(memory["gates"]) + words[0], state[:2])  # (16)
        gates, attention = self._second_inputs(maths, memory, rows, first[0])
        second = _advance(maths, self.second_of_state, gates, state[2:])  # (18)
        return Step(second[0], first + second, attention)

    def forward(self, maths: Arithmetic, memory: Tensors, captions: Packed) -> Tensor:
        """Nothing reads the second LSTM back, so the attention takes all steps at once."""

        def through(layer: nn.Linear, gates: Tensor) -> Tensor:
            state, hiddens = self._at_rest(maths, captions.sizes[0]), []
            for of_step in gates.split(captions.sizes):
                state = _advance(maths, layer, of_step, first_rows(state, len(of_step)))
                hiddens.append(state[0])
            return torch.cat(hiddens)

        (of_words,) = self.word_terms(maths, captions.inputs)
        first = through(self.first_of_state, captions.tokens.take(memory["gates"]) + of_words)
        return through(self.second_of_state, self._second_inputs(maths, memory, captions.tokens, first)[0])

    def _second_inputs(
        self, maths: Arithmetic, memory: Tensors, rows: Rows, hidden: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        summed, attention = maths.linear(self.project_hidden, hidden), {}
        if "grid" in memory:
            query = maths.linear(self.grid_query, hidden)
            attention["grid"] = self._weights(maths, rows, query, memory["grid_directions"], None)
            if "regions" in memory:
                attended, attention["regions"] = self._attend_objects(maths, memory, rows, attention["grid"])
            else:
                attended = rows.multiply(attention["grid"], memory["grid"])  # (8)
            summed = summed + maths.drop(maths.linear(self.project_attended, attended))  # (17)
        return maths.linear(self.second_of_input, summed), attention

    def _attend_objects(
        self, maths: Arithmetic, memory: Tensors, rows: Rows, grid_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        query = rows.multiply(grid_weights, memory["grid_keys"])  # (8), already projected
        weights = self._weights(maths, rows, query, memory["object_directions"], rows.take(memory["object_mask"]))
        of_regions, of_labels = weights.chunk(2, dim=1)
        labels, places = memory["labels"], rows.take(memory["label_places"])
        by_label = weights.new_zeros(len(rows), len(labels)).scatter_add(1, places, of_labels)
        return rows.multiply(of_regions, memory["regions"]).addmm(by_label, labels), of_regions + of_labels  # (9)

    def _weights(self, maths: Arithmetic, rows: Rows, query: Tensor, directions: Tensor, mask: Tensor | None) -> Tensor:
        cosines = rows.multiply(_direction(query), directions.mT).to(maths.exact)  # (6)
        if mask is None:
            mask = torch.ones_like(cosines, dtype=torch.bool)
        if self.config.cosine_sharpness:
            return masked_softmax(cosines * self.config.cosine_sharpness, mask).to(maths.dtype)
        shares = (cosines.clamp(min=0) + EPSILON) * mask  # (7), whose sum could otherwise vanish
        return (shares / shares.sum(dim=1, keepdim=True).clamp(min=EPSILON)).to(maths.dtype)


def _advance(maths: Arithmetic, of_state: nn.Linear, gates: Tensor, state: State) -> State:
    return maths.lstm(maths.linear(of_state, state[0], gates), state[1])


def _direction(vectors: Tensor) -> Tensor:
    return vectors * ((vectors * vectors).sum(dim=-1, keepdim=True) + EPSILON**2).rsqrt()

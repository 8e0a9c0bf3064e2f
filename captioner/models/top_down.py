"""Up-Down, and CFG, which extends it. Numbers in comments are the CFG paper's equations."""

from typing import Self

import torch
from torch import Tensor, nn

from featshard.captioner.config import Inputs, Offered, Schedule, Size, Stage, small_schedule
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.lstm import SMALL, LstmCaptioner, LstmConfig, State, first_rows, masked_softmax
from featshard.captioner.models.protocol import Step, Tensors, Words
from featshard.captioner.models.rows import Packed, Rows


class TopDownConfig(LstmConfig, frozen=True, kw_only=True):
    project_regions: bool = True
    rectify_regions: bool = False

    @classmethod
    def sized(cls, name: str, size: Size, offered: Offered) -> Self:
        if size == "small":
            return cls(name=name, embedding=256, rectify_regions=True, add_grid=offered.grid_adds_to_regions, **SMALL)
        if name == "updown":
            return cls(name=name, embedding=1000, hidden=1000, attention=512, project_regions=False)
        return cls(name=name, embedding=1000, hidden=1300, attention=1024)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.region_parts, "concepts") if self.name in ("cfg", "cfg-a") else self.region_parts

    def schedule(self, size: Size, train_images: int) -> Schedule:
        if size == "small":
            return small_schedule(train_images, scst_epochs=4)
        xe = Stage(epochs=30, images=16, learning_rate=5e-4, decay="steps", patience=5)
        scst = Stage(epochs=50, images=20, learning_rate=5e-5, patience=8)
        return Schedule(xe=xe, scst=scst, baseline="greedy", max_words=16)

    def build(self, inputs: Inputs) -> "TopDown":
        return TopDown(self, inputs)


class AdditiveAttention(nn.Module):
    """softmax(w · tanh(key + query)), (4). As tanh(x) is 2 sigmoid(2x) - 1 and softmax ignores a constant,
    it runs on the faster sigmoid."""

    def __init__(self, width: int, config: TopDownConfig) -> None:
        super().__init__()
        self.key = nn.Linear(width, config.attention, bias=False)
        self.query = nn.Linear(config.hidden, config.attention)
        self.score = nn.Linear(config.attention, 1, bias=False)

    def keys(self, maths: Arithmetic, values: Tensor) -> Tensor:
        return maths.linear(self.key, values) * 2

    def forward(self, maths: Arithmetic, own_keys: Tensor, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        """Writes over `own_keys`, which is (rows, n, attention)."""
        activations = own_keys.add_(maths.linear(self.query, hidden)[:, None], alpha=2).sigmoid_()
        scores = (activations @ self.score.weight[0].to(maths.dtype)).to(maths.exact) * 2
        return (scores.softmax(dim=1) if mask is None else masked_softmax(scores, mask)).to(maths.dtype)


class TopDown(LstmCaptioner):
    config: TopDownConfig

    def __init__(self, config: TopDownConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        hidden, gates, channels = config.hidden, 4 * config.hidden, config.region_width(inputs)
        width = hidden if config.project_regions else channels
        self.composes = config.name != "updown"
        self.uses_concepts = "concepts" in config.reads
        self.guides = config.name not in ("updown", "cfg-v")
        if config.project_regions:
            self.project_regions = nn.Linear(channels, width)
        # The attention LSTM's weights, cut by how often their input changes.
        self.gates_of_image = nn.Linear(width + hidden * self.uses_concepts, gates)
        self.gates_of_word = nn.Linear(config.embedding, gates, bias=False)
        self.gates_of_state = nn.Linear(2 * hidden, gates, bias=False)
        self.region_attention = AdditiveAttention(width, config)
        self.language_gates = nn.Linear(width * (1 + self.guides) + 2 * hidden, gates)
        if self.composes:
            self.composition_attention = AdditiveAttention(width, config)
        if config.name == "cfg-e":
            self.word_guidance = nn.Embedding(inputs.tokens, width)
        if self.uses_concepts:
            self.concept_gates = nn.Linear(config.embedding + hidden, gates)
            self.concept_attention = AdditiveAttention(hidden, config)
            self.concept_context = nn.Linear(hidden, config.embedding, bias=False)
            self.word_context = nn.Linear(config.embedding, config.embedding)
            self.context_guidance = nn.Linear(config.embedding, width)
        if config.name == "cfg":
            self.fusion_of_concept = nn.Linear(hidden, 1, bias=False)
            self.fusion_of_word = nn.Linear(config.embedding, 1)

    def encode(self, maths: Arithmetic, features: Tensors) -> Tensors:
        regions, mask = self._regions(maths, features), features["region_mask"]
        if self.config.project_regions:
            regions = maths.linear(self.project_regions, regions)  # (2)
            regions = maths.drop(regions.relu() if self.config.rectify_regions else regions)
        mean = _masked_mean(regions, mask)  # (3)
        memory = {"regions": regions, "mask": mask, "keys": self.region_attention.keys(maths, regions), "mean": mean}
        if self.composes:
            memory["mean_key"] = self.composition_attention.keys(maths, mean)
        if self.uses_concepts:
            memory |= self._encode_concepts(maths, features["concepts"])
            mean = torch.cat([mean, memory["concept_mean"]], dim=1)
        return memory | {"gates": maths.linear(self.gates_of_image, mean)}

    def word_terms(self, maths: Arithmetic, tokens: Tensor) -> Words:
        embedded = maths.drop(maths.embed(self.embedding, tokens))
        terms = [maths.linear(self.gates_of_word, embedded)]
        if self.config.name == "cfg-e":
            terms.append(maths.embed(self.word_guidance, tokens))
        if self.uses_concepts:
            terms.append(maths.linear(self.word_context, embedded).tanh())
        if self.config.name == "cfg":
            terms.append(maths.linear(self.fusion_of_word, embedded))
        return tuple(terms)

    def forward(self, maths: Arithmetic, memory: Tensors, captions: Packed) -> Tensor:
        terms = [term.split(captions.sizes) for term in self.word_terms(maths, captions.inputs)]
        state, hiddens = self._at_rest(maths, captions.sizes[0]) * 2, []
        for rows, *words in zip(captions.steps(), *terms, strict=True):
            hidden, state, _ = self.step(maths, memory, rows, tuple(words), first_rows(state, len(rows)))
            hiddens.append(hidden)
        return torch.cat(hiddens)

    def step(self, maths: Arithmetic, memory: Tensors, rows: Rows, words: Words, state: State | None) -> Step:
        attender, attender_cell, speaker, speaker_cell = state or self._at_rest(maths, len(rows)) * 2
        known_gates = rows.take(memory["gates"]).add_(words[0])
        gates = maths.linear(self.gates_of_state, torch.cat([speaker, attender], dim=1), known_gates)
        attender, attender_cell = maths.lstm(gates, attender_cell)  # (14)
        weights = self.region_attention(maths, rows.take(memory["keys"]), attender, rows.take(memory["mask"]))  # (5)
        visual, attention = rows.multiply(weights, memory["regions"]), {"regions": weights}  # (6)
        if self.composes:
            keys = torch.stack([self.composition_attention.keys(maths, visual), rows.take(memory["mean_key"])], dim=1)
            share = self.composition_attention(maths, keys, attender)[:, :1]
            visual = rows.take(memory["mean"]).lerp(visual, share)  # (8)
        inputs = [visual, attender, speaker]
        if self.uses_concepts:
            context, attention["concepts"] = self._fused_context(maths, memory, rows, attender, words)
            inputs.append((visual * maths.linear(self.context_guidance, context)).tanh())  # (13)
        elif self.guides:
            inputs.append((visual * words[1]).tanh())  # (9)
        gates = maths.linear(self.language_gates, torch.cat(inputs, dim=1))
        speaker, speaker_cell = maths.lstm(gates, speaker_cell)  # (15)
        return Step(speaker, (attender, attender_cell, speaker, speaker_cell), attention)

    def _encode_concepts(self, maths: Arithmetic, concepts: Tensor) -> dict[str, Tensor]:
        mask = concepts >= 0
        hidden, cell = self._at_rest(maths, len(concepts))
        encoded = []
        for embedded in maths.drop(maths.embed(self.embedding, concepts.clamp(min=0))).unbind(dim=1):
            gates = maths.linear(self.concept_gates, torch.cat([embedded, hidden], dim=1))
            hidden, cell = maths.lstm(gates, cell)  # (1)
            encoded.append(hidden)
        vectors = torch.stack(encoded, dim=1)
        # Only linear maps read the attended concept, so they are applied before the weighted sum.
        values = maths.linear(self.concept_context, vectors)
        if self.config.name == "cfg":
            values = torch.cat([values, maths.linear(self.fusion_of_concept, vectors)], dim=2)
        keys = self.concept_attention.keys(maths, vectors)
        return {
            "concept_mask": mask,
            "concept_keys": keys,
            "concept_values": values,
            "concept_mean": _masked_mean(vectors, mask),
        }

    def _fused_context(
        self, maths: Arithmetic, memory: Tensors, rows: Rows, hidden: Tensor, words: Words
    ) -> tuple[Tensor, Tensor]:
        keys, mask = rows.take(memory["concept_keys"]), rows.take(memory["concept_mask"])
        weights = self.concept_attention(maths, keys, hidden, mask)
        attended = rows.multiply(weights, memory["concept_values"])  # (12)
        if self.config.name == "cfg-a":
            return attended + words[1], weights
        of_concept, fusion = attended.split([self.config.embedding, 1], dim=1)
        return words[1].lerp(of_concept, (fusion + words[2]).sigmoid()), weights  # (10), (11)


def _masked_mean(rows: Tensor, mask: Tensor) -> Tensor:
    """(images, n, width) to (images, width); zero where there are no rows."""
    shares = mask / mask.sum(dim=1, keepdim=True).clamp(min=1).to(torch.promote_types(rows.dtype, torch.float32))
    return (shares.to(rows.dtype)[:, None] @ rows)[:, 0]

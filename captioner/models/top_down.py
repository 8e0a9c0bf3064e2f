"""Up-Down, and CFG, which extends it. Numbers in comments are the CFG paper's equations."""

import torch
from torch import Tensor, nn

from featshard.captioner.config import Inputs, ModelConfig
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.base import Captioner, State, Step, Tensors, masked_mean, masked_softmax, region_width
from featshard.captioner.models.rows import Rows


class AdditiveAttention(nn.Module):
    """softmax(w · tanh(key + query)), (4). As tanh(x) is 2 sigmoid(2x) - 1 and softmax ignores a constant,
    it runs on the faster sigmoid."""

    def __init__(self, width: int, config: ModelConfig) -> None:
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


class TopDown(Captioner):
    def __init__(self, config: ModelConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        hidden, gates, channels = config.hidden, 4 * config.hidden, region_width(config, inputs)
        width = hidden if config.project_regions else channels
        self.composes = config.name != "updown"
        self.uses_concepts = "concepts" in config.groups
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
        mean = masked_mean(regions, mask)  # (3)
        memory = {"regions": regions, "mask": mask, "keys": self.region_attention.keys(maths, regions), "mean": mean}
        if self.composes:
            memory["mean_key"] = self.composition_attention.keys(maths, mean)
        if self.uses_concepts:
            memory |= self._encode_concepts(maths, features["concepts"])
            mean = torch.cat([mean, memory["concept_mean"]], dim=1)
        return memory | {"gates": maths.linear(self.gates_of_image, mean)}

    def word_terms(self, maths: Arithmetic, tokens: Tensor) -> tuple[Tensor, ...]:
        embedded = maths.drop(maths.embed(self.embedding, tokens))
        terms = [maths.linear(self.gates_of_word, embedded)]
        if self.config.name == "cfg-e":
            terms.append(maths.embed(self.word_guidance, tokens))
        if self.uses_concepts:
            terms.append(maths.linear(self.word_context, embedded).tanh())
        if self.config.name == "cfg":
            terms.append(maths.linear(self.fusion_of_word, embedded))
        return tuple(terms)

    def step(self, maths: Arithmetic, memory: Tensors, rows: Rows, words: tuple[Tensor, ...], state: State) -> Step:
        attender, attender_cell, speaker, speaker_cell = state
        known_gates = rows.take(memory["gates"]).add_(words[0])
        gates = maths.linear(self.gates_of_state, torch.cat([speaker, attender], dim=1), known_gates)
        attender, attender_cell = maths.lstm(gates, attender_cell)  # (14)
        weights = self.region_attention(maths, rows.take(memory["keys"]), attender, rows.take(memory["mask"]))  # (5)
        visual, attention = rows.multiply(weights, memory["regions"]), {"regions": weights}  # (6)
        if self.composes:
            keys = torch.stack([self.composition_attention.keys(maths, visual), rows.take(memory["mean_key"])], dim=1)
            visual = rows.take(memory["mean"]).lerp(
                visual, self.composition_attention(maths, keys, attender)[:, :1]
            )  # (8)
        inputs = [visual, attender, speaker]
        if self.uses_concepts:
            context, attention["concepts"] = self._fused_context(maths, memory, rows, attender, words)
            inputs.append((visual * maths.linear(self.context_guidance, context)).tanh())  # (13)
        elif self.guides:
            inputs.append((visual * words[1]).tanh())  # (9)
        speaker, speaker_cell = maths.lstm(
            maths.linear(self.language_gates, torch.cat(inputs, dim=1)), speaker_cell
        )  # (15)
        return Step(speaker, (attender, attender_cell, speaker, speaker_cell), attention)

    def _encode_concepts(self, maths: Arithmetic, concepts: Tensor) -> dict[str, Tensor]:
        mask = concepts >= 0
        hidden, cell, _, _ = self.initial_state(maths, len(concepts))
        encoded = []
        for embedded in maths.drop(maths.embed(self.embedding, concepts.clamp(min=0))).unbind(dim=1):
            hidden, cell = maths.lstm(
                maths.linear(self.concept_gates, torch.cat([embedded, hidden], dim=1)), cell
            )  # (1)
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
            "concept_mean": masked_mean(vectors, mask),
        }

    def _fused_context(
        self, maths: Arithmetic, memory: Tensors, rows: Rows, hidden: Tensor, words: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor]:
        weights = self.concept_attention(
            maths, rows.take(memory["concept_keys"]), hidden, rows.take(memory["concept_mask"])
        )
        attended = rows.multiply(weights, memory["concept_values"])  # (12)
        if self.config.name == "cfg-a":
            return attended + words[1], weights
        of_concept, fusion = attended.split([self.config.embedding, 1], dim=1)
        return words[1].lerp(of_concept, (fusion + words[2]).sigmoid()), weights  # (10), (11)

"""Captioners as one would first write them in PyTorch: stock layers and padded batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from featshard.captioner.decoding.search import END, PAD, START

State = list[Tensor]


class PlainCaptioner(nn.Module):
    """A model adds `begin`, `step` and `output`."""

    def cross_entropy(self, features: Tensor, targets: Tensor) -> Tensor:
        """`targets` is (images, captions, steps)."""
        memory, state, tokens = self.train().begin(features, targets.shape[1])
        targets, outputs = targets.flatten(0, 1), []
        for column in targets.T:
            log_probabilities, state = self.step(memory, state, tokens)
            outputs.append(log_probabilities)
            tokens = column
        return functional.nll_loss(torch.stack(outputs, dim=2), targets, ignore_index=PAD)

    def generate(self, features: Tensor, copies: int, words: int, *, greedy: bool) -> tuple[Tensor, Tensor]:
        """Captions, and their log probabilities."""
        memory, state, tokens = self.begin(features, copies)
        history, totals, running = [], features.new_zeros(len(tokens)), torch.ones_like(tokens, dtype=torch.bool)
        for _ in range(words):
            log_probabilities, state = self.step(memory, state, tokens)
            tokens = log_probabilities.argmax(dim=1) if greedy else log_probabilities.exp().multinomial(1)[:, 0]
            totals = totals + log_probabilities.gather(1, tokens[:, None])[:, 0] * running
            history.append(tokens.where(running, PAD))
            running = running & (tokens != END)
        return torch.stack(history, dim=1), totals

    def self_critical(
        self, features: Tensor, images: np.ndarray, reward: Callable[..., np.ndarray], samples: int, words: int
    ) -> Tensor:
        with torch.no_grad():
            baseline = reward(self.eval().generate(features, 1, words, greedy=True)[0].cpu(), images)
        torch.clear_autocast_cache()  # the weights that it holds now would give no gradients
        tokens, totals = self.generate(features, samples, words, greedy=False)
        advantages = reward(tokens.cpu(), images.repeat(samples)) - baseline.repeat(samples)
        return -(totals * torch.from_numpy(advantages).to(totals)).mean()

    @torch.no_grad()
    def beam_search(self, features: Tensor, beam: int, words: int) -> Tensor:
        memory, state, tokens = self.eval().begin(features, beam)
        scores, history = features.new_full((len(features), beam), -torch.inf, dtype=torch.float32), tokens[:, None]
        scores[:, 0] = 0
        firsts, size = torch.arange(0, len(tokens), beam, device=tokens.device), self.output.out_features
        only_padding = scores.new_full((size,), -torch.inf)
        only_padding[PAD] = 0
        for _ in range(words):
            gains, state = self.step(memory, state, tokens)
            gains = torch.where((history == END).any(dim=1, keepdim=True), only_padding, gains)
            scores, chosen = (scores.view(-1, 1) + gains).view(len(features), -1).topk(beam, dim=1)
            parents, tokens = (firsts[:, None] + chosen // size).flatten(), (chosen % size).flatten()
            state, history = [each[parents] for each in state], torch.cat([history[parents], tokens[:, None]], dim=1)
        return history[firsts, 1:]


class UpDown(PlainCaptioner):
    def __init__(self, tokens: int, channels: int = 2048, width: int = 1000, attention: int = 512) -> None:
        super().__init__()
        self.embedding, self.project = nn.Embedding(tokens, width), nn.Linear(channels, width)
        self.attender, self.speaker = nn.LSTMCell(3 * width, width), nn.LSTMCell(2 * width, width)
        self.key, self.query = nn.Linear(width, attention), nn.Linear(width, attention)
        self.score, self.output, self.dropout = nn.Linear(attention, 1), nn.Linear(width, tokens), nn.Dropout(0.5)

    def begin(self, features: Tensor, copies: int) -> tuple[State, State, Tensor]:
        """What every step reads, the LSTMs' states and the first tokens, for `copies` captions of each image."""
        regions = self.dropout(self.project(features))
        memory = [each.repeat_interleave(copies, dim=0) for each in (regions, self.key(regions), regions.mean(dim=1))]
        return memory, [torch.zeros_like(memory[2])] * 4, torch.full((len(memory[2]),), START, device=features.device)

    def step(self, memory: State, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        regions, keys, mean = memory
        first = self.attender(torch.cat([state[2], mean, self.dropout(self.embedding(tokens))], dim=1), state[:2])
        weights = self.score(torch.tanh(keys + self.query(first[0])[:, None])).softmax(dim=1)
        second = self.speaker(torch.cat([(weights.mT @ regions)[:, 0], first[0]], dim=1), state[2:])
        return self.output(self.dropout(second[0])).log_softmax(dim=1), [*first, *second]


class Transformer(PlainCaptioner):
    """At the small size of ours. Like torch's own decoder, it has no cache."""

    def __init__(self, tokens: int, channels: int = 768, width: int = 256) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(tokens, width), nn.Embedding(32, width)
        self.project, self.output = nn.Linear(channels, width), nn.Linear(width, tokens)
        layer = nn.TransformerDecoderLayer(width, 4, 768, dropout=0.2, batch_first=True, norm_first=True)
        self.decoder = nn.TransformerDecoder(layer, 3, nn.LayerNorm(width))

    def begin(self, features: Tensor, copies: int) -> tuple[State, State, Tensor]:
        image = self.project(features).repeat_interleave(copies, dim=0)
        tokens = torch.full((len(image),), START, device=features.device)
        return [image], [tokens[:, None][:, :0]], tokens

    def forward(self, image: Tensor, words: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(words.shape[1], words.device)
        inputs = self.embedding(words) + self.positions.weight[: words.shape[1]]
        return self.decoder(inputs, image, mask, tgt_is_causal=True)

    def step(self, memory: State, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        words = torch.cat([state[0], tokens[:, None]], dim=1)
        return self.output(self(memory[0], words)[:, -1]).log_softmax(dim=1), [words]

    def cross_entropy(self, features: Tensor, targets: Tensor) -> Tensor:
        memory, _, tokens = self.train().begin(features, targets.shape[1])
        targets = targets.flatten(0, 1)
        logits = self.output(self(memory[0], torch.cat([tokens[:, None], targets[:, :-1]], dim=1)))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)

"""A pre-norm Transformer decoder that attends to an image's cached features."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from featshard.captioner.config import FamilyConfig, Inputs, Offered, Schedule, Size, Stage, small_batch
from featshard.captioner.data.vocabulary import Vocabulary
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.image_table import ImageTable, attention_weights, bias_of
from featshard.captioner.models.image_tokens import ImageTokens
from featshard.captioner.models.protocol import Captioner, Step, Tensors, Words
from featshard.captioner.models.rows import Packed, Rows

IMAGES_FOR_THE_LARGE_SIZE = 20_000
LONGEST_WAVE = 100.0  # in words, over 2π
KeysAndValues = tuple[Tensor, Tensor]  # (images, heads, places, n) each


class TransformerConfig(FamilyConfig, frozen=True, kw_only=True):
    sources: tuple[str, ...] = ("global", "grid")  # or "regions"
    width: int = 256
    layers: int = 3
    heads: int = 4
    feed_forward: int = 768
    grid_side: int = 7  # a larger grid is averaged down to this
    dropout: float = 0.2
    word_dropout: float = 0.1

    @classmethod
    def usual_size(cls, train_images: int, *, on_fast_hardware: bool) -> Size:
        return "paper" if on_fast_hardware and train_images >= IMAGES_FOR_THE_LARGE_SIZE else "small"

    @classmethod
    def sized(cls, name: str, size: Size, offered: Offered) -> Self:
        needs_regions = offered.grid_adds_to_regions or "grid" not in offered.kinds
        wanted = ("global", "grid", "regions") if needs_regions else ("global", "grid")
        sources = tuple(kind for kind in wanted if kind in offered.kinds) or ("grid",)
        if size == "small":
            return cls(name=name, sources=sources)
        return cls(name=name, sources=sources, width=512, layers=6, heads=8, feed_forward=2048, dropout=0.1)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.sources

    def schedule(self, size: Size, train_images: int) -> Schedule:
        stage = partial(Stage, decay="linear", patience=40)  # the score rises last, as the learning rate falls
        if size == "small":
            images = small_batch(train_images)
            xe_epochs, xe_rate = min(max(3000 * images // train_images, 4), 40), 2e-3
            scst_epochs, scst_rate = min(max(48_000 // train_images, 2), 8), 2e-4
        else:
            images, xe_epochs, xe_rate, scst_epochs, scst_rate = 64, 12, 5e-4, 8, 2e-5
        xe = stage(epochs=xe_epochs, images=images, learning_rate=xe_rate, weight_decay=0.1, label_smoothing=0.1)
        scst = stage(epochs=scst_epochs, images=images, learning_rate=scst_rate, temperature=0.5)
        return Schedule(xe=xe, scst=scst, baseline="mean", max_words=20)

    def build(self, inputs: Inputs) -> "Transformer":
        return Transformer(self, inputs)


class Cache(NamedTuple):
    """Keys and values stay where they were written. Search moves only each row's view of them."""

    visible: Tensor  # (rows, places): the row's own earlier words among those of all its image's rows
    of_layers: list[KeysAndValues]


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        linear, width = partial(nn.Linear, bias=False), config.width
        self.word_queries_keys_values, self.from_words = linear(width, 3 * width), linear(width, width)
        self.image_keys, self.image_values = linear(width, width), linear(width, width)
        self.image_queries, self.from_image = linear(width, width), linear(width, width)
        self.widen, self.narrow = nn.Linear(width, config.feed_forward), linear(config.feed_forward, width)


class Transformer(Captioner):
    """The output layer's weights are the words' embeddings too."""

    is_recurrent = False

    def __init__(self, config: TransformerConfig, inputs: Inputs) -> None:
        super().__init__()
        self.config = config
        self.output = nn.Linear(config.width, inputs.tokens)
        nn.init.normal_(self.output.weight, std=0.02)
        self.image = ImageTokens(config.sources, inputs, config.width, config.grid_side)
        self._layers = [Layer(config) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self._layers)

    def adapt_to(self, features: Tensors) -> None:
        self.image.adapt_to(features)

    def encode(self, maths: Arithmetic, features: Tensors) -> Tensors:
        tokens, present, whole = self.image(maths, features)
        tokens, memory = maths.drop(_normed(tokens)), {"whole": whole}
        if present is not None:
            memory["bias"] = bias_of(present[:, None], maths.dtype)
        for number, layer in enumerate(self._layers):
            for name, projection in ("keys", layer.image_keys), ("values", layer.image_values):
                by_head = maths.linear(projection, tokens).unflatten(2, (self.config.heads, -1)).transpose(1, 2)
                memory[f"{name} {number}"] = by_head.contiguous()
        return memory

    def forward(self, maths: Arithmetic, memory: Tensors, captions: Packed) -> Tensor:
        table = ImageTable.of_captions(captions.tokens, self.config.heads)
        positions = captions.tokens.places % len(captions.sizes)
        places = torch.arange(table.tokens.shape[1], device=positions.device)
        behind = places[:, None] - places
        visible = (behind >= 0) & (behind <= table.padded(positions)[table.tokens][:, :, None])
        words = maths.drop_words(captions.inputs, self.config.word_dropout, Vocabulary.PAD)
        x = self._inputs(maths, memory, captions.tokens, words.where(positions > 0, Vocabulary.START), positions)
        return self._through_layers(maths, memory, table, x, visible, lambda _, new: new)[0]

    def step(self, maths: Arithmetic, memory: Tensors, rows: Rows, words: Words, state: Cache | None) -> Step:
        table = ImageTable.of_step(rows, self.config.heads)
        own = (rows.places % rows.per_image)[:, None] == torch.arange(rows.per_image, device=rows.places.device)
        cache = Cache(torch.cat([state.visible, own], dim=1) if state else own, [])

        def remember(number: int, new: KeysAndValues) -> KeysAndValues:
            if state:
                keys, values = (torch.cat(pair, dim=2) for pair in zip(state.of_layers[number], new, strict=True))
                new = keys, values
            cache.of_layers.append(new)
            return new

        position = rows.places.new_full((1,), cache.visible.shape[1] // rows.per_image - 1)
        x = self._inputs(maths, memory, rows, words[0], position)
        visible = table.padded(cache.visible)[table.tokens]
        hidden, weights = self._through_layers(maths, memory, table, x, visible, remember)
        over_tokens = weights.mean(dim=1).flatten(0, 1).index_select(0, rows.places)
        return Step(hidden, cache, self.image.by_source(over_tokens))

    def reorder(self, state: Cache, parents: Tensor) -> Cache:
        return state._replace(visible=state.visible[parents])

    def logits(self, maths: Arithmetic, hidden: Tensor) -> Tensor:
        return maths.linear(self.output, hidden)

    def _inputs(self, maths: Arithmetic, memory: Tensors, rows: Rows, tokens: Tensor, positions: Tensor) -> Tensor:
        half = self.config.width // 2
        rates = LONGEST_WAVE ** -(torch.arange(half, device=tokens.device, dtype=maths.exact) / half)
        angles = positions[:, None] * rates
        waves = (torch.cat([angles.sin(), angles.cos()], dim=1) / 2).to(maths.dtype)
        words = maths.embed(self.output, tokens) * self.config.width**0.5
        return maths.drop(words + waves + rows.take(memory["whole"]))

    def _through_layers(
        self,
        maths: Arithmetic,
        memory: Tensors,
        table: ImageTable,
        x: Tensor,
        visible: Tensor,
        with_earlier_words: Callable[[int, KeysAndValues], KeysAndValues],
    ) -> tuple[Tensor, Tensor]:
        """The hidden states, and the last layer's attention over the image."""
        count, x, bias = len(x), table.padded(x), bias_of(visible, maths.dtype)
        for number, layer in enumerate(self._layers):
            queries, keys, values = table.table(maths.linear(layer.word_queries_keys_values, _normed(x))).chunk(3, 3)
            keys, values = with_earlier_words(number, (keys, values))
            x = maths.residual(x, layer.from_words, table.listed(attention_weights(queries, keys, bias) @ values))
            queries = table.table(maths.linear(layer.image_queries, _normed(x)))
            weights = attention_weights(queries, memory[f"keys {number}"], memory.get("bias"))
            x = maths.residual(x, layer.from_image, table.listed(weights @ memory[f"values {number}"]))
            x = maths.residual(x, layer.narrow, functional.silu(maths.linear(layer.widen, _normed(x))))
        return _normed(x)[:count], weights


def _normed(x: Tensor) -> Tensor:
    """Without a scale and a shift, which the next layer can learn as well."""
    return functional.layer_norm(x, x.shape[-1:])

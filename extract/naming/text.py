"""SigLIP's embeddings of texts. Each is computed once, and kept in the cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featshard.extract.backbones.siglip import Siglip
from featshard.extract.cache import keep, recall

TOKENS = 64  # it was trained on exactly as many, and shorter padding spoils the result without an error
BATCH = 16


class TextEmbedder:
    def __init__(self, encoder: Siglip) -> None:
        self._encoder = encoder
        self.tokenizer, self._settings = map(encoder.source.file, ("tokenizer.json", "tokenizer_config.json"))

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """(texts, channels), each of length 1. The model knows lower case only."""
        texts, key = [text.lower() for text in texts], ("texts", self._encoder.identity(), self.tokenizer.sha256)
        known = recall(key, dict[str, bytes]) or {}
        if missing := [text for text in dict.fromkeys(texts) if text not in known]:
            try:
                self._embed(missing, known)
            finally:  # an interrupted job keeps what it has, and so does one that ran beside it
                keep(key, (recall(key, dict[str, bytes]) or {}) | known)
        return np.stack([np.frombuffer(known[text], np.float32) for text in texts])

    def _embed(self, texts: Sequence[str], into: dict[str, bytes]) -> None:
        import torch
        from huggingface_hub.utils import tqdm
        from transformers import PreTrainedTokenizerFast, SiglipTextModel

        from featshard.extract.checkpoints import load_pretrained

        padding = self._settings.json()["pad_token"]
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(self.tokenizer.here()), pad_token=padding)
        model, _ = load_pretrained(SiglipTextModel, self._encoder.folder())
        with torch.inference_mode(), tqdm(desc="Embedding the word lists, once", total=len(texts), unit="word") as bar:
            for start in range(0, len(texts), BATCH):
                batch = texts[start : start + BATCH]
                tokens = tokenizer(batch, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
                vectors = torch.nn.functional.normalize(model(input_ids=tokens["input_ids"]).pooler_output, dim=1)
                into.update(zip(batch, (each.tobytes() for each in vectors.numpy()), strict=True))
                bar.update(len(batch))

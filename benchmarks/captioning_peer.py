"""ImageCaptioning.pytorch's Up-Down, with the weights of ours, and its Transformer."""

import importlib
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from featshard.captioner.data import Vocabulary
from featshard.captioner.models.transformer import TransformerConfig


class Peer(NamedTuple):
    model: nn.Module
    losses: nn.Module  # its wrapper, which computes both


def load_up_down(folder: Path, weights: dict[str, Tensor], tokens: int, words: int, per_image: int) -> Peer:
    sizes = {"input_encoding_size": 1000, "rnn_size": 1000, "att_hid_size": 512, "num_layers": 2, "drop_prob_lm": 0.5}
    peer = _load(folder, tokens, words, per_image, 2048, caption_model="updown", **sizes)
    peer.model.load_state_dict(peer.model.state_dict() | _in_its_layout(weights))
    return peer


def load_transformer(folder: Path, channels: int, cached: bool, tokens: int, words: int, per_image: int) -> Peer:
    """At the sizes of ours, and like ours without an encoder. It has a variant that caches keys and values."""
    ours = TransformerConfig(name="transformer")
    sizes = {"input_encoding_size": ours.width, "rnn_size": ours.feed_forward, "num_att_heads": ours.heads}
    sizes |= {"num_layers": ours.layers, "N_enc": 0, "att_hid_size": 1}
    sizes |= {"dropout": ours.dropout, "drop_prob_lm": ours.dropout, "cached_transformer": cached}
    return _load(folder, tokens, words, per_image, channels, caption_model="transformer", **sizes)


def _load(folder: Path, tokens: int, words: int, per_image: int, channels: int, **model_options: object) -> Peer:
    sys.path[:0] = [str(folder), str(folder / "cider")]
    models, wrapper, rewards = (
        importlib.import_module(f"captioning.{name}") for name in ("models", "modules.loss_wrapper", "utils.rewards")
    )
    # It expects frequencies from a file. Their values do not change its speed.
    rewards.CiderD_scorer = rewards.CiderD(df="corpus")
    vars(rewards.CiderD_scorer.cider_scorer).update(df_mode="given", ref_len=8.7, document_frequency=defaultdict(float))
    sizes = {"max_length": words, "fc_feat_size": channels, "att_feat_size": channels, "vocab_size": tokens - 1}
    training = {"label_smoothing": 0, "structure_loss_type": "", "train_sample_n": per_image}
    training |= {"cider_reward_weight": 1, "bleu_reward_weight": 0, "sc_sample_method": "greedy", "sc_beam_size": 1}
    training |= {"train_sample_method": "sample", "train_beam_size": 1, "use_ppo": 0}
    vocabulary = dict.fromkeys(map(str, range(1, tokens)), "")
    options = SimpleNamespace(vocab=vocabulary, **model_options, **sizes, **training)
    model = models.setup(options)
    return Peer(model, wrapper.LossWrapper(model, options))


def keep_equivalent(model: nn.Module) -> None:
    """Holds our Up-Down to what the peer's can express: it rectifies embeddings, and gives the mean region a
    layer of its own. Neither changes the work of either side."""
    model.embedding.weight.data.clamp_(min=0)
    model.gates_of_image.weight.data.zero_()


def _in_its_layout(ours: dict[str, Tensor]) -> dict[str, Tensor]:
    def gates(*parts: Tensor) -> Tensor:
        entry, forget, output, new = torch.cat(parts, dim=-1).chunk(4)
        return torch.cat([entry, forget, new, output])

    # Its token 0 both begins and ends a caption.
    embedding, output, bias = (ours[name].clone() for name in ("embedding.weight", "output.weight", "output.bias"))
    embedding[0], output[0], bias[0] = embedding[Vocabulary.START], output[Vocabulary.END], bias[Vocabulary.END]
    bias[[Vocabulary.START, Vocabulary.END, Vocabulary.UNKNOWN]] = -30
    of_speaker, of_attender = ours["gates_of_state.weight"].chunk(2, dim=1)
    of_inputs, of_own_state = ours["language_gates.weight"].split([2000, 1000], dim=1)
    return {
        "embed.0.weight": embedding,
        "logit.weight": output,
        "logit.bias": bias,
        "att_embed.0.weight": ours["project_regions.weight"],
        "att_embed.0.bias": ours["project_regions.bias"],
        "ctx2att.weight": ours["region_attention.key.weight"],
        "ctx2att.bias": torch.zeros(512),
        "core.attention.h2att.weight": ours["region_attention.query.weight"],
        "core.attention.h2att.bias": ours["region_attention.query.bias"],
        "core.attention.alpha_net.weight": ours["region_attention.score.weight"],
        "core.att_lstm.weight_ih": gates(of_speaker, ours["gates_of_image.weight"], ours["gates_of_word.weight"]),
        "core.att_lstm.weight_hh": gates(of_attender),
        "core.att_lstm.bias_ih": gates(ours["gates_of_image.bias"]),
        "core.att_lstm.bias_hh": torch.zeros(4000),
        "core.lang_lstm.weight_ih": gates(of_inputs),
        "core.lang_lstm.weight_hh": gates(of_own_state),
        "core.lang_lstm.bias_ih": gates(ours["language_gates.bias"]),
        "core.lang_lstm.bias_hh": torch.zeros(4000),
    }

"""Every model's name, and its family's config. A family's file, and so torch, is imported on first use."""

from pkgutil import resolve_name
from typing import NamedTuple

from featshard.captioner.config import FamilyConfig
from featshard.store.errors import check_choice


class Model(NamedTuple):
    family: str  # where its config's class is
    summary: str  # one line of `train --help`


_TOP_DOWN = "featshard.captioner.models.top_down:TopDownConfig"
_SDA = "featshard.captioner.models.sda:SdaConfig"
_TRANSFORMER = "featshard.captioner.models.transformer:TransformerConfig"
DEFAULT_MODEL = "transformer"
MODELS = {
    "transformer": Model(_TRANSFORMER, "A Transformer decoder that attends to the grid and the global vector."),
    "updown": Model(_TOP_DOWN, "Up-Down: two LSTMs that attend to the detected regions."),
    "cfg": Model(_TOP_DOWN, "Up-Down with compositional features, guided by concepts through a gate."),
    "cfg-v": Model(_TOP_DOWN, "Ablation of cfg: compositional features alone."),
    "cfg-e": Model(_TOP_DOWN, "Ablation of cfg: guided by the previous word, without concepts."),
    "cfg-a": Model(_TOP_DOWN, "Ablation of cfg: addition in place of the gate."),
    "sda": Model(_SDA, "Two LSTMs that attend to the grid, then to objects and their labels."),
    "sda-g": Model(_SDA, "Ablation of sda: the global vector alone, without attention."),
    "sda-gs": Model(_SDA, "Ablation of sda: attends to the grid, without the objects."),
}


def family_of(name: str) -> type[FamilyConfig]:
    check_choice("model", name, MODELS)
    return resolve_name(MODELS[name].family)

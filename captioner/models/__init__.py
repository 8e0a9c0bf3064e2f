"""The captioners: Up-Down, CFG and SDA-CFGHG, with their ablations."""

from featshard.captioner.config import Inputs, ModelConfig
from featshard.captioner.models.base import Captioner
from featshard.captioner.models.sda import Sda
from featshard.captioner.models.top_down import TopDown


def build_model(config: ModelConfig, inputs: Inputs) -> Captioner:
    return Sda(config, inputs) if config.is_sda else TopDown(config, inputs)

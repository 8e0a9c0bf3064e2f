"""Finds a backbone's files and configuration from the name and the weights that the user gave."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from featshard.extract.backbones.backbone import OPTION
from featshard.extract.cache import remembered
from featshard.extract.weights import WEIGHTS_FILE_NAMES, ModelFile, ModelSource, WeightsError
from featshard.store.presence import exists, is_file

CONFIG = "config.json"
SHARD_LIST = "model.safetensors.index.json"


class Location:
    """`name` is a timm model, a Hub repository or a folder in the Hub's layout. `weights` is a file for that
    model, or such a folder, whose config.json then says which model it is."""

    def __init__(self, name: str, weights: str | None, revision: str | None = None) -> None:
        if not weights and is_file((folder := Path(name).expanduser()).joinpath(CONFIG)):
            name = weights = str(folder.absolute())
        if weights and not exists(Path(weights)):
            raise WeightsError(f"{OPTION}: {weights} does not exist.")
        if name.endswith(".py"):
            raise WeightsError(f"--backbone {name}: name a function in it, as in {Path(name).stem}:build.")
        name = name.removeprefix("hf-hub:")
        if "/" not in name:
            name = f"timm/{name}" if weights or "." in name else _default_repository(name)
        self.name, self.weights = name, weights
        self.source = ModelSource(name, weights, OPTION, revision)

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.weights and not is_file(Path(self.weights, CONFIG)):
            if not self.name.startswith("timm/"):
                raise WeightsError(f"{OPTION}: {self.name} needs a folder with {CONFIG}, and {self.weights} is none.")
            return _timm_config(self.name.removeprefix("timm/"))
        return self.source.file(CONFIG).json()

    def weight_files(self) -> list[ModelFile]:
        """One file, or those of a large model followed by their list."""
        if self.weights and is_file(Path(self.weights)):
            return [ModelFile.at(Path(self.weights))]
        found = self.source.file(WEIGHTS_FILE_NAMES[0], SHARD_LIST, *WEIGHTS_FILE_NAMES[1:])
        parts = set(found.json().get("weight_map", {}).values()) if found.path.name == SHARD_LIST else ()
        return [*map(self.source.file, sorted(parts)), found]


def _default_repository(name: str) -> str:
    if repository := _timm_config(name)["pretrained_cfg"].get("hf_hub_id"):
        return str(repository)
    raise WeightsError(f"timm publishes no weights for {name}. Give your own with {OPTION}.")


def _timm_config(name: str) -> dict[str, Any]:
    """What the Hub's config.json would say, from timm's own registry, which takes seconds to import."""

    def ask() -> dict[str, Any]:
        import timm
        import torch

        try:
            with torch.device("meta"):
                model: Any = timm.create_model(name)
        except (RuntimeError, ValueError) as error:
            raise WeightsError(
                f"--backbone {name}: {error} Give a timm name, such as resnet50.a1_in1k, "
                "or a Hub repository, such as facebook/dinov2-small."
            ) from None
        config = json.loads(json.dumps(model.pretrained_cfg))
        return {"architecture": config["architecture"], "num_features": model.num_features, "pretrained_cfg": config}

    return remembered(name, dict[str, Any], ask, "timm")

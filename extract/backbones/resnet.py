"""Identifies a backbone and its preprocessing, without loading it."""

import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from featshard.extract.images import DECODING
from featshard.extract.weights import WEIGHTS_FILE_NAMES, ModelFile, ModelSource, WeightsError
from featshard.store.files import write_atomically

SQUARE_SIDE = 448
SQUARE_RESIZE = f"{SQUARE_SIDE}x{SQUARE_SIDE}, Pillow bicubic"
GRID_SIDE = 14
OPTION = "--backbone-weights"


@dataclass(frozen=True)
class BackboneRecipe:
    architecture: str
    arguments: dict[str, Any]
    weights: ModelFile
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: int
    origin: str
    name: str

    def settings(self) -> dict[str, Any]:
        return {
            "model": self.architecture,
            **self.arguments,
            "sha256": self.weights.sha256,
            "decoding": DECODING,
            "resize": SQUARE_RESIZE,
            "mean": self.mean,
            "std": self.std,
        }


def backbone_recipe(name: str, local: Path | None) -> BackboneRecipe:
    """`name` is a timm model or a Hub repository. `local` is a file of weights for it, or a folder in
    the Hub's layout, whose config.json then says which model it is."""
    name = name.removeprefix("hf-hub:").removeprefix("timm/")
    if local is None:
        repository = name if "/" in name else f"timm/{name}" if "." in name else _default_repository(name)
        source = ModelSource(repository, None, OPTION)
        weights, config = source.file(*WEIGHTS_FILE_NAMES), source.file("config.json").json()
    elif local.is_dir():
        source = ModelSource(name, local, OPTION)
        weights = source.file(*WEIGHTS_FILE_NAMES)
        config = source.file("config.json").json() if (local / "config.json").exists() else _timm_config(name)
    elif local.exists():
        weights, config = ModelFile.at(local), _timm_config(name)
    else:
        raise WeightsError(f"{OPTION}: {local} does not exist.")
    origin = weights.repository or str(weights.path)
    try:
        mean, std = (tuple(config.get("pretrained_cfg", config)[key]) for key in ("mean", "std"))
        arguments = config.get("model_args", {})
        return BackboneRecipe(
            config["architecture"], arguments, weights, mean, std, config["num_features"], origin, name
        )
    except KeyError as error:
        raise WeightsError(f"{origin} is not a timm model: its config.json has no {error}.") from None


def _default_repository(name: str) -> str:
    if repository := _timm_config(name)["pretrained_cfg"].get("hf_hub_id"):
        return str(repository)
    raise WeightsError(f"timm publishes no weights for {name}. Give your own with {OPTION}.")


def _timm_config(name: str) -> dict[str, Any]:
    """What the Hub's config.json would say, from timm's own registry. Importing timm takes seconds, so
    the answer is kept for the next run."""
    from huggingface_hub import cached_assets_path

    kept = cached_assets_path("featshard", f"timm-{version('timm')}") / f"{quote(name, safe='')}.json"
    if not kept.exists():
        write_atomically(kept, json.dumps(_ask_timm(name)).encode())
    return ModelFile.at(kept).json()


def _ask_timm(name: str) -> dict[str, Any]:
    import timm
    import torch

    try:
        with torch.device("meta"):
            model: Any = timm.create_model(name)
    except (RuntimeError, ValueError) as error:
        raise WeightsError(f"--backbone {name}: {error} Give a timm name, such as resnet50.a1_in1k.") from None
    config = model.pretrained_cfg
    return {"architecture": config["architecture"], "num_features": model.num_features, "pretrained_cfg": config}

"""Between a store's groups and a model's inputs."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from featshard.captioner.config import FamilyConfig, Inputs
from featshard.store.errors import FeatshardError
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import Field, Version

CONCEPTS_USED = 5
LEAST_CONCEPT_SCORE = 0.05  # a detector of 80 classes has nothing to say about most of them
# The fields behind each input: their group, their name and their axes.
_FIELDS = {
    "regions": [("regions", "features", "regions × channels")],
    "labels": [("regions", "labels", "regions")],
    "grid_at_boxes": [("regions", "boxes", "regions × 4"), ("grid", "features", "rows × columns × channels")],
    "grid": [("grid", "features", "rows × columns × channels")],
    "global": [("global", "features", "channels")],
    "concepts": [("concepts", "words", "words"), ("concepts", "scores", "words")],
}


def check_fields(model: FamilyConfig, versions: Mapping[str, Version], store: str) -> None:
    """Imported groups, and users' own, can hold anything."""
    for kind, name, axes in (needed for each in model.reads for needed in _FIELDS[each]):
        fields, may_vary = versions[kind].fields, kind in ("regions", "concepts")
        usable = [field for field in fields if field.name == name and (may_vary or not field.is_variable)]
        if not usable or len(usable[0].shape) != len(axes.split("×")):
            found = ", ".join(f"{field.name} ({field.describe_shape()})" for field in fields)
            raise FeatshardError(
                f"{model.name} needs the field {name} ({axes}) in {versions[kind].group}, and {store} has {found}."
            )


def features_field(version: Version) -> Field:
    return next(field for field in version.fields if field.name == "features")


def model_features(batches: Mapping[str, Arrays], inputs: Inputs, device: torch.device) -> dict[str, Tensor]:
    """From a store's batch of each group: "regions" (images, n, channels) with "region_mask", "labels" and
    "grid_at_boxes"; "grid" (images, cells, channels); "global" (images, channels); and `top_nouns` as "concepts"."""
    arrays: Arrays = {}
    if regions := batches.get("regions"):
        if not regions["features"].shape[1]:  # attention needs a row to mask
            blank = {name: np.zeros((len(each), 1, *each.shape[2:]), each.dtype) for name, each in regions.items()}
            regions = blank | {"count": regions["count"]}
        mask = np.arange(regions["features"].shape[1]) < regions["count"][:, None]
        arrays |= {"regions": regions["features"], "region_mask": mask}
        if "grid_at_boxes" in regions:
            arrays["grid_at_boxes"] = regions["grid_at_boxes"]
        if inputs.labels:
            arrays["labels"] = regions["labels"].astype(np.int64)
    if grid := batches.get("grid"):
        arrays["grid"] = grid["features"].reshape(len(grid["features"]), -1, grid["features"].shape[-1])
    if whole := batches.get("global"):
        arrays["global"] = whole["features"]
    if concepts := batches.get("concepts"):
        arrays["concepts"] = top_nouns(concepts, inputs)[0]
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cuda":
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in tensors.items()}
    return tensors


def top_nouns(concepts: Arrays, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """(images, 5) each: the embedding rows of the best nouns, then -1; and their places in the record."""
    rows = np.where(concepts["scores"] >= LEAST_CONCEPT_SCORE, np.array(inputs.concept_rows)[concepts["words"]], -1)
    rows = np.pad(rows, ((0, 0), (0, CONCEPTS_USED)), constant_values=-1)
    places = (rows < 0).argsort(axis=1, kind="stable")[:, :CONCEPTS_USED]
    return np.take_along_axis(rows, places, axis=1), places

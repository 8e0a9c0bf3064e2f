"""A trained concept detector as a store or a run keeps it. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from safetensors import safe_open

from featshard.extract.producer import Network, Producer
from featshard.extract.weights import ModelFile
from featshard.store.layout.attachments import ATTACHMENT
from featshard.store.layout.locations import KEY
from featshard.store.layout.versions import VARIABLE, Field, Version, group_name, scored_ids
from featshard.store.snapshot import Snapshot

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

NOUN, ADJECTIVE = "noun", "adjective"
PARTS_OF_SPEECH = "parts_of_speech"
KEPT = 50
NOUNS_KEPT = 10  # whatever else scores higher: captioners take the top nouns


class Description(msgspec.Struct, frozen=True):
    words: list[str]
    parts_of_speech: list[str]
    source: str  # the group whose rows or cells it looks at
    inputs: dict[str, Version]  # by kind: that group, and the regions if it finds their attributes
    finds_attributes: bool


@dataclass(frozen=True)
class ConceptRecipe:
    file: ModelFile
    description: Description
    sha256: str  # of the file as it was trained: a service hides the paths in it, and notes this

    @classmethod
    def read(cls, path: Path) -> "ConceptRecipe":
        with safe_open(path, "np") as tensors:
            file, metadata = ModelFile.at(path), tensors.metadata()
        description = msgspec.json.decode(metadata["description"], type=Description)
        return cls(file, description, metadata.get("sha256", file.sha256))

    @classmethod
    def of_store(cls, snapshot: Snapshot, group: str = "concepts") -> "ConceptRecipe | None":
        """None if the store has no concepts, or untrained ones."""
        series = snapshot.manifest.series.get(snapshot.manifest.current.get(group, group))
        if series is None or ATTACHMENT not in series.attachments:
            return None
        return cls.read(snapshot.attachment(series.attachments[ATTACHMENT]))

    def learned_from(self) -> dict[bytes, int]:
        """The content of each training image, and the one fold that did not see it."""
        with safe_open(self.file.here(), "np") as tensors:
            contents = np.frombuffer(tensors.get_tensor("learned_from").tobytes(), KEY)
            return dict(zip(contents.tolist(), tensors.get_tensor("folds").tolist(), strict=True))

    def version(self) -> Version:
        words, parts_of_speech, source, inputs, finds_attributes = msgspec.structs.astuple(self.description)
        recipe = {
            "method": f"multiple-instance detector trained on {source}",
            "sha256": self.sha256,
            "kept": KEPT,
            "inputs": {group: version.id for group, version in inputs.items()},
        }
        fields = [*scored_ids("words", "scores")]
        names = {"words": words, PARTS_OF_SPEECH: parts_of_speech}
        if finds_attributes:
            recipe["attributes"] = "weakly supervised: each region's likeliest adjective"
            fields += [*scored_ids("attributes", "attribute_scores"), Field("boxes", "float32", (VARIABLE, 4))]
            names["attributes"] = words
        keyed_by_boxes = any(version.keyed_by_boxes for version in inputs.values())
        group = group_name(inputs[source].feature_set, "concepts")
        return Version(group, recipe, tuple(fields), names, keyed_by_boxes=keyed_by_boxes)


class TrainedConcepts(Producer):
    """It has no spec: stores and runs keep the detector itself."""

    def __init__(self, recipe: ConceptRecipe, needs: tuple[Producer, ...]) -> None:
        self._recipe, self.needs = recipe, needs

    def versions(self) -> list[Version]:
        return [self._recipe.version()]

    def precision(self, runtime: "Runtime") -> str:
        return "float32"

    def load(self, runtime: "Runtime") -> Network:
        from featshard.extract.concepts.detector import ConceptNetwork

        return ConceptNetwork(self._recipe)

"""Identifies the models, words and rules that name regions, without loading them."""

import hashlib
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from featshard.extract.backbones.backbone import Backbone, BackboneSpec
from featshard.extract.backbones.siglip import Siglip, SiglipSpec
from featshard.extract.detectors.detector import CONCEPTS_KEPT, DetectorSpec, region_fields
from featshard.extract.lineup import Lineup
from featshard.extract.naming.text import TextEmbedder
from featshard.extract.naming.words import DEFAULT_LISTS, PERSON_WORDS, read_words
from featshard.extract.producer import Network, Producer, Resolve, Spec
from featshard.extract.settings import SIGLIP
from featshard.store.layout.versions import UNLABELLED, VARIABLE, Field, Version, scored_ids

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime


class Rules(msgspec.Struct, frozen=True):
    """A store keeps its own, so these defaults can change. docs/models.md says how they were chosen."""

    object_prompt: str = "a photo of a {}."
    object_sharpness: float = 112.0  # of the softmax over cosines
    no_object: float = 0.055  # the cosine of "none of these", without which a short list would always be sure
    rival_margin: float = 0.01  # it rises to this far below the best of the rival objects
    attribute_prompts: tuple[str, ...] = ("a photo of a {} object.", "a {} surface")
    attribute_sharpness: float = 150.0
    rival_attributes: str = "black white grey red orange yellow green blue brown"  # they do the same for attributes
    association: float = 0.12  # how much of an attribute's likeness to the label counts against it: "wet faucet"
    least_cells: float = 2.0  # a narrower box shows mostly its surroundings, and its scores shrink with it
    confident_detection: float = 0.5
    detection_power: float = 6.0  # DETR is too sure of itself: its score to this power is how often it is right
    text_share: float = 0.5  # of the chance that a detection leaves open
    person_probes: tuple[str, ...] = ("person", "face", "hand")
    person_margin: float = 0.03  # a region may show a person if a probe's cosine is this near the best object's,
    person_cosines: tuple[float, float] = (0.04, 0.055)  # but never below the first, and always above the second
    person_words: str = PERSON_WORDS


class NamingSpec(Spec, frozen=True, kw_only=True, tag="naming"):
    """Its inputs are the backbone that gives the features, the SigLIP that gives the names, and the detector."""

    kinds: ClassVar[tuple[str, ...]] = ("regions", "concepts")
    objects: tuple[str, ...]
    attributes: tuple[str, ...]
    rival_objects: tuple[str, ...] = ()  # never labels: they keep grass from being a list's only sportsman
    rules: Rules = Rules()

    @classmethod
    def is_wanted(cls, lineup: Lineup) -> bool:
        if lineup.settings.preset or not (lineup.stored(cls) or lineup.stored(DetectorSpec)):
            return lineup.preset.names_regions
        return lineup.stored(cls) is not None

    @classmethod
    def around(cls, detector: DetectorSpec, lineup: Lineup) -> "NamingSpec":
        settings, stored, backbone = lineup.settings, lineup.stored(cls), BackboneSpec.chosen(lineup)
        # The rules are calibrated for one model, so no other SigLIP may name the regions.
        is_encoder = stored.inputs[0] == stored.inputs[1] if stored else backbone.name == SIGLIP
        encoder = stored.inputs[1] if stored else SiglipSpec(name=SIGLIP)
        encoder = backbone if is_encoder and isinstance(backbone, SiglipSpec) else encoder
        objects, attributes = (
            getattr(settings, kind)
            or (getattr(stored, kind) if stored else read_words(DEFAULT_LISTS / f"{kind}.txt", kind))
            for kind in ("objects", "attributes")
        )
        inputs = (backbone, encoder) if settings.given_boxes else (backbone, encoder, detector)
        if stored:
            return replace(stored, inputs=inputs, objects=objects, attributes=attributes)
        listed = set(map(str.casefold, objects))
        rivals = tuple(word for word in read_words(DEFAULT_LISTS / "objects.txt", "objects") if word not in listed)
        return cls(inputs=inputs, objects=objects, attributes=attributes, rival_objects=rivals)

    def producer(self, resolve: Resolve) -> Producer:
        return Naming(self, resolve)


class Embeddings(NamedTuple):
    """Objects and attributes are the spec's, and then their rivals."""

    objects: NDArray[np.float32]
    attributes: NDArray[np.float32]
    people: NDArray[np.float32]


class Naming(Producer):
    spec: NamingSpec
    embeddings: Embeddings | None = None

    def __init__(self, spec: NamingSpec, resolve: Resolve) -> None:
        inputs = list(map(resolve, spec.inputs))
        self.spec = replace(spec, inputs=tuple(each.spec for each in inputs))
        backbone, encoder = (_uncropped(each, resolve) for each in inputs[:2])
        self.needs, self.detector = (backbone, encoder, *inputs[2:]), inputs[2] if inputs[2:] else None
        assert isinstance(encoder, Siglip)
        self.encoder, self._embed = encoder, TextEmbedder(encoder)

    def versions(self) -> list[Version]:
        spec, grid = self.spec, self.needs[0].version("grid")
        detected = self.detector and self.detector.version("regions")
        recipe: dict[str, Any] = {
            "boxes": detected.id if detected else "given",
            "pooled_from": grid.id,
            "named_by": self.encoder.version("grid").id,
            "tokenizer_sha256": self._embed.tokenizer.sha256,
            "objects": _digest(spec.objects),
            "attributes": _digest(spec.attributes),
            "rival_objects": _digest(spec.rival_objects),
            "rules": msgspec.to_builtins(spec.rules),
        }
        models = (detected.models if detected else {}) | grid.models | {"labels": self.encoder.origin}
        fields = [*region_fields(grid.fields[0].shape[-1], True), Field("detection_scores", "float32", (VARIABLE,))]
        names = {"labels": list(spec.objects), "attributes": [*spec.attributes, UNLABELLED]}
        details, words = {"models": models, "keyed_by_boxes": not detected}, {"words": names["labels"]}
        return [
            self.describe("regions", recipe, fields, names=names, **details),
            self.describe(
                "concepts", recipe | {"kept": CONCEPTS_KEPT}, scored_ids("words", "scores"), names=words, **details
            ),
        ]

    def before_loading(self) -> None:
        """The embeddings then travel with the job, so workers never load the text tower."""
        if self.embeddings is None:
            spec, rules = self.spec, self.spec.rules
            attributes = [word.lower() for word in spec.attributes]
            attributes += [word for word in rules.rival_attributes.split() if word not in attributes]
            lists = [
                (rules.object_prompt, spec.objects + spec.rival_objects),
                (rules.object_prompt, rules.person_probes),
            ]
            lists += [(prompt, tuple(attributes)) for prompt in rules.attribute_prompts]
            vectors = self._embed([prompt.replace("{}", word) for prompt, words in lists for word in words])
            objects, people, *by_prompt = np.split(vectors, np.cumsum([len(words) for _, words in lists])[:-1])
            self.embeddings = Embeddings(objects, np.sum(by_prompt, axis=0), people)

    def load(self, runtime: "Runtime") -> Network:
        from featshard.extract.naming.network import NamingNetwork

        self.before_loading()
        assert self.embeddings
        return NamingNetwork(self, self.embeddings, runtime)


def _uncropped(backbone: Producer, resolve: Resolve) -> Producer:
    """A second pass over the whole picture, if the backbone's own preprocessing leaves out its edges."""
    assert isinstance(backbone, Backbone)
    return resolve(replace(backbone.spec, uncropped=True)) if backbone.preprocessing.resize else backbone


def _digest(words: tuple[str, ...]) -> str:
    return f"{len(words)} words, {hashlib.sha256(msgspec.json.encode(words)).hexdigest()[:16]}"

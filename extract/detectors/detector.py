"""What the detector families share. A family gives its labels and a function from images to `Regions`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from msgspec.structs import replace

from featshard.extract.lineup import Lineup
from featshard.extract.producer import Made, ModelSpec, Network, Photo, Producer, Spec
from featshard.extract.settings import ModelSettings, Selection
from featshard.store.errors import FeatshardError
from featshard.store.layout.versions import UNLABELLED, VARIABLE, Field, Version, scored_ids

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime
    from featshard.extract.detectors.regions import Regions

OPTION = "--detector-weights"
CONCEPTS_KEPT = 20


class DetectorSpec(ModelSpec, frozen=True, kw_only=True):
    kinds: ClassVar[tuple[str, ...]] = ("regions", "concepts")
    lends_boxes: ClassVar[bool] = False  # to a preset that pools and names the regions itself

    @classmethod
    def chosen(cls, lineup: Lineup) -> Spec:
        from featshard.extract.naming.spec import NamingSpec

        settings = lineup.settings
        detector = lineup.model(DetectorSpec, settings.detector, settings.detector_weights, lineup.preset.detector)
        if detector.lends_boxes and NamingSpec.is_wanted(lineup):
            return NamingSpec.around(detector.adjusted(settings, named=True), lineup)
        if settings.objects or settings.attributes:
            raise FeatshardError(
                f"--objects and --attributes need --preset siglip: {detector.name} has its own labels."
            )
        return detector.adjusted(settings, named=False)

    def adjusted(self, settings: ModelSettings, *, named: bool) -> "DetectorSpec":
        """With the options that only some detectors take."""
        if settings.selection or settings.detector_size:
            raise FeatshardError(
                f"--selection and --detector-size are for a Faster R-CNN (--preset paper), not for {self.name}."
            )
        if settings.given_boxes and not named:
            raise FeatshardError(f"--boxes needs --preset siglip or a Faster R-CNN: {self.name} finds its own.")
        return self


class TwoStageSpec(DetectorSpec, frozen=True, kw_only=True):
    size: tuple[int, int] | None = None  # None is the size that it was trained at
    selection: Selection = "nms"
    given_boxes: bool = False

    def adjusted(self, settings: ModelSettings, *, named: bool) -> "TwoStageSpec":
        size, selection = settings.detector_size or self.size, settings.selection or self.selection
        return replace(self, size=size and tuple(size), selection=selection, given_boxes=settings.given_boxes)


class Detect(Protocol):
    def prepare(self, photo: Photo) -> Any:
        """The network's input. Runs on a decoding thread."""

    def __call__(self, inputs: Sequence[Any]) -> list["Regions"]: ...


class Detector(Producer):
    origin: str  # where the weights came from, for people
    channels: int
    labels: list[str]
    attributes: list[str] | None = None
    takes_boxes = False

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Everything that decides the regions."""

    @abstractmethod
    def build(self, runtime: "Runtime") -> Detect: ...

    def versions(self) -> list[Version]:
        recipe = {"detector": self.identity()}
        # The sentence is part of released version ids, so it can never be reworded.
        concepts = {"method": "noisy-OR over the regions' class scores", "kept": CONCEPTS_KEPT, **recipe}
        names = {"labels": self.labels} | ({"attributes": self.attributes} if self.attributes else {})
        words = {"words": [label for label in self.labels if label != UNLABELLED]}
        details = {"models": {"detector": self.origin}, "keyed_by_boxes": self.takes_boxes}
        return [
            self.describe(
                "regions", recipe, region_fields(self.channels, bool(self.attributes)), names=names, **details
            ),
            self.describe("concepts", concepts, scored_ids("words", "scores"), names=words, **details),
        ]

    def load(self, runtime: "Runtime") -> Network:
        return _DetectorNetwork(self.build(runtime))


def region_fields(channels: int, has_attributes: bool) -> list[Field]:
    return [
        Field("features", "float16", (VARIABLE, channels)),
        Field("boxes", "float32", (VARIABLE, 4)),
        *scored_ids("labels", "label_scores"),
        *(scored_ids("attributes", "attribute_scores") if has_attributes else ()),
    ]


@dataclass(frozen=True)
class _DetectorNetwork:
    detect: Detect

    def prepare(self, photo: Photo) -> Any:
        return self.detect.prepare(photo)

    def __call__(self, inputs: Sequence[Any], needed: object) -> list[Made]:
        return [{"regions": each.arrays(), "concepts": each.concepts(CONCEPTS_KEPT)} for each in self.detect(inputs)]

"""What every detector offers: a recipe that is known without torch, and a model that it loads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featshard.extract.backbones.resnet import SQUARE_SIDE

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime
    from featshard.extract.detectors.regions import Regions


class Photo:
    """A decoded image, with what several networks share."""

    def __init__(self, image: Image.Image, given_boxes: NDArray[np.float32] | None = None) -> None:
        self.image = image
        self.given_boxes = given_boxes
        self._square: NDArray[np.uint8] | None = None

    def square(self) -> NDArray[np.uint8]:
        if self._square is None:
            self._square = np.asarray(self.image.resize((SQUARE_SIDE, SQUARE_SIDE), Image.Resampling.BICUBIC))
        return self._square


class Detector(Protocol):
    def prepare(self, photo: Photo) -> Any:
        """The network's input. Runs on a decoding thread."""

    def __call__(self, inputs: Sequence[Any]) -> list["Regions"]: ...


@dataclass(frozen=True, kw_only=True)
class DetectorRecipe(ABC):
    origin: str
    channels: int
    labels: list[str]
    attributes: list[str] | None = None
    takes_boxes: bool = False

    def precision(self, runtime: "Runtime") -> str:
        """What the shards record."""
        return runtime.precision

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Everything that decides the regions."""

    @abstractmethod
    def load(self, runtime: "Runtime") -> Detector: ...
